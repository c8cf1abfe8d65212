"""Recognize a robot file's tool frames, and select the one that is the tool point."""

import re

import numpy as np

from simyard.sims.arm.importer.tree import KinematicTree
from simyard.sims.common.arrays import Array

# In order of preference among coincident frames. The first is a tool center point.
_TOOL_PATTERNS = (
    r"tcp|grasp|pinch|gripper_?frame|ee_gripper",
    r"end_?effector|(^|[^a-z])ee?f?($|[^a-z])",
    r"tool",
    r"^(?!.*(finger|jaw|thumb|claw)).*tip|flange|attachment",
)
_SENSOR_PATTERN = re.compile(
    r"camera|optical|realsense|kinect|lidar|sensor|(^|[^a-z])(cam|imu)($|[^a-z])", re.IGNORECASE
)
_COINCIDENT_METERS = 1e-3
_MIN_AXIAL_COSINE = 0.95


def get_tool_rank(link: str) -> int | None:
    """Return the index of the first tool pattern that the name `link` matches, if any."""
    for rank, pattern in enumerate(_TOOL_PATTERNS):
        if re.search(pattern, link, re.IGNORECASE):
            return None if rank and _SENSOR_PATTERN.search(link) else rank
    return None


def is_bare_frame(tree: KinematicTree, link: str) -> bool:
    return not (tree.links[link].visuals or tree.links[link].collisions)


def is_marker_frame(tree: KinematicTree, link: str) -> bool:
    """Return whether `link` is a bare leaf that may mark the tool point: not a sensor's frame."""
    is_leaf = not tree.child_joints[link]
    return is_leaf and is_bare_frame(tree, link) and not _SENSOR_PATTERN.search(link)


def get_rigid_poses(tree: KinematicTree, link: str) -> dict[str, Array]:
    """Return the pose in `link` of itself and of each descendant that is rigidly attached."""
    poses = {link: np.eye(4)}
    for joint in tree.get_descendant_joints(link):
        if joint.parent in poses and not joint.is_movable:
            poses[joint.child] = poses[joint.parent] @ joint.get_child_pose(joint.low)
    return poses


def select_tool_frame(tree: KinematicTree, last_link: str) -> str | None:
    """Return the outermost tool frame on the rigid body of `last_link`, if it has one."""
    positions = {link: pose[:3, 3] for link, pose in get_rigid_poses(tree, last_link).items()}
    distances = {link: float(np.linalg.norm(position)) for link, position in positions.items()}
    ranks = {link: rank for link in positions if (rank := get_tool_rank(link)) is not None}
    leaves = [link for link in positions if link != last_link and not tree.child_joints[link]]
    frames = [link for link in leaves if is_marker_frame(tree, link)]
    if not ranks:
        return frames[0] if len(frames) == 1 == len(leaves) else None

    def is_along(link: str, direction: Array) -> bool:
        min_projection = _MIN_AXIAL_COSINE * distances[link] * np.linalg.norm(direction)
        return bool(positions[link] @ direction > min_projection)

    def is_beyond(link: str, inner: str) -> bool:
        return distances[link] > distances[inner] + _COINCIDENT_METERS

    def is_side_frame(link: str) -> bool:
        """An outer frame must descend from a preferred inner one, or lie along the axis."""
        ancestors = {joint.parent for joint in tree.get_joints_to(link)}
        return not any(is_along(link, axis) for axis in joint_axes) and any(
            rank <= ranks[link]
            and is_beyond(link, inner)
            and inner not in ancestors
            and not is_along(link, positions[inner])
            for inner, rank in ranks.items()
        )

    joint_axes = [
        sign * joint.axis
        for joint in tree.get_joints_to(last_link)
        for sign in (1, -1)
        if joint.child == last_link
    ]
    candidates = [link for link in reversed(ranks) if not is_side_frame(link)]
    outermost = [link for link in candidates if not any(is_beyond(x, link) for x in candidates)]
    tool = min(outermost, key=ranks.__getitem__)

    # An end effector mounted on a flange frame may end in a frame of any name.
    def extends_tool(link: str) -> bool:
        is_mounted = any(joint.parent in ranks for joint in tree.get_joints_to(link))
        is_axial = not distances[tool] or is_along(link, positions[tool])
        return is_mounted and is_axial and is_beyond(link, tool)

    extensions = list(filter(extends_tool, frames))
    return extensions[0] if ranks[tool] and len(extensions) == 1 else tool
