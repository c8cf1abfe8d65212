"""Operational-space control of the arm (Khatib 1987), in its velocity-limited form."""

import numpy as np
from gymnasium.spaces import Box

from simyard.controllers.controller import Controller
from simyard.controllers.low_level.joint_space import (
    BANDWIDTH,
    MAX_TICK_SECONDS,
    compute_inverse_dynamics,
    split_period,
)
from simyard.sims.arm.model import ArmModel
from simyard.sims.arm.plant import ArmPlant
from simyard.sims.arm.reference_trajectory import limit_to_braking_speeds
from simyard.sims.common.arrays import Array
from simyard.sims.common.fields import Signal

TOOL_SPEEDS = "tool speeds"
_TWIST_COMPONENTS = ("velocity", "m/s"), ("spin", "rad/s")
_MAX_ANGULAR_SPEED = 2.0  # rad/s, at a command of 1
_ANTI_WINDUP_FRACTION = 0.03  # Of the arm's reach
_POSTURE_GAIN = 2.0
_DAMPING = 0.03


def get_twist_scale(model: ArmModel) -> Array:
    """Return the tool twist at a command of 1: linear only, unless goals have an orientation."""
    scales = np.divide([model.robot.reach, _MAX_ANGULAR_SPEED], model.time_scale)
    return np.repeat(scales, [3, 3 if model.orientation_weight else 0])


class OperationalSpace(Controller[ArmPlant]):
    """A command is the end effector's velocity. The null space tracks the home position."""

    command = TOOL_SPEEDS

    def __init__(self, plant: ArmPlant) -> None:
        super().__init__(plant)
        self._model = model = plant.model
        self._twist_scale = get_twist_scale(model)
        self.command_space = Box(-1, 1, self._twist_scale.shape, np.float32)
        self._tick_count, self._tick_seconds = split_period(model.period, MAX_TICK_SECONDS)
        self._reference_positions = np.zeros((plant.count, 3))
        # Without a lower bound on the inertias, a light wrist would get nearly all of the motion.
        inertia = model.robot.tuning.inertia * model.joint_scales**2
        self._inertia_regularizer = np.diag(0.5 * inertia.mean() / model.joint_scales**2)
        lengths = np.repeat([model.robot.reach, 3.0], 3)[: len(self._twist_scale)]
        self._damping = np.diag((_DAMPING * lengths) ** 2 / inertia.mean())

    def signals(self) -> list[Signal]:
        labels = [
            (f"tool {kind} {axis}", unit) for kind, unit in _TWIST_COMPONENTS for axis in "xyz"
        ]
        return [
            Signal(*label, float(scale))
            for label, scale in zip(labels, self._twist_scale, strict=False)
        ]

    def begin(self, indices: Array) -> None:
        self._reference_positions[indices] = self._model.kinematics(
            self.plant.joints.angles[indices]
        )[0][..., 3]

    def carry_out(self, commands: Array) -> None:
        model = self._model
        tick_seconds = self._tick_seconds
        for _ in range(self._tick_count):
            angles, speeds = self.plant.joints
            mass_matrices, bias = model.dynamics(angles, speeds)
            target_speeds = self._compute_joint_speeds(
                angles, mass_matrices, commands * self._twist_scale
            )
            accelerations = (
                2
                * BANDWIDTH
                * (limit_to_braking_speeds(model, angles, target_speeds, tick_seconds) - speeds)
            )
            torques = compute_inverse_dynamics(
                model, mass_matrices, bias, speeds, accelerations, tick_seconds
            )
            self.plant.apply_torques(torques, tick_seconds)

    def _compute_joint_speeds(self, angles: Array, mass_matrices: Array, twists: Array) -> Array:
        """Map `twists` through the dynamically consistent inverse, M^-1 J' (J M^-1 J')^-1."""
        robot = self._model.robot
        poses, jacobians = self._model.kinematics(angles)
        jacobians = jacobians[:, : twists.shape[1]]
        tool_positions = poses[..., 3]
        anti_windup_limit = _ANTI_WINDUP_FRACTION * robot.reach
        position_error = (self._reference_positions - tool_positions).clip(
            -anti_windup_limit, anti_windup_limit
        )
        self._reference_positions = (
            tool_positions + position_error + twists[:, :3] * self._tick_seconds
        )
        twists[:, :3] += BANDWIDTH / 2 * position_error
        posture_speeds = (
            _POSTURE_GAIN / self._model.time_scale * (robot.workspace.home_position - angles)
        )
        posture_speeds = posture_speeds.clip(-robot.tuning.cruise / 2, robot.tuning.cruise / 2)[
            ..., None
        ]
        weighted_transpose = np.linalg.solve(
            mass_matrices + self._inertia_regularizer, jacobians.transpose(0, 2, 1)
        )
        residual = twists[..., None] - jacobians @ posture_speeds
        multipliers = np.linalg.solve(jacobians @ weighted_transpose + self._damping, residual)
        target_speeds = (posture_speeds + weighted_transpose @ multipliers)[..., 0]
        speed_ratio = np.abs(target_speeds / robot.tuning.cruise).max(axis=1, keepdims=True)
        return np.asarray(target_speeds / np.maximum(speed_ratio, 1))
