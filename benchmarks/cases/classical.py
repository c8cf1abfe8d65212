"""The throughput and optimality of the classical learners and planners."""

from functools import partial

import numpy as np
from scipy.linalg import solve_discrete_are

from benchmarks.commands import (
    PEERS,
    run_interleaved,
    run_probe,
    run_training,
    to_cell,
    train_temporary_run,
)
from benchmarks.runner import Row, Table
from simyard.services import compare, evaluate, load_policy, solve

FINITE_TASKS = ["cleaning-robot", "machine-replacement", "gridworld", "cliff", "bandit"]
FINITE_TASKS += ["paper-toss", "FrozenLake-v1", "FrozenLake8x8-v1", "Taxi-v4"]
TASK_SETTINGS = {"cleaning-robot": {"task.slip": True}}


def measure_beside_mushroom(seed: int, has_tiles: bool, *train_arguments: str) -> Row:
    result, peer_rate = run_interleaved(
        seed,
        partial(run_training, seed, *train_arguments),
        partial(run_probe, PEERS, "mushroom.measure_rate", seed, has_tiles),
    )
    rate = result["steps_per_second"]
    return {"Steps/s": rate, "MushroomRL": peer_rate, "Ratio": rate / peer_rate}


def measure_optimality(seed: int, task: str) -> Row:
    """Return how many of three policies are optimal, and the worst relative gap in exact value."""
    settings = TASK_SETTINGS.get(task, {})
    solve_exactly = partial(solve, task, gamma=min(solve(task)["gamma"], 0.9999), settings=settings)
    optimal_value = solve_exactly()["start_value"]
    seeds = range(seed, seed + (1 if task == "paper-toss" else 3))
    row = {}
    for algo in ("q-learning", "sarsa", "actor-critic", "monte-carlo", "fitted-q", "lspi"):
        policies = (solve(task, algo, seed=each, settings=settings)["policy"] for each in seeds)
        values = np.array([solve_exactly(agent=policy)["start_value"] for policy in policies])
        gaps = (optimal_value - values) / abs(optimal_value)
        worst_gap = f" ({gaps.max():.2%})" if gaps.max() > 1e-6 else ""
        row[f"`{algo}`"] = f"{(gaps <= 1e-6).sum()}{worst_gap}"
    return row


def measure_mountain_car(seed: int) -> Row:
    result = run_training(seed, "MountainCar-v0", "--algo=sarsa", "--set=eval_episodes=500")
    return {"Return": result["eval"]["metrics"]["return"]["mean"]}


def measure_bandit(seed: int, drift: float) -> Row:
    agents = ["average", "constant-step"]
    results = compare("bandit", agents, seed=seed, workers=0, settings={"task.drift": drift})
    return {
        "Paired difference": to_cell(results["agents"]["constant-step"]["difference"]["return"])
    }


def measure_critic(seed: int, algo: str, model: str) -> Row:
    """Compare the learned policies of three seeds with the Riccati solution of `dc-motor`."""
    a = np.array([[1, 0.004884], [0, 0.953961]])
    b = np.array([[0.002143], [0.850495]])
    q = np.diag([5, 0.01])
    r = np.array([[0.01]])
    gamma = 0.95
    riccati = solve_discrete_are(gamma**0.5 * a, gamma**0.5 * b, q, r)
    gain = gamma * np.linalg.solve(r + gamma * b.T @ riccati @ b, b.T @ riccati @ a)
    initial_states = np.random.default_rng(1).uniform(-1, 1, (500, 2)) * [0.4, 3]
    optimal_cost = (initial_states @ riccati * initial_states).sum()

    def compute_errors(run_seed: int, *flags: str) -> tuple[float, float]:
        flags += f"--algo={algo}", f"--set=algo.model={model}", "--set=task.start_spread=0.2"
        with train_temporary_run(run_seed, "dc-motor", *flags) as result:
            policy = load_policy(result["run"])
        x = initial_states
        cost = 0
        for step in range(300):
            u = 10 * policy(x)
            cost = cost + gamma**step * ((x @ q * x).sum() + (u @ r * u).sum())
            x = x @ a.T + u @ b.T
        fitted_gain = np.linalg.lstsq(initial_states, -10 * policy(initial_states))[0].T
        return cost / optimal_cost - 1, np.abs(fitted_gain / gain - 1).max()

    row = {}
    for name, flags in (("Networks", []), ("Linear", ["--set=algo.hidden=[]"])):
        errors = np.max([compute_errors(seed + offset, *flags) for offset in range(3)], axis=0)
        row |= {f"{name}: cost": f"{errors[0]:.2%}", f"{name}: gain": f"{errors[1]:.2%}"}
    return row


def measure_planners(seed: int, task: str, episodes: int) -> list[Row]:
    agents = "fuzzy-q-iteration", "optimistic", "optimistic-continuous"
    scores = {
        name: evaluate(task, name, episodes=episodes, seed=seed)["metrics"] for name in agents
    }
    return [
        {
            "Agent": f"`{name}`",
            "Success, %": 100 * metrics["success"]["mean"],
            "Return": to_cell(metrics["return"]),
            "Final error, rad": metrics["error"]["mean"],
        }
        for name, metrics in scores.items()
    ]


TILE_ARGUMENTS = "MountainCar-v0", "--algo=sarsa", "--seconds=2"
THROUGHPUT_CASES = {
    "table": (False, "cliff", "--algo=q-learning"),
    "tiles": (True, *TILE_ARGUMENTS),
    "tiles-one-env": (True, *TILE_ARGUMENTS, "--envs=1"),
}
CRITICS = [(algo, "given") for algo in ("hdp", "dhp", "gdhp")]
CRITICS += [("adhdp", "none"), ("hdp", "learned")]
PLANNER_EPISODES = {"pendulum": 1, "dc-motor": 50, "two-link": 50}
TABLES = [
    Table("td-throughput", measure_beside_mushroom, THROUGHPUT_CASES, tier=1),
    Table("optimality", measure_optimality, {task: (task,) for task in FINITE_TASKS}),
    Table("mountain-car", measure_mountain_car, {"all": ()}, seed_count=5),
    Table("bandit", measure_bandit, {f"drift-{drift}": (drift,) for drift in (0, 0.01)}),
    Table("critics", measure_critic, {"-".join(critic): critic for critic in CRITICS}),
    Table("planners", measure_planners, {case[0]: case for case in PLANNER_EPISODES.items()}),
]
