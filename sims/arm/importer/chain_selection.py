"""Find where a robot file's arm ends and its gripper begins, from its structure and tool frames."""

import re
from collections.abc import Callable
from itertools import combinations

import numpy as np

from simyard.sims.arm.importer.tool_frames import (
    get_rigid_poses,
    get_tool_rank,
    is_bare_frame,
    is_marker_frame,
)
from simyard.sims.arm.importer.tree import Joint, KinematicTree
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError

type VertexLoader = Callable[[str], Array]
"""From a link's name to points [n, 3] that bound its geometry in its frame. n may be 0."""

_MAX_FINGER_LENGTH = 0.4  # Fraction of the arm's length
_MIN_ARM_JOINT_COUNT = 2
_MIN_JOINTS_BEFORE_HAND = 4  # A shorter chain that branches is a torso, not an arm.
FINGER_LINK = re.compile(r"^(?!.*(fixed|static)).*(finger|jaw|knuckle|claw|thumb)", re.IGNORECASE)
# The priority of a tool frame. Lower is stronger.
_CENTER_POINT, _OTHER_FRAME, _NO_FRAME = range(3)


class ChainSelector:
    """Traverses the tree one rigid body at a time. A branch is a moving joint and its subtree."""

    def __init__(self, tree: KinematicTree, load_vertices: VertexLoader) -> None:
        self._tree = tree
        self._load_vertices = load_vertices
        self._depths: dict[str, int] = {}  # Independent joints in series, from each joint outwards
        self._priorities: dict[str, int] = {}  # Of the strongest tool frame beyond each joint
        for joint in reversed(tree.joints.values()):
            children = [child.name for child in tree.child_joints[joint.child]]
            depth = max((self._depths[name] for name in children), default=0)
            self._depths[joint.name] = (
                depth + 1 if joint.is_movable and not joint.mimicked_joint else depth
            )
            priorities = [self._priorities[name] for name in children]
            self._priorities[joint.name] = min([_get_priority(joint.child), *priorities])

    def find_last_link(self) -> str:
        """Return the child link of the arm's last joint."""
        link = self._tree.root
        trunk: list[Joint] = []
        while True:
            poses = get_rigid_poses(self._tree, link)
            branches = [
                joint
                for name in poses
                for joint in self._tree.child_joints[name]
                if joint.is_movable
            ]
            if len(trunk) >= _MIN_ARM_JOINT_COUNT:
                if fingers := self._find_opposed_fingers(branches, poses):
                    # A drive joint in series with the fingers belongs to the gripper too.
                    is_drive = all(joint.mimicked_joint == trunk[-1].name for joint in fingers)
                    return trunk[-2].child if is_drive and len(trunk) > 2 else link
                if branches and self._ends_at_tool_frame(branches, poses):
                    return link
            if not branches or (joint := self._select_branch(branches, trunk, poses)) is None:
                return link
            trunk.append(joint)
            link = joint.child

    def _find_opposed_fingers(self, branches: list[Joint], poses: dict[str, Array]) -> list[Joint]:
        """Return two branches that one actuator moves as mirror images, if nothing is deeper."""
        if any(self._depths[joint.name] > 2 for joint in branches):
            return []
        for first, second in combinations(branches, 2):
            if (first.mimicked_joint or first.name) == (second.mimicked_joint or second.name):
                first_axis, second_axis = (
                    (poses[joint.parent] @ joint.origin)[:3, :3]
                    @ joint.axis
                    * joint.mimic_multiplier
                    for joint in (first, second)
                )
                others = [joint for joint in branches if joint is not first and joint is not second]
                is_mirrored = np.allclose(first_axis, -second_axis, atol=0.1)
                has_similar_length = np.isclose(
                    self._get_length(first), self._get_length(second), rtol=0.3
                )
                has_tool = any(self._priorities[joint.name] < _NO_FRAME for joint in others)
                if is_mirrored and has_similar_length and not has_tool:
                    return [first, second]
        return []

    def _ends_at_tool_frame(self, branches: list[Joint], poses: dict[str, Array]) -> bool:
        """Return whether this body has a stronger tool frame than any beyond it."""
        first_link, *frames = poses
        if is_bare_frame(self._tree, first_link):
            frames.append(first_link)
        priority = min(map(_get_priority, frames), default=_NO_FRAME)
        if priority >= min(self._priorities[joint.name] for joint in branches):
            return False
        # A frame such as `wrist_flange` may also lie between two wrist joints.
        return priority == _CENTER_POINT or (
            all(self._depths[joint.name] <= 1 for joint in branches)
            and (len(branches) > 1 or not self._is_axial(branches[0]))
        )

    def _select_branch(
        self, branches: list[Joint], trunk: list[Joint], poses: dict[str, Array]
    ) -> Joint | None:
        """Return the branch that continues the arm, or None if all belong to a gripper."""
        depths = {joint.name: self._depths[joint.name] for joint in branches}
        priorities = {joint.name: self._priorities[joint.name] for joint in branches}
        deepest, *others = sorted(branches, key=lambda joint: -depths[joint.name])
        depth = depths[deepest.name]
        if not others:
            is_jaw = (
                len(trunk) >= _MIN_ARM_JOINT_COUNT
                and priorities[deepest.name] == _NO_FRAME
                and self._is_jaw(deepest, trunk, poses)
            )
            return None if is_jaw else deepest

        strongest, runner_up, *_ = sorted(branches, key=lambda joint: priorities[joint.name])
        priority = priorities[strongest.name]
        if priority < priorities[runner_up.name] and (
            priority == _CENTER_POINT or depths[strongest.name] == depth
        ):
            return strongest
        # Passive links of a linkage: those driven from the trunk, or beside a whole wrist.
        trunk_names = {joint.name for joint in trunk}
        if depth and all(
            not depths[joint.name] and (depth > 1 or joint.mimicked_joint in trunk_names)
            for joint in others
        ):
            return self._select_branch([deepest], trunk, poses)
        if len(trunk) >= _MIN_ARM_JOINT_COUNT and all(map(self._is_short, branches)):
            return None
        if depth > 2 * depths[others[0].name]:
            return deepest
        if not depth or len(trunk) >= max(_MIN_JOINTS_BEFORE_HAND, depth + 1):
            return None
        leaf_links = ", ".join(repr(self._find_limb_end(joint)) for joint in branches)
        raise InputError(
            f"it is not one arm: at link {deepest.parent!r} it branches into limbs that end in "
            f"{leaf_links}. To use one of them, name its last link in task.tool."
        )

    def _find_limb_end(self, joint: Joint) -> str:
        """Return the outermost link beyond `joint` that is not on a finger."""
        links = [joint.child]
        for link in links:
            children = (child.child for child in self._tree.child_joints[link])
            links += [child for child in children if not FINGER_LINK.search(child)]
        return links[-1]

    def _is_jaw(self, joint: Joint, trunk: list[Joint], poses: dict[str, Array]) -> bool:
        """Return whether `joint` closes a single finger against a fixed one."""
        has_finger_prefix = FINGER_LINK.search(trunk[0].child)  # As in every link of a "clawbot"
        is_named_finger = FINGER_LINK.search(joint.child) and not has_finger_prefix
        if self._is_axial(joint):  # A wrist roll, unless it is a finger that slides.
            return bool(is_named_finger) and joint.kind == "prismatic"
        if is_named_finger:
            return True
        if self._depths[joint.name] > 1 or not self._is_short(joint):
            return False
        finger = self._load_body_vertices(get_rigid_poses(self._tree, joint.child))
        if not len(finger):
            return False
        # In the joint's frame: the finger is slender, and its parent extends as far beside it,
        # or marks the point at which it grasps.
        pose = poses[joint.parent] @ joint.origin
        parent = (self._load_body_vertices(poses) - pose[:3, 3]) @ pose[:3, :3]
        center = (finger.min(axis=0) + finger.max(axis=0)) / 2
        axis = int(np.abs(center).argmax())
        sign = np.sign(center[axis])
        length = (sign * finger[:, axis]).max()
        thickness = np.delete(np.ptp(finger, axis=0), axis).min()
        parent_length = (sign * parent[:, axis]).max(initial=0)
        has_grasp_frame = any(
            sign * (frame[:3, 3] - pose[:3, 3]) @ pose[:3, axis] > 0.5 * length
            for link, frame in poses.items()
            if is_marker_frame(self._tree, link)
        )
        has_fixed_jaw = parent_length > 0.8 * length
        is_named_gripper = "gripper" in joint.child.lower()  # Only a tie-break
        return has_grasp_frame or bool(
            length > 1.5 * thickness and (has_fixed_jaw or is_named_gripper)
        )

    def _is_axial(self, joint: Joint) -> bool:
        """Return whether the joint's axis points along its limb, as a wrist roll's does."""
        vertices = self._load_vertices(joint.child)
        center = np.zeros(3)
        if len(vertices):
            center = (vertices.min(axis=0) + vertices.max(axis=0)) / 2
        if np.linalg.norm(center) < 1e-3:
            center = joint.origin[:3, 3] @ joint.origin[:3, :3]
        return bool(abs(center @ joint.axis) >= 0.9 * np.linalg.norm(center))

    def _is_short(self, joint: Joint) -> bool:
        arm_length = sum(map(_get_offset, self._tree.get_joints_to(joint.child)))
        return self._get_length(joint) < _MAX_FINGER_LENGTH * arm_length

    def _get_length(self, joint: Joint) -> float:
        """Return the distance in m from `joint` to the tip of its subtree, along the links."""
        offsets = {joint.child: 0.0}
        for descendant in self._tree.get_descendant_joints(joint.child):
            offsets[descendant.child] = offsets[descendant.parent] + _get_offset(descendant)
        return max(
            offset + float(np.linalg.norm(self._load_vertices(link), axis=1).max(initial=0))
            for link, offset in offsets.items()
        )

    def _load_body_vertices(self, poses: dict[str, Array]) -> Array:
        return np.vstack(
            [
                self._load_vertices(link) @ pose[:3, :3].T + pose[:3, 3]
                for link, pose in poses.items()
            ]
        )


def _get_priority(link: str) -> int:
    rank = get_tool_rank(link)
    return _NO_FRAME if rank is None else min(rank, _OTHER_FRAME)


def _get_offset(joint: Joint) -> float:
    return float(np.linalg.norm(joint.origin[:3, 3]))
