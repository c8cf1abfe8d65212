"""The manipulation tasks' renderer."""

from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from simyard.sims.arm.manipulation.cameras import OBJECT_COLORS
from simyard.sims.arm.manipulation.robot_links import get_gripper_link
from simyard.sims.common.arrays import Array
from simyard.sims.rendering.camera import PinholeCamera
from simyard.sims.rendering.meshes import MeshInstance, make_box_mesh, make_pose
from simyard.sims.rendering.palette import BACKGROUND_COLOR, GREEN, RED, TEXT_COLOR
from simyard.sims.rendering.pixel_sensing import paste_insets
from simyard.sims.rendering.rasterizer import Rasterizer
from simyard.sims.scene.visuals import SceneVisuals

if TYPE_CHECKING:
    from simyard.sims.arm.manipulation.task import ManipulationWorld
    from simyard.sims.rendering.mesh_window import MeshWindow

_TABLE_COLOR = 240, 226, 200
_SHADOW_COLOR = 150, 139, 121
_CIRCLE = np.array([(np.cos(angle), np.sin(angle), 0) for angle in np.linspace(0, 2 * np.pi, 25)])


class ManipulationRenderer:
    def __init__(self, world: ManipulationWorld, window: bool) -> None:
        self._world = world
        model = world.model
        robot = model.robot
        visuals = robot.visuals
        if robot.gripper:
            visuals = [visual for visual in visuals if visual["body"] != robot.chain.tool_frame] + [
                visual | {"body": get_gripper_link(robot, visual["body"])}
                for visual in robot.gripper.visuals
            ]
        self._visuals = SceneVisuals(model.scene_spec, visuals, OBJECT_COLORS)
        base = np.append(robot.chain.pivots[0, :2], model.table_height)
        forward = model.layout.center - base
        self.camera = _make_camera(base, forward, robot.reach)
        half_extents = model.layout.half_extents + np.abs(forward[:2]) / 2 + 0.1 * robot.reach
        thickness = 0.02 * robot.reach
        self._table = MeshInstance(
            make_box_mesh((*half_extents, thickness)),
            make_pose(base + 0.6 * forward - (0, 0, thickness)),
            _TABLE_COLOR,
        )
        background = Image.new("RGB", self.camera.size, BACKGROUND_COLOR)
        self._rasterizer = Rasterizer(self.camera, (self._table,), background)
        self._font = ImageFont.load_default(17)
        self._window: MeshWindow | None = None
        if window:
            from simyard.sims.rendering import mesh_window

            self._window = mesh_window.MeshWindow(self.camera)
        self._goal_mesh = make_box_mesh(np.full(3, model.tolerance / 6))

    def render_frame(self, index: int) -> Array | None:
        world = self._world
        model = world.model
        plant = world.plant
        instances = self._visuals.get_instances(plant.scene, index)
        goal = world.assignment.targets[index]
        color = GREEN if world.is_solved(world.features)[index] else RED
        marker = MeshInstance(self._goal_mesh, make_pose(goal), color)
        if self._window:
            self._window.show([self._table, marker, *instances])
            return None
        shadows = self._visuals.make_shadows(instances, _SHADOW_COLOR)
        marker_shadow = marker.make_shadow(model.table_height, color)
        image = self._rasterizer.render([*instances, marker, marker_shadow, *shadows])
        canvas = ImageDraw.Draw(image)
        canvas.line(self.camera.project_points(goal + model.tolerance * _CIRCLE), color, 2)
        seconds = plant.step_counts[index] * model.period
        distance = np.linalg.norm(world.features.carry[index])
        canvas.text(
            (14, 10), f"{seconds:.2f} s    {100 * distance:.1f} cm to go", TEXT_COLOR, self._font
        )
        camera_images = world.render_camera_images(np.array([index]))
        paste_insets(image, (images[0] for images in camera_images.values()))
        return np.array(image)

    def close(self) -> None:
        if self._window:
            self._window.close()


def _make_camera(base: Array, forward: Array, reach: float) -> PinholeCamera:
    """Return a three-quarter front view of the arm and the region of the table."""
    yaw = np.arctan2(forward[1], forward[0]) - np.radians(50)
    pitch = np.radians(20)
    direction = np.array([np.cos(yaw) * np.cos(pitch), np.sin(yaw) * np.cos(pitch), np.sin(pitch)])
    target = base + 0.7 * forward + (0, 0, 0.27 * reach)
    return PinholeCamera(
        (640, 480), (target + 1.75 * reach * direction).tolist(), target.tolist(), 38
    )
