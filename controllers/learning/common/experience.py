"""The transitions that actors record and learners train on."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from simyard.sims.common.arrays import Array, tree_map

FOLLOWING_STEP = -1
"""In `next_indices`: the next observation is the following step's observation."""


class Experience(NamedTuple):
    """Transitions, as arrays of [steps, num_envs, ...].

    The compact form, which has `next_indices`, stores each observation once.
    """

    observations: Any
    """A tree of arrays with the environment's structure and dtypes, without any action mask."""
    next_observations: Any
    """The observations that the actions led to, before any autoreset.

    In the compact form they are [rows, ...]: only those that are no following step's observation.
    """
    action: Array
    """The raw action, before `decode`."""
    reward: Array
    duration: Array
    terminated: Array
    truncated: Array
    valid: Array
    discontinuity: Array
    """True where a step does not continue from the previous one."""
    extras: dict[str, Array]
    """Further arrays that an algorithm's actor records for its learner."""
    next_indices: Array | None = None
    """Each step's row in `next_observations`, or `FOLLOWING_STEP`."""

    def to_dense(self) -> Experience:
        """Return the experience with `next_observations` of [steps, num_envs, ...]."""
        if self.next_indices is None:
            return self
        next_observations = self._gather_next_observations(self.get_flat_indices())
        return self._replace(next_observations=next_observations, next_indices=None)

    def to_compact(self) -> Experience:
        if self.next_indices is not None:
            return self
        is_stored = np.zeros(self.valid.shape, bool)
        is_stored[-1] = True

        def mark_differences(observations: Array, next_observations: Array) -> None:
            is_stored[:-1] |= find_differences(observations[1:], next_observations[:-1], 2)

        tree_map(mark_differences, self.observations, self.next_observations)
        rows = tree_map(itemgetter(is_stored), self.next_observations)
        return self._replace(next_observations=rows, next_indices=make_next_indices(is_stored))

    def get_flat_indices(self) -> Array:
        """Return [steps, num_envs]: each step's index in row-major order."""
        return np.arange(self.valid.size).reshape(self.valid.shape)

    def take_steps(self, flat_indices: Array) -> Experience:
        """Return the steps at `flat_indices` [steps, num_envs], in the compact form."""
        source = self.to_compact()
        assert source.next_indices is not None
        is_stored = source.next_indices.take(flat_indices) != FOLLOWING_STEP
        is_stored[:-1] |= flat_indices[1:] != flat_indices[:-1] + self.valid.shape[1]
        is_stored[-1] = True
        take = partial(take_flat, flat_indices=flat_indices)
        return Experience._make(tree_map(take, source._replace(next_observations=())))._replace(
            next_observations=source._gather_next_observations(flat_indices[is_stored]),
            next_indices=make_next_indices(is_stored),
        )

    def map_arrays(self, function: Callable[[Array], Array]) -> Experience:
        """Apply `function` to each array of the dense form."""
        return Experience(*tree_map(function, self.to_dense()[:-1]))

    def slice_steps(self, step_slice: slice) -> Experience:
        return self.take_steps(self.get_flat_indices()[step_slice])

    def mark_discontinuity(self) -> Experience:
        """Return a copy marked as the first from a new collector, or after lost fragments."""
        discontinuity = np.zeros_like(self.discontinuity)
        discontinuity[0] = True
        return self._replace(discontinuity=discontinuity)

    def _gather_next_observations(self, flat_indices: Array) -> Any:
        gather = partial(gather_next, next_indices=self.next_indices, flat_indices=flat_indices)
        return tree_map(gather, self.observations, self.next_observations)


def concatenate_experience(parts: Sequence[Experience], axis: int = 1) -> Experience:
    """Concatenate `parts`, which have the same form, by default along the environment axis."""
    if len(parts) == 1:
        return parts[0]

    def concatenate(trees: Sequence[Any], axis: int) -> Any:
        return tree_map(lambda *arrays: np.concatenate(arrays, axis), *trees)

    if parts[0].next_indices is None:
        return Experience(*concatenate([part[:-1] for part in parts], axis))
    shifted_parts = []
    row_count = 0
    for part in parts:
        assert part.next_indices is not None
        is_stored = part.next_indices != FOLLOWING_STEP
        next_indices = np.where(is_stored, part.next_indices + row_count, FOLLOWING_STEP)
        shifted_parts.append(part._replace(next_observations=(), next_indices=next_indices))
        row_count += int(is_stored.sum())
    rows = concatenate([part.next_observations for part in parts], 0)
    return Experience._make(concatenate(shifted_parts, axis))._replace(next_observations=rows)


def make_next_indices(is_stored: Array) -> Array:
    """Return the `next_indices` of rows that are in the row-major order of `is_stored`."""
    next_indices = np.full(is_stored.shape, FOLLOWING_STEP, np.int32)
    next_indices[is_stored] = np.arange(np.count_nonzero(is_stored))
    return next_indices


def find_differences(first: Array, second: Array, batch_ndim: int = 1) -> Array:
    """Return a mask, over the first `batch_ndim` axes, of the observations that differ."""
    return np.asarray((first != second).any(axis=tuple(range(batch_ndim, first.ndim))))


def take_flat(array: Array, flat_indices: Array) -> Array:
    """Index the first two axes of `array` in row-major order, wrapping around at the end."""
    rows = array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
    return rows.take(flat_indices, axis=0, mode="wrap")


def gather_next(observations: Array, rows: Array, next_indices: Any, flat_indices: Array) -> Array:
    """Return one leaf of the next observations at `flat_indices`, from the compact form."""
    result = take_flat(observations, flat_indices + observations.shape[1])
    result = result.astype(np.promote_types(result.dtype, rows.dtype), copy=False)
    row_indices = next_indices.take(flat_indices)
    is_stored = row_indices != FOLLOWING_STEP
    result[is_stored] = rows[row_indices[is_stored]]
    return result


def make_dummy_experience(observations: Any, action: Array, extras: dict[str, Array]) -> Experience:
    """Complete the given arrays with zeros, for ahead-of-time compilation."""
    scalars = np.zeros(action.shape[:2], np.float32)
    flags = np.zeros(action.shape[:2], bool)
    return Experience(
        observations=observations,
        next_observations=observations,
        action=action,
        reward=scalars,
        duration=scalars,
        terminated=flags,
        truncated=flags,
        valid=flags,
        discontinuity=flags,
        extras=extras,
    )
