"""Finding the region of the table over which an arm can point its tool straight down."""

from itertools import product
from typing import NamedTuple

import numpy as np

from simyard.sims.arm.geometry.collision import is_in_collision
from simyard.sims.arm.kinematics import (
    compute_pose_errors,
    compute_tool_kinematics,
    solve_inverse_kinematics,
)
from simyard.sims.arm.robot import KinematicChain, Robot
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.scene.rotations import to_rotation_matrices

_SHRINK_FACTORS = (1, 1), (0.8, 1), (0.6, 1), (0.5, 0.8), (0.4, 0.6), (0.3, 0.4)  # Depth and width
_RADII = np.linspace(0.25, 0.75, 11)  # Fractions of the arm's reach
_QUARTER_TURNS = np.array([0, 1, -1, 2]) * np.pi / 2
_START_COUNT = 8
_ORIENTATION_WEIGHT = 0.3  # Fraction of the arm's reach, per radian
_TOLERANCE = 0.002  # Fraction of the arm's reach
# The greatest tilts from the vertical, in radians. Five joints cannot point down when high.
_TRAVEL_TILT = 0.25
_GOAL_TILT = 0.7
_CORNERS = np.array([*product((-1, 0, 1), repeat=2)])


class TableLayout(NamedTuple):
    center: Array
    """[3]: the center of the region, on the table's surface."""
    half_extents: Array
    """[2], along the world's x and y axes."""
    max_height: float
    """The height of the highest goal above the table."""
    home_angles: Array
    """The joint angles with the tool above the center, pointing down."""
    home_yaw: float
    """The direction of the tool's x axis at `home_angles`."""


class LayoutRequest(NamedTuple):
    """Lengths in meters. Heights are the tool's, above the table."""

    half_depth: float
    half_width: float
    margin: float
    """How far beyond the region the tool must reach."""
    min_height: float
    required_height: float
    preferred_height: float


def find_table_layout(
    robot: Robot, chain: KinematicChain, table_height: float, request: LayoutRequest
) -> TableLayout:
    """Return the largest region up to the requested size. `chain` ends at the grasp frame."""
    base = np.append(chain.pivots[0, :2], table_height)
    ready_pose = compute_tool_kinematics(chain, robot.workspace.home_position[None])[0][0]
    forward = ready_pose[:2, 3] - base[:2]
    headings = sorted(
        _QUARTER_TURNS,
        key=lambda turn: -round(forward @ (np.cos(turn), np.sin(turn)) / robot.reach, 1),
    )
    for direction in np.array([(np.cos(turn), np.sin(turn), 0) for turn in headings]).round():
        centers = base + robot.reach * _RADII[:, None] * direction
        homes = [(center, _find_home(robot, chain, center, request)) for center in centers]
        for depth_factor, width_factor in _SHRINK_FACTORS:
            half_extents = np.where(
                direction[:2], depth_factor * request.half_depth, width_factor * request.half_width
            )
            layouts = [
                TableLayout(center, half_extents, 0.0, *home) for center, home in homes if home
            ]
            heights = [_find_max_height(robot, chain, layout, request) for layout in layouts]
            if any(heights):
                best_indices = np.flatnonzero(np.array(heights) == max(heights))
                return layouts[int(best_indices[len(best_indices) // 2])]._replace(
                    max_height=max(heights)
                )
    raise InputError(
        f"{robot.name} cannot do this task: with its {len(robot.joints)} joints, it cannot point "
        f"its tool straight down over a region of the table, from {request.min_height:.3g} to "
        f"{request.required_height:.3g} m above it. Smaller or fewer objects need less."
    )


def _find_max_height(
    robot: Robot, chain: KinematicChain, layout: TableLayout, request: LayoutRequest
) -> float:
    """Return the height up to which the tool reaches the whole region, or 0 if that is too low."""

    def is_reachable(margin: float, height: float, max_tilt: float) -> bool:
        offsets = _CORNERS * (layout.half_extents + margin)
        points = layout.center + np.column_stack([offsets, np.full(len(offsets), height)])
        starts = np.tile(layout.home_angles, (len(points), 1))
        is_solved = np.zeros(len(points), bool)
        for tilt in np.unique([0, max_tilt / 2, max_tilt]):
            is_solved |= _solve_downward(robot, chain, points, layout.home_yaw, starts, tilt)[1]
            if is_solved.all():
                return True
        return False

    if not (
        is_reachable(0, request.min_height, 0.0)
        and is_reachable(request.margin, request.min_height, _TRAVEL_TILT)
        and is_reachable(0, request.required_height, _TRAVEL_TILT)
    ):
        return 0.0
    heights = np.linspace(request.preferred_height, request.required_height, 6).tolist()
    return float(next((h for h in heights if is_reachable(0, h, _GOAL_TILT)), heights[-1]))


def _find_home(
    robot: Robot, chain: KinematicChain, center: Array, request: LayoutRequest
) -> tuple[Array, float] | None:
    for height in (
        max(request.required_height, request.preferred_height / 2),
        request.required_height,
    ):
        if home := _choose_posture(robot, chain, center + np.array([0, 0, height])):
            return home
    return None


def _choose_posture(
    robot: Robot, chain: KinematicChain, point: Array
) -> tuple[Array, float] | None:
    """Return the angles and yaw at `point` that are far from the limits, with the elbow up."""
    workspace = robot.workspace
    fractions = np.random.default_rng(0).uniform(0.2, 0.8, (_START_COUNT, len(chain.low)))
    starts = workspace.low + fractions * (workspace.high - workspace.low)
    starts[0] = workspace.home_position
    starts = np.tile(starts, (len(_QUARTER_TURNS), 1))
    yaws = np.repeat(_QUARTER_TURNS, _START_COUNT)
    points = np.tile(point, (len(yaws), 1))
    angles, is_solved = _solve_downward(robot, chain, points, yaws, starts, 0.0)
    if not is_solved.any():
        return None
    offsets = (angles - (workspace.low + workspace.high) / 2) / (workspace.high - workspace.low)
    distances = np.abs(angles - workspace.home_position) / (workspace.high - workspace.low)
    # The last joint needs its range for turning the tool.
    costs = 4 * np.square(offsets).sum(axis=1) + distances[:, :-1].sum(axis=1) + abs(offsets[:, -1])
    costs += 5 * _compute_elbow_sag(chain, angles, point) / robot.reach
    best = int(np.where(is_solved, costs, np.inf).argmin())
    return angles[best], float(yaws[best])


def _compute_elbow_sag(chain: KinematicChain, angles: Array, point: Array) -> Array:
    """Return how far the joints are below `point`, on average."""
    heights = []
    for body, pivot in enumerate(chain.pivots[: chain.tool_frame]):
        partial_chain = chain._replace(
            tool_frame=body + 1, tool_pose=np.column_stack([np.eye(3), pivot])
        )
        heights.append(compute_tool_kinematics(partial_chain, angles)[0][:, 2, 3])
    return np.asarray(point[2] - np.mean(heights, axis=0))


def _solve_downward(
    robot: Robot,
    chain: KinematicChain,
    points: Array,
    yaws: Array | float,
    starts: Array,
    tilt: float,
) -> tuple[Array, Array]:
    """Return angles that point down at `points`, or `tilt` outwards, and which are valid."""
    goals = np.zeros((len(points), 3, 4))
    goals[:, 0, 0] = np.cos(yaws)
    goals[:, 1, 1] = -np.cos(yaws)
    goals[:, 1, 0] = goals[:, 0, 1] = np.sin(yaws)
    goals[:, 2, 2] = -1
    goals[..., 3] = points
    outward = (points - chain.pivots[0]) * (1, 1, 0)
    outward /= np.linalg.norm(outward, axis=1, keepdims=True) + 1e-9
    turns = np.sin(tilt / 2) * np.cross(outward, (0, 0, 1))
    quaternions = np.column_stack([np.full(len(points), np.cos(tilt / 2)), turns])
    goals[..., :3] = to_rotation_matrices(quaternions) @ goals[..., :3]
    weight = _ORIENTATION_WEIGHT * robot.reach
    angles = solve_inverse_kinematics(chain, goals, starts, robot.reach, weight)[0]
    errors = compute_pose_errors(goals, compute_tool_kinematics(chain, angles)[0])
    # Five joints can tilt only within the arm's plane, which may miss the tool by a little.
    tolerance = _TOLERANCE * robot.reach * (10 if tilt else 1)
    is_solved = np.linalg.norm(errors * np.repeat([1, weight], 3), axis=1) < tolerance
    # The robot's own shapes have its fingers at a fixed opening, so the floor is not checked.
    shapes = robot.shapes._replace(pairs=robot.shapes.pairs[robot.shapes.pairs[:, 1] >= 0])
    no_obstacles = np.zeros((len(angles), 0, 4))
    return angles, is_solved & ~is_in_collision(robot.chain, shapes, angles, no_obstacles)
