"""A robot or a free object in a PyBullet world, with its state in the scene's conventions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.physics.bullet import pybullet
from simyard.sims.scene.spec import Link
from simyard.sims.scene.urdf_writer import to_euler_angles, write_urdf

_COLLISION_MARGIN = 1e-4  # m
_STORAGE_POSE = np.array([0, 0, 100, 1, 0, 0, 0.0])
# With polyhedral features, a pair gets all its contact points at once, not one a substep.
_URDF_FLAGS = pybullet.URDF_USE_INERTIA_FROM_FILE | pybullet.URDF_INITIALIZE_SAT_FEATURES


class BulletBody:
    def __init__(self, client: int, links: list[Link], directory: Path, *, is_fixed: bool) -> None:
        """`directory` receives the temporary files from which it is loaded."""
        self._client = client
        self._is_fixed = is_fixed
        self.id: int = pybullet.loadURDF(
            write_urdf(links, directory / f"body{pybullet.getNumBodies(client)}.urdf"),
            # A moving rigid body would keep the previous simulation's inertia in world axes.
            useMaximalCoordinates=is_fixed and len(links) == 1,
            useFixedBase=is_fixed,
            flags=_URDF_FLAGS | pybullet.URDF_IGNORE_VISUAL_SHAPES,
            physicsClientId=client,
        )
        names = [pybullet.getJointInfo(self.id, k, client)[12] for k in range(len(links) - 1)]
        self.link_ids = [-1, *(names.index(b"link%d" % k) for k in range(1, len(links)))]
        """PyBullet's index of each link, and of the joint that moves it."""
        self._masses = [
            (link.inertial.mass, link.inertial.get_principal_axes()[0].tolist()) for link in links
        ]
        self._mass_scales: Sequence[float] = ()
        self.scale_masses([1.0] * len(links))
        # PyBullet's base frame is at the center of mass, along the principal axes.
        inertial = links[0].inertial
        angles = to_euler_angles(inertial.get_principal_axes()[1])
        self._inertial_frame = inertial.center.tolist(), pybullet.getQuaternionFromEuler(angles)
        self._inverse_frame = pybullet.invertTransform(*self._inertial_frame)
        self._has_offset = bool(inertial.center.any() or angles.any())
        # PyBullet multiplies the two friction coefficients of a contact.
        for link_id in self.link_ids:
            self._change_dynamics(link_id, lateralFriction=1, collisionMargin=_COLLISION_MARGIN)
        self._change_dynamics(-1, linearDamping=0, angularDamping=0)

    def scale_masses(self, scales: Sequence[float]) -> None:
        """Set each link's mass and inertia to a multiple of its original value."""
        if scales == self._mass_scales:
            return
        self._mass_scales = scales
        for link_id, scale, (mass, moments) in zip(
            self.link_ids, scales, self._masses, strict=True
        ):
            if link_id >= 0 or not self._is_fixed:  # A mass would free a fixed base.
                moments = [scale * moment for moment in moments]
                self._change_dynamics(link_id, mass=scale * mass, localInertiaDiagonal=moments)

    def set_friction(self, friction: float) -> None:
        self._change_dynamics(-1, lateralFriction=friction)

    def set_enabled(self, is_enabled: bool) -> None:
        """A disabled object is static, and collides with nothing."""
        self.scale_masses([float(is_enabled)])
        if not is_enabled:
            pybullet.setCollisionFilterGroupMask(self.id, -1, 0, 0, self._client)
            self.write_state(_STORAGE_POSE, np.zeros(6))

    def write_state(self, pose: Array, velocity: Array) -> None:
        *position, w, x, y, z = pose.tolist()
        frame = position, (x, y, z, w)
        linear, angular = velocity.reshape(2, 3).tolist()
        if self._has_offset:
            frame = pybullet.multiplyTransforms(*frame, *self._inertial_frame)
            linear = _shift_velocity(linear, angular, position, frame[0])
        pybullet.resetBasePositionAndOrientation(self.id, *frame, self._client)
        pybullet.resetBaseVelocity(self.id, linear, angular, self._client)

    def read_state(self) -> tuple[Sequence[float], Sequence[float]]:
        """Return the pose and the velocity."""
        frame = pybullet.getBasePositionAndOrientation(self.id, self._client)
        linear, angular = pybullet.getBaseVelocity(self.id, self._client)
        if self._has_offset:
            center = frame[0]
            frame = pybullet.multiplyTransforms(*frame, *self._inverse_frame)
            linear = _shift_velocity(linear, angular, center, frame[0])
        position, (x, y, z, w) = frame
        return (*position, w, x, y, z), (*linear, *angular)

    def _change_dynamics(self, link_id: int, **values: object) -> None:
        pybullet.changeDynamics(self.id, link_id, **values, physicsClientId=self._client)


def _shift_velocity(
    linear: Sequence[float], angular: Sequence[float], start: Sequence[float], end: Sequence[float]
) -> list[float]:
    """Return the velocity of the body's point `end`, given that of its point `start`."""
    x, y, z = (b - a for a, b in zip(start, end, strict=True))
    p, q, r = angular
    return [linear[0] + q * z - r * y, linear[1] + r * x - p * z, linear[2] + p * y - q * x]
