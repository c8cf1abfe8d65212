"""Parse and validate a URDF's links and joints. Errors name the offending link or joint."""

import math
from collections import Counter
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
from scipy.spatial.transform import Rotation

from simyard.sims.arm.importer.files import find_mesh
from simyard.sims.arm.importer.tree import Geometry, Joint, KinematicTree, Link
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError

_MAX_LINK_COUNT = 500
_JOINT_KINDS = ("revolute", "continuous", "prismatic", "fixed", "floating", "planar")
_SIZE_ATTRIBUTES = {
    "box": {"size": 3},
    "cylinder": {"radius": 1, "length": 1},
    "capsule": {"radius": 1, "length": 1},
    "sphere": {"radius": 1},
    "mesh": {"scale": 3},
}


def parse_urdf(root: Element, path: Path) -> KinematicTree:
    """Return the tree of the element `root`. Meshes are searched for from the file's `path`."""
    if (tag := root.tag.rpartition("}")[2]) != "robot":
        raise InputError(f"its root element is <{tag}>, not <robot> or <mujoco>.")
    # Only direct children of <robot>: <transmission> and <gazebo> contain these tags too.
    links = root.findall("{*}link")
    joints = root.findall("{*}joint")
    if not links:
        raise InputError(
            "it has no <link>. If it only defines macros, give the file that uses them."
        )
    if max(len(links), len(joints)) > _MAX_LINK_COUNT:
        raise InputError(f"it has more links or joints than the limit of {_MAX_LINK_COUNT}.")
    for kind, elements in (("link", links), ("joint", joints)):
        for name, count in Counter(element.get("name") for element in elements).items():
            if not name or count > 1:
                raise InputError(
                    f"two {kind}s are named {name!r}." if name else f"a {kind} has no name."
                )
    materials = {
        material.get("name"): material for material in root.findall(".//{*}material/{*}color/..")
    }
    return KinematicTree(
        [_parse_link(element, materials, path) for element in links], map(_parse_joint, joints)
    )


class _AttributeReader:
    """Reads the XML attributes under one link or joint. `label` names it in error messages."""

    def __init__(self, element: Element, label: str) -> None:
        self._element = element
        self.label = label

    def has_element(self, path: str) -> bool:
        return self._find_element(path) is not None

    def read_text(self, path: str, key: str) -> str:
        element = self._find_element(path)
        return "" if element is None else element.get(key, "").strip()

    def read_floats(self, path: str, key: str, *default: float) -> tuple[float, ...]:
        if not (text := self.read_text(path, key)):
            return default
        try:
            values = tuple(map(float, text.split()))
        except ValueError:
            values = ()
        # An infinite limit means that the joint is unlimited.
        is_limit = path in ("limit", "safety_controller")
        is_valid = all(math.isfinite(x) or (is_limit and math.isinf(x)) for x in values)
        if len(values) != len(default) or not is_valid:
            expected = "a number, like 0.5" if len(default) == 1 else f"{len(default)} numbers"
            spacing = "" if len(default) == 1 else " with spaces between them"
            tag = path.rpartition("/")[2]
            raise InputError(
                f'{self.label} has <{tag} {key}="{text}">, which should be {expected}{spacing}.'
            )
        return values

    def read_non_negative(self, path: str, key: str) -> float:
        value = self.read_floats(path, key, 0)[0]
        if value < 0:
            name = "mass" if key == "value" else key
            raise InputError(f"{self.label} has a negative {name}, {value:g}.")
        return value if math.isfinite(value) else 0.0

    def read_pose(self, path: str) -> Array:
        pose = np.eye(4)
        pose[:3, :3] = Rotation.from_euler(
            "xyz", self.read_floats(path, "rpy", 0, 0, 0)
        ).as_matrix()
        pose[:3, 3] = self.read_floats(path, "xyz", 0, 0, 0)
        return pose

    def _find_element(self, path: str) -> Element | None:
        return self._element.find("/".join(f"{{*}}{tag}" for tag in path.split("/")))


def _parse_link(element: Element, materials: dict[str | None, Element], urdf_path: Path) -> Link:
    name = element.attrib["name"]
    reader = _AttributeReader(element, f"link {name!r}")
    inertia_keys = [f"i{min(a, b)}{max(a, b)}" for a in "xyz" for b in "xyz"]
    inertia = np.reshape(
        [reader.read_floats("inertial/inertia", key, 0) for key in inertia_keys], (3, 3)
    )
    collisions, visuals = (
        tuple(
            _parse_geometry(_AttributeReader(child, reader.label), materials, urdf_path)
            for child in element.findall(f"{{*}}{tag}")
        )
        for tag in ("collision", "visual")
    )
    mass = reader.read_non_negative("inertial/mass", "value")
    return Link(name, mass, reader.read_pose("inertial/origin"), inertia, collisions, visuals)


def _parse_geometry(
    reader: _AttributeReader, materials: dict[str | None, Element], urdf_path: Path
) -> Geometry:
    kind = next((kind for kind in _SIZE_ATTRIBUTES if reader.has_element(f"geometry/{kind}")), None)
    if kind is None:
        raise InputError(
            f"{reader.label} has a <geometry> that is none of {', '.join(_SIZE_ATTRIBUTES)}."
        )
    path = f"geometry/{kind}"
    default = float(kind == "mesh")
    size = [
        x
        for key, n in _SIZE_ATTRIBUTES[kind].items()
        for x in reader.read_floats(path, key, *[default] * n)
    ]
    color = None
    if reader.has_element("material/color"):
        color = reader.read_floats("material/color", "rgba", 1, 1, 1, 1)
    elif (material := materials.get(reader.read_text("material", "name"))) is not None:
        color = _AttributeReader(material, reader.label).read_floats("color", "rgba", 1, 1, 1, 1)
    mesh = reader.read_text(path, "filename")
    mesh_path = find_mesh(mesh, urdf_path) if mesh else None
    return Geometry(kind, tuple(size), mesh, reader.read_pose("origin"), color, mesh_path)


def _parse_joint(element: Element) -> Joint:
    name = element.attrib["name"]
    kind = element.get("type", "").strip().lower()
    reader = _AttributeReader(element, f"joint {name!r}")
    if kind not in _JOINT_KINDS:
        raise InputError(
            f"{reader.label} has type {kind!r}. Valid choices: {', '.join(_JOINT_KINDS)}."
        )
    axis = np.array(reader.read_floats("axis", "xyz", 1, 0, 0))
    low, high = (reader.read_floats("limit", key, 0)[0] for key in ("lower", "upper"))
    # Some exporters write -1 for an unknown effort or velocity.
    effort, speed = (
        x if 0 < (x := reader.read_floats("limit", key, 0)[0]) < math.inf else 0.0
        for key in ("effort", "velocity")
    )
    if kind != "fixed" and not axis.any():
        raise InputError(f"{reader.label} has an axis of length 0.")
    has_no_limits = low == high == 0 and not (reader.read_text("limit", "upper") and effort)
    if (
        (kind == "continuous" and low >= high)
        or (kind == "revolute" and has_no_limits)
        or kind in ("floating", "planar")
    ):
        low, high = -math.inf, math.inf
    elif kind != "fixed" and low > high:
        raise InputError(
            f"{reader.label} has a lower limit of {low:g}, above its upper of {high:g}."
        )
    if kind == "prismatic" and has_no_limits:
        low, high = -math.inf, math.inf
    if kind != "fixed" and low < high:
        low, high = _apply_soft_limits(reader, low, high)
    return Joint(
        name=name,
        kind=kind,
        parent=reader.read_text("parent", "link"),
        child=reader.read_text("child", "link"),
        origin=reader.read_pose("origin"),
        axis=axis / (np.linalg.norm(axis) or 1),
        low=low,
        high=high,
        max_effort=effort,
        max_speed=speed,
        damping=reader.read_non_negative("dynamics", "damping"),
        friction=reader.read_non_negative("dynamics", "friction"),
        mimicked_joint=reader.read_text("mimic", "joint") or None,
        mimic_multiplier=reader.read_floats("mimic", "multiplier", 1)[0],
        mimic_offset=reader.read_floats("mimic", "offset", 0)[0],
    )


def _apply_soft_limits(reader: _AttributeReader, low: float, high: float) -> tuple[float, float]:
    """Intersect the range from `low` to `high` with that of the joint's <safety_controller>."""
    soft_low = reader.read_floats("safety_controller", "soft_lower_limit", -math.inf)[0]
    soft_high = reader.read_floats("safety_controller", "soft_upper_limit", math.inf)[0]
    if soft_low == soft_high == 0:  # Exporters write URDF's defaults for limits that are not set.
        return low, high
    if max(low, soft_low) > min(high, soft_high):
        raise InputError(
            f"{reader.label} has <safety_controller> limits from {soft_low:g} to {soft_high:g}, "
            f"which exclude its whole <limit> range, from {low:g} to {high:g}."
        )
    return max(low, soft_low), min(high, soft_high)
