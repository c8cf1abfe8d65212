"""The read-only model of a manipulation task, with every size derived from the robot."""

from typing import Any, ClassVar

import numpy as np

from simyard.sims.arm.kinematics import compute_joint_scales, compute_tool_kinematics
from simyard.sims.arm.library import get_built_in_name, load_robot
from simyard.sims.arm.manipulation.cameras import make_rig_spec
from simyard.sims.arm.manipulation.grasp import (
    check_object_width,
    derive_bare_tool,
    derive_grasp,
    fit_object_width,
)
from simyard.sims.arm.manipulation.objects import (
    BUILT_IN_OBJECTS,
    ObjectShape,
    load_shape,
    make_built_in_shape,
)
from simyard.sims.arm.manipulation.robot_links import (
    get_gripper_link,
    make_arm_servos,
    make_gripper_servo,
    make_links,
)
from simyard.sims.arm.manipulation.settings import (
    ManipulationSettings,
    PickSettings,
    StackSettings,
)
from simyard.sims.arm.manipulation.table_layout import LayoutRequest, find_table_layout
from simyard.sims.arm.robot import GRAVITY
from simyard.sims.common.errors import InputError
from simyard.sims.scene.spec import ContactSensor, SceneObject, SceneSpec
from simyard.sims.world import Model

# Defaults for an arm of nominal size and speed
_NOMINAL_REACH = 0.7  # m
_PERIOD = 0.05  # s
_OBJECT_WIDTH = 0.04  # m
_TOLERANCE = 0.025  # m
_STILL_SPEED = 0.05  # m/s
_TOOL_SPEED = 0.7  # m/s
_YAW_SPEED = 2.5  # rad/s
_GRIPPER_SECONDS = 0.25  # From open to closed
_HALF_DEPTH = 0.15  # m
_GOAL_HEIGHT = 0.3  # m

_DENSITY = 1000  # kg/m^3
_MAX_FORCE_PER_WEIGHT = 30  # A strong gripper grips with no more than this.
_SIZE_COUNT = 9


class ManipulationModel[SettingsT: ManipulationSettings = Any](Model[SettingsT]):
    """The robot, its grasp, the region of the table and the scene. Lengths are in meters."""

    grasps_objects: ClassVar[bool] = True
    """If not, the fingers stay nearly closed, and commands have no gripper entry."""
    nominal_half_width: ClassVar[float] = 0.15
    nominal_seconds: ClassVar[float] = 2.5
    """The time allowed for each object that must be moved."""

    def __init__(self, settings: SettingsT) -> None:
        super().__init__(settings)
        self.robot = robot = load_robot(
            settings.robot, settings.tool, settings.xacro_args, gripper=settings.gripper
        )
        if settings.gripper or not get_built_in_name(settings.robot):
            self.files["robot"] = robot
        gripper = robot.gripper
        if self.grasps_objects and not gripper:
            raise InputError(
                f"{robot.name} cannot grasp: {robot.gripper_error}. Mount a gripper with "
                "task.gripper=FILE."
            )
        self.scale = min(robot.reach / _NOMINAL_REACH, 1.0)
        self.tolerance = settings.tolerance or round(_TOLERANCE * self.scale, 3)
        self.still_speed = _STILL_SPEED * self.scale
        self.shape = shape = self._make_shape()
        if gripper and self.grasps_objects:
            check_object_width(gripper, shape.width, settings.object_size_spread)
        max_scale = 1 + settings.object_size_spread
        self.grasp = (
            derive_grasp(gripper, shape, max_scale) if gripper else derive_bare_tool(robot, shape)
        )
        self.chain = robot.chain._replace(tool_pose=np.ascontiguousarray(self.grasp.tool_pose))
        """The robot's chain, ending at the grasp frame."""
        self.joint_scales = compute_joint_scales(robot.chain, robot.reach)
        self.links = make_links(robot)
        lowest_point = min(
            (piece.get_bounds()[0][2] for link in self.links[:2] for piece in link.pieces),
            default=0.0,
        )
        self.table_height = float(min(lowest_point, 0.0))
        self.layout = find_table_layout(
            robot, self.chain, self.table_height, self._make_layout_request(max_scale)
        )
        self.time_scale = self._compute_time_scale()
        """The factor by which this arm is slower than the nominal one."""
        self.period = _PERIOD * self.time_scale
        self.tool_speed = _TOOL_SPEED * self.scale / self.time_scale
        self.yaw_speed = _YAW_SPEED / self.time_scale
        nominal_speed = self.grasp.open_position / (_GRIPPER_SECONDS * self.time_scale)
        self.gripper_speed = min(gripper.max_speed, nominal_speed) if gripper else 0.0
        """The rate of change of the opening, per second."""
        self.move_seconds = self.nominal_seconds * self.time_scale
        """The time allowed for moving one object."""
        if gripper and self.grasps_objects:
            self.move_seconds += self.grasp.open_position * (
                1 / self.gripper_speed - 1 / nominal_speed
            )
        seconds = settings.episode_seconds or self.move_seconds * self.move_count
        self.episode_steps = max(round(seconds / self.period), 1)
        self.object_mass = settings.object_mass or _DENSITY * shape.volume
        max_force = gripper.max_force if gripper else 0.0
        self.grip_force = min(max_force, _MAX_FORCE_PER_WEIGHT * GRAVITY * self.object_mass)
        pieces = gripper.pieces if gripper else []
        self.pads = sorted({(piece.side, piece.body_index) for piece in pieces if piece.side})
        """The side and the gripper body of each pad. The scene senses each on each object."""
        self.scene_spec = self._make_scene_spec()
        self.rig_spec = make_rig_spec(self) if settings.sensing == "pixels" else None

    @property
    def object_name(self) -> str:
        return "cube"

    @property
    def object_count(self) -> int:
        return 1

    @property
    def move_count(self) -> int:
        """The number of objects that an episode must move."""
        return 1

    def get_notes(self) -> list[str]:
        robot = self.robot
        layout = self.layout
        depth, width = 2 * layout.half_extents
        grip = f", gripped with {self.grip_force:.3g} N" if self.grasps_objects else ""
        pixel_keys = () if self.rig_spec else ("image_size", "appearance_spread")
        return [
            *self.describe_ignored_settings(pixel_keys, "without task.sensing=pixels"),
            f"Robot {robot.name}: {len(robot.joints)} joints from {robot.joints[0]} to "
            f"{robot.joints[-1]}, reach {robot.reach:.2f} m.",
            *(note for note in robot.notes if not (robot.gripper and note.startswith("Frozen"))),
            *(robot.gripper.notes if robot.gripper else []),
            f"Object: {100 * self.shape.width:.3g} cm wide, {self.object_mass:.3g} kg{grip}.",
            f"Table: {depth:.2f} by {width:.2f} m around ({layout.center[0]:z.2f}, "
            f"{layout.center[1]:z.2f}), reached up to a height of {layout.max_height:.2f} m.",
            f"Episodes last {self.episode_steps * self.period:.3g} s, with a command every "
            f"{self.period:g} s and a tool speed of up to {self.tool_speed:.2f} m/s.",
        ]

    def get_plant_identity(self) -> tuple[str, str]:
        return self.robot.name, self.robot.digest

    def matches_plant(self, digest: str) -> bool:
        return digest == self.robot.digest

    def _make_shape(self) -> ObjectShape:
        width = self.settings.object_size
        if self.object_name in BUILT_IN_OBJECTS:
            default_width = _OBJECT_WIDTH * self.scale
            if gripper := self.robot.gripper:
                default_width = fit_object_width(gripper, default_width)
            return make_built_in_shape(self.object_name, width or round(default_width, 3))
        self.files["object"] = shape = load_shape(self.object_name)
        return shape.resize(width) if width else shape

    def _make_layout_request(self, max_scale: float) -> LayoutRequest:
        width, _, height = max_scale * self.shape.extents
        required_height = max(self.object_count, 2) * height
        goal_height = _GOAL_HEIGHT * self.scale + self.shape.rest_height
        return LayoutRequest(
            half_depth=_HALF_DEPTH * self.scale,
            half_width=self.nominal_half_width * self.scale,
            margin=width / 2 + self.grasp.push_radius,
            min_height=self.shape.rest_height,
            required_height=required_height,
            preferred_height=max(goal_height, required_height),
        )

    def _compute_time_scale(self) -> float:
        jacobian = compute_tool_kinematics(self.chain, self.layout.home_angles[None])[1][0]
        joint_speeds = np.abs(np.linalg.pinv(jacobian[:5], 0.01)[:, :3]) * _TOOL_SPEED * self.scale
        ratio = (joint_speeds / self.robot.drives.max_speed[:, None]).max()
        return float(np.clip(np.floor(2 * ratio + 0.25) / 2, 1, 5))

    def _make_scene_spec(self) -> SceneSpec:
        settings = self.settings
        servos = make_arm_servos(self.robot, self.period)
        if gripper := self.robot.gripper:
            servos.append(
                make_gripper_servo(gripper, self.grip_force, self.gripper_speed, self.period)
            )
        mass = self.object_mass
        inertia = mass * self.shape.unit_inertia
        scene_object = SceneObject(self.shape.pieces, mass, inertia, settings.object_friction)
        spread = settings.object_size_spread
        return SceneSpec(
            links=self.links,
            servos=servos,
            period=self.period,
            objects=(scene_object,) * self.object_count,
            contact_sensors=tuple(
                ContactSensor(get_gripper_link(self.robot, body), object_index)
                for object_index in range(self.object_count)
                for _, body in self.pads
            ),
            compensates_gravity=True,
            ground_height=self.table_height,
            size_scales=tuple(np.linspace(1 - spread, 1 + spread, _SIZE_COUNT if spread else 1)),
        )


class PushModel(ManipulationModel[ManipulationSettings]):
    grasps_objects = False
    nominal_seconds = 5.0


class PickModel(ManipulationModel[PickSettings]):
    @property
    def object_name(self) -> str:
        name = self.settings.object
        return name.lower() if name.lower() in BUILT_IN_OBJECTS else name


class StackModel(ManipulationModel[StackSettings]):
    nominal_half_width = 0.2
    nominal_seconds = 3.0

    @property
    def object_count(self) -> int:
        return self.settings.blocks

    @property
    def move_count(self) -> int:
        return self.settings.blocks - 1


class SkillsModel(ManipulationModel[ManipulationSettings]):
    nominal_seconds = 4.0

    def __init__(self, settings: ManipulationSettings) -> None:
        if settings.sensing != "state":
            raise InputError(
                "A skill's command names an object by its pose, so it needs task.sensing=state. "
                "arm-push, arm-pick and arm-stack take task.sensing=pixels."
            )
        super().__init__(settings)

    @property
    def object_count(self) -> int:
        return 4
