"""The engine-independent description of a scene: a robot, free objects and a ground plane.

Units are SI, and z is up. A robot's geometry is in its base's frame with every joint at zero.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simyard.sims.arm.geometry.meshes import ConvexPiece
from simyard.sims.common.arrays import Array

GROUND = -1


class Inertial(NamedTuple):
    mass: float
    center: Array
    inertia: Array
    """[3, 3], about `center`."""

    def get_principal_axes(self) -> tuple[Array, Array]:
        """Return the principal moments, and the rotation whose columns are their axes."""
        moments = np.diag(self.inertia)
        if np.array_equal(self.inertia, np.diag(moments)):
            return moments, np.eye(3)
        moments, axes = np.linalg.eigh(self.inertia)
        return moments, axes * np.sign(np.linalg.det(axes))


class Joint(NamedTuple):
    """A hinge or slider, whose position is `ratio` times that of the servo at `servo_index`.

    Joints that share a servo are coupled rigidly, as mimic joints are.
    """

    parent: int
    """The index of the parent link, which precedes this joint's link."""
    axis: Array
    pivot: Array
    is_prismatic: bool
    servo_index: int
    ratio: float = 1.0


class Link(NamedTuple):
    name: str
    inertial: Inertial
    pieces: list[ConvexPiece]
    joint: Joint | None = None
    """None for the base, which is link 0."""


class Servo(NamedTuple):
    """One degree of freedom: `effort = stiffness * (target - position) - damping * velocity`."""

    name: str
    low: float
    high: float
    stiffness: float
    damping: float
    max_effort: float
    armature: float = 0.0
    """The rotor's reflected inertia. PyBullet models it only for coupled hinges."""


class SceneObject(NamedTuple):
    """A free rigid body. Its frame is at its center of mass."""

    pieces: list[ConvexPiece]
    mass: float
    inertia: Array
    friction: float
    """The coefficient of its contacts with the robot and the ground."""

    def resize(self, scale: float) -> SceneObject:
        """Return the object with lengths multiplied by `scale`, and the same mass."""
        pieces = [ConvexPiece(scale * piece.points, scale * piece.padding) for piece in self.pieces]
        return self._replace(pieces=pieces, inertia=scale**2 * self.inertia)


class ContactSensor(NamedTuple):
    """Senses whether a link touches an object or the ground, in `SceneState.contacts`."""

    link_index: int
    object_index: int = GROUND
    """An index into `SceneSpec.objects`, or GROUND."""


@dataclass(frozen=True)
class SceneSpec:
    """What a scene simulates. Links collide with the ground and the objects, not each other."""

    links: list[Link]
    servos: list[Servo]
    period: float
    """The duration of one `Scene.step`, in seconds."""
    objects: tuple[SceneObject, ...] = ()
    contact_sensors: tuple[ContactSensor, ...] = ()
    has_floating_base: bool = False
    compensates_gravity: bool = False
    """Whether the servos add the efforts that hold the links' weight, within `max_effort`."""
    ground_height: float = 0.0
    size_scales: tuple[float, ...] = (1.0,)
    """The scales that an object may have. Both engines build a shape for each in advance."""
    max_timestep: float = 0.01

    @property
    def substep_count(self) -> int:
        return int(np.ceil(self.period / self.max_timestep - 1e-9))

    @property
    def joints(self) -> list[Joint]:
        """Joint k moves link k + 1."""
        return [link.joint for link in self.links if link.joint]

    def get_driven_joints(self) -> list[int]:
        """Return for each servo the index of its joint with the greatest travel."""
        ratios = np.zeros((len(self.servos), len(self.joints)))
        for index, joint in enumerate(self.joints):
            ratios[joint.servo_index, index] = abs(joint.ratio)
        return [int(index) for index in ratios.argmax(axis=1)]

    def get_joint_armatures(self) -> Array:
        """Return each joint's share of its servo's armature. Light links couple poorly."""
        servo_indices = [joint.servo_index for joint in self.joints]
        totals = np.bincount(servo_indices, [joint.ratio**2 for joint in self.joints])
        return np.asarray(([servo.armature for servo in self.servos] / totals)[servo_indices])

    def get_link_origins(self) -> Array:
        """Return [links, 3]. Both engines put each link's frame there, unrotated."""
        return np.array([np.zeros(3), *(joint.pivot for joint in self.joints)])
