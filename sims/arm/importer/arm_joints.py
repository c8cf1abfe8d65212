"""Select the joints that form the arm, and the link that is its end effector (tool)."""

import numpy as np

from simyard.sims.arm.importer.chain_selection import ChainSelector, VertexLoader
from simyard.sims.arm.importer.tool_frames import select_tool_frame
from simyard.sims.arm.importer.tree import SCALAR_JOINT_KINDS, Joint, KinematicTree
from simyard.sims.common.errors import InputError, make_unknown_name_error

_MAX_JOINT_COUNT = 32


def select_tool_link(
    tree: KinematicTree, requested_link: str | None, load_vertices: VertexLoader, wrist: str | None
) -> tuple[str, bool]:
    """Return the tool link, and whether its origin is the tool center point.

    `wrist` is the child link of the arm's last joint, if that is already known.
    """
    if requested_link is not None:
        if requested_link not in tree.links:
            raise make_unknown_name_error("task.tool", requested_link, tree.links)
        return requested_link, True
    wrist = wrist or ChainSelector(tree, load_vertices).find_last_link()
    frame = select_tool_frame(tree, wrist)
    return frame or wrist, frame is not None


def get_arm_joints(tree: KinematicTree, tool: str) -> list[Joint]:
    """Return the movable joints between the base and the `tool` link, base first."""
    joints = [joint for joint in tree.get_joints_to(tool) if joint.is_movable]
    for joint in joints:
        if joint.kind not in SCALAR_JOINT_KINDS:
            raise InputError(
                f"joint {joint.name!r} is {joint.kind}. An arm's joints are revolute, continuous, "
                "prismatic or fixed."
            )
        if joint.is_coupled_nonlinearly:
            raise InputError(
                f"an equality constraint couples joint {joint.name!r} to others, and not by a "
                "constant ratio to one of them. If the file is a gripper, give it in task.gripper."
            )
        if joint.kind == "prismatic" and not (
            joint.mimicked_joint or np.isfinite(joint.high - joint.low)
        ):
            raise InputError(
                f"joint {joint.name!r} is prismatic, so it needs a lower and an upper limit."
            )
    if len(joints) < 2:
        description = f"only joint {joints[0].name!r} moves" if joints else "no joint moves"
        raise InputError(
            f"it is not an arm: {description} link {tool!r}, and an arm has two or more."
        )
    if len(joints) > _MAX_JOINT_COUNT:
        raise InputError(
            f"{len(joints)} joints move link {tool!r}; the limit is {_MAX_JOINT_COUNT}."
        )
    return joints


def find_mimic_joints(tree: KinematicTree, chain: list[Joint]) -> list[Joint]:
    """Return the joints off the `chain` that <mimic> tags couple to it, in depth-first preorder."""
    chain_names = {joint.name for joint in chain}
    actuators = {tree.resolve_mimic(joint)[0].name for joint in chain}
    preorder: list[Joint] = []
    stack = list(tree.child_joints[tree.root])
    while stack:
        preorder.append(stack.pop())
        stack += tree.child_joints[preorder[-1].child]

    def is_coupled(joint: Joint) -> bool:
        actuator, ratio, _ = tree.get_coupling(joint)
        links = [
            tree.links[subtree_joint.child]
            for subtree_joint in (joint, *tree.get_descendant_joints(joint.child))
        ]
        return (
            joint.name not in chain_names
            and joint.kind in SCALAR_JOINT_KINDS
            and actuator.name in actuators
            and ratio != 0
            and any(link.mass or link.collisions or link.visuals for link in links)
        )

    def count_chain_ancestors(joint: Joint) -> int:
        return sum(ancestor.name in chain_names for ancestor in tree.get_joints_to(joint.child))

    # After the whole chain, a preorder returns to the branches nearest the tool first.
    return sorted(filter(is_coupled, preorder), key=count_chain_ancestors, reverse=True)
