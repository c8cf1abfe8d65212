"""Adaptive features: splitting tree cells and relocating prototypes."""

import numpy as np

from simyard.controllers.linear.encoder import FeatureEncoder
from simyard.sims.common.arrays import Array

_SPLIT_FRACTION = 0.15
_MIN_SPLITS = 8
_MAX_MOVED_FRACTION = 0.05
_IDLE_USAGE_FRACTION = 0.1


def split_cells(encoder: FeatureEncoder, priorities: Array) -> tuple[Array, Array]:
    """Bisect the highest-priority cells along their longest sides, in place.

    Return the feature indices of the split cells and of their new halves.
    """
    split_axes = encoder.strides
    links = encoder.links
    boxes = encoder.anchors
    dimension = len(encoder.low)
    cell_count = 1 + int((split_axes >= 0).sum())
    leaves = np.flatnonzero(split_axes[: 2 * cell_count - 1] < 0)
    side_lengths = boxes[leaves, dimension:] - boxes[leaves, :dimension]
    # A side that covers a single integer cannot be split.
    side_lengths *= (encoder.counts == 0) | (side_lengths * encoder.counts > 1)
    # Weight by size, so that one frequently visited region does not take every split.
    priorities = priorities[links[leaves]] * side_lengths.max(axis=1) ** 2
    split_count = min(
        max(round(_SPLIT_FRACTION * cell_count), _MIN_SPLITS),
        encoder.feature_count - cell_count,
        (priorities > 0).sum(),
    )
    selected = np.argsort(-priorities, kind="stable")[:split_count]
    parents = leaves[selected]
    axis = side_lengths[selected].argmax(axis=1)
    lower_children = 2 * (cell_count + np.arange(split_count)) - 1
    parent_features = links[parents]
    new_features = cell_count + np.arange(split_count)
    boxes[lower_children] = boxes[lower_children + 1] = boxes[parents]
    midpoints = (boxes[parents, axis] + boxes[parents, dimension + axis]) / 2
    boxes[lower_children, dimension + axis] = boxes[lower_children + 1, axis] = midpoints
    links[lower_children] = parent_features
    links[lower_children + 1] = new_features
    links[parents] = lower_children
    split_axes[parents] = axis
    return parent_features, new_features


def move_prototypes(
    encoder: FeatureEncoder, usage: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Move rarely used prototypes near often used ones. Return the source and moved indices."""
    idle = np.argsort(usage, kind="stable")[: round(_MAX_MOVED_FRACTION * encoder.feature_count)]
    idle = idle[usage[idle] < _IDLE_USAGE_FRACTION * usage.mean()]
    sources = (
        rng.choice(encoder.feature_count, len(idle), p=usage / usage.sum()) if len(idle) else idle
    )
    spacing = encoder.feature_count ** (-1 / len(encoder.low))
    offsets = rng.normal(0, spacing, (len(encoder.low), len(idle)))
    encoder.anchors[:, idle] = (encoder.anchors[:, sources] + offsets).clip(0, 1)
    return sources, idle
