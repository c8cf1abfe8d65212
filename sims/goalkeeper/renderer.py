"""The goalkeeper task's renderer, with the camera sensor's frame as an inset."""

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw

from simyard.sims.common.arrays import Array
from simyard.sims.goalkeeper import camera, pitch
from simyard.sims.physics.bullet import create_visual_body, pybullet
from simyard.sims.rendering.camera import PinholeCamera
from simyard.sims.rendering.palette import BACKGROUND_COLOR, GREEN, RED, TEXT_COLOR
from simyard.sims.rendering.pixel_sensing import paste_insets
from simyard.sims.rendering.scene import SceneRenderer

if TYPE_CHECKING:
    from simyard.sims.goalkeeper.task import Goalkeeper

_SCENE_CAMERA = PinholeCamera(
    (640, 480), eye=(2.05, -1.0, 1.2), target=(0.5, 0.06, 0.0), fov_degrees=31
)
_INSET_SCALE = 2
_TRAIL_COLOR = (255, 214, 160)
_DETECTION_COLOR = (255, 240, 60)


class GoalkeeperRenderer(SceneRenderer):
    def __init__(self, world: Goalkeeper, window: bool) -> None:
        super().__init__(_SCENE_CAMERA, window)
        self._world = world
        static_bodies = pitch.create_pitch_visuals(self.client)
        if not window:
            self._background = Image.new("RGB", _SCENE_CAMERA.size, BACKGROUND_COLOR)
            self.render_onto(self._background, supersampling=2)
            for body in static_bodies:
                pybullet.removeBody(body, physicsClientId=self.client)
        self._ball = create_visual_body(
            self.client, pitch.BALL_COLOR, (0, 0, 0), radius=pitch.BALL_RADIUS
        )
        self._keeper = create_visual_body(
            self.client, pitch.KEEPER_COLOR, (0, 0, 0), halfExtents=pitch.KEEPER_HALF_EXTENTS
        )
        self._trails: dict[int, list[Array]] = defaultdict(list)

    def render_frame(self, index: int) -> Array | None:
        world = self._world
        ball_position = world.physics.ball_states[index, 0]
        clock = world.plant.clock[index]
        self.set_pose(self._ball, ball_position)
        self.set_pose(
            self._keeper,
            (pitch.KEEPER_X, world.plant.positions[index], pitch.KEEPER_HALF_EXTENTS[2]),
        )
        if self.window:
            return None
        trail = self._trails[index]
        if not clock:
            trail.clear()
        trail.append(ball_position.copy())
        image = self._background.copy()
        canvas = ImageDraw.Draw(image)
        canvas.line(_SCENE_CAMERA.project_points(np.array(trail)), _TRAIL_COLOR, 2, "curve")
        self.render_onto(image, supersampling=2)
        canvas.text((14, 10), f"{clock:.2f} s", TEXT_COLOR, self.font)
        if world.saved[index] or world.scored[index]:
            label = ("Saved", GREEN) if world.saved[index] else ("Goal", RED)
            canvas.text((14, 34), *label, font_size=30)
        if world.camera:
            self._draw_inset(image, world.camera.frames[index], world.detections[index, 0])
        if world.video_feed:
            paste_insets(image, world.video_feed.get_frames()[0][index, :1])
        return np.array(image)

    def _draw_inset(self, image: Image.Image, frame: Array, detection: Array) -> None:
        width, height = (_INSET_SCALE * side for side in camera.OVERHEAD_CAMERA.size)
        inset = Image.fromarray(frame.transpose(1, 2, 0)).resize(
            (width, height), Image.Resampling.NEAREST
        )
        is_detected = not np.isnan(detection).any()
        if is_detected:
            center = camera.OVERHEAD_CAMERA.project_points(
                np.array([[*detection, pitch.BALL_RADIUS]]), _INSET_SCALE
            )[0]
            ImageDraw.Draw(inset).circle(center, 9, outline=_DETECTION_COLOR, width=2)
        left, top = 10, image.height - height - 10
        image.paste(inset, (left, top))
        canvas = ImageDraw.Draw(image)
        canvas.rectangle((left - 1, top - 1, left + width, top + height), outline=TEXT_COLOR)
        canvas.text(
            (left, top - 22), "camera" if is_detected else "no detection", TEXT_COLOR, self.font
        )
