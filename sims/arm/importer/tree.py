"""The kinematic tree to which URDF and MJCF are converted. A child's frame is at its joint."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError

SCALAR_JOINT_KINDS = ("revolute", "continuous", "prismatic")


class Geometry(NamedTuple):
    kind: str
    size: tuple[float, ...]
    """A box's sides, a radius and length, or a mesh's scale."""
    mesh: str
    pose: Array
    color: tuple[float, ...] | None
    path: Path | None = None
    """The file that `mesh` names, if it was found."""
    triangles: Array | None = None
    """[n, 3, 3], scaled, if the mesh is already loaded. It collides as its convex hull."""


@dataclass(frozen=True)
class Link:
    name: str
    mass: float = 0.0
    """0 if the file does not specify it."""
    inertial_pose: Array = field(default_factory=lambda: np.eye(4))
    """The frame in which `inertia` is expressed."""
    inertia: Array = field(default_factory=lambda: np.zeros((3, 3)))
    collisions: tuple[Geometry, ...] = ()
    visuals: tuple[Geometry, ...] = ()
    is_compiled: bool = False
    """Whether a simulator has validated the link, so that nothing in it is a placeholder."""

    @property
    def shapes(self) -> tuple[Geometry, ...]:
        """The geometry that collides."""
        return self.collisions if self.collisions or self.is_compiled else self.visuals


@dataclass(frozen=True)
class Joint:
    name: str
    kind: str
    parent: str
    child: str
    origin: Array
    axis: Array = field(default_factory=lambda: np.eye(3)[0])
    low: float = 0.0
    high: float = 0.0
    max_effort: float = 0.0
    """0 if the file does not specify it, as for `max_speed`."""
    max_speed: float = 0.0
    damping: float = 0.0
    friction: float = 0.0
    mimicked_joint: str | None = None
    """If set, this joint's angle is `mimic_multiplier` times that joint's, plus `mimic_offset`."""
    mimic_multiplier: float = 1.0
    mimic_offset: float = 0.0
    is_coupled_nonlinearly: bool = False
    """Whether it has a constraint that `mimic_multiplier` does not represent exactly."""
    armature: float = 0.0
    home_position: float | None = None
    """Its position in the file's home keyframe."""

    @property
    def is_movable(self) -> bool:
        return self.kind != "fixed" and (self.low < self.high or self.mimicked_joint is not None)

    def get_child_pose(self, angle: float) -> Array:
        """Return the pose [4, 4] of the child link in the parent link's frame, at `angle`."""
        motion = np.eye(4)
        if self.kind == "prismatic":
            motion[:3, 3] = self.axis * angle
        elif self.kind != "fixed":
            motion[:3, :3] = Rotation.from_rotvec(self.axis * angle).as_matrix()
        return np.asarray(self.origin @ motion)


class KinematicTree:
    """Links, and the joints between them. `joints` is in topological order, parents first."""

    def __init__(
        self, links: Iterable[Link], joints: Iterable[Joint], notes: Iterable[str] = ()
    ) -> None:
        self.links = {link.name: link for link in links}
        self.notes = list(notes)
        """What the file specifies and the tree does not represent."""
        self.parent_joint: dict[str, Joint] = {}
        self.child_joints: dict[str, list[Joint]] = defaultdict(list)
        for joint in joints:
            self._add_joint(joint)
        roots = [name for name in self.links if name not in self.parent_joint]
        if len(roots) > 1:
            raise InputError(f"no joint connects the links {', '.join(map(repr, roots))}.")
        self.root = roots[0] if roots else ""
        self.joints = {joint.name: joint for joint in self.get_descendant_joints(self.root)}
        for joint in self.parent_joint.values():
            if joint.name not in self.joints:
                raise InputError(f"joint {joint.name!r} is in a closed loop, or descends from one.")

    def get_descendant_joints(self, link: str) -> list[Joint]:
        joints = list(self.child_joints[link])
        for joint in joints:
            joints.extend(self.child_joints[joint.child])
        return joints

    def get_joints_to(self, link: str) -> list[Joint]:
        """Return the joints on the path from the root to `link`."""
        joints = []
        while link in self.parent_joint:
            joints.append(self.parent_joint[link])
            link = joints[-1].parent
        return joints[::-1]

    def compute_link_poses(self, angles: Mapping[str, float]) -> dict[str, Array]:
        """Return each link's pose [4, 4]. A joint not in `angles` is at the angle nearest 0."""
        poses = {self.root: np.eye(4)}
        for joint in self.joints.values():
            actuator, ratio, offset = self.get_coupling(joint)
            default_angle = ratio * min(max(0, actuator.low), actuator.high) + offset
            angle = angles.get(joint.name, default_angle)
            poses[joint.child] = poses[joint.parent] @ joint.get_child_pose(angle)
        return poses

    def get_coupling(self, joint: Joint) -> tuple[Joint, float, float]:
        """Return `resolve_mimic(joint)` for an off-chain joint, ignoring an invalid <mimic>."""
        try:
            return self.resolve_mimic(joint)
        except InputError:
            return joint, 1.0, 0.0

    def resolve_mimic(self, joint: Joint) -> tuple[Joint, float, float]:
        """Return the independent joint that drives `joint`, with the net multiplier and offset."""
        ratio = 1.0
        offset = 0.0
        current = joint
        for _ in self.joints:
            if current.mimicked_joint is None:
                return current, ratio, offset
            if current.mimicked_joint not in self.joints:
                raise InputError(
                    f"joint {current.name!r} mimics {current.mimicked_joint!r}, which does not "
                    "exist."
                )
            offset += ratio * current.mimic_offset
            ratio *= current.mimic_multiplier
            current = self.joints[current.mimicked_joint]
        raise InputError(f"joint {joint.name!r} mimics itself, directly or through others.")

    def _add_joint(self, joint: Joint) -> None:
        for role, name in (("parent", joint.parent), ("child", joint.child)):
            if name not in self.links:
                problem = (
                    f"the {role} link {name!r}, which does not exist" if name else f"no {role}"
                )
                raise InputError(f"joint {joint.name!r} has {problem}.")
        if other := self.parent_joint.get(joint.child):
            raise InputError(
                f"link {joint.child!r} is the child of both {other.name!r} and {joint.name!r}. "
                "A URDF cannot contain a closed loop."
            )
        self.parent_joint[joint.child] = joint
        self.child_joints[joint.parent].append(joint)
