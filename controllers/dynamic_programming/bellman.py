"""The Bellman backup of a finite model: (T v)(s) = max over a of r(s, a) + gamma P(s, a) v."""

from typing import NamedTuple

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_inline, jit_kernel
from simyard.sims.mdp.finite import FiniteModel, map_chunks

_BLOCK_ROWS = 1024


class BellmanTable(NamedTuple):
    """A CSR matrix of continuation probabilities, with a reward for each row.

    The probabilities of a row sum to 1 minus its probability of termination.
    """

    row_offsets: Array
    next_states: Array
    probabilities: Array
    rewards: Array

    @classmethod
    def from_model(cls, model: FiniteModel, gamma: float) -> BellmanTable:
        table = model.table
        rewards = table.rewards.ravel()
        if model.reward_delay:
            rewards = rewards * max(gamma**model.reward_delay, np.finfo(float).tiny)
        return cls(table.row_offsets, table.next_states, model.continuation_probabilities, rewards)


class BackupResidual(NamedTuple):
    """The minimum and maximum of the Bellman residual T v - v."""

    low: float
    high: float
    policy_change_count: int = 0
    """The number of states whose action changed."""


@jit_inline
def compute_expected_value(table: BellmanTable, row: int, values: Array) -> float:
    total = 0.0
    for entry in range(table.row_offsets[row], table.row_offsets[np.uint64(row) + np.uint64(1)]):
        total += table.probabilities[entry] * values[table.next_states[entry]]
    return total


class BellmanBackup:
    """The Bellman backup with temporary action elimination (Hastings and van Nunen).

    A backup reduces an action's gap to the best action by at most gamma times the span of the
    value change. The action is skipped until the sum of these spans reaches its gap.
    """

    def __init__(
        self, table: BellmanTable, state_count: int, gamma: float, can_terminate: bool
    ) -> None:
        self._table = table
        self._gamma = gamma
        self._can_terminate = can_terminate
        self._elimination_thresholds = np.zeros(len(table.rewards))
        self._block_rows = max(_BLOCK_ROWS, len(table.rewards) // state_count)
        self._cumulative_span = 0.0
        self._previous_values: Array | None = None

    def __call__(self, values: Array, policy: Array, margin: float) -> tuple[Array, BackupResidual]:
        """Return T v, and update `policy` in place where an action is better by over `margin`."""
        if self._previous_values is not None:
            value_change = np.subtract(values, self._previous_values, out=self._previous_values)
            self._cumulative_span += (
                self._gamma
                * compute_span(value_change.min(), value_change.max(), self._can_terminate)
                + margin
            )
        self._previous_values = values.copy()
        new_values = np.empty_like(values)
        arguments = (
            self._table,
            self._gamma,
            values,
            new_values,
            policy,
            self._elimination_thresholds,
            self._cumulative_span,
            margin,
        )

        def backup_chunk(start: int, stop: int) -> tuple[float, float, int]:
            scratch = np.empty(self._block_rows), np.empty(self._block_rows, np.uint32)
            return _backup_states(*arguments, *scratch, start, stop)

        low, high, policy_change_count = zip(
            *map_chunks(backup_chunk, len(values), len(self._table.probabilities)), strict=True
        )
        return new_values, BackupResidual(min(low), max(high), sum(policy_change_count))


def compute_span(low: float, high: float, can_terminate: bool) -> float:
    """Return the span seminorm. Termination counts as one more state, of constant value."""
    return max(high, 0) - min(low, 0) if can_terminate else high - low


def compute_action_values(table: BellmanTable, gamma: float, values: Array) -> Array:
    """Return Q(s, a), [states, actions], with -inf for forbidden actions."""
    q_values = np.empty(len(table.rewards))
    _fill_action_values(table, gamma, values, q_values)
    return q_values.reshape(len(values), -1)


@jit_kernel
def _fill_action_values(table: BellmanTable, gamma: float, values: Array, out: Array) -> None:
    for row in range(len(out)):
        out[row] = table.rewards[row] + gamma * compute_expected_value(table, row, values)


@jit_kernel
def _backup_states(
    table: BellmanTable,
    gamma: float,
    values: Array,
    new_values: Array,
    policy: Array,
    elimination_thresholds: Array,
    cumulative_span: float,
    margin: float,
    q_values: Array,
    active_rows: Array,
    start: int,
    stop: int,
) -> tuple[float, float, int]:
    """Back up states in blocks, so that the loop over active rows has no branch to stall loads."""
    low = np.inf
    high = -np.inf
    policy_change_count = 0
    action_count = len(elimination_thresholds) // len(new_values)
    block_states = len(q_values) // action_count
    for block_start in range(start, stop, block_states):
        block_stop = min(block_start + block_states, stop)
        active_count = np.uint64(0)
        offset = np.uint64(block_start * action_count)
        for block_row in range(np.uint64((block_stop - block_start) * action_count)):
            q_values[block_row] = -np.inf
            active_rows[active_count] = block_row
            active_count += np.uint64(elimination_thresholds[offset + block_row] <= cumulative_span)
        for index in range(active_count):
            row = offset + active_rows[index]
            q_values[active_rows[index]] = table.rewards[row] + gamma * compute_expected_value(
                table, row, values
            )
        for state in range(block_start, block_stop):
            first_row = np.uint64((state - block_start) * action_count)
            best = -np.inf
            row_stop = first_row + np.uint64(action_count)
            for block_row in range(first_row, row_stop):
                best = q_values[block_row] if q_values[block_row] > best else best
            for block_row in range(first_row, row_stop):
                threshold = elimination_thresholds[offset + block_row]
                elimination_thresholds[offset + block_row] = (
                    threshold
                    if threshold > cumulative_span
                    else cumulative_span + (best - q_values[block_row])
                )
            if q_values[first_row + np.uint64(policy[state])] < best - margin:
                for block_row in range(first_row, row_stop):
                    policy[state] = (
                        block_row - first_row if q_values[block_row] == best else policy[state]
                    )
                policy_change_count += 1
            new_values[state] = best
            residual = best - values[state]
            low = residual if residual < low else low
            high = residual if residual > high else high
    return low, high, policy_change_count
