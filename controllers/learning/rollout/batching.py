"""Assembling rollout fragments into training batches, synchronously or asynchronously."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from simyard.controllers.learning.common.experience import Experience, concatenate_experience
from simyard.controllers.learning.rollout.collector import Fragment
from simyard.sims.common.arrays import Array


class TrainBatch(NamedTuple):
    experience: Experience
    returns: Array
    """The returns of the episodes that ended."""
    successes: Array
    """The success of the same episodes; NaN where none was reported."""
    timings: dict[str, float]


def concatenate_fragments(fragments: Sequence[Fragment], policy_lag: int) -> TrainBatch:
    """Concatenate one fragment from each collector along the environment axis."""
    returns = np.concatenate([fragment.returns for fragment in fragments], axis=1)
    successes = np.concatenate([fragment.successes for fragment in fragments], axis=1)
    ended = ~np.isnan(returns)
    experience = concatenate_experience([fragment.experience for fragment in fragments])
    timings = _average_timings([fragment.timings for fragment in fragments]) | {"lag": policy_lag}
    return TrainBatch(experience, returns[ended], successes[ended], timings)


class FragmentQueue:
    """Packs fragments of any size end to end into training batches of a fixed shape.

    Each environment's last step is marked truncated, so that its value bootstraps and no trace
    continues into the unrelated sequence that follows it.
    """

    def __init__(self, rollout_length: int, num_envs: int, max_lag: int) -> None:
        self._rollout_length = rollout_length
        self._num_envs = num_envs
        self._max_lag = max_lag
        self.version = 0
        """The number of batches popped so far."""
        self._pending: deque[tuple[int, Experience]] = deque()
        self._episode_metrics: list[Array] = []
        self._timings: list[dict[str, float]] = []
        self._dropped_count = 0

    @property
    def has_batch(self) -> bool:
        return (
            sum(len(experience.valid) for _, experience in self._pending)
            >= self._rollout_length * self._num_envs
        )

    def add_fragment(self, fragment: Fragment, version: int) -> None:
        """`version` is the queue's version when the fragment's weights were sent."""
        experience = fragment.experience
        ended = ~np.isnan(fragment.returns)
        self._episode_metrics.append(np.array([fragment.returns[ended], fragment.successes[ended]]))
        self._timings.append(fragment.timings)
        truncated = experience.truncated.copy()
        truncated[-1] = True
        experience = experience._replace(truncated=truncated)
        flat = experience.take_steps(experience.get_flat_indices().T.reshape(-1, 1))
        self._pending.append((version, flat))
        self._drop_stale()

    def pop_batch(self) -> TrainBatch:
        """Remove and return the next training batch. Requires `has_batch`."""
        parts = []
        lags = []
        remaining_count = self._rollout_length * self._num_envs
        while remaining_count:
            version, flat = self._pending.popleft()
            if len(flat.valid) > remaining_count:
                self._pending.appendleft((version, flat.slice_steps(slice(remaining_count, None))))
                flat = flat.slice_steps(slice(remaining_count))
            parts.append(flat)
            lags.append(self.version - version)
            remaining_count -= len(parts[-1].valid)
        flat = concatenate_experience(parts, axis=0)
        experience = flat.take_steps(flat.get_flat_indices().reshape(self._num_envs, -1).T)
        policy_lag = float(np.average(lags, weights=[len(part.valid) for part in parts]))
        timings = _average_timings(self._timings) | {
            "lag": policy_lag,
            "dropped": self._dropped_count,
        }
        returns, successes = np.concatenate([np.empty((2, 0)), *self._episode_metrics], axis=1)
        self._episode_metrics = []
        self._timings = []
        self._dropped_count = 0
        self.version += 1
        self._drop_stale()
        return TrainBatch(experience, returns, successes, timings)

    def _drop_stale(self) -> None:
        min_version = self.version - self._max_lag
        self._dropped_count += sum(
            len(experience.valid) for version, experience in self._pending if version < min_version
        )
        self._pending = deque(entry for entry in self._pending if entry[0] >= min_version)


def average_metrics(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    """Return each key's mean over the rows that contain it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: fmean(row[name] for row in rows if name in row) for name in names}


def _average_timings(timings: Sequence[dict[str, float]]) -> dict[str, float]:
    if not timings:
        return {}
    max_seconds = max(timing["simulate_seconds"] + timing["act_seconds"] for timing in timings)
    return average_metrics(timings) | {"slowest_seconds": max_seconds}
