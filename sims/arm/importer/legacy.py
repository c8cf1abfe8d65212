"""Recognize the URDF from which a format-1 run derived its stored robot.

A format-1 digest covers the XML and the tool link, and no meshes. Deriving the robot again could
select other joints, limits or goals, so naming the unchanged file means the run's copy.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from simyard.sims.arm.geometry.meshes import ConvexPiece, get_extreme_points, load_mesh_parts
from simyard.sims.arm.importer.files import read_xml
from simyard.sims.arm.robot import Robot
from simyard.sims.common.errors import InputError
from simyard.sims.common.storage import SAFETENSORS_SUFFIX, compute_short_digest


def compute_urdf_digest(root: Element, tool: str) -> str:
    """Hash the XML and the `tool` link, but not comments, whitespace or mesh paths."""
    elements = [
        (element.tag, {k: v.split() for k, v in element.attrib.items() if k != "filename"})
        for element in root.iter()
    ]
    return compute_short_digest(json.dumps([elements, tool], sort_keys=True).encode())


def matches_legacy_robot(settings: Mapping[str, Any], stored_path: Path, resuming: bool) -> bool:
    """Return whether the task's `settings` name the source of the format-1 robot at `stored_path`.

    When `resuming`, the copy is the only robot that can be used, so meshes are not compared.
    """
    path = Path(str(settings["robot"])).expanduser().absolute()
    if path.suffix == SAFETENSORS_SUFFIX:
        return False
    xacro_args = settings.get("xacro_args", {})
    try:
        robot = Robot.load(stored_path)
        if not robot.has_source(settings.get("tool"), xacro_args):
            return False
        root = read_xml(path, xacro_args)
        if robot.digest != compute_urdf_digest(root, robot.tool):
            return False
        return resuming or _has_same_meshes(root, path, robot)
    except InputError, TypeError, ValueError:
        return False  # Loading the file reports the error.


def _has_same_meshes(root: Element, path: Path, robot: Robot) -> bool:
    """Format 1 stored the extreme points of each collision mesh, at the zero pose."""
    from scipy.spatial import KDTree

    from simyard.sims.arm.importer.urdf import parse_urdf

    tree = parse_urdf(root, path)
    stored_points = KDTree(robot.shapes.points)
    chain_joints = {joint.name for joint in tree.get_joints_to(robot.tool) if joint.is_movable}
    poses = {tree.root: np.eye(4)}
    for joint in tree.joints.values():
        angle = min(max(0, joint.low), joint.high)
        if joint.name in chain_joints:
            angle = joint.mimic_offset
        poses[joint.child] = poses[joint.parent] @ joint.get_child_pose(angle)
    for link in tree.links.values():
        for geometry in link.shapes:
            if geometry.path:
                parts = load_mesh_parts(geometry.path, geometry.size)
                piece = ConvexPiece(
                    get_extreme_points(np.vstack([part.vertices for part in parts]))
                )
                points = piece.apply_transform(poses[link.name] @ geometry.pose).points
                if stored_points.query(points)[0].max() > 1e-6:
                    return False
    return True
