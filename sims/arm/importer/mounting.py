"""Mount a gripper's kinematic tree on the flange of an arm's."""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from simyard.sims.arm.importer.arm_joints import get_arm_joints, select_tool_link
from simyard.sims.arm.importer.shapes import load_vertices, transform_points
from simyard.sims.arm.importer.tool_frames import get_rigid_poses
from simyard.sims.arm.importer.tree import SCALAR_JOINT_KINDS, Joint, KinematicTree
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError

_PREFIX = "gripper/"
_MAX_ADAPTER_METERS = 0.03  # A base that is farther from its file's origin is placed in a scene.
_MIN_ROLL_COSINE = 0.7


def mount_gripper(
    arm: KinematicTree, gripper: KinematicTree, tool: str | None
) -> tuple[KinematicTree, str]:
    """Return the joined tree, and the child link of the arm's last joint.

    The flange is the link `tool` if the arm has it, and otherwise the arm's own tool frame.
    """
    flange, is_frame = select_tool_link(
        arm, tool if tool in arm.links else None, lambda name: load_vertices(arm.links[name]), None
    )
    arm_joints = get_arm_joints(arm, flange)
    wrist = arm_joints[-1].child
    if fingers := [joint.name for joint in arm.get_descendant_joints(wrist) if joint.is_movable]:
        raise InputError(
            f"it already has a gripper, with the joint {fingers[0]!r}. task.gripper is for an arm "
            "that has none."
        )
    base, base_pose = _find_gripper_base(gripper)
    joints = gripper.get_descendant_joints(base)
    links = [gripper.links[name] for name in (base, *(joint.child for joint in joints))]
    origin = _find_flange_pose(arm, arm_joints, flange, is_frame) @ base_pose
    tree = KinematicTree(
        [*arm.links.values(), *(replace(link, name=_PREFIX + link.name) for link in links)],
        [
            *arm.joints.values(),
            Joint(f"{_PREFIX}:mount", "fixed", flange, _PREFIX + base, origin),
            *map(_prefix_joint, joints),
        ],
        [*arm.notes, *gripper.notes, f"The gripper is mounted on {flange}."],
    )
    return tree, wrist


def _prefix_joint(joint: Joint) -> Joint:
    return replace(
        joint,
        name=_PREFIX + joint.name,
        parent=_PREFIX + joint.parent,
        child=_PREFIX + joint.child,
        mimicked_joint=joint.mimicked_joint and _PREFIX + joint.mimicked_joint,
    )


def _find_gripper_base(gripper: KinematicTree) -> tuple[str, Array]:
    """Return the gripper's base link, and a pose for it in which the fingers point along z."""
    joints = [x for x in gripper.joints.values() if x.is_movable and x.kind in SCALAR_JOINT_KINDS]
    if not joints:
        raise InputError("the file in task.gripper has no moving joint.")
    poses = gripper.compute_link_poses({})
    inner_joints = {x.name for joint in joints for x in gripper.get_joints_to(joint.parent)}
    paths = [
        [ancestor.parent for ancestor in gripper.get_joints_to(joint.child)]
        for joint in joints
        if joint.name not in inner_joints
    ]
    trunk = [name for name in paths[0] if all(name in path for path in paths)]
    # Links without geometry above the base only carry it around a scene.
    base = next((x for x in trunk if x != "world" and gripper.links[x].shapes), trunk[-1])
    pose = poses[base] if np.linalg.norm(poses[base][:3, 3]) < _MAX_ADAPTER_METERS else np.eye(4)
    to_mount = pose @ np.linalg.inv(poses[base])
    points = np.vstack(
        [
            transform_points(to_mount @ poses[name], vertices)
            for name in (joint.child for joint in gripper.get_descendant_joints(base))
            for vertices in (load_vertices(gripper.links[name]), np.zeros((1, 3)))
        ]
    )
    return base, _rotate_z_towards(points.min(axis=0) + points.max(axis=0)).T @ pose


def _find_flange_pose(
    arm: KinematicTree, arm_joints: list[Joint], flange: str, is_frame: bool
) -> Array:
    """Return a pose in the link `flange` that is on the flange's face, with z pointing outwards."""
    poses = arm.compute_link_poses({})
    to_flange = np.linalg.inv(poses[flange])
    wrist = arm_joints[-1].child
    vertices = np.vstack(
        [
            transform_points(to_flange @ poses[name], load_vertices(arm.links[name]))
            for name in get_rigid_poses(arm, wrist)
        ]
    )
    offsets = [-(to_flange @ poses[joint.child])[:3, 3] for joint in reversed(arm_joints)]
    outward = offsets[0]
    if not is_frame and len(vertices):
        outward = outward + (vertices.min(axis=0) + vertices.max(axis=0)) / 2
    axis = (to_flange @ poses[wrist])[:3, :3] @ arm_joints[-1].axis
    if abs(outward @ axis) >= _MIN_ROLL_COSINE * np.linalg.norm(outward) - 0.01:
        # A roll's link may extend backwards from its joint, so the previous joints give the sign.
        outward = axis * next((x for offset in offsets if abs(x := offset @ axis) > 0.01), 1)
    pose = _rotate_z_towards(outward)
    if not is_frame:
        pose[:3, 3] = pose[:3, 2] * (vertices @ pose[:3, 2]).max(initial=0)
    return pose


def _rotate_z_towards(direction: Array) -> Array:
    """Return the smallest rotation [4, 4] from z to the coordinate axis nearest `direction`."""
    axes = np.vstack([np.eye(3), -np.eye(3)])
    pose = np.eye(4)
    rotation = Rotation.align_vectors(axes[(axes @ direction).argmax()], axes[2])[0]
    pose[:3, :3] = rotation.as_matrix().round()
    return pose
