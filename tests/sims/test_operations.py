import itertools
import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference_solutions import compute_erlang_b

from simyard.services import InputError, RunError, compare, evaluate
from simyard.sims.operations.broker.prices import load_prices
from simyard.sims.operations.job_shop.instances import JobShopInstance, load_instance

INSTANCE_DIRECTORY = Path(__file__).parents[3] / "shared" / "data" / "jobshop"
INSTANCE_TEXT = "2 3\n0 5 1 3 2 4\n2 2 0 6 1 1\n"
PRICE_TEXT = "Date,Close\n2024-01-11,1200.5\n2024-01-12,99.25\n2024-01-15,101\n"


def get_mean(result, name):
    return result["metrics"][name]["mean"]


def write_file(tmp_path, text):
    (tmp_path / "file").write_bytes(text.encode())
    return str(tmp_path / "file")


@pytest.mark.skipif(not INSTANCE_DIRECTORY.exists(), reason="needs the shared data")
@pytest.mark.parametrize(
    ("name", "spt", "mwkr"),
    [
        ("ft06", 88, 61),
        ("ft10", 1074, 1108),
        ("la01", 751, 735),
        ("la16", 1156, 1054),
        ("ta01", 1462, 1491),
    ],
)
def test_dispatching_rules_match_known_makespans(name, spt, mwkr):
    settings = {"task.instance": INSTANCE_DIRECTORY / name}
    results = compare("job-shop", ["spt", "mwkr"], episodes=1, workers=0, settings=settings)[
        "agents"
    ]
    assert [get_mean(result, "makespan") for result in results.values()] == [spt, mwkr]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff# two jobs\r\n\r\n 2\t3 \r\n0\t5\t1\t3\t2\t4 # first\r\n2 2 0 6 1 1",
        "instance tiny\n+++++\nA 2x3 shop\n2 3\n1 5 2 3 3 4\n3 2 1 6 2 1\n",
        "2x3 shop\n2,3\t# size\nMachines\n1,2,3\t# first\n3,1,2\nTimes\n5,3,4\n2,6,1",
        "2;3;;;;\n0;5,0;1;3;2;4\n;;;;;\n2;2;0;6;1;1\n",
        "2,3\n0,5E+00,1,3,2,4\n2,2,0,6,1,1\n",
        "Nb of jobs, Nb of Machines, Time seed\n2 3 840612802\n"
        "Times\n5 3 4\n2 6 1\nMachines\n1 2 3\n3 1 2",
    ],
)
def test_instance_format_variants(text, tmp_path):
    expected = [[0, 1, 2], [2, 0, 1]], [[5, 3, 4], [2, 6, 1]]
    np.testing.assert_equal(tuple(load_instance(write_file(tmp_path, text))), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (INSTANCE_TEXT.replace("6", "six"), "line 3 has 'six'"),
        (INSTANCE_TEXT.replace("0 5", "NaN 5"), "line 2 has 'NaN'"),
        (INSTANCE_TEXT.replace(" 1 1", ""), "line 3 has 4 numbers"),
        (INSTANCE_TEXT.replace("2 2 0", "0 2 0"), "line 3 must name each machine from 0 to 2 once"),
        (INSTANCE_TEXT.replace("5", "-5"), "line 2 has a duration outside"),
        (INSTANCE_TEXT + INSTANCE_TEXT[4:], "line 4 is one too many"),
        ("5000 20\n", "line 1 is over the limit"),
        ("", "no numbers"),
    ],
)
def test_invalid_instance_error_names_line(text, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        load_instance(write_file(tmp_path, text))


def test_size_overridden_by_instance_file_is_noted(tmp_path):
    def get_notes(**settings):
        return gymnasium.make_vec("simyard/JobShop-v0", **settings).world.model.get_notes()

    path = write_file(tmp_path, INSTANCE_TEXT)
    assert get_notes(instance=path, jobs=9) == [
        "task.jobs has no effect without task.instance=random."
    ]
    assert get_notes(instance=path) == get_notes(jobs=9) == []


def test_infeasible_schedule_is_rejected():
    instance = JobShopInstance(np.array([[0, 1], [0, 1]]), np.array([[2.0, 3], [4, 1]]))
    assert instance.compute_makespan(np.array([[0, 2], [2, 6]])) == 7
    for start_times, message in (
        ([[0, 1], [2, 6]], "before its job"),
        ([[0, 2], [1, 6]], "at once"),
    ):
        with pytest.raises(RunError, match=message):
            instance.compute_makespan(np.array(start_times))


@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(1, 6))
def test_job_shop_candidate_rewards_sum_to_idle_time(seed, jobs, machines):
    envs = gymnasium.make_vec("simyard/JobShop-v0", jobs=jobs, machines=machines)
    observations = envs.reset(seed=seed)[0]
    episode_return = 0
    rng = np.random.default_rng(seed)
    durations = observations["durations"]
    for _ in range(jobs * machines):
        candidates = envs.world.model.afterstates.candidates(observations)
        row = rng.integers(len(candidates.actions))
        observations, reward, terminated, _, info = envs.step(candidates.actions[[row]])
        assert candidates.rewards[row] == pytest.approx(reward[0])
        assert candidates.terminal[row] == terminated[0]
        assert np.isfinite(candidates.features).all()
        episode_return += reward[0]
    makespan = durations.sum() / machines - episode_return * durations.mean()
    assert info["final_info"]["makespan"][0] == pytest.approx(makespan)


@pytest.mark.parametrize("calls", [150, 350])
def test_fixed_allocation_matches_erlang_b(calls):
    settings = {"task.calls": calls, "task.side": 3, "task.minutes": 40}
    result = evaluate("channels", "fixed", episodes=64, settings=settings)
    assert get_mean(result, "blocking") == pytest.approx(
        compute_erlang_b(calls / 20, 10), abs=0.008
    )


def test_channel_reuse_constraint_and_afterstate_features():
    envs = gymnasium.make_vec("simyard/Channels-v0", side=5, channels=14, calls=60)
    observations = envs.reset(seed=0)[0]
    network = envs.world.model.afterstates
    rng = np.random.default_rng(0)
    x, y = (network.coordinates @ [(0.5, 0.75**0.5), (1, 0)]).T
    interference = np.hypot(x[:, None] - x, y[:, None] - y) < 2.1
    for _ in range(600):
        candidates = network.candidates(observations)
        row = rng.integers(len(candidates.actions))
        observations = envs.step(candidates.actions[[row]])[0]
        used = observations["used"][0]
        np.testing.assert_equal(observations["blockers"][0], 1 * interference @ used)
        assert (observations["blockers"][0][used > 0] == 1).all()
        # If a call ends in an empty cell, the only candidate is the unchanged state.
        for cell in np.flatnonzero(~used.any(axis=1))[:1]:
            no_op_observations = observations | {
                "cell": np.array([cell]),
                "arriving": np.array([0]),
            }
            np.testing.assert_equal(
                network.candidates(no_op_observations).features[0], candidates.features[row]
            )
    assert used.sum() > 25


@pytest.mark.parametrize(("case", "levels", "cost"), [(1, [330, 23], 1285), (2, [460, 22], 1345)])
def test_order_up_to_cost_matches_replications(case, levels, cost):
    result = evaluate(
        "inventory", "order-up-to", settings={"task.case": case, "algo.levels": levels}
    )
    assert get_mean(result, "cost") == pytest.approx(cost, rel=0.02)


def test_scarce_stock_goes_to_lowest_positions():
    envs = gymnasium.make_vec("simyard/Inventory-v0", stores=3, demand_mean=-50, demand_deviation=1)
    envs.reset(seed=0)
    warehouse, stores = envs.world._state
    warehouse[0] = (11, 950, 0)
    stores[0, :, 0] = (0, 4, 30)
    observations, reward, *_ = envs.step(np.array([[100, 20]]))
    assert observations["stores"][0].tolist() == [[0, 8, 0], [4, 3, 0], [30, 0, 0]]
    assert observations["warehouse"][0].tolist() == [950, 50, 0]
    assert reward[0] == -3 * 34


def test_foresight_matches_exhaustive_search():
    task_settings = {"prices": "random-walk", "episode_steps": 10, "commission": 0.005}
    action_sequences = np.array(list(itertools.product((0, 1), repeat=10)))
    envs = gymnasium.make_vec(
        "simyard/Broker-v0", len(action_sequences) + 1, foresight=True, **task_settings
    )
    observations = envs.reset(seed=[3] * envs.num_envs)[0]
    returns = 0
    for actions in action_sequences.T:
        observations, reward, *_ = envs.step(np.append(actions, observations["best"][-1]))
        returns += reward
    assert returns[-1] == pytest.approx(returns[:-1].max())
    assert returns[-1] > 0


def test_inventory_training_resets_are_staggered():
    envs = gymnasium.make_vec("simyard/Inventory-v0", 128, episode_steps=10)
    envs.world.enable_training_mode(False)
    envs.reset(seed=0)
    any_truncated = np.array([envs.step(np.full((128, 2), 50))[3].any() for _ in range(4000)])
    assert not any_truncated[:999].any()  # A tuning trial of order-up-to fits in one episode.
    assert any_truncated[1000:].reshape(-1, 200).any(axis=1).all()


def test_broker_train_and_test_days_are_disjoint(tmp_path):
    rows = (f"{day},{np.exp(day * day / 1e4)}" for day in range(101))
    path = write_file(tmp_path, "\n".join(["Day,Price", *rows]))
    days = {}
    for training in (True, False):
        envs = gymnasium.make_vec(
            "simyard/Broker-v0", 200, prices=path, commission=0, episode_steps=9
        )
        if training:
            envs.world.enable_training_mode(False)
        envs.reset(seed=0)
        rewards = np.array([envs.step(np.ones(200))[1] for _ in range(30)])
        days[training] = np.unique(np.rint((1e4 * rewards + 1) / 2)).tolist()
    assert days == {True: list(range(9, 71)), False: list(range(71, 101))}


@pytest.mark.parametrize(
    "text",
    [
        PRICE_TEXT,
        "\ufeffACME, daily\r\n# from the bank\r\nDATE;Open;CLOSE\r\n"
        "15.01.2024;1;101\r\n12.01.2024;1;99,25\r\n;;\r\n11.01.2024;1;1.200,50\r\n",
        'Date,Close/Last,Volume\n01/15/2024,$101,5\n01/12/2024,$99.25,5\n01/11/2024,"$1,200.50",5\n',
        "Date\tClose\tAdj Close\n11 Jan 2024\t1\t1200.5\n12 Jan 2024\t1\t99.25\n"
        "13 Jan 2024\tnull\tnull\n15 Jan 2024\t1\t101",
        "price (EUR),date\n99.25,20240112\n101,20240115\n1200.5,20240111\n",
        "Date,Close\n11/01/2024,1200.5\n12/01/2024,99.25\n01/02/2024,101\n",
        "Datum;Schlusskurs\n11.01.24;1200,5 EUR\n12.01.24;99,25 EUR # split\n15.01.24;101 EUR",
        '"5 inch\n# observation_date,SP500\n12151969,1200.5\n01151970,99.25\n01152001,101',
        "Price,Close,Open\nTicker,A,A\nDate,,\n24-11-30,1200.5,1\n24-12-31,99.25,1\n25-01-02,101,1",
        "<DATE>,<TIME>,<CLOSE>\n20240111,093000,1200.5\n20240111,160000,99.25\n20240112,000000,101",
        ",Close\nFeb-11,101\nJan-11,99.25\nDec-10,1200.5",
        "Date,Close,Adj Close\n1/15/68,1200.5,\n1/15/90,99.25,\n1/15/05,101,7",
    ],
)
def test_price_format_variants(text, tmp_path):
    assert load_prices(write_file(tmp_path, text), None).prices.tolist() == [1200.5, 99.25, 101]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            PRICE_TEXT.replace("99.25", "0"),
            "line 3 has the price '0', which is not a number above 0",
        ),
        (PRICE_TEXT.replace("99.25", "99,25"), "line 3 has 3 cells"),
        (
            PRICE_TEXT.replace("01-12", "01-11"),
            "line 3 has the date '2024-01-11', which is a duplicate",
        ),
        (
            PRICE_TEXT.replace("01-12", "13-45"),
            "line 3 has the date '2024-13-45', which cannot be read",
        ),
        ("Date,Close\n01/02/2024,1\n02/01/2024,2\n", "could have the day or the month first"),
        (
            PRICE_TEXT.replace("Close", "Open,Volume"),
            "line 1 has the columns 'Date,Open,Volume', and no",
        ),
        ("Date,Close,Note\n1,99.5\n2,1,074.16\n", "line 3 has the price '1,074.16', which needs"),
        (
            "Date,Close\n" + "".join(f"2{k // 19}24-01-{k + 1},1\n" for k in (19, *range(12))),
            "line 3 has the date '2024-01-1', which is out of order after '2124-01-20'",
        ),
    ],
)
def test_invalid_price_error_names_line(text, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        load_prices(write_file(tmp_path, text), None)
