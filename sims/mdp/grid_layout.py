"""The 2D layout of a finite model's states, for rendering and value plots."""

from collections.abc import Mapping
from typing import NamedTuple

from simyard.sims.common.arrays import Array

CELL_MARKERS = {
    "S": ("start", (205, 222, 240)),
    "G": ("goal", (150, 215, 170)),
    "X": ("pit", (235, 150, 150)),
    "C": ("cliff", (235, 150, 150)),
}
"""The name and RGB color of each map symbol."""


class GridLayout(NamedTuple):
    cells: Array
    """The (x, y) cell of each state, [states, 2]. x increases to the right."""
    action_directions: Array
    """The (x, y) direction of each action, [actions, 2]. Zero for an action without one."""
    markers: Mapping[tuple[int, int], str]
    """Maps a cell, which need not be a state, to a key of `CELL_MARKERS`."""
    axis_labels: tuple[str, str] = ("column", "row")
    y_axis_up: bool = False
    """Whether y increases upwards instead of downwards."""
    move_action_count: int | None = None
    """Actions from this index on are throws, which are drawn differently from moves."""
    extra_heatmaps: Mapping[str, Array] = {}
    """Additional per-state values to plot, by title."""
