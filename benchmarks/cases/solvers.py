"""Compare the DP solvers with QuantEcon's on large sparse models, at equal tolerance."""

import tracemalloc

import numpy as np
from scipy import sparse

from benchmarks.commands import time_call
from benchmarks.runner import Row, Table
from simyard.services import finite_model, solve

ACTION_COUNT, GAMMA, TOLERANCE = 8, 0.99, 1e-6


def make_random_model(state_count, outcome_count, local, seed):
    """Draw next states uniformly, or if `local` from the 11 nearest states on a ring."""
    rng = np.random.default_rng(seed)
    shape = state_count * ACTION_COUNT, outcome_count
    if local:
        row_states = np.arange(state_count, dtype=np.int32).repeat(ACTION_COUNT)[:, None]
        next_states = (row_states + rng.integers(-5, 6, shape, np.int32)) % state_count
    else:
        next_states = rng.integers(state_count, size=shape, dtype=np.int32)
    probabilities = rng.random(shape)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    row_offsets = np.arange(0, probabilities.size + 1, outcome_count, dtype=np.int32)
    matrix = sparse.csr_matrix(
        (probabilities.ravel(), next_states.ravel(), row_offsets), (shape[0], state_count)
    )
    return matrix, rng.standard_normal((state_count, ACTION_COUNT))


def solve_with_simyard(matrix, rewards):
    """Solve end to end, including input validation and the conversion to Python lists."""
    model = finite_model(matrix, rewards, GAMMA)
    return solve(model, settings={"algo.tolerance": TOLERANCE})["values"]


def make_quantecon_solver(matrix, rewards, sweeps):
    """Return a solver accurate to epsilon / 2. Building its model is excluded from the timing."""
    from quantecon.markov import DiscreteDP  # Slow to import.

    pairs = np.divmod(np.arange(matrix.shape[0]), ACTION_COUNT)
    model = DiscreteDP(rewards.ravel(), matrix, GAMMA, *pairs)
    return lambda: model.solve("mpi", epsilon=2 * TOLERANCE, k=sweeps, max_iter=10**5).v


def measure_solvers(seed: int, state_count: int, outcome_count: int, local: bool) -> Row:
    warmup_model = make_random_model(1000, 3, True, 0)
    solve_with_simyard(*warmup_model)
    make_quantecon_solver(*warmup_model, 20)()
    model = make_random_model(state_count, outcome_count, local, seed)
    simyard_times = []
    quantecon_times = {}
    for sweeps in (50, 100, 300) if local else (5, 10, 20):
        values, seconds = time_call(solve_with_simyard, *model)
        simyard_times.append(seconds)
        expected, quantecon_times[sweeps] = time_call(make_quantecon_solver(*model, sweeps))
    best_sweeps = min(quantecon_times, key=quantecon_times.get)
    tracemalloc.start()
    solve_with_simyard(*model)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {
        "simyard, s": min(simyard_times),
        "QuantEcon, s": quantecon_times[best_sweeps],
        "`k`": best_sweeps,
        "Ratio": quantecon_times[best_sweeps] / min(simyard_times),
        "Largest difference": np.abs(values - expected).max(),
        "Bytes per entry": peak_bytes / model[0].nnz,
    }


SUCCESSORS = {"3-anywhere": (3, False), "10-anywhere": (10, False), "5-nearby": (5, True)}
TABLES = [
    Table(name, measure_solvers, {key: (size, *SUCCESSORS[key]) for key in SUCCESSORS}, tier)
    for name, size, tier in (("solvers", 200_000, 1), ("large-solvers", 2_000_000, 2))
]
