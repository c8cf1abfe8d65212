"""The meshes of the household's own URDF files, whose visuals are boxes and cylinders."""

from collections.abc import Mapping
from functools import cache
from xml.etree import ElementTree

import numpy as np
from scipy.spatial.transform import Rotation

from simyard.sims.arm.geometry.meshes import make_primitive
from simyard.sims.common.arrays import Array
from simyard.sims.rendering.meshes import MeshInstance, make_hull_mesh


class UrdfVisuals:
    """The file must list its root link first, and each joint after the joint of its parent."""

    def __init__(self, path: str) -> None:
        root = ElementTree.parse(path).getroot()
        colors = {
            material.attrib["name"]: 255 * _read_vector(material, "color", "rgba")[:3]
            for material in root.iterfind(".//material[color]")
        }
        self._root_link = _read_text(root, "link", "name")
        self._visuals = []
        for link in root.iterfind("link"):
            for visual in link.iterfind("visual"):
                (shape,) = visual.iterfind("geometry/*")
                size = shape.get("size") or f"{shape.get('radius')} {shape.get('length')}"
                piece = make_primitive(shape.tag, tuple(map(float, size.split())))
                mesh = make_hull_mesh(*piece.apply_transform(_read_origin(visual)))
                color = colors[_read_text(visual, "material", "name")].tolist()
                self._visuals.append((link.attrib["name"], mesh, color))
        self._joints = [
            (
                joint.attrib["name"],
                _read_text(joint, "parent", "link"),
                _read_text(joint, "child", "link"),
                _read_origin(joint),
                _read_vector(joint, "axis", "xyz"),
            )
            for joint in root.iterfind("joint")
        ]

    def get_instances(
        self, position: tuple[float, ...], heading: float, angles: Mapping[str, float]
    ) -> list[MeshInstance]:
        """`angles` maps joint names to radians. Other joints are at zero."""
        poses = {self._root_link: _make_transform(position, Rotation.from_euler("z", heading))}
        for name, parent, child, origin, axis in self._joints:
            poses[child] = poses[parent] @ origin
            if name in angles:
                poses[child] @= _make_transform(
                    (0, 0, 0), Rotation.from_rotvec(angles[name] * axis)
                )
        return [MeshInstance(mesh, poses[link][:3], color) for link, mesh, color in self._visuals]


load_urdf_visuals = cache(UrdfVisuals)


def _read_text(parent: ElementTree.Element, tag: str, attribute: str) -> str:
    return next((element.get(attribute, "") for element in parent.iterfind(tag)), "")


def _read_vector(parent: ElementTree.Element, tag: str, attribute: str) -> Array:
    return np.array(_read_text(parent, tag, attribute).split() or (0, 0, 0), float)


def _read_origin(parent: ElementTree.Element) -> Array:
    rotation = Rotation.from_euler("xyz", _read_vector(parent, "origin", "rpy"))
    return _make_transform(_read_vector(parent, "origin", "xyz"), rotation)


def _make_transform(position: Array | tuple[float, ...], rotation: Rotation) -> Array:
    transform = np.eye(4)
    transform[:3, :3] = rotation.as_matrix()
    transform[:3, 3] = position
    return transform
