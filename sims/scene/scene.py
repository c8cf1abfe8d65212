"""A batch of simulations of one `SceneSpec`.

    scene = make_scene(spec, count=64, engine="mujoco")
    scene.state.object_poses[:, 0, :3] = 0.5, 0, 0.02
    scene.reset(indices)
    scene.step(indices, targets)
    heights = scene.state.object_poses[:, 0, 2]

A simulation depends only on its own initial state, parameters and targets, never on the batch.
"""

from pkgutil import resolve_name
from typing import Literal, NamedTuple, Protocol

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.scene.spec import SceneSpec

type Engine = Literal["mujoco", "pybullet"]

_SCENE_CLASSES = {
    "mujoco": "simyard.sims.scene.mujoco_scene:MujocoScene",
    "pybullet": "simyard.sims.scene.pybullet_scene:PyBulletScene",
}
_IDENTITY_POSE = 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0


class SceneState(NamedTuple):
    """Arrays with a row for each simulation, which are updated in place.

    A pose is a position and a quaternion (w, x, y, z). A velocity is linear and then angular, in
    the world's axes.
    """

    joint_positions: Array
    """[n, servos], as are `joint_velocities`."""
    joint_velocities: Array
    base_poses: Array
    """[n, 7]. A fixed base stays at the origin."""
    base_velocities: Array
    object_poses: Array
    """[n, objects, 7]."""
    object_velocities: Array
    contacts: Array
    """[n, contact sensors]: whether each pair touched in the last substep."""

    @classmethod
    def allocate(cls, spec: SceneSpec, count: int) -> SceneState:
        return cls(
            joint_positions=np.zeros((count, len(spec.servos))),
            joint_velocities=np.zeros((count, len(spec.servos))),
            base_poses=np.tile(_IDENTITY_POSE, (count, 1)),
            base_velocities=np.zeros((count, 6)),
            object_poses=np.tile(_IDENTITY_POSE, (count, len(spec.objects), 1)),
            object_velocities=np.zeros((count, len(spec.objects), 6)),
            contacts=np.zeros((count, len(spec.contact_sensors)), bool),
        )

    def stop_motion(self, indices: Array) -> None:
        for array in (self.joint_velocities, self.base_velocities, self.object_velocities):
            array[indices] = 0
        self.contacts[indices] = False


class SceneParameters(NamedTuple):
    """Each simulation's physical parameters, for domain randomization."""

    object_masses: Array
    """[n, objects], as are `object_frictions` and `size_indices`."""
    object_frictions: Array
    size_indices: Array
    """Indices into `SceneSpec.size_scales`."""
    link_mass_scales: Array
    """[n, links]."""

    @classmethod
    def allocate(cls, spec: SceneSpec, count: int) -> SceneParameters:
        return cls(
            object_masses=np.tile([item.mass for item in spec.objects], (count, 1)),
            object_frictions=np.tile([item.friction for item in spec.objects], (count, 1)),
            size_indices=np.zeros((count, len(spec.objects)), int),
            link_mass_scales=np.ones((count, len(spec.links))),
        )

    def get_key(self, index: int) -> bytes:
        """Return a value that is equal for two simulations if their parameters are."""
        return b"".join(array[index].tobytes() for array in self)


class Scene(Protocol):
    """`indices` are sorted and unique."""

    spec: SceneSpec
    state: SceneState
    parameters: SceneParameters

    def reset(self, indices: Array) -> None:
        """Restart at rest, from the positions in `state` and with the values in `parameters`."""

    def step(self, indices: Array, targets: Array) -> None:
        """Advance by `spec.period` with the servo positions `targets`, [len(indices), servos].

        Raise DivergenceError, with the simulation's index, if a state is no longer finite.
        """

    def close(self) -> None: ...


def make_scene(spec: SceneSpec, count: int, engine: Engine = "mujoco") -> Scene:
    scene: Scene = resolve_name(_SCENE_CLASSES[engine])(spec, count)
    return scene
