"""Video frames of a finite model's grid."""

from collections.abc import Sequence

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.mdp.grid_layout import CELL_MARKERS, GridLayout
from simyard.sims.rendering.canvas import FRAME_WIDTH, Canvas
from simyard.sims.rendering.palette import (
    CATEGORICAL_COLORS,
    LIGHT_GRAY,
    RED,
    TEXT_COLOR,
)


def render_grid(
    layout: GridLayout, trajectory: Sequence[int], action: int | None, caption: str
) -> Array:
    """Render the states visited in `trajectory`. An `action` that is a throw is drawn as a ray."""
    cells = np.array([*layout.cells, *layout.markers])
    low = cells.min(axis=0)
    grid_size = np.ptp(cells, axis=0) + 1
    cell_size = min((FRAME_WIDTH - 24) / grid_size.max(), 80)
    height = cell_size * grid_size[1] + 24
    canvas = Canvas(height, caption)
    axis_signs = np.array([1, -1 if layout.y_axis_up else 1])
    frame_center = np.array([FRAME_WIDTH, height]) / 2
    centers = frame_center + (cells - low - (grid_size - 1) / 2) * cell_size * axis_signs
    half_extent = grid_size * cell_size / 2
    canvas.draw_rectangle(frame_center - half_extent, frame_center + half_extent, TEXT_COLOR)
    colors = [(255, 255, 255)] * len(layout.cells)
    colors += [CELL_MARKERS[symbol][1] for symbol in layout.markers.values()]
    for center, color in zip(centers, colors, strict=True):
        canvas.draw_rectangle(center - cell_size / 2, center + cell_size / 2, LIGHT_GRAY)
        canvas.draw_rectangle(center - 0.47 * cell_size, center + 0.47 * cell_size, color)
    position = centers[trajectory[-1]]
    canvas.draw_line(centers[list(trajectory)], CATEGORICAL_COLORS[0], max(cell_size / 12, 1))
    if (
        action is not None
        and layout.move_action_count is not None
        and action >= layout.move_action_count
    ):
        ray_end = position + 3 * cell_size * axis_signs * layout.action_directions[action]
        canvas.draw_line(np.array([position, ray_end]), RED, 3)
    canvas.draw_circle(position, max(0.28 * cell_size, 3), CATEGORICAL_COLORS[1])
    return canvas.to_array()
