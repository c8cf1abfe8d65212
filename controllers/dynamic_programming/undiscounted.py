"""Support for gamma = 1: proper (always terminating) policies and their episode lengths."""

from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from simyard.controllers.dynamic_programming.bellman import BellmanBackup, BellmanTable
from simyard.controllers.dynamic_programming.policy_chain import PolicyChain, to_csr_matrix
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.mdp.finite import FiniteModel

_MIN_TERMINATION_PROBABILITY = 1e-12  # A smaller probability deficit is rounding error.
_MAX_EXPECTED_STEPS = 1e10
_MAX_ITERATIONS = 2**14
_MIN_STEP_DECREASE = 0.25
_ERROR_HINT = "Give algo.gamma below 1, or a horizon."


def find_proper_policy(model: FiniteModel, table: BellmanTable) -> tuple[Array, Array]:
    """Return a policy that terminates quickly, and a lower bound on its values.

    Iteration from these values increases monotonically.
    """
    state_count, action_count = model.shape
    allowed = table.rewards > -np.inf
    steps = _compute_min_steps(to_csr_matrix(table, state_count), allowed, action_count)
    if np.isinf(steps).any():
        state = model.states[int(steps.argmax())]
        raise InputError(
            f"With gamma 1, an episode from state {state!r} never terminates. {_ERROR_HINT}"
        )
    # The shortest path may be very improbable, so minimize the expected time to termination.
    min_time_backup = BellmanBackup(
        table._replace(rewards=np.where(allowed, -1.0, -np.inf)), state_count, 1.0, True
    )
    policy = np.zeros(state_count, int)
    values = -steps
    chain = PolicyChain(table, state_count, 1.0, True, np.float64)
    for iteration in range(1, _MAX_ITERATIONS + 1):
        values = min_time_backup(values, policy, 0.0)[0]
        if iteration & (iteration - 1) == 0:  # At powers of two.
            chain.set_policy(policy)
            terminates = find_nonterminating_state(chain) is None
            if (
                terminates
                and (steps := bound_expected_steps(chain, -values)).max() < _MAX_EXPECTED_STEPS
            ):
                return policy, min(chain.rewards.min(), 0) * steps
    raise InputError(
        f"With gamma 1, episodes take over {_MAX_EXPECTED_STEPS:g} steps to end. {_ERROR_HINT}"
    )


def check_policy_terminates(model: FiniteModel, chain: PolicyChain) -> None:
    """Raise on a closed cycle. Actions change only for the better, so its reward is positive."""
    if (state := find_nonterminating_state(chain)) is not None:
        raise InputError(
            f"The values diverge: with gamma 1, a cycle from state {model.states[state]!r} has "
            f"positive reward. {_ERROR_HINT}"
        )


def find_nonterminating_state(chain: PolicyChain) -> int | None:
    matrix = chain.to_matrix()
    steps = _compute_min_steps(matrix, np.ones(matrix.shape[0], bool), 1)
    return int(steps.argmax()) if np.isinf(steps).any() else None


def bound_expected_steps(chain: PolicyChain, initial_steps: Array) -> Array:
    """Return an upper bound on the expected steps to termination: any t with t - P t >= 1."""
    steps = initial_steps
    if (steps - chain.propagate_values(steps)).min() < _MIN_STEP_DECREASE:
        with suppress(RuntimeError):  # The system is numerically singular.
            steps = chain.solve_exactly(np.ones(len(initial_steps)))
    min_decrease = (steps - chain.propagate_values(steps)).min()
    return (
        steps / min_decrease
        if min_decrease >= _MIN_STEP_DECREASE
        else np.full(len(initial_steps), np.inf)
    )


def _compute_min_steps(matrix: Any, allowed: Array, action_count: int) -> Array:
    """Return the minimum number of steps in which an episode can terminate from each state."""
    rows, next_states = matrix.nonzero()
    is_allowed = allowed[rows]
    state_count = matrix.shape[1]
    reverse_graph = sparse.csr_array(
        (
            np.ones(is_allowed.sum()),
            (next_states[is_allowed], (rows[is_allowed] // action_count).astype(next_states.dtype)),
        ),
        (state_count, state_count),
    )
    exit_states = np.unique(
        np.flatnonzero(allowed & (matrix.sum(axis=1) < 1 - _MIN_TERMINATION_PROBABILITY))
        // action_count
    )
    if not len(exit_states):
        return np.full(state_count, np.inf)
    return np.asarray(
        1 + dijkstra(reverse_graph, indices=exit_states, unweighted=True, min_only=True)
    )
