"""The base classes of a user's task on a scene, with any robot."""

from typing import Any, Literal

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.rendering.scene_world import SceneWorld
from simyard.sims.scene.robot_file import SceneRobot
from simyard.sims.scene.rotations import to_rotation_matrices
from simyard.sims.scene.scene import make_scene
from simyard.sims.scene.spec import SceneSpec
from simyard.sims.world import Model, TaskSettings


class SceneSettings(TaskSettings):
    """The base class of a `SceneTask`'s settings."""

    engine: Literal["mujoco", "pybullet"] = "mujoco"
    """The physics engine. `train` also scores the policy in the other one."""


class SceneModel[SettingsT: SceneSettings = Any](Model[SettingsT]):
    """The base class of a `SceneTask`'s model, whose `__init__(settings)` sets both attributes."""

    robot: SceneRobot
    """The result of `load_scene_robot`. Videos show its visual meshes."""
    scene_spec: SceneSpec
    """What each environment simulates."""

    def get_notes(self) -> list[str]:
        """Return the messages that are printed when a run starts."""
        return list(self.robot.notes)


class SceneTask[ModelT: SceneModel = Any, SettingsT: SceneSettings = Any](
    SceneWorld[ModelT, SettingsT, Any]
):
    """A `World` with a batch of simulations, `self.scene`, in either engine and with a video.

    A subclass sets `model_class` and the two spaces, and defines `begin`, `apply`, `conclude` and
    `observe`.
    """

    settings_class = SceneSettings
    renderer_class = "simyard.sims.scene.renderer:TrackingRenderer"
    transfer_setting = "engine"
    """The setting whose other value `train` also scores the policy with, or "" for none."""

    def __init__(self, count: int, model: ModelT) -> None:
        super().__init__(count, model)
        self.scene = make_scene(model.scene_spec, count, self.settings.engine)
        self.period = model.scene_spec.period

    def to_base_axes(self, vectors: Any) -> Array:
        """Return `vectors`, [n, 3] or [3] in the world's axes, in each robot's base's axes."""
        rotations = to_rotation_matrices(self.scene.state.base_poses[:, 3:])
        return np.asarray((rotations * np.asarray(vectors)[..., None]).sum(axis=1))

    def get_caption(self, index: int) -> str:
        """Return the text on the video frame of environment `index`."""
        return ""

    def close(self) -> None:
        """Release the simulations and the renderer."""
        self.scene.close()
        super().close()
