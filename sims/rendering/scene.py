"""A PyBullet scene that is used only for rendering."""

from typing import Any

import numpy as np
from PIL import Image, ImageFont

from simyard.sims.common.arrays import Array
from simyard.sims.physics.bullet import disconnect_client, open_window, pybullet
from simyard.sims.rendering.camera import LIGHT_DIRECTION, PinholeCamera


class SceneRenderer:
    """Uses a separate PyBullet client, so that rendering cannot affect the physics."""

    def __init__(self, camera: PinholeCamera, window: bool) -> None:
        self.camera = camera
        self.window = window
        self.font = ImageFont.load_default(17)
        self.client = open_window() if window else pybullet.connect(pybullet.DIRECT)
        if window:
            x, y, z = np.subtract(camera.eye, camera.target)
            yaw, pitch = np.degrees([np.arctan2(x, -y), -np.arctan2(z, np.hypot(x, y))])
            # The GUI camera has a much wider field of view.
            distance = 0.45 * np.linalg.norm([x, y, z])
            pybullet.resetDebugVisualizerCamera(distance, yaw, pitch, camera.target, self.client)

    def set_pose(self, body: int, position: Any, orientation: Any = (0, 0, 0, 1)) -> None:
        pybullet.resetBasePositionAndOrientation(body, position, orientation, self.client)

    def render_image(self, supersampling: int = 1) -> Image.Image:
        """Return an RGBA image with a transparent background. `supersampling` antialiases it."""
        camera = self.camera
        width, height = (supersampling * side for side in camera.size)
        distance = float(np.linalg.norm(np.subtract(camera.eye, camera.target)))
        clip_planes = distance / 20, 5 * distance
        _, _, pixels, _, segmentation = pybullet.getCameraImage(
            width,
            height,
            pybullet.computeViewMatrix(camera.eye, camera.target, camera.up),
            pybullet.computeProjectionMatrixFOV(camera.fov_degrees, width / height, *clip_planes),
            lightDirection=LIGHT_DIRECTION,
            physicsClientId=self.client,
        )
        rgba: Array = np.asarray(pixels, np.uint8).reshape(height, width, 4)
        rgba[..., 3] = 255 * (np.reshape(segmentation, (height, width)) >= 0)
        return Image.fromarray(rgba).reduce(supersampling)

    def render_onto(self, image: Image.Image, supersampling: int = 1) -> None:
        scene = self.render_image(supersampling)
        image.paste(scene, mask=scene)

    def close(self) -> None:
        self.client = disconnect_client(self.client)
