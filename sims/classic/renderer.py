"""Video frames for the bandit and the regulation tasks."""

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.rendering.canvas import FRAME_WIDTH, Canvas
from simyard.sims.rendering.palette import CATEGORICAL_COLORS, GREEN, LIGHT_GRAY, TEXT_COLOR


def render_bandit(means: Array, selected_arm: int | None, caption: str) -> Array:
    """Render the arms' mean rewards as bars, highlighting the selected arm and the best one."""
    canvas = Canvas(300, caption)
    bar_spacing = (FRAME_WIDTH - 24) / len(means)
    scale = 135 / max(np.abs(means).max(), 1)
    for arm, mean in enumerate(means):
        color: tuple[int, ...] = GREEN if mean == means.max() else LIGHT_GRAY
        if arm == selected_arm:
            color = CATEGORICAL_COLORS[1]
        corner = np.array([12 + (arm + 0.1) * bar_spacing, 150])
        canvas.draw_rectangle(corner, corner + np.array([0.8 * bar_spacing, -scale * mean]), color)
    canvas.draw_line(np.array([[12, 150], [FRAME_WIDTH - 12, 150]]), TEXT_COLOR, 1)
    return canvas.to_array()


def render_links(angles: Array, caption: str) -> Array:
    """Render a planar chain of links, which points up when all joint `angles` are 0."""
    canvas = Canvas(360, caption)
    pivot = np.array([FRAME_WIDTH / 2, 180])
    total_length = 160
    link_angles = np.cumsum(angles)
    directions = np.stack([-np.sin(link_angles), -np.cos(link_angles)], axis=1)
    link_vectors = total_length / len(angles) * directions
    joint_positions = pivot + np.vstack([[0, 0], link_vectors.cumsum(axis=0)])
    canvas.draw_line(np.array([pivot, pivot - [0, total_length + 12]]), GREEN, 2)
    for index in range(len(angles)):
        canvas.draw_line(joint_positions[index : index + 2], CATEGORICAL_COLORS[index], 10)
    for position in joint_positions:
        canvas.draw_circle(position, 8, TEXT_COLOR)
    return canvas.to_array()
