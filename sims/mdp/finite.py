"""A finite MDP as a sparse transition table, shared by its environment and the solvers."""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete

from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.common.keys import ACTION_MASK_KEY
from simyard.sims.jit.kernels import jit_inline
from simyard.sims.mdp.grid_layout import GridLayout

MAX_ENTRIES = 10**9
_ENTRIES_PER_THREAD = 250_000
_CPU_COUNT = os.cpu_count() or 1


class Termination(IntEnum):
    """Whether an outcome terminates the episode, and if so, whether as a success."""

    NONE = 0
    TERMINATED = 1
    SUCCESS = 2


class TransitionTable(NamedTuple):
    """Transitions in CSR form, with row `state * action_count + action`.

    The outcomes of a row are the entries `row_offsets[row]` up to `row_offsets[row + 1]`.
    """

    row_offsets: Array
    next_states: Array
    probabilities: Array
    rewards: Array
    """Expected rewards, [states, actions]. -inf marks a forbidden action."""
    outcome_rewards: Array
    """The reward of each outcome. Empty if it always equals the row's expected reward."""
    terminations: Array
    """The `Termination` of each outcome. Empty if no episode ever terminates."""


@jit_inline
def sample_transition(
    table: TransitionTable, state: int, action: int, uniform_sample: float
) -> tuple[int, float, int]:
    """Return the next state, reward and `Termination` for a `uniform_sample` in [0, 1)."""
    row = state * table.rewards.shape[1] + action
    entry = np.int64(table.row_offsets[row])
    last_entry = np.int64(table.row_offsets[row + 1]) - 1
    while entry < last_entry and uniform_sample >= table.probabilities[entry]:
        uniform_sample -= table.probabilities[entry]
        entry += 1
    reward = (
        table.outcome_rewards[entry] if len(table.outcome_rewards) else table.rewards[state, action]
    )
    termination = table.terminations[entry] if len(table.terminations) else 0
    return np.int64(table.next_states[entry]), reward, np.int64(termination)  # type: ignore[return-value]


@dataclass(frozen=True, eq=False, repr=False)
class FiniteModel:
    table: TransitionTable
    states: Sequence[Any]
    actions: Sequence[Any]
    """Labels, for results and messages. An environment takes an action's index."""
    gamma: float | None = None
    start_weights: Array | None = None
    """Initial-state weights, [states]. Default: uniform over the non-terminal states."""
    max_episode_steps: int = 1000
    """Steps after which an episode is truncated."""
    coordinates: Array | None = None
    """The integer observation of each state, [states, k]. Default: the state's index."""
    reward_delay: int = 0
    """A reward is discounted as if it came this many steps after its action."""
    reward_noise_std: float = 0.0
    """Standard deviation of the Gaussian noise on each reward."""
    exploration_weights: Array | None = None
    """Integer weights, [actions], in proportion to which a learner samples exploratory actions."""
    grid_layout: GridLayout | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.states), len(self.actions)

    @cached_property
    def action_mask(self) -> Array | None:
        """The allowed actions, [states, actions], or None if no action is ever forbidden."""
        mask = self.table.rewards > -np.inf
        return None if mask.all() else mask

    @cached_property
    def continuation_probabilities(self) -> Array:
        """The probability of each outcome, with 0 for those that terminate the episode."""
        probabilities = self.table.probabilities
        terminations = self.table.terminations
        return (
            probabilities * (terminations == Termination.NONE)
            if len(terminations)
            else probabilities
        )

    @cached_property
    def is_terminal(self) -> Array:
        """For each state, whether all its outcomes terminate the episode with zero reward."""
        table = self.table
        state_count, action_count = self.shape
        if not len(table.terminations):
            return np.zeros(state_count, bool)
        is_active = (self.continuation_probabilities > 0) | (
            table.outcome_rewards != 0 if len(table.outcome_rewards) else False
        )
        has_active_outcome = (
            np.diff(np.concatenate([[0], is_active.cumsum()])[table.row_offsets[::action_count]])
            > 0
        )
        return np.asarray(
            ~has_active_outcome & ((table.rewards == 0) | (table.rewards == -np.inf)).all(axis=1)
        )

    @cached_property
    def initial_distribution(self) -> Array:
        """The normalized `start_weights`, or their default."""
        weights = (
            (~self.is_terminal | self.is_terminal.all())
            if self.start_weights is None
            else self.start_weights
        )
        return np.asarray(weights / weights.sum())

    @cached_property
    def state_vectors(self) -> Array:
        """The observation of each state as a vector, [states, k]."""
        return (
            np.arange(len(self.states))[:, None] if self.coordinates is None else self.coordinates
        )

    @cached_property
    def observation_space(self) -> Discrete | MultiDiscrete:
        if self.coordinates is None:
            return Discrete(len(self.states))
        return MultiDiscrete(
            np.ptp(self.state_vectors, axis=0) + 1, start=self.state_vectors.min(axis=0)
        )

    def with_max_episode_steps(self, steps: int | None) -> FiniteModel:
        return replace(self, max_episode_steps=steps) if steps else self

    def get_observations(self, states: Array) -> Any:
        """Return the batched observations of `states`, as `FiniteWorld` emits them."""
        observations = states if self.coordinates is None else self.coordinates[states]
        if self.action_mask is None:
            return observations
        return {
            "observation": observations,
            ACTION_MASK_KEY: self.action_mask[states].astype(np.int8),
        }

    def get_state_indices(self, vectors: Array) -> Array:
        """Return the index of the state that each of `vectors` [n, k] is the observation of."""
        low, lookup = self._index_lookup
        return np.asarray(lookup[tuple((vectors.astype(int) - low).T)])

    def compute_digest(self) -> str:
        """Return a hash of the transitions. Runs store it, so the order below is fixed."""
        table = self.table
        digest = hashlib.sha256()
        for array in (
            table.row_offsets,
            table.next_states,
            table.probabilities,
            table.rewards,
            table.outcome_rewards,
            table.terminations,
            self.initial_distribution,
        ):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]

    def describe_row(self, row: int) -> str:
        state, action = divmod(row, len(self.actions))
        return f"state {self.states[state]!r}, action {self.actions[action]!r}"

    @cached_property
    def _index_lookup(self) -> tuple[Array, Array]:
        low = self.state_vectors.min(axis=0)
        lookup = np.zeros(np.ptp(self.state_vectors, axis=0) + 1, int)
        lookup[tuple((self.state_vectors - low).T)] = np.arange(len(self.states))
        return low, lookup


def check_model_size(entry_count: int) -> None:
    if entry_count > MAX_ENTRIES:
        raise InputError(f"The model has {entry_count:,} entries; the limit is {MAX_ENTRIES:,}.")


def map_chunks[T](function: Callable[[int, int], T], count: int, entry_count: int) -> list[T]:
    """Call `function(start, stop)` on chunks of `range(count)`, in threads for a large model."""
    thread_count = min(entry_count // _ENTRIES_PER_THREAD, _CPU_COUNT, count)
    if thread_count < 2:
        return [function(0, count)]
    first_chunk, *other_chunks = pairwise(
        count * chunk // thread_count for chunk in range(thread_count + 1)
    )
    futures = [_get_thread_pool(os.getpid()).submit(function, *chunk) for chunk in other_chunks]
    return [function(*first_chunk), *(future.result() for future in futures)]


@cache
def _get_thread_pool(pid: int) -> ThreadPoolExecutor:
    """Return the pool of process `pid`. A forked child inherits none of its parent's threads."""
    return ThreadPoolExecutor(_CPU_COUNT)
