import json
import re

import numpy as np
import pytest
from reference_solutions import compute_transfer_line_cost, count_losing_games

from simyard.controllers.planners.lookahead import Lookahead, LookaheadSettings
from simyard.controllers.policies.registry import make_policy
from simyard.services import InputError, compare, duel, evaluate, export, load_policy, train
from simyard.sims.afterstates import Afterstates
from simyard.sims.games.tic_tac_toe import PLACE_VALUES, build_observations, get_position_tables
from simyard.sims.operations.transfer_line.settings import TransferLineSettings

SMALL_SETTINGS = {"eval_episodes": 2}


def get_mean(result, name="return"):
    return result["metrics"][name]["mean"]


def train_run(task, out, steps, /, **settings):
    return train(task, steps=steps, workers=0, out=out, settings=SMALL_SETTINGS | settings)["run"]


@pytest.fixture(scope="module")
def player(tmp_path_factory):
    return train_run("tic-tac-toe", tmp_path_factory.mktemp("player"), 500_000)


def test_self_play_policy_never_loses(player):
    assert count_losing_games(load_policy(player)) == 0
    assert count_losing_games(lambda observation: observation["action_mask"].argmax()) > 100


@pytest.mark.long
def test_symmetries_improve_menace_sample_efficiency(tmp_path):
    scores = [
        get_mean(
            train(
                "tic-tac-toe",
                algo="menace",
                steps=6000,
                out=tmp_path / str(symmetries),
                settings={"task.symmetries": symmetries},
            )["eval"]
        )
        for symmetries in (True, False)
    ]
    assert scores[0] > scores[1] + 0.1


def test_three_ply_search_finds_forced_win_with_zero_weights(player):
    policy = load_policy(player)
    lookup = get_position_tables()
    zero_policy = make_policy(
        policy.policy_spec, {name: 0 * weight for name, weight in policy.weights.items()}
    )
    fork, block = (
        np.array([[1, 2, 0, 0, 1, 0, 0, 0, 2], [0, 0, 0, 0, 1, 0, 2, 2, 0]]) @ PLACE_VALUES
    )
    agent = Lookahead(zero_policy, LookaheadSettings(ply=3, width=36))
    moves = agent.act(build_observations(np.array([fork, block])))
    assert lookup.q_values[fork, moves[0]] == 1
    assert moves[1] == 8
    assert zero_policy.act(build_observations(np.array([block]))) != 8


def test_sampling_finds_optimal_schedule_of_unseen_size(tmp_path):
    run = train_run("job-shop", tmp_path / "run", 1, **{"task.jobs": 4, "task.machines": 4})
    # Johnson's rule is optimal for a two-machine flow shop, and gives a makespan of 24.
    (tmp_path / "shop").write_text("5 2\n0 3 1 6\n0 5 1 2\n0 1 1 2\n0 6 1 6\n0 7 1 5")
    for resample in (True, False):
        settings = {
            "task.instance": tmp_path / "shop",
            "algo.samples": 400,
            "algo.temperature": 5,
            "algo.resample": resample,
        }
        assert get_mean(evaluate("job-shop", run, episodes=1, settings=settings), "makespan") == 24


@pytest.mark.long
def test_average_reward_learner_approaches_optimal_cost(tmp_path):
    task_settings = {"machines": 2, "capacity": 4}
    run = train_run(
        "transfer-line", tmp_path, 1_000_000, task=task_settings, envs=128, algo={"minibatch": 512}
    )
    optimal_cost, cost = (
        compute_transfer_line_cost(TransferLineSettings(**task_settings), policy)
        for policy in (None, load_policy(run))
    )
    assert optimal_cost - 1e-6 < cost < 1.06 * optimal_cost
    assert get_mean(evaluate("transfer-line", run, episodes=128), "cost") == pytest.approx(
        cost, 0.03
    )
    last_metrics = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert -last_metrics["gain"] == pytest.approx(optimal_cost, rel=0.1)


def test_tuned_kanban_beats_fixed_levels():
    settings = {"task.machines": 1, "task.episode_steps": 1000}
    tuned_cost = get_mean(evaluate("transfer-line", "kanban", settings=settings), "cost")
    for levels in ([1, 1], [5, 3], [2, 8]):
        assert tuned_cost < get_mean(
            evaluate("transfer-line", "kanban", settings=settings | {"algo.levels": levels}), "cost"
        )


@pytest.mark.long
def test_broker_profits_on_sinusoid_but_not_random_walk(tmp_path):
    run = train_run("broker", tmp_path / "a", 500_000)
    learned, bound = compare("broker", [run, "foresight"], workers=0)["agents"].values()
    assert get_mean(learned) > 0.9 * get_mean(bound)
    assert learned["privileged"] == []
    assert bound["privileged"] == ["best"]
    run = train_run(
        "broker", tmp_path / "b", 200_000, **{"task.prices": "random-walk", "task.commission": 0}
    )
    assert abs(get_mean(evaluate("broker", run, episodes=1000))) < 0.015


def test_evaluation_rejects_training_days(tmp_path):
    def write_prices(name, days):
        rows = (f"{np.datetime64(18262 + day, 'D')},{100 + day % 7}" for day in days)
        (tmp_path / name).write_text("\n".join(["Date,Close", *rows]))
        return {"task.prices": tmp_path / name}

    run = train_run("broker", tmp_path / "run", 1, **write_prices("all.csv", range(101)))
    for settings, overlap_days in (
        ({"task.split": 0.2}, 50),
        (write_prices("old.csv", range(81)), 14),
    ):
        with pytest.raises(InputError, match=f"^{overlap_days} of the"):
            evaluate("broker", run, settings=settings)
    result = evaluate("broker", run, episodes=1, settings=write_prices("new.csv", range(50, 151)))
    assert get_mean(result, "length") == 30


def test_self_play_metrics_are_for_first_player(tmp_path):
    self_play = {"task.opponent": "self"}
    result = evaluate("tic-tac-toe", "random", episodes=2000, settings=self_play)
    # Exact probabilities, from enumerating all games between random players.
    assert get_mean(result, "success") == pytest.approx(737 / 1260, abs=0.03)
    assert get_mean(result, "lost") == pytest.approx(121 / 420, abs=0.03)
    for algo in ("ppo", "menace", "q-learning"):
        with pytest.raises(InputError, match="help both sides"):
            train(
                "tic-tac-toe",
                algo=algo,
                steps=9,
                workers=0,
                out=tmp_path / algo,
                settings=self_play,
            )


@pytest.mark.long
def test_weights_are_independent_of_worker_count(tmp_path, ray_session):
    settings = SMALL_SETTINGS | {"task.jobs": 5, "task.machines": 4}
    policies = [
        load_policy(
            train(
                "job-shop",
                steps=5000,
                envs=24,
                workers=worker_count,
                out=tmp_path / str(worker_count),
                settings=settings,
            )["run"]
        )
        for worker_count in (0, 2)
    ]
    np.testing.assert_equal(policies[0].weights, policies[1].weights)


def test_incompatible_usage_is_rejected(player, tmp_path):
    with pytest.raises(InputError, match="lists its afterstates"):
        train("CartPole-v1", algo="afterstate", out=tmp_path)
    with pytest.raises(InputError, match="does not fit backgammon"):
        evaluate("backgammon", player)
    with pytest.raises(InputError, match=r"differs from its run: task\.symmetries"):
        evaluate("tic-tac-toe", player, settings={"task.symmetries": False})
    with pytest.raises(InputError, match="cannot be exported"):
        export(player, tmp_path / "a.onnx")
    with pytest.raises(InputError, match="no chance and no opponent"):
        evaluate("tic-tac-toe", player, settings={"algo.samples": 5})
    with pytest.raises(InputError, match="outside its space"):
        load_policy(player)({"board": [7] * 9})
    with pytest.raises(InputError, match="Valid choices: tic-tac-toe, backgammon"):
        duel("cliff", "random")


def test_naive_human_player_never_wins(player, start_cli):
    process = start_cli(
        "play", "tic-tac-toe", "--agent", player, "--human", "--episodes", 2, pipe_stdin=True
    )
    output, _ = process.communicate("x\n" + "1\n2\n3\n4\n5\n6\n7\n8\n9\n" * 3, timeout=60)
    assert "not a free square" in output
    assert re.search(r"You won 0, drew \d and lost [12]", output)


def test_human_backgammon_game_completes(monkeypatch, capsys):
    def enter_first_choice(_):
        match = re.search(r"Valid choices: ([^,.]+)", capsys.readouterr().out)
        return match[1] if match else "?"

    monkeypatch.setattr("builtins.input", enter_first_choice)
    outcome_counts = duel("backgammon", "random", seed=0)
    output = capsys.readouterr().out
    assert outcome_counts["won"] + outcome_counts["lost"] == 1
    assert ("X: 0 on the bar, 15 off" in output) == ("You win" in output) == outcome_counts["won"]


@pytest.mark.parametrize(
    ("kind_suffix", "stored_fields"),
    [
        ("games.positions:Positions", {}),
        ("games.tic_tac_toe:Marks", {"symmetries": True}),
        ("operations.assignments:Assignments", {"side": 3, "channels": 14}),
        ("operations.broker.world:Holdings", {"window": 8, "commission": 0.002}),
        ("operations.job_shop.dispatching:Dispatches", {"jobs": 5, "machines": 4}),
        ("operations.line_states:LineStates", {"machines": 3, "capacity": 20}),
        (
            "operations.shipments:Shipments",
            {
                "stores": 10,
                "store_delay": 2,
                "warehouse_delay": 3,
                "demand_mean": 5.0,
                "demand_deviation": 14.0,
            },
        ),
    ],
)
def test_stored_afterstates_round_trip(kind_suffix, stored_fields):
    header = {"kind": f"simyard.sims.{kind_suffix}", **stored_fields}
    afterstates = Afterstates.from_json(header)
    assert afterstates.to_json() == header
    assert {key: getattr(afterstates, key) for key in stored_fields} == stored_fields
    with pytest.raises(InputError, match="is damaged"):
        Afterstates.from_json(header | {"unknown_key": 1})
