"""Measuring the size of a useful action where a Box's bounds do not indicate it. NumPy only.

The same seeded episodes are run with zero actions, and then with a random offset in one dimension.
An offset is held for a whole episode, so that its effect accumulates, and its magnitude doubles.
The expected improvement of a step's reward, E[max(r(a) - r(0), 0)], rises in proportion to the
magnitude until the actions reach the useful size, and then falls or saturates.
"""

import math
from contextlib import closing
from dataclasses import replace
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from simyard.controllers.policies.distributions import DiagonalGaussian
from simyard.controllers.policies.policy import PolicySpec
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import RunError
from simyard.sims.vector.env_batch import EnvBatch, EnvSource

_MAX_SCALE = 1e15
_Scale = Annotated[float, Field(gt=0, le=_MAX_SCALE)]
ActionScale = _Scale | tuple[_Scale, ...] | None
"""The type of `algo.action_scale`: one number, or one for each dimension."""

_EPISODE_COUNT = 32
_MIN_STEP_COUNT = 16
_MAX_STEP_COUNT = 256  # Divided among the groups of dimensions
_MAX_GROUP_COUNT = 16  # With more dimensions than this, neighbors share a scale.
_MAX_MAGNITUDE = 2.0**40
_MAX_FLAT_DOUBLINGS = 6
_MIN_STANDARD_ERRORS = 3


class _Rollout(NamedTuple):
    rewards: Array
    """[steps, environments]"""
    termination_count: int


def estimate_action_scale(
    source: EnvSource, policy_spec: PolicySpec, max_range_fraction: float = 1 / 8, margin: float = 1
) -> ActionScale:
    """Return a `DiagonalGaussian.scale`, or None if the default fits or no estimate exists.

    An estimate is multiplied by `margin`. Above `max_range_fraction` of the half range it is not
    used, since the whole range resolves it well enough.
    """
    box = policy_spec.actions.base_distribution
    if not isinstance(box, DiagonalGaussian):
        return None
    dims = np.flatnonzero(box.wide_dims & (max_range_fraction * box.half_ranges > 1))
    if not dims.size:
        return None
    groups = np.array_split(dims, min(dims.size, _MAX_GROUP_COUNT))
    estimates = np.full(box.action_dim, np.nan)
    with closing(EnvBatch(source, source.shard_size or _EPISODE_COUNT)) as envs:
        probe = _Probe(envs, box, max(_MAX_STEP_COUNT // len(groups), 2 * _MIN_STEP_COUNT))
        for group in groups:
            estimates[group] = _estimate_group_scale(probe, group, box.half_ranges[group].max())
    is_used = estimates <= max_range_fraction * box.half_ranges
    if not is_used.any():
        return None
    defaults = np.where(np.isinf(box.half_ranges), 1, box.half_ranges.clip(1, _MAX_SCALE))
    scales = np.where(is_used, margin * estimates, defaults)
    return float(scales[0]) if scales.size == 1 else tuple(scales.tolist())


class _Probe:
    """Rollouts of equal length, with the same seeds and the same offsets up to their magnitude."""

    def __init__(self, envs: EnvBatch, box: DiagonalGaussian, max_step_count: int) -> None:
        self._envs = envs
        self._box = replace(box, scale=1.0)
        offsets = np.linspace(0.5, 1.5, _EPISODE_COUNT // 2)
        offsets = np.tile(np.concatenate([offsets, -offsets])[:, None], box.action_dim)
        self._offsets = np.random.default_rng(0).permuted(offsets, axis=0)
        # A smaller batch runs its episodes in series.
        batch_count = math.ceil(_EPISODE_COUNT / envs.num_envs)
        self._min_step_count = _MIN_STEP_COUNT * batch_count
        self._max_step_count = max_step_count * batch_count
        self.baseline = self.run_rollout(np.zeros(0, int), 0)
        self._min_step_count = self._max_step_count = len(self.baseline.rewards)

    def run_rollout(self, dims: Array, magnitude: float) -> _Rollout:
        """`magnitude` applies to `dims`. The other wide dimensions are 0."""
        magnitudes = np.where(self._box.wide_dims, 0, 0.5)
        magnitudes[dims] = magnitude
        num_envs = self._envs.num_envs
        self._envs.reset(range(num_envs))
        episode_counts = np.zeros(num_envs, int)
        rewards = []
        termination_count = 0
        for step_count in range(1, self._max_step_count + 1):
            episode_indices = (num_envs * episode_counts + np.arange(num_envs)) % _EPISODE_COUNT
            actions = self._box.decode(magnitudes * self._offsets[episode_indices])
            transition = self._envs.step(actions)
            rewards.append(transition.reward.astype(float))
            termination_count += int(transition.terminated.sum())
            episode_counts += transition.terminated | transition.truncated
            is_complete = num_envs * episode_counts.min() >= _EPISODE_COUNT
            if is_complete and step_count >= self._min_step_count:
                break
        return _Rollout(np.array(rewards), termination_count)

    def get_improvements(self, rollout: _Rollout) -> Array:
        return np.ravel(np.maximum(rollout.rewards - self.baseline.rewards, 0))


def _estimate_group_scale(probe: _Probe, dims: Array, half_range: float) -> float:
    """Return NaN if the default fits or no estimate exists."""
    improvements, has_peak = _scan_magnitudes(probe, dims, half_range)
    means = improvements.mean(axis=1)
    if not means.any():
        return np.nan
    if has_peak:
        index = int(means.argmax())
        # An offset in every dimension has a cost, so with more the peak is at a smaller magnitude.
        scale = 1.25 * 2.0**index * math.sqrt(dims.size)
    else:  # The environment clips its actions, or its reward has no maximum.
        index = int(np.argmax(means >= 0.8 * means.max()))
        scale = 0.5 * 2.0**index
    gains = improvements[index] - improvements[0]
    if scale <= 1 or gains.mean() <= _MIN_STANDARD_ERRORS * gains.std() / np.sqrt(gains.size):
        return 1.0 if has_peak and np.isfinite(half_range) else np.nan
    return scale


def _scan_magnitudes(probe: _Probe, dims: Array, half_range: float) -> tuple[Array, bool]:
    """Return each step's improvement at magnitudes 1, 2, 4, ..., and whether they passed a peak."""
    first = probe.run_rollout(dims, 1)
    max_termination_count = 2 * first.termination_count + _EPISODE_COUNT // 2
    improvements = [probe.get_improvements(first)]
    best_mean = improvements[0].mean()
    flat_count = 0
    while (magnitude := 2.0 ** len(improvements)) <= min(half_range, _MAX_MAGNITUDE):
        try:
            rollout = probe.run_rollout(dims, magnitude)
        except RunError:  # The simulation diverges under such actions.
            return np.array(improvements), True
        improvement = probe.get_improvements(rollout)
        mean = improvement.mean()
        if mean < 0.5 * best_mean or rollout.termination_count > max_termination_count:
            return np.array(improvements), True
        improvements.append(improvement)
        flat_count = 0 if mean > 1.2 * best_mean else flat_count + 1
        best_mean = max(best_mean, mean)
        if flat_count >= _MAX_FLAT_DOUBLINGS and np.isinf(half_range):
            break
    return np.array(improvements), False
