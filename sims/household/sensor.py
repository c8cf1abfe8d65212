"""The switch sensor's observation model, and the Bayes filter over its readings."""

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.household.floor_plan import CELL_SIZE, FloorPlan
from simyard.sims.household.maps import WALL
from simyard.sims.jit.kernels import jit_inline, jit_kernel

UNINFORMATIVE_ACCURACY = 0.5
MAX_READINGS = 4
_MAX_RELATIVE_DISTANCE = 3  # In multiples of `sensor_range`. The accuracy there is 50.1%.


def compute_sensor_accuracy(floor_plan: FloorPlan, sensor_range: float) -> Array:
    """Return [cells, switches]: the probability of a correct reading, or 0.5 for no reading.

    The nearest `MAX_READINGS` visible switches are read. Furniture does not occlude them.
    """
    switch_coordinates = floor_plan.cell_coordinates[floor_plan.switch_cells]
    relative_distances = (
        CELL_SIZE
        * np.linalg.norm(floor_plan.cell_coordinates[:, None] - switch_coordinates, axis=2)
        / sensor_range
    )
    visible = relative_distances <= _MAX_RELATIVE_DISTANCE
    _mask_occluded(
        floor_plan.symbols == WALL, floor_plan.cell_coordinates, switch_coordinates, visible
    )
    ranks = np.where(visible, relative_distances, np.inf).argsort(kind="stable").argsort()
    return np.where(
        visible & (ranks < MAX_READINGS),
        (1 + 2.0 ** -(relative_distances**2)) / 2,
        UNINFORMATIVE_ACCURACY,
    )


@jit_inline
def compute_posterior(belief: float, accuracy: float, reads_on: bool) -> tuple[float, float]:
    """Return P(on | reading) and P(reading), given the prior `belief`.

    The switches remain independent. A switch changes only while the robot is in its cell, where
    the accuracy is 1, so the filter needs no transition model.
    """
    likelihood_on = accuracy if reads_on else 1 - accuracy
    evidence = belief * likelihood_on + (1 - belief) * (1 - likelihood_on)
    return likelihood_on if accuracy == 1 else belief * likelihood_on / evidence, evidence


@jit_kernel
def _mask_occluded(
    walls: Array, cell_coordinates: Array, switch_coordinates: Array, visible: Array
) -> None:
    """Clear `visible` where a wall blocks the line between the cell centers.

    A line through a corner is blocked only if both sides of the corner are walls.
    """
    for cell in range(len(cell_coordinates)):
        for switch in range(len(switch_coordinates)):
            row, column = cell_coordinates[cell, 0], cell_coordinates[cell, 1]
            row_delta = switch_coordinates[switch, 0] - row
            column_delta = switch_coordinates[switch, 1] - column
            row_span = abs(row_delta)
            column_span = abs(column_delta)
            row_step, column_step = np.sign(row_delta), np.sign(column_delta)
            rows_crossed = columns_crossed = 0
            while visible[cell, switch] and rows_crossed + columns_crossed < row_span + column_span:
                error = (2 * rows_crossed + 1) * column_span - (2 * columns_crossed + 1) * row_span
                corner_blocked = (
                    error == 0
                    and walls[row + row_step, column]
                    and walls[row, column + column_step]
                )
                if error <= 0:
                    row += row_step
                    rows_crossed += 1
                if error >= 0:
                    column += column_step
                    columns_crossed += 1
                visible[cell, switch] = not (corner_blocked or walls[row, column])
