"""The household robot: planners, learners, transfer to physics, and throughput."""

import tempfile
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
from pomdps import make_rock_sample, run_episode

from benchmarks.commands import get_success, run_simyard, time_call, to_cell, train_temporary_run
from benchmarks.runner import Row, Table
from simyard.controllers.planners.belief.finite import FinitePOMDP
from simyard.controllers.planners.belief.search import BeliefSearch
from simyard.services.evaluation.confidence_intervals import compute_t_interval


def compare_agents(seed: int, agents: dict[str, str], *flags: object) -> list[Row]:
    flags += f"--seed={seed}", *(f"--agent={agent}" for agent in agents.values())
    results = run_simyard("compare", "switches", *flags)["agents"].values()
    return [
        {
            "Agent": name,
            "Return": to_cell(result["metrics"]["return"]),
            "Paired difference": to_cell(result["difference"]["return"]) if index else None,
            "Success, %": get_success(result),
            "Episode, s": result["metrics"]["time"]["mean"],
            "Decision, ms": 1e3 * result["seconds_per_decision"],
        }
        for index, (name, result) in enumerate(zip(agents, results, strict=True))
    ]


def measure_agents(seed: int) -> list[Row]:
    with (
        train_temporary_run(seed, "switches", "--seconds=180", "--set=video=false") as ppo,
        train_temporary_run(seed, "switches", "--algo=q-learning", "--set=video=false") as tabular,
    ):
        agents = {f"`{name}`": name for name in ("aems2", "patrol", "qmdp", "optimal")}
        agents |= {"PPO on the belief": ppo["run"], "Tabular Q-learning": tabular["run"]}
        return compare_agents(seed, agents, "--episodes=200", "--set=algo.seconds=0.02")


def measure_physics_transfer(seed: int, *plan_flags: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as directory:
        config = Path(directory, "calibrated.toml")
        run_simyard("calibrate", "switches", *plan_flags, "--episodes=12", "--out", config)
        agents = {"On the grid": "aems2", "In physics": "aems2@physical"}
        return compare_agents(seed, agents, "--episodes=200", "--config", config)


def measure_learned_driving(seed: int) -> list[Row]:
    with train_temporary_run(seed, "drive-track") as result:
        agents = {"Classical": "aems2@physical", "`drive-track`": f"aems2@{result['run']}"}
        return compare_agents(seed, agents, "--episodes=50")


def measure_throughput(seed: int, num_envs: int, step_count: int, settings: dict) -> Row:
    # The mean episode length is 80 commands, as for a trained agent.
    probabilities = [79 / 400] * 5 + [1 / 80]
    commands = np.random.default_rng(seed).choice(6, (step_count, num_envs), p=probabilities)
    with closing(gymnasium.make_vec("simyard/Switches-v0", num_envs, **settings)) as envs:
        envs.reset(seed=seed)
        envs.step(commands[0])
        durations = (envs.step(each)[4]["duration"].sum() for each in commands)
        simulated_seconds, seconds = time_call(sum, durations)
    rates = {"Steps/s": commands.size / seconds, "Simulated s/s": simulated_seconds / seconds}
    return {"Environments": num_envs} | rates


def measure_rock_sample(seed: int) -> Row:
    """Run one episode for each of the 256 initial states, with 500 expansions per decision."""
    model, sensing = make_rock_sample()
    problem = FinitePOMDP(model, sensing)
    rng = np.random.default_rng(seed)
    returns = [
        run_episode(model, sensing, BeliefSearch(problem, problem.start), state, rng, 500)
        for state in problem.start[0]
    ]
    return {"Discounted return": to_cell(compute_t_interval(np.array(returns)))}


PLAN_CASES = {name: (f"--set=task.plan={name}",) for name in ("flat", "house")} | {
    f"random-{seed}": ("--set=task.plan=random", f"--set=task.plan_seed={seed}")
    for seed in (101, 102)
}
THROUGHPUT_CASES = {
    "flat": (4096, 500, {}),
    "flat-table-view": (4096, 500, {"view": "table"}),
    "house": (4096, 500, {"plan": "house"}),
    "physical-1": (1, 100, {"controller": "physical"}),
    "physical-32": (32, 20, {"controller": "physical"}),
}
TABLES = [
    Table("household-agents", measure_agents, {"all": ()}),
    Table("household-physics", measure_physics_transfer, PLAN_CASES),
    Table("household-driving", measure_learned_driving, {"all": ()}),
    Table("household-rates", measure_throughput, THROUGHPUT_CASES),
    Table("rock-sample", measure_rock_sample, {"all": ()}),
]
