"""Converting an environment's actions to the raw actions that a clone learns. NumPy only."""

from typing import Any, NamedTuple

import numpy as np

from simyard.controllers.policies.distributions import (
    ActionDistribution,
    DiagonalGaussian,
    DiscretizedBox,
)
from simyard.sims.common.arrays import Array


class Examples(NamedTuple):
    """Labeled observations, one for each row."""

    observations: Any
    """A tree of arrays, from which `ObservationSpec.encode` reads."""
    labels: Array
    """Raw actions, [rows, action_dim]."""
    masks: Array | None
    """Padded action masks, [rows, action_dim, max count]."""
    episode_starts: Array | None = None
    """For a recurrent policy, whose rows must be in order: a mask of each episode's first row."""


def encode_actions(distribution: ActionDistribution, actions: Array) -> Array:
    """Invert `distribution.decode`. A Box action is first clipped, as environments do."""
    actions = actions.reshape(len(actions), -1)
    if isinstance(distribution, DiagonalGaussian):
        low, high, center, half_range = distribution.scaling
        offsets = actions.clip(low, high) - center
        return np.asarray(offsets / np.where(half_range > 0, half_range, 1), np.float32)
    if isinstance(distribution, DiscretizedBox):
        fractions = (encode_actions(distribution.base_distribution, actions) + 1) / 2
        return np.asarray(np.rint(fractions * (np.array(distribution.counts) - 1)), np.int32)
    return np.asarray(actions.astype(int) - distribution.starts, np.int32)


def check_actions(distribution: ActionDistribution, actions: Array) -> Array:
    """Return a mask of the rows that are finite and, for a discrete space, among its values."""
    actions = actions.reshape(len(actions), -1)
    is_valid = np.isfinite(actions)
    space = distribution.base_distribution
    if not isinstance(space, DiagonalGaussian):
        indices = actions.astype(float) - space.starts
        is_valid &= (indices >= 0) & (indices < space.counts) & (indices == np.rint(indices))
    return np.asarray(is_valid.all(axis=1))


def check_masks(labels: Array, masks: Array | None) -> Array:
    """Return a mask of the rows whose labels their padded `masks` allow."""
    if masks is None:
        return np.ones(len(labels), bool)
    return np.asarray(np.take_along_axis(masks, labels[..., None], axis=2).all(axis=(1, 2)))
