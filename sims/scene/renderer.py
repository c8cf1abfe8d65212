"""The renderer of a `SceneTask`: a camera that follows the robot's base over a checkered ground."""

from typing import TYPE_CHECKING

import numpy as np
from PIL import ImageDraw, ImageFont

from simyard.sims.common.arrays import Array
from simyard.sims.rendering.camera import PinholeCamera
from simyard.sims.rendering.meshes import Mesh, MeshInstance, make_pose
from simyard.sims.rendering.palette import CATEGORICAL_COLORS, TEXT_COLOR
from simyard.sims.rendering.rasterizer import Rasterizer
from simyard.sims.scene.visuals import SceneVisuals

if TYPE_CHECKING:
    from simyard.sims.rendering.mesh_window import MeshWindow
    from simyard.sims.scene.task import SceneTask

_TILE_COLORS = (232, 235, 240), (210, 215, 224)
_SHADOW_COLOR = 165, 171, 182
_TILE_COUNT = 32  # Along each side
# In multiples of the robot's size
_TILE_SIZE = 0.5
_CAMERA_OFFSET = np.array([0.9, -1.8, 1.0])


class TrackingRenderer:
    def __init__(self, world: SceneTask, window: bool) -> None:
        self._world = world
        spec = world.scene.spec
        self._visuals = SceneVisuals(spec, world.model.robot.visuals, CATEGORICAL_COLORS)
        bounds = [piece.get_bounds() for link in spec.links for piece in link.pieces]
        size = float(np.linalg.norm(np.ptp(np.vstack([spec.get_link_origins(), *bounds]), axis=0)))
        target = np.array([0, 0, spec.ground_height + 0.3 * size])
        eye = target + size * _CAMERA_OFFSET
        self.camera = PinholeCamera((640, 480), eye.tolist(), target.tolist(), 40)
        self._tile_size = _TILE_SIZE * size
        self._tile_meshes = [_make_tile_mesh(self._tile_size, parity) for parity in (0, 1)]
        self._rasterizer = Rasterizer(self.camera)
        self._font = ImageFont.load_default(17)
        self._window: MeshWindow | None = None
        if window:
            from simyard.sims.rendering import mesh_window

            self._window = mesh_window.MeshWindow(self.camera)

    def render_frame(self, index: int) -> Array | None:
        scene = self._world.scene
        # The camera is fixed, and the scene moves by the opposite of the base's position.
        offset = -scene.state.base_poses[index, :2]
        instances = self._visuals.get_instances(scene, index)
        shift = make_pose([*offset, 0]) - np.eye(3, 4)
        instances = [instance._replace(pose=instance.pose + shift) for instance in instances]
        ground_pose = make_pose([*offset % (2 * self._tile_size), scene.spec.ground_height])
        ground = [
            MeshInstance(mesh, ground_pose, color, is_lit=False)
            for mesh, color in zip(self._tile_meshes, _TILE_COLORS, strict=True)
        ]
        if self._window:
            self._window.show([*ground, *instances])
            return None
        shadows = self._visuals.make_shadows(instances, _SHADOW_COLOR)
        image = self._rasterizer.render([*instances, *shadows, *ground])
        ImageDraw.Draw(image).text((14, 10), self._world.get_caption(index), TEXT_COLOR, self._font)
        return np.array(image)

    def close(self) -> None:
        if self._window:
            self._window.close()


def _make_tile_mesh(tile_size: float, parity: int) -> Mesh:
    """Return the squares of one color of a checkerboard that is centered on the origin."""
    cells = np.argwhere(np.indices((_TILE_COUNT, _TILE_COUNT, 1)).sum(axis=0) % 2 == parity)
    corners = cells[:, None] + np.array([(0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0)])
    vertices = tile_size * (corners.reshape(-1, 3) - np.array([1, 1, 0]) * _TILE_COUNT / 2)
    faces = 4 * np.arange(len(cells))[:, None, None] + np.array([(0, 1, 2), (0, 2, 3)])
    normals = np.tile([0, 0, 1], (len(vertices), 1))
    return Mesh(
        vertices.astype(np.float32),
        normals.astype(np.float32),
        faces.reshape(-1, 3).astype(np.int32),
    )
