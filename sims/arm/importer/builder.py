"""Derive a `Robot` from its file: parse it, assemble the arm and analyze its workspace."""

import copy
import json
from collections.abc import Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from simyard.sims.arm.bodies import Bodies
from simyard.sims.arm.gripper import Gripper
from simyard.sims.arm.importer.assembly import ArmAssembly
from simyard.sims.arm.importer.files import read_xml
from simyard.sims.arm.importer.gripper_analysis import GripperAnalysis
from simyard.sims.arm.importer.legacy import compute_urdf_digest
from simyard.sims.arm.importer.mounting import mount_gripper
from simyard.sims.arm.importer.tree import KinematicTree
from simyard.sims.arm.importer.urdf import parse_urdf
from simyard.sims.arm.importer.workspace_analysis import WorkspaceAnalysis
from simyard.sims.arm.robot import Robot
from simyard.sims.common.errors import InputError
from simyard.sims.common.redaction import redact_secrets
from simyard.sims.common.storage import compute_short_digest

# The file's 10 rad/s and 300 N m on every joint are placeholders. These are the LBR iiwa 14 R820's
# limits, except that its 320 N m on the first two joints is capped at the file's 300.
_LIMIT_OVERRIDES = {
    "iiwa": {
        "speed": np.radians([85, 85, 100, 75, 130, 135, 135]),
        "effort": np.array([300.0, 300, 176, 176, 110, 40, 40]),
    }
}
# The same arm with its gripper, beside the file of a built-in arm that has none.
_GRIPPER_VARIANTS = {"xarm6": "xarm6_with_gripper.urdf"}


def build_robot(
    name: str,
    path: Path,
    tool: str | None,
    xacro_args: Mapping[str, Any],
    *,
    gripper: str | None = None,
    built_in_name: str | None = None,
) -> Robot:
    try:
        root = read_xml(path, xacro_args)
        # A run stores no copy of a built-in arm, so its ranges and inertias must never change.
        tree = parse_tree(_strip_soft_limits(root) if built_in_name else root, path)
        wrist = None
        if gripper:
            tree, wrist = mount_gripper(tree, _read_gripper_tree(gripper), tool)
        assembly = ArmAssembly(tree, tool, wrist=wrist, trust_inertias=built_in_name is not None)
        home_hint = [joint.home_position for joint in assembly.actuated_joints]
        joints = [joint.name for joint in assembly.actuated_joints]
        drives = assembly.drives
        if limits := _LIMIT_OVERRIDES.get(built_in_name or ""):
            drives = drives._replace(
                max_effort=limits["effort"][: len(joints)],
                max_speed=limits["speed"][: len(joints)],
            )
        analysis = WorkspaceAnalysis(
            joints,
            assembly.chain,
            assembly.bodies,
            drives,
            assembly.convex_pieces,
            assembly.is_mass_estimated,
            None if None in home_hint else np.array(home_hint),
        )
        gripper_assembly = assembly
        if not gripper and (variant := _GRIPPER_VARIANTS.get(built_in_name or "")):
            variant_tree = parse_urdf(read_xml(path.with_name(variant), {}), path)
            gripper_assembly = ArmAssembly(variant_tree, assembly.joints[-1].child)
        description, gripper_error = _derive_gripper(gripper_assembly, analysis.bodies)
        if gripper and gripper_error:
            raise InputError(f"with task.gripper={gripper}, {gripper_error}.")
    except InputError as error:
        raise InputError(f"Cannot use the robot {path}: {error}") from None
    digest = urdf_digest = compute_urdf_digest(root, assembly.tool)
    if gripper or root.tag == "mujoco":  # The XML does not have the other files' content.
        digest = _compute_tree_digest(tree, assembly.tool)
    if assembly.mesh_digests and (gripper or not built_in_name):
        digest = compute_short_digest("".join([digest, *assembly.mesh_digests]).encode())
    return Robot(
        name=name,
        digest=digest,
        source={"tool": tool, "xacro_args": redact_secrets(dict(xacro_args))},
        joints=joints,
        tool=assembly.tool,
        notes=assembly.notes + analysis.notes,
        missing_shapes=assembly.missing_shapes,
        visuals=assembly.visuals,
        chain=assembly.chain,
        bodies=analysis.bodies,
        drives=analysis.drives,
        shapes=analysis.shapes,
        tuning=analysis.tuning,
        workspace=analysis.workspace,
        urdf_digest=urdf_digest,
        gripper=description,
        gripper_error=gripper_error,
        gripper_file=gripper,
    )


def parse_tree(root: Element, path: Path) -> KinematicTree:
    if root.tag != "mujoco":
        return parse_urdf(root, path)
    from simyard.sims.arm.importer.mjcf import parse_mjcf

    return parse_mjcf(root, path)


def _read_gripper_tree(name: str) -> KinematicTree:
    path = Path(name).expanduser().absolute()
    try:
        return parse_tree(read_xml(path, {}), path)
    except InputError as error:
        raise InputError(f"task.gripper={name} is invalid: {error}") from None


def _derive_gripper(assembly: ArmAssembly, arm_bodies: Bodies) -> tuple[Gripper | None, str]:
    """Return the gripper, or why there is none: tasks that grasp nothing can still use the arm."""
    try:
        return GripperAnalysis(assembly).build_gripper(arm_bodies), ""
    except InputError as error:
        return None, str(error)


def _compute_tree_digest(tree: KinematicTree, tool: str) -> str:
    """Hash the joints, the inertias and the collision shapes' poses, but no mesh or path."""
    links = [
        [
            link.name,
            link.mass,
            link.inertial_pose,
            link.inertia,
            [(shape.kind, shape.size, shape.pose) for shape in link.shapes],
        ]
        for link in tree.links.values()
    ]
    text = json.dumps(
        [links, list(map(astuple, tree.joints.values())), tool], default=np.ndarray.tolist
    )
    # Rounded, since the last bits differ between platforms.
    rounded = json.loads(text, parse_float=lambda number: round(float(number), 9) + 0.0)
    return compute_short_digest(json.dumps(rounded).encode())


def _strip_soft_limits(root: Element) -> Element:
    root = copy.deepcopy(root)
    for joint in root.findall("joint"):
        for element in joint.findall("safety_controller"):
            joint.remove(element)
    return root
