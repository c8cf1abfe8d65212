"""Flat observations, in a type that compiled kernels accept."""

from typing import NamedTuple

from simyard.sims.common.arrays import Array


class ObservationBatch(NamedTuple):
    """Observations, one per row. `action_masks` has no columns if every action is allowed."""

    points: Array
    action_masks: Array
