"""How a gripper holds and pushes an object of a given size."""

from typing import NamedTuple

import numpy as np

from simyard.sims.arm.gripper import Gripper
from simyard.sims.arm.manipulation.objects import ObjectShape
from simyard.sims.arm.robot import Robot
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError

# Fractions of the object's width
_OPEN_WIDTH = 2.0
_MIN_OPEN_WIDTH = 1.15
_MIN_CLEARANCE = 0.3
_PUSH_WIDTH = 0.4  # Two fingertips this far apart push more stably than one.
_TIP_DEPTH = 0.75  # Fraction of the height of the object's center
# The object's width, in gaps between the closed fingers. Some grippers do not close fully.
_MIN_CLOSED_GAPS = 1.05
_AMPLE_CLOSED_GAPS = 1.2


class GraspGeometry(NamedTuple):
    """Lengths are in meters, and openings in the gripper's coordinate from 0 to 1."""

    tool_pose: Array
    """[3, 4] at the zero pose: the point to bring to the object, with y closing and z approach."""
    tip_depth: float
    """How far the fingertips extend beyond the tool point."""
    grasp_height: float
    """The tool point's height above the object's center. It is 0 unless the palm is in the way."""
    clearance: float
    """The smaller gap between the object and an open finger."""
    open_position: float
    push_position: float
    push_offset: float
    """The midpoint of the fingers at `push_position`, along the tool's y axis."""
    push_radius: float
    """Half of the fingers' thickness along the tool's x axis."""


def fit_object_width(gripper: Gripper, width: float) -> float:
    """Return the width nearest to `width` that `gripper` grasps with ample clearance."""
    closed_gap = float(gripper.grasps.widths[0])
    return max(min(width, gripper.max_width / _OPEN_WIDTH), _AMPLE_CLOSED_GAPS * closed_gap)


def check_object_width(gripper: Gripper, width: float, spread: float) -> None:
    """Raise InputError unless `gripper` can grasp every width within `1 +- spread` of `width`."""
    closed_gap = gripper.grasps.widths[0]
    min_width = _MIN_CLOSED_GAPS * closed_gap / (1 - spread)
    max_width = gripper.max_width / _MIN_OPEN_WIDTH / (1 + spread)
    if min_width > max_width:
        raise InputError(
            f"The gripper's gap ranges only from {closed_gap:.3g} to {gripper.max_width:.3g} m, "
            f"which is too little to grasp an object with task.object_size_spread={spread:g}."
        )
    if width > max_width:
        raise InputError(
            f"The object is {(1 + spread) * width:.3g} m wide, and the gripper opens to "
            f"{gripper.max_width:.3g} m. Set task.object_size to at most {0.99 * max_width:.3g}."
        )
    if width < min_width:
        raise InputError(
            f"The object is {(1 - spread) * width:.3g} m wide, and the gripper closes only to "
            f"{closed_gap:.3g} m. Set task.object_size to at least {1.01 * min_width:.3g}."
        )


def derive_grasp(gripper: Gripper, shape: ObjectShape, max_scale: float) -> GraspGeometry:
    """Return the geometry for `shape`, which an episode may enlarge by up to `max_scale`."""
    # A pushed object may be wider than the opening.
    width = min(shape.width, gripper.max_width / _MIN_OPEN_WIDTH / max_scale)
    grasps = gripper.grasps
    open_width = min(_OPEN_WIDTH * max_scale * width, gripper.max_width)
    pose = gripper.get_grasp_pose(width)
    _, closing_axis, approach_axis, origin = pose.T

    def get_center_offset(gap: float) -> float:
        return float((gripper.get_grasp_pose(gap)[:, 3] - origin) @ closing_axis)

    # A single moving jaw opens to one side, so the fixed one must keep its distance.
    open_offset = get_center_offset(open_width)
    half_gap = (open_width - width) / 2
    clearance = max(half_gap - abs(open_offset), min(_MIN_CLEARANCE * width, half_gap))
    shift = np.sign(open_offset) * (clearance - half_gap + abs(open_offset))
    # A linkage's fingertips advance as it closes.
    tips = grasps.poses[..., 3] + grasps.poses[..., 2] * grasps.tip_depths[:, None]
    gaps = np.linspace(_PUSH_WIDTH * width, width, 5)
    reach = np.interp(gaps, grasps.widths, (tips - origin) @ approach_axis).max()
    finger_length = np.interp(width, grasps.widths, grasps.palm_depths + grasps.tip_depths)
    tip_depth = min(_TIP_DEPTH * shape.rest_height, finger_length / 2)
    top_height = max_scale * (shape.extents[2] - shape.rest_height)
    pose[:, 3] = origin + shift * closing_axis + (reach - tip_depth) * approach_axis
    pad_points = np.vstack([piece.points for piece in gripper.pieces if piece.side])
    return GraspGeometry(
        tool_pose=pose,
        tip_depth=float(tip_depth),
        grasp_height=float(max(top_height + tip_depth - 0.9 * finger_length, 0)),
        clearance=float(clearance),
        open_position=float(gripper.get_opening(open_width)),
        push_position=float(gripper.get_opening(_PUSH_WIDTH * width)),
        push_offset=float(get_center_offset(_PUSH_WIDTH * width) - shift),
        push_radius=float(np.ptp(pad_points @ pose[:, 0]) / 2),
    )


def derive_bare_tool(robot: Robot, shape: ObjectShape) -> GraspGeometry:
    """Return the geometry of an arm that pushes with its last link, along its last joint's axis."""
    chain = robot.chain
    shapes = robot.shapes
    last_body = chain.tool_frame - 1
    tool_point = chain.tool_pose[:, 3]
    axis = chain.axes[last_body]
    axis = axis * np.copysign(1, (tool_point - chain.pivots[max(last_body - 2, 0)]) @ axis)
    point_counts = np.diff(shapes.point_offsets)
    is_on_tool = np.repeat(shapes.body_indices == chain.tool_frame, point_counts)
    offsets = np.vstack([np.zeros(3), shapes.points[is_on_tool] - tool_point])
    paddings = np.append(0, np.repeat(shapes.paddings, point_counts)[is_on_tool])
    depths = offsets @ axis + paddings
    tip_depth = _TIP_DEPTH * shape.rest_height
    # It pushes along its narrowest direction, which keeps a wrist camera to the side.
    angles = np.radians(np.arange(0, 180, 5))
    directions = np.column_stack([np.cos(angles), np.sin(angles)]) @ np.linalg.svd([axis])[2][1:]
    is_near_tip = depths > depths.max() - shape.extents[2]
    radii = (np.abs(directions @ offsets.T) + paddings)[:, is_near_tip].max(axis=1)
    x_axis = directions[radii.argmin()]
    origin = tool_point + (depths.max() - tip_depth) * axis
    return GraspGeometry(
        tool_pose=np.column_stack([x_axis, np.cross(axis, x_axis), axis, origin]),
        tip_depth=tip_depth,
        grasp_height=0.0,
        clearance=shape.width / 2,
        open_position=0.0,
        push_position=0.0,
        push_offset=0.0,
        push_radius=float(radii.min()),
    )
