"""Renders a 3D view of the robot beside a top-down map of its belief and planned tour."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from simyard.sims.common.arrays import Array
from simyard.sims.household.floor_plan import CELL_SIZE, COMMAND_NAMES, grid_to_world
from simyard.sims.household.maps import DOOR, FURNITURE, WALL
from simyard.sims.household.model import SwitchesModel
from simyard.sims.household.rendering.urdf_visuals import load_urdf_visuals
from simyard.sims.household.simulation import geometry
from simyard.sims.household.state import CommandStatus
from simyard.sims.rendering.camera import PinholeCamera
from simyard.sims.rendering.meshes import MeshInstance, make_box_mesh, make_pose
from simyard.sims.rendering.palette import (
    BACKGROUND_COLOR,
    CATEGORICAL_COLORS,
    GREEN,
    RED,
    TEXT_COLOR,
)
from simyard.sims.rendering.rasterizer import Rasterizer

_SCENE_IMAGE_SIZE = (400, 440)
_MAP_IMAGE_SIZE = (520, 440)
_SUPERSAMPLING = 2
_MARGIN = 12
_TOP_MARGIN = 62
_BOTTOM_MARGIN = 34
_OBSTACLE_COLORS = {
    WALL: (140, 148, 161),
    DOOR: (140, 92, 51),
    FURNITURE: (199, 161, 115),
}
_FLOOR_COLOR = (250, 245, 230)
_ON_COLOR = (255, 205, 30)
_OFF_COLOR = (70, 76, 88)
_CUTAWAY_HEIGHT = 0.22  # Walls are rendered only to this height, so that they occlude nothing.


class FrameState(NamedTuple):
    seconds: float
    pose: Array
    joint_angles: Array
    rocker_angles: Array
    path: Array
    """[n, 2]: the robot's positions so far."""
    state: Any
    belief: Array
    """`state` and `belief` are those after the last completed command."""
    command: int | None
    planned_tour: list[int] | None


class SwitchesRenderer:
    def __init__(self, model: SwitchesModel) -> None:
        self._rasterizer = Rasterizer(_make_camera(0, 0))
        self._floor_plan = model.floor_plan
        self._switch_poses = geometry.compute_switch_poses(model.floor_plan)
        self._font = ImageFont.load_default(17)
        self._small_font = ImageFont.load_default(13)
        obstacles = geometry.compute_obstacles(self._floor_plan)
        low = np.min([center - half_extents for _, center, half_extents in obstacles], axis=0)
        high = np.max([center + half_extents for _, center, half_extents in obstacles], axis=0)
        self._boxes = [_make_box((low + high) / 2, (high - low) / 2, 0, _FLOOR_COLOR)]
        map_area = (
            _MAP_IMAGE_SIZE[0] - 2 * _MARGIN,
            _MAP_IMAGE_SIZE[1] - _TOP_MARGIN - _BOTTOM_MARGIN,
        )
        self._scale = min(*(map_area / (high - low)), 80)
        self._map_center = (low + high) / 2
        self._map_background = Image.new(
            "RGB",
            (_SUPERSAMPLING * _MAP_IMAGE_SIZE[0], _SUPERSAMPLING * _MAP_IMAGE_SIZE[1]),
            BACKGROUND_COLOR,
        )
        canvas = ImageDraw.Draw(self._map_background)
        for symbol, center, half_extents in obstacles:
            height = _CUTAWAY_HEIGHT * (1 + (symbol != WALL) / 2)
            self._boxes.append(_make_box(center, half_extents, height, _OBSTACLE_COLORS[symbol]))
            corners = self._world_to_pixels(
                center + half_extents * np.array([(-1, 1), (1, -1)]), _SUPERSAMPLING
            )
            canvas.rectangle(corners, _OBSTACLE_COLORS[symbol])
        self._robot_visuals = load_urdf_visuals(geometry.ROBOT_URDF)
        self._switch_visuals = load_urdf_visuals(geometry.SWITCH_URDF)
        self._lamp_mesh = make_box_mesh(0.05)
        self._lamp_poses = []
        for x, y, heading in self._switch_poses:
            post_position = np.array([x + 0.06 * np.cos(heading), y + 0.06 * np.sin(heading)])
            self._boxes.append(_make_box(post_position, (0.03, 0.03), 0.85, _OBSTACLE_COLORS[WALL]))
            self._lamp_poses.append(make_pose((*post_position, 0.9)))

    def render_frame(self, frame_state: FrameState) -> Array:
        panels = self._render_scene(frame_state), self._render_map(frame_state)
        return np.hstack([np.asarray(panel) for panel in panels])

    def _render_scene(self, frame_state: FrameState) -> Image.Image:
        x, y, heading = frame_state.pose
        self._rasterizer.camera = _make_camera(x, y)
        arm_angles = dict(zip(("shoulder", "elbow"), frame_state.joint_angles, strict=True))
        instances = self._robot_visuals.get_instances(
            (x, y, geometry.WHEEL_RADIUS), heading, arm_angles
        )
        for (x, y, heading), lamp_pose, angle in zip(
            self._switch_poses, self._lamp_poses, frame_state.rocker_angles, strict=True
        ):
            instances += self._switch_visuals.get_instances(
                (x, y, geometry.SWITCH_HEIGHT), heading, {"hinge": angle}
            )
            lamp_color = _ON_COLOR if angle > 0 else _OFF_COLOR
            instances.append(MeshInstance(self._lamp_mesh, lamp_pose, lamp_color))
        return self._rasterizer.render([*instances, *self._boxes])

    def _world_to_pixels(
        self, positions: Array, scale_factor: int = 1
    ) -> list[tuple[float, float]]:
        image_center = (
            _MAP_IMAGE_SIZE[0] / 2,
            (_MAP_IMAGE_SIZE[1] + _TOP_MARGIN - _BOTTOM_MARGIN) / 2,
        )
        pixels = scale_factor * (
            (positions - self._map_center) * (self._scale, -self._scale) + image_center
        )
        return [(x, y) for x, y in pixels.tolist()]

    def _render_map(self, frame_state: FrameState) -> Image.Image:
        image = self._map_background.copy()
        floor_plan = self._floor_plan
        x, y, heading = frame_state.pose
        canvas = ImageDraw.Draw(image)
        radius = _SUPERSAMPLING * max(0.36 * CELL_SIZE * self._scale, 5)
        canvas.line(
            self._world_to_pixels(frame_state.path, _SUPERSAMPLING),
            (165, 200, 230),
            2 * _SUPERSAMPLING,
            "curve",
        )
        if frame_state.planned_tour:
            planned_path = grid_to_world(
                floor_plan.cell_coordinates[
                    floor_plan.find_shortest_path(
                        frame_state.state["cell"], frame_state.planned_tour
                    )
                ]
            )
            canvas.line(
                self._world_to_pixels(np.vstack([(x, y), planned_path[1:]]), _SUPERSAMPLING),
                GREEN,
                2 * _SUPERSAMPLING,
                "curve",
            )
        robot_pixel, heading_pixel = self._world_to_pixels(
            np.array([(x, y), (x + 0.3 * np.cos(heading), y + 0.3 * np.sin(heading))]),
            _SUPERSAMPLING,
        )
        canvas.circle(robot_pixel, 0.8 * radius, CATEGORICAL_COLORS[0])
        canvas.line([robot_pixel, heading_pixel], TEXT_COLOR, 2 * _SUPERSAMPLING)
        marker_positions = self._switch_poses[:, :2] + 0.4 * grid_to_world(
            floor_plan.wall_directions
        )
        for (pixel_x, pixel_y), belief in zip(
            self._world_to_pixels(marker_positions, _SUPERSAMPLING), frame_state.belief, strict=True
        ):
            bounding_box = pixel_x - radius, pixel_y - radius, pixel_x + radius, pixel_y + radius
            canvas.ellipse(bounding_box, _OFF_COLOR)
            if belief > 0.01:
                canvas.pieslice(bounding_box, -90, 360 * belief - 90, _ON_COLOR)
            canvas.ellipse(bounding_box, outline=TEXT_COLOR, width=_SUPERSAMPLING)
        image = image.reduce(_SUPERSAMPLING)
        self._draw_captions(ImageDraw.Draw(image), frame_state)
        return image

    def _draw_captions(self, canvas: ImageDraw.ImageDraw, frame_state: FrameState) -> None:
        state = frame_state.state
        on_count = np.count_nonzero(frame_state.rocker_angles > 0)
        canvas.text(
            (_MARGIN, 10), f"{frame_state.seconds:.0f} s    {on_count} on", TEXT_COLOR, self._font
        )
        if frame_state.command is not None:
            command_text = (
                f"command {state['step_count'] + 1}: {COMMAND_NAMES[frame_state.command]}"
            )
            canvas.text((_MARGIN, 34), command_text, TEXT_COLOR, self._font)
        elif state["step_count"]:
            result_text, color = (f"{on_count} left on", RED) if on_count else ("All off", GREEN)
            canvas.text((_MARGIN, 34), result_text, color, self._font)
        if state["command_status"] > CommandStatus.SUCCESS:
            status = CommandStatus(state["command_status"]).name.lower()
            status_text = f"{COMMAND_NAMES[state['last_command']]}: {status}"
            canvas.text(
                (_MAP_IMAGE_SIZE[0] - _MARGIN, 34), status_text, RED, self._font, anchor="ra"
            )
        legend = "Yellow: probability of being on.   Green: planned tour.   Blue: path so far."
        canvas.text((_MARGIN, _MAP_IMAGE_SIZE[1] - 24), legend, TEXT_COLOR, self._small_font)


def _make_camera(x: float, y: float) -> PinholeCamera:
    return PinholeCamera(_SCENE_IMAGE_SIZE, (x + 1.1, y - 1.7, 2.3), (x, y, 0.35), 42)


def _make_box(center: Array, half_extents: Any, top: float, color: tuple[int, ...]) -> MeshInstance:
    """Return a box from 1 cm below the floor to the height `top`."""
    half_height = (top + 0.01) / 2
    pose = make_pose((*center[:2], top - half_height))
    return MeshInstance(make_box_mesh((*half_extents[:2], half_height)), pose, color)
