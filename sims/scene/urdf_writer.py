"""A scene's bodies as URDF files, the only form in which PyBullet accepts every setting."""

from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import numpy as np
from scipy.spatial import ConvexHull

from simyard.sims.arm.geometry.meshes import ConvexPiece
from simyard.sims.common.arrays import Array
from simyard.sims.scene.shapes import find_primitive, get_hull_vertices
from simyard.sims.scene.spec import Link


def write_urdf(links: list[Link], path: Path) -> str:
    """Write `links` to `path`, and their meshes beside it. Link k is named `link{k}`."""
    root = Element("robot", name=path.stem)
    origins = [link.joint.pivot if link.joint else np.zeros(3) for link in links]
    for index, link in enumerate(links):
        element = _add_element(root, "link", name=f"link{index}")
        axes = link.inertial.get_principal_axes()[1]
        inertial = _add_element(element, "inertial")
        center = link.inertial.center - origins[index]
        _add_element(inertial, "origin", xyz=center, rpy=to_euler_angles(axes))
        _add_element(inertial, "mass", value=link.inertial.mass)
        # The moments are set after loading, since the parser rejects some that real files have.
        _add_element(inertial, "inertia", ixx=1, iyy=1, izz=1, ixy=0, ixz=0, iyz=0)
        for piece_index, (points, padding) in enumerate(link.pieces):
            mesh_path = path.with_name(f"{path.stem}_{index}_{piece_index}.obj")
            _add_collision(element, ConvexPiece(points - origins[index], padding), mesh_path)
        if joint := link.joint:
            joint_type = "prismatic" if joint.is_prismatic else "continuous"
            element = _add_element(root, "joint", name=f"joint{index}", type=joint_type)
            _add_element(element, "parent", link=f"link{joint.parent}")
            _add_element(element, "child", link=f"link{index}")
            _add_element(element, "origin", xyz=origins[index] - origins[joint.parent])
            _add_element(element, "axis", xyz=joint.axis)
            _add_element(element, "limit", lower=1, upper=-1, effort=0, velocity=0)  # Unlimited
    indent(root)  # PyBullet breaks lines that are longer than 1,024 characters.
    ElementTree(root).write(path)
    return str(path)


def _add_collision(link: Element, piece: ConvexPiece, mesh_path: Path) -> None:
    collision = _add_element(link, "collision")
    geometry = _add_element(collision, "geometry")
    if not (primitive := find_primitive(piece)):
        _write_hull(get_hull_vertices(piece), mesh_path)
        _add_element(geometry, "mesh", filename=mesh_path.name)
        return
    size = np.array(primitive.size)
    attributes = {"size": 2 * size, "radius": size[0], "length": 2 * size[1]}
    _add_element(geometry, primitive.kind, **attributes)
    _add_element(collision, "origin", xyz=primitive.center, rpy=to_euler_angles(primitive.rotation))


def to_euler_angles(rotation: Array) -> Array:
    """Return roll, pitch and yaw. Deriving roll from the yaw keeps it exact in gimbal lock."""
    yaw = np.arctan2(rotation[1, 0], rotation[0, 0])
    cos, sin = np.cos(yaw), np.sin(yaw)
    rest = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]) @ rotation
    return np.array([np.arctan2(-rest[1, 2], rest[1, 1]), np.arctan2(-rest[2, 0], rest[0, 0]), yaw])


def _write_hull(points: Array, path: Path) -> None:
    lines = [f"v {_format_value(point)}" for point in points]
    lines += [f"f {a} {b} {c}" for a, b, c in ConvexHull(points).simplices + 1]
    path.write_text("\n".join(lines) + "\n")


def _add_element(parent: Element, tag: str, **attributes: Any) -> Element:
    return SubElement(parent, tag, {key: _format_value(value) for key, value in attributes.items()})


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else " ".join(map(str, np.ravel(value).tolist()))
