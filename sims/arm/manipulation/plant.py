"""The arm, its gripper and the objects, as the machine that a controller drives."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from simyard.sims.arm.kinematics import compute_tool_kinematics
from simyard.sims.arm.manipulation.model import ManipulationModel
from simyard.sims.arm.manipulation.robot_links import SERVO_LAG_PERIODS
from simyard.sims.common.arrays import Array, clip_array
from simyard.sims.common.fields import Signal, make_signals
from simyard.sims.scene.scene import make_scene

GRIPPER_SIGNAL = Signal("gripper", "-1 closes and 1 opens")
_CLOSED_TARGET = -0.25  # Fraction of the open position. A thin object still gets a firm grip.


class SkillReport(NamedTuple):
    """The outcome of each environment's last skill."""

    succeeded: Array
    failed: Array
    seconds: Array


class ManipulationPlant:
    """A raw action is each joint's velocity as a fraction of its cruise speed, and the gripper's.

    The attributes have a row for each environment, and are updated in place.
    """

    def __init__(self, count: int, model: ManipulationModel) -> None:
        self.count = count
        self.model = model
        self.all_indices = np.arange(count)
        self.scene = make_scene(model.scene_spec, count, model.settings.engine)
        state = self.scene.state
        joint_count = len(model.robot.joints)
        self.action_space = Box(-1, 1, (joint_count + int(model.grasps_objects),), np.float32)
        self.angles = state.joint_positions[:, :joint_count]
        self.speeds = state.joint_velocities[:, :joint_count]
        self.object_positions = state.object_poses[..., :3]
        self.tool_poses = np.zeros((count, 3, 4))
        self.tool_velocities = np.zeros((count, 3))
        self.finger_gaps = np.zeros(count)
        self.size_scales = np.ones(count)
        self.is_held = np.zeros((count, model.object_count), bool)
        """Whether a pad on each side touches the object."""
        self.is_touched = np.zeros((count, model.object_count), bool)
        self.step_counts = np.zeros(count, int)
        self.skill_report: SkillReport | None = None
        self.before_period: Callable[[Array], None] | None = None
        """Called with the indices that are about to advance."""
        self._is_left_pad = np.array([side < 0 for side, _ in model.pads], bool)

    def signals(self) -> list[Signal]:
        robot = self.model.robot
        signals = make_signals(robot.joints, "rad/s, or m/s if prismatic", robot.tuning.cruise)
        return [*signals, GRIPPER_SIGNAL][: self.action_space.shape[0]]

    def reset_state(self, indices: Array, angles: Array) -> None:
        """Restart at rest, with the poses and parameters that have been written to the scene."""
        model = self.model
        self.angles[indices] = angles
        opening = model.grasp.open_position if model.grasps_objects else model.grasp.push_position
        self.scene.state.joint_positions[indices, angles.shape[1] :] = opening
        self.scene.reset(indices)
        self.step_counts[indices] = 0
        self._update_measurements(indices)

    def apply(self, actions: Array, /) -> None:
        cruise_speeds = self.model.robot.tuning.cruise
        self.drive(
            self.all_indices, actions[:, : len(cruise_speeds)] * cruise_speeds, actions[:, -1]
        )

    def drive(self, indices: Array, joint_velocities: Array, gripper_commands: Array) -> None:
        """Advance `indices` by one period. A gripper command of -1 closes, and 1 opens."""
        if self.before_period:
            self.before_period(indices)
        model = self.model
        joint_count = joint_velocities.shape[1]
        targets = self.scene.state.joint_positions[indices]
        # With this lead, a servo's mean velocity over the period is the commanded one.
        lead_seconds = (SERVO_LAG_PERIODS + 0.5) * model.period
        targets[:, :joint_count] = clip_array(
            targets[:, :joint_count] + lead_seconds * joint_velocities,
            model.chain.low,
            model.chain.high,
        )
        if model.robot.gripper:
            fractions = _CLOSED_TARGET + (1 - _CLOSED_TARGET) * (gripper_commands + 1) / 2
            openings = fractions * model.grasp.open_position
            errors = (openings if model.grasps_objects else model.grasp.push_position) - targets[
                :, -1
            ]
            max_lead = lead_seconds * model.gripper_speed
            targets[:, -1] += clip_array(errors, -max_lead, max_lead)
        self.scene.step(indices, targets)
        self.step_counts[indices] += 1
        self._update_measurements(indices)

    def get_rest_heights(self, indices: Array) -> Array:
        """Return the z coordinate of the center of an object that rests on the table."""
        model = self.model
        return np.asarray(model.table_height + model.shape.rest_height * self.size_scales[indices])

    def get_still_objects(self, fraction: float = 1.0) -> Array:
        """Return [n, objects]: whether center and sides move under `fraction * still_speed`."""
        velocities = self.scene.state.object_velocities
        speeds = np.sqrt(np.square(velocities).reshape(self.count, -1, 2, 3).sum(axis=-1))
        side_speeds = speeds[..., 1] * self.model.shape.width / 2
        max_speed = fraction * self.model.still_speed
        return np.asarray(np.maximum(speeds[..., 0], side_speeds) < max_speed)

    def _update_measurements(self, indices: Array) -> None:
        model = self.model
        state = self.scene.state
        poses, jacobians = compute_tool_kinematics(
            model.chain, np.ascontiguousarray(self.angles[indices])
        )
        self.tool_poses[indices] = poses
        self.tool_velocities[indices] = (jacobians[:, :3] * self.speeds[indices, None]).sum(axis=2)
        if gripper := model.robot.gripper:
            openings = state.joint_positions[indices, -1]
            grasps = gripper.grasps
            self.finger_gaps[indices] = np.interp(openings, grasps.openings, grasps.widths)
            contacts = state.contacts[indices].reshape(len(indices), model.object_count, -1)
            touches_left = contacts[..., self._is_left_pad].any(axis=2)
            touches_right = contacts[..., ~self._is_left_pad].any(axis=2)
            self.is_held[indices] = touches_left & touches_right
            self.is_touched[indices] = touches_left | touches_right


def get_gripper_command(model: ManipulationModel, opening: float) -> float:
    """Return the command that brings empty fingers to `opening`, or -1 with no gripper."""
    if not model.robot.gripper:
        return -1.0
    fraction = opening / model.grasp.open_position
    return 2 * (fraction - _CLOSED_TARGET) / (1 - _CLOSED_TARGET) - 1
