"""The operations and game tasks: default training, then evaluation on held-out episodes."""

from pathlib import Path

import gymnasium
import numpy as np
import reference_solutions
from gnubg import connect_gnubg

from benchmarks.commands import PEERS, run_probe, time_call, to_cell, train_temporary_run
from benchmarks.runner import Row, Table
from simyard.services import compare, evaluate, load_policy
from simyard.services.agents.resolution import bind_agent
from simyard.services.config.loader import load_config
from simyard.services.evaluation.confidence_intervals import compute_wilson_interval
from simyard.sims.games.backgammon_notation import parse_play
from simyard.sims.games.plays import plays_of
from simyard.sims.operations.transfer_line.settings import TransferLineSettings

OPTIMAL_MAKESPANS = 1231, 1244, 1218, 1175, 1224, 1238, 1227, 1217, 1274, 1241


def compare_with_rules(seed: int, task: str, rules: list[str], episodes: int, **settings) -> dict:
    """Return the results of the `rules` and of a `learned` agent, paired with the first rule."""
    flags = [f"--set=task.{key}={value}" for key, value in settings.items()]
    with train_temporary_run(seed, task, *flags, "--set=eval_episodes=2") as result:
        agents = {rule: rule for rule in rules} | {"learned": result["run"]}
        options = {"episodes": episodes, "seed": seed, "settings": {"task": settings}}
        return compare(task, agents, workers=0, **options)["agents"]


def measure_job_shop(seed: int, instance_directory: Path | None) -> list[Row]:
    if instance_directory is None:
        raise ValueError("job-shop needs --instances, a directory with the files ta01 to ta10")
    paths = [str(instance_directory / f"ta{number:02}") for number in range(1, 11)]

    def compute_makespans(agent: str, search_settings: dict) -> list[float]:
        all_settings = ({"task.instance": path, "algo": search_settings} for path in paths)
        results = (evaluate("job-shop", agent, episodes=1, settings=each) for each in all_settings)
        return [result["metrics"]["makespan"]["mean"] for result in results]

    def make_row(name: str, makespans: list[float], total_seconds: float) -> Row:
        gap = np.mean(np.divide(makespans, OPTIMAL_MAKESPANS)) - 1
        return {"Agent": name, "Gap, %": 100 * gap, "Seconds per instance": total_seconds / 10}

    with train_temporary_run(seed, "job-shop") as result:
        run = result["run"]
        agents = {f"`{rule}`": (rule, {}) for rule in ("spt", "fifo", "mwkr")} | {
            "Learned, greedy": (run, {}),
            "The best of 512 independent samples": (run, {"samples": 512, "resample": False}),
            "`algo.samples=512`, which resamples": (run, {"samples": 512}),
            "`algo.samples=4096`": (run, {"samples": 4096}),
        }
        rows = [make_row(name, *time_call(compute_makespans, *agents[name])) for name in agents]
    makespans = [run_probe(PEERS, "cp_sat.compute_makespan", path, 2) for path in paths]
    return [*rows, make_row("CP-SAT, on two cores", makespans, 20)]


def measure_transfer_line(seed: int) -> list[Row]:
    def evaluate_line(agent: str, settings: dict) -> dict:
        result = evaluate("transfer-line", agent, episodes=1000, seed=seed, settings=settings)
        return result["metrics"]

    def make_row(name: str, frontier: list[dict], stock: float) -> Row:
        cost = min((metrics["cost"] for metrics in frontier), key=lambda cost: cost["mean"])
        cells = {"Demand met, %": 100 * service_level, "Stock at that service level": stock}
        return {"Agent": name, "Cost of a period, at its best": to_cell(cost)} | cells

    with train_temporary_run(seed, "transfer-line") as result:
        learned = evaluate_line(result["run"], {})
    service_level = learned["demand_met"]["mean"]
    rows = [make_row("Learned", [learned], learned["stock"]["mean"])]
    for rule in ("conwip", "kanban"):
        # Tuning for several lost-sale costs traces the rule's stock against service level frontier.
        frontier = []
        for lost_sale_cost in (40, 60, 90, 130):
            config = load_config(None, {"task.lost_cost": lost_sale_cost})
            levels = bind_agent("transfer-line", rule, config).agent.levels.tolist()
            frontier.append(evaluate_line(rule, {"algo.levels": levels}))
        points = sorted((each["demand_met"]["mean"], each["stock"]["mean"]) for each in frontier)
        stock = np.interp(service_level, *np.transpose(points), np.nan, np.nan)
        rows.append(make_row(f"`{rule}`", frontier, None if np.isnan(stock) else stock))
    return rows


def measure_two_machines(seed: int) -> Row:
    line = TransferLineSettings(machines=2)
    with train_temporary_run(seed, "transfer-line", "--set=task.machines=2") as result:
        cost = reference_solutions.compute_transfer_line_cost(line, load_policy(result["run"]))
    return {"Learned": cost, "Optimum": reference_solutions.compute_transfer_line_cost(line)}


def measure_inventory(seed: int, case: int) -> Row:
    rule, learned = compare_with_rules(seed, "inventory", ["order-up-to"], 500, case=case).values()
    cost = rule["metrics"]["cost"]["mean"]
    return {
        "`order-up-to`, re-optimized": cost,
        "Learned": learned["metrics"]["cost"]["mean"],
        "Saving, %": to_cell(learned["difference"]["cost"], -100 / cost),
    }


def measure_channels(seed: int, calls: int) -> Row:
    rules = ["max-availability", "borrowing", "fixed"]
    results = compare_with_rules(seed, "channels", rules, 80, calls=calls)
    return {
        "Erlang B": reference_solutions.compute_erlang_b(calls / 20, 10),
        **{f"`{rule}`": results[rule]["metrics"]["blocking"]["mean"] for rule in rules[::-1]},
        "Learned": to_cell(results["learned"]["metrics"]["blocking"]),
        "Paired difference": to_cell(results["learned"]["difference"]["blocking"]),
    }


def measure_tic_tac_toe(seed: int, algo: str, steps: int) -> Row:
    row = {}
    for column, symmetries in (("With symmetries", "true"), ("Without", "false")):
        flags = f"--algo={algo}", f"--steps={steps}", f"--set=task.symmetries={symmetries}"
        with train_temporary_run(seed, "tic-tac-toe", *flags, "--workers=0") as result:
            row[column] = reference_solutions.count_losing_games(load_policy(result["run"]))
    return row


def measure_backgammon(seed: int) -> Row:
    rng = np.random.default_rng(seed)
    with connect_gnubg() as call_gnubg, train_temporary_run(seed, "backgammon") as result:
        match_count = 0
        for _ in range(100_000):
            board, dice = reference_solutions.sample_backgammon_position(rng)
            boards = sorted(next_board.tobytes() for _, next_board in plays_of(board, dice))
            expected = reference_solutions.get_gnubg_afterstates(call_gnubg, board, dice)
            match_count += boards == sorted(expected)
        row = {"Positions with the same plays": match_count}
        for ply, game_count in ((1, 4000), (2, 1500)):
            settings = {"algo.ply": ply}
            config = load_config(None, settings)
            agent = bind_agent("backgammon", result["run"], config, settings).agent
            wins = play_against_pubeval(call_gnubg, agent, game_count, seed)
            row[f"Wins with `algo.ply={ply}`, %"] = to_cell(compute_wilson_interval(wins), 100)
    return row


def play_against_pubeval(call_gnubg, agent, game_count: int, seed: int) -> np.ndarray:
    """Return whether the agent won each game. Each side moves first in half of them."""
    envs = gymnasium.make_vec("simyard/Backgammon-v0", game_count, opponent="self")
    observations = envs.reset(seed=seed)[0]
    agent_to_move = np.arange(game_count) % 2 == 0
    active = np.ones(game_count, bool)
    wins = np.zeros(game_count)
    while active.any():
        actions = np.zeros(game_count, int)
        if (selected := active & agent_to_move).any():
            actions[selected] = agent.act(
                {key: values[selected] for key, values in observations.items()}
            )
        for game in np.flatnonzero(active & ~agent_to_move):
            actions[game] = select_pubeval_action(
                call_gnubg, observations["board"][game], observations["dice"][game]
            )
        observations, _, terminated, *_ = envs.step(actions)
        wins = wins + (active & terminated & agent_to_move)
        active = active & ~terminated
        agent_to_move = ~agent_to_move
    return wins


def select_pubeval_action(call_gnubg, board: np.ndarray, dice: np.ndarray) -> int:
    steps = call_gnubg("pub_best_move", board[::-1].tolist(), *dice.tolist())
    pairs = zip(steps[::2], steps[1::2], strict=True)
    text = " ".join(f"{start + 1}/{max(end + 1, 0)}" for start, end in pairs if start >= 0)
    return parse_play(board, dice, text)


def measure_broker(seed: int, prices: str) -> Row:
    results = compare_with_rules(seed, "broker", ["foresight", "buy-and-hold"], 2000, prices=prices)
    return {f"`{name}`": to_cell(result["metrics"]["return"]) for name, result in results.items()}


def define_tables(instance_directory: Path | None) -> list[Table]:
    budgets = ("afterstate", 10**6), ("afterstate", 10**5), ("menace", 10**4)
    return [
        Table("job-shop", measure_job_shop, {"all": (instance_directory,)}),
        Table("transfer-line", measure_transfer_line, {"all": ()}),
        Table("two-machines", measure_two_machines, {"all": ()}),
        Table("inventory", measure_inventory, {str(case): (case,) for case in (1, 2)}),
        Table("channels", measure_channels, {str(calls): (calls,) for calls in (150, 200, 350)}),
        Table(
            "tic-tac-toe",
            measure_tic_tac_toe,
            {f"{algo}-{steps}": (algo, steps) for algo, steps in budgets},
            seed_count=5,
        ),
        Table("backgammon", measure_backgammon, {"all": ()}),
        Table("broker", measure_broker, {name: (name,) for name in ("sinusoid", "random-walk")}),
    ]
