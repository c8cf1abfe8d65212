"""Snapshots of a solver's values and policy, for an animation of its iterations."""

from collections.abc import Callable
from typing import NamedTuple

from simyard.sims.common.arrays import Array

_SPACING_SCALE = 30


class Snapshot(NamedTuple):
    values: Array
    policy: Array
    """The action index for each state."""
    label: str


class SnapshotRecorder:
    """Records snapshots at growing intervals, since values change most in early iterations."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.iteration_count = 0
        self._snapshots: list[Snapshot] = []
        self._next_iteration = 0.0

    def maybe_record(self, make_snapshot: Callable[[], Snapshot]) -> None:
        if self.enabled and self.iteration_count >= self._next_iteration:
            self._snapshots.append(make_snapshot())
            self._next_iteration = self.iteration_count * (
                1 + len(self._snapshots) / _SPACING_SCALE / 5
            )
        self.iteration_count += 1

    def get_snapshots(self, final_snapshot: Snapshot) -> list[Snapshot]:
        return [*self._snapshots[:-1], final_snapshot]
