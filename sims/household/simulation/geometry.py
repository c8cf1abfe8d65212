"""Robot and obstacle geometry, in SI units. The dimensions must match the two URDF files."""

from importlib import resources

import numpy as np
from scipy import ndimage

from simyard.sims.common.arrays import Array
from simyard.sims.household.floor_plan import CELL_SIZE, MOVE_OFFSETS, FloorPlan, grid_to_world
from simyard.sims.household.maps import DOOR, FURNITURE, WALL

ROBOT_URDF = str(resources.files("simyard.sims.household") / "robot.urdf")
SWITCH_URDF = str(resources.files("simyard.sims.household") / "switch.urdf")
WHEEL_RADIUS = 0.06
HALF_TRACK_WIDTH = 0.14
LINK_LENGTH = 0.22
SHOULDER_POSITION = np.array([-0.05, 0.55])
"""Forward of the axle, and above the floor."""
MAX_LINEAR_SPEED = 0.6
MAX_ANGULAR_SPEED = 3.0
MAX_JOINT_SPEED = 3.0
SWITCH_HEIGHT = 0.7
SWITCH_OFFSET = CELL_SIZE / 2 - 0.028
"""The distance from the center of a switch's cell to its hinge."""
ROCKER_LIMIT_ANGLE = 0.25
OBSTACLE_HEIGHTS = {WALL: 1.2, DOOR: 1.2, FURNITURE: 0.45}
_JAMB_THICKNESS = 0.03
_FURNITURE_INSET = 0.04

Obstacle = tuple[str, Array, Array]
"""A box's map symbol, and the center and half extents of its footprint."""


def solve_arm_ik(tip_positions: Array) -> Array:
    """Return the shoulder and elbow angles that reach `tip_positions` [n, 2].

    A position is measured forward of the axle and above the floor.
    """
    forward, up = (tip_positions - SHOULDER_POSITION).T
    half_elbow_angle = np.arccos(np.minimum(np.hypot(forward, up) / (2 * LINK_LENGTH), 1))
    return np.column_stack([np.arctan2(up, forward) - half_elbow_angle, 2 * half_elbow_angle])


STOWED_TIP_POSITION = np.array([0.08, SWITCH_HEIGHT])
STOWED_ARM_ANGLES = solve_arm_ik(STOWED_TIP_POSITION[None])[0]


def compute_switch_poses(floor_plan: FloorPlan) -> Array:
    """Return [switches, 3]: the x and y of each hinge, and the heading that faces it."""
    directions = grid_to_world(floor_plan.wall_directions) / CELL_SIZE
    positions = (
        grid_to_world(floor_plan.cell_coordinates[floor_plan.switch_cells])
        + SWITCH_OFFSET * directions
    )
    return np.column_stack([positions, np.arctan2(directions[:, 1], directions[:, 0])])


def compute_obstacles(floor_plan: FloorPlan) -> list[Obstacle]:
    """Return the walls, furniture and door jambs as boxes, with adjacent cells merged."""
    obstacles = []
    symbols = floor_plan.symbols
    is_relevant = ndimage.binary_dilation(floor_plan.cell_indices >= 0, np.ones((3, 3)))
    is_relevant[1:-1, 1:-1] = True
    for symbol, inset in ((WALL, 0), (FURNITURE, _FURNITURE_INSET)):
        unmerged = (symbols == symbol) & is_relevant
        for row, column in np.argwhere(unmerged):
            if unmerged[row, column]:
                width = np.append(unmerged[row, column:], False).argmin()
                height = np.append(
                    unmerged[row:, column : column + width].all(axis=1), False
                ).argmin()
                unmerged[row : row + height, column : column + width] = False
                size = np.array([height, width])
                center = grid_to_world(np.array([row, column]) + (size - 1) / 2)
                obstacles.append((symbol, center, CELL_SIZE * size[::-1] / 2 - inset))
    for door in np.argwhere(symbols == DOOR):
        for offset in MOVE_OFFSETS:
            if symbols[tuple(door + offset)] == WALL:
                center = grid_to_world(door + offset * (1 - _JAMB_THICKNESS / CELL_SIZE) / 2)
                obstacles.append(
                    (DOOR, center, np.where(offset[::-1], _JAMB_THICKNESS / 2, CELL_SIZE / 8))
                )
    return obstacles
