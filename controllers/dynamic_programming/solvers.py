"""Value, Q, policy and modified policy iteration, as one loop with varying policy evaluation."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from simyard.controllers.dynamic_programming.bellman import (
    BellmanBackup,
    BellmanTable,
    compute_action_values,
    compute_span,
)
from simyard.controllers.dynamic_programming.policy_chain import PolicyChain
from simyard.controllers.dynamic_programming.settings import PolicyEvaluation
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.mdp.finite import FiniteModel

IterationCallback = Callable[[Array, Array], None]
_EPSILON = float(np.finfo(float).eps)
_SMALL_REWARD = 1e-2
_MAX_EVALUATIONS = 10_000  # After this, only backups run, since they converge from any values.


class Solution(NamedTuple):
    values: Array
    policy: Array
    error_bound: float
    """An upper bound on the absolute error of every value."""
    iterations: int


def solve_model(
    model: FiniteModel,
    gamma: float,
    evaluation: PolicyEvaluation = PolicyEvaluation.PARTIAL,
    tolerance: float = 1e-8,
    callback: IterationCallback | None = None,
) -> Solution:
    """Solve `model` to within `tolerance`. `callback` gets each iteration's values and policy.

    With d = T v - v, the optimal values lie between T v + gamma / (1 - gamma) min d and the same
    with max d (MacQueen 1966). With gamma 1, the policy's expected steps replace that factor.
    """
    bellman_table = BellmanTable.from_model(model, gamma)
    state_count = len(model.states)
    # An absolute tolerance would accept any policy where all rewards are below it.
    max_reward = np.abs(bellman_table.rewards).max(
        initial=0, where=np.isfinite(bellman_table.rewards)
    )
    if 0 < max_reward < _SMALL_REWARD:
        tolerance *= float(max_reward)
    can_terminate = len(model.table.terminations) > 0
    undiscounted = gamma == 1
    if undiscounted:
        from simyard.controllers.dynamic_programming.undiscounted import (
            bound_expected_steps,
            check_policy_terminates,
            find_proper_policy,
        )

        policy, values = find_proper_policy(model, bellman_table)
        horizon = 1.0
        steps = np.ones(state_count)
    else:
        policy, values = _get_initial_policy(bellman_table, state_count, gamma, can_terminate)
        horizon = gamma / (1 - gamma)
    backup = BellmanBackup(bellman_table, state_count, gamma, can_terminate)
    previous_span = np.inf
    use_float32 = evaluation is PolicyEvaluation.PARTIAL and not undiscounted
    if undiscounted or evaluation is not PolicyEvaluation.NONE:
        chain = PolicyChain(
            bellman_table,
            state_count,
            gamma,
            can_terminate,
            np.float32 if use_float32 else np.float64,
        )

    for iteration in count(1):
        if callback:
            callback(values, policy)
        rounding_error = 4 * _EPSILON * max(-values.min(), values.max())
        # The error of a linear solve must not make a zero-reward cycle appear better.
        margin = rounding_error * (1000 if undiscounted else 4)
        previous_values = values
        values, residual = backup(values, policy, margin)
        if not np.isfinite(span := compute_span(residual.low, residual.high, can_terminate)):
            raise InputError("The values overflow. Scale the rewards down.")
        error_radius = span if can_terminate else span / 2
        stalled = span <= margin or previous_span <= span <= 250 * margin
        converged = stalled or horizon * error_radius + (horizon + 1) * rounding_error <= tolerance
        previous_span = span
        evaluating = evaluation is not PolicyEvaluation.NONE and iteration < _MAX_EVALUATIONS
        if undiscounted and (converged or evaluating or iteration & (iteration - 1) == 0):
            chain.set_policy(policy)
            check_policy_terminates(model, chain)
            if converged:
                steps = bound_expected_steps(chain, steps)
                horizon = float(steps.max())
                converged = stalled or horizon * (error_radius + rounding_error) <= tolerance
        if converged:
            break
        if evaluating:
            chain.set_policy(policy)
            if evaluation is PolicyEvaluation.EXACT:
                values = previous_values + chain.solve_exactly(values - previous_values)
            else:
                rtol = _get_evaluation_rtol(
                    residual.policy_change_count / state_count, tolerance / (horizon + 1) / span
                )
                values = previous_values + chain.solve_approximately(
                    values - previous_values, rtol, from_below=undiscounted
                )

    if not can_terminate:
        values += horizon * (residual.low + residual.high) / 2
    if callback:
        callback(values, policy)
    return Solution(
        values + 0.0, policy, horizon * error_radius + (horizon + 1) * rounding_error, iteration
    )


def check_undiscounted_values_exist(model: FiniteModel) -> None:
    """Raise `InputError` if the undiscounted values do not exist, which a learner cannot detect."""
    solve_model(model, 1.0, tolerance=1.0)


def compute_q_table(model: FiniteModel, gamma: float, values: Array) -> Array:
    return compute_action_values(BellmanTable.from_model(model, gamma), gamma, values)


def make_policy_model(model: FiniteModel, action_probabilities: Array) -> FiniteModel:
    """Return the one-action model of the policy `action_probabilities`, [states, actions]."""
    table = model.table
    state_count, action_count = model.shape
    weights = action_probabilities.ravel().repeat(np.diff(table.row_offsets))
    is_retained = weights > 0
    row_offsets = np.concatenate([[0], is_retained.cumsum()])[table.row_offsets[::action_count]]
    rewards = (action_probabilities * np.where(action_probabilities > 0, table.rewards, 0)).sum(
        axis=1, keepdims=True
    )
    policy_table = table._replace(
        row_offsets=row_offsets.astype(np.uint32),
        next_states=table.next_states[is_retained],
        probabilities=(table.probabilities * weights)[is_retained],
        rewards=rewards.reshape(state_count, 1),
        outcome_rewards=table.outcome_rewards[:0],
        terminations=table.terminations[is_retained]
        if len(table.terminations)
        else table.terminations,
    )
    return replace(model, table=policy_table, actions=["of the policy"])


def _get_initial_policy(
    bellman_table: BellmanTable, state_count: int, gamma: float, can_terminate: bool
) -> tuple[Array, Array]:
    """Return the one-step greedy policy and a lower bound on its values, so that iterates rise."""
    rewards = bellman_table.rewards.reshape(state_count, -1)
    policy = rewards.argmax(axis=1)
    best = rewards.ravel()[policy + np.arange(0, rewards.size, rewards.shape[1])]
    with np.errstate(over="ignore"):
        return policy, best + gamma / (1 - gamma) * min(best.min(), 0 if can_terminate else np.inf)


def _get_evaluation_rtol(changed_fraction: float, sufficient_rtol: float) -> float:
    """Return the policy evaluation's tolerance, which tightens as fewer states change action."""
    return max(min(0.1, changed_fraction), sufficient_rtol / 2, 1e-4)
