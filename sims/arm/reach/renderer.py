"""The reaching task's renderer."""

from collections import defaultdict
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from simyard.sims.arm.plant import ALL_ROWS, JointState
from simyard.sims.arm.visuals import RobotVisuals
from simyard.sims.common.arrays import Array
from simyard.sims.rendering.camera import PinholeCamera
from simyard.sims.rendering.meshes import MeshInstance, make_box_mesh, make_pose, make_sphere_mesh
from simyard.sims.rendering.palette import BACKGROUND_COLOR, GREEN, RED, TEXT_COLOR
from simyard.sims.rendering.rasterizer import Rasterizer

if TYPE_CHECKING:
    from simyard.sims.arm.reach.task import ArmReach
    from simyard.sims.rendering.mesh_window import MeshWindow

_FLOOR_COLOR = 228, 232, 238
_GRID_COLOR = 203, 209, 218
_SHADOW_COLOR = 186, 192, 203
_OBSTACLE_COLOR = 242, 191, 77
_AXIS_COLORS = (220, 40, 40), (30, 160, 60), (40, 90, 220)
_get_sphere_mesh = lru_cache(64)(make_sphere_mesh)


class ReachRenderer:
    def __init__(self, world: ArmReach, window: bool) -> None:
        self._world = world
        robot = world.robot
        self._reach = robot.reach
        self._floor_height = robot.shapes.floor_height[0]
        self._has_floor = np.isfinite(self._floor_height)
        self._base_position = robot.chain.pivots[0] * (1, 1, 0)
        self.camera = self._make_camera()
        self._window: MeshWindow | None = None
        if window:
            from simyard.sims.rendering import mesh_window

            self._window = mesh_window.MeshWindow(self.camera)
        self._robot_visuals = RobotVisuals(robot)
        self._rasterizer = Rasterizer(self.camera, background=self._draw_floor())
        self._floor_mesh = make_box_mesh((self._reach, self._reach, 0.001))
        self._unit_post_mesh = make_box_mesh((self._reach / 600, self._reach / 600, 0.5))
        self._font = ImageFont.load_default(17)
        self._tool_paths: dict[int, list[Array]] = defaultdict(list)

    def render_frame(self, index: int) -> Array | None:
        world = self._world
        rows = np.array([index])
        angles = world.plant.joints.angles[index]
        goal = world.goals[index]
        clock = world.plant.clock[index]
        features = world.compute_features(
            rows, JointState(*(array[rows] for array in world.plant.joints))
        )
        is_solved = world.is_solved(world.compute_features(ALL_ROWS, world.plant.joints))
        color = GREEN if is_solved[index] else RED
        links = self._robot_visuals.get_instances(angles)
        spheres = [
            MeshInstance(_get_sphere_mesh(world.model.tolerance), make_pose(goal[:, 3]), color),
            *(
                MeshInstance(_get_sphere_mesh(radius), make_pose(center), _OBSTACLE_COLOR)
                for *center, radius in world.spheres[index]
            ),
        ]
        instances = links + spheres
        if self._window:
            if self._has_floor:
                floor_pose = make_pose(self._project_to_floor(self._base_position))
                instances.insert(0, MeshInstance(self._floor_mesh, floor_pose, _FLOOR_COLOR))
            self._window.show(instances)
            return None
        if self._has_floor:
            # Shadows, and a line from the goal to the floor, are depth cues.
            instances += self._robot_visuals.make_shadows(links, self._floor_height, _SHADOW_COLOR)
            instances += [item.make_shadow(self._floor_height, _SHADOW_COLOR) for item in spheres]
            post_pose = make_pose((goal[:, 3] + self._project_to_floor(goal[:, 3])) / 2)
            post_pose[2, 2] = goal[2, 3] - self._floor_height
            instances.append(MeshInstance(self._unit_post_mesh, post_pose, color, is_lit=False))
        path = self._tool_paths[index]
        if not clock:
            path.clear()
        path.append(features.tool_position[0])

        image = self._rasterizer.render(instances)
        canvas = ImageDraw.Draw(image)
        canvas.line(self.camera.project_points(np.array(path)), TEXT_COLOR, 2)
        canvas.circle(self.camera.project_points(goal[None, :, 3])[0], 12, outline=color, width=2)
        distance, angle = np.linalg.norm(features.pose_error.reshape(2, 3), axis=1)
        caption = f"{clock:.2f} s    {100 * distance:.1f} cm"
        if world.model.orientation_weight:
            caption += f" and {np.degrees(angle):.0f}°"
            self._draw_axes(canvas, goal, 1)
            self._draw_axes(canvas, world.model.kinematics(angles[None])[0][0], 3)
        canvas.text((14, 10), f"{caption} to go", TEXT_COLOR, self._font)
        if world.has_collided[index]:
            canvas.text((14, 34), "Collision", RED, font_size=30)
        return np.array(image)

    def close(self) -> None:
        if self._window:
            self._window.close()

    def _make_camera(self) -> PinholeCamera:
        """Return a three-quarter front view, from a higher elevation for a planar arm."""
        workspace = self._world.robot.workspace
        reach = self._reach
        center = (workspace.goal_low + workspace.goal_high) / 2
        *_, height = workspace.goal_high - workspace.goal_low
        forward = center - self._base_position
        yaw = np.arctan2(forward[1], forward[0]) * bool(workspace.has_goal_box) - np.radians(55)
        pitch = np.radians(16 if height > 0.1 * reach else 48)
        target = np.append(self._base_position[:2] + 0.4 * forward[:2], center[2] + 0.11 * height)
        eye_direction = np.array(
            [np.cos(yaw) * np.cos(pitch), np.sin(yaw) * np.cos(pitch), np.sin(pitch)]
        )
        return PinholeCamera(
            (640, 480),
            (target + (2.75 if workspace.has_goal_box else 3.3) * reach * eye_direction).tolist(),
            target.tolist(),
            38,
        )

    def _project_to_floor(self, points: Array) -> Array:
        return np.asarray(points * (1, 1, 0) + (0, 0, self._floor_height))

    def _draw_floor(self) -> Image.Image:
        supersampling = 3
        grid_ticks = np.linspace(-0.9, 0.9, 10) * self._reach
        image = Image.new(
            "RGB",
            (self.camera.size[0] * supersampling, self.camera.size[1] * supersampling),
            BACKGROUND_COLOR,
        )
        if self._has_floor:
            canvas = ImageDraw.Draw(image)
            grid = self._project_to_floor(
                self._base_position
                + np.stack(np.meshgrid(grid_ticks, grid_ticks, [0]), -1)[:, :, 0]
            )
            canvas.polygon(
                self.camera.project_points(grid[[0, 0, -1, -1], [0, -1, -1, 0]], supersampling),
                _FLOOR_COLOR,
            )
            for line in (*grid, *grid.transpose(1, 0, 2)):
                canvas.line(
                    self.camera.project_points(line[[0, -1]], supersampling),
                    _GRID_COLOR,
                    supersampling,
                )
        return image.reduce(supersampling)

    def _draw_axes(self, canvas: ImageDraw.ImageDraw, pose: Array, width: int) -> None:
        for axis, color in zip(pose.T, _AXIS_COLORS, strict=False):
            endpoints = pose[:, 3] + np.outer([0, 0.14 * self._reach / width**0.3], axis)
            canvas.line(self.camera.project_points(endpoints), color, width)
