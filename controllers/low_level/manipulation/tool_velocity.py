"""Velocity control of a tool that points down, by damped least squares."""

import math
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from simyard.controllers.controller import Controller
from simyard.sims.arm.kinematics import compute_tool_kinematics, solve_damped_least_squares
from simyard.sims.arm.manipulation.model import ManipulationModel
from simyard.sims.arm.manipulation.plant import GRIPPER_SIGNAL, ManipulationPlant
from simyard.sims.arm.robot import KinematicChain
from simyard.sims.common.arrays import Array
from simyard.sims.common.fields import Signal, make_signals
from simyard.sims.jit.kernels import jit_cached

_GAIN = 0.5  # The fraction of the tilt, or of the distance to a bound, that one period covers
_POSTURE_GAIN = 0.05
_MAX_YAW = 0.75 * math.pi
# Fractions of the arm's reach. With this small a weight, five joints give up tilt for position.
_DAMPING = 0.015
_ORIENTATION_WEIGHT = 0.06
_BOUNDS_MARGIN = 0.1


class _Limits(NamedTuple):
    tool_low: Array
    tool_high: Array
    home_angles: Array
    joint_scales: Array
    max_joint_speeds: Array
    home_yaw: float
    reach: float
    period: float


class ToolVelocitySolver:
    """Maps tool commands to joint velocities, and keeps the tool over the table's region."""

    def __init__(self, model: ManipulationModel) -> None:
        layout = model.layout
        reach = model.robot.reach
        extents = layout.half_extents + _BOUNDS_MARGIN * reach + model.grasp.push_radius
        self._chain = model.chain
        self._command_scales = np.array([*[model.tool_speed] * 3, model.yaw_speed])
        self._limits = _Limits(
            tool_low=layout.center + np.append(-extents, 1.05 * model.grasp.tip_depth),
            tool_high=layout.center + np.append(extents, layout.max_height + model.shape.width),
            home_angles=layout.home_angles,
            joint_scales=model.joint_scales,
            max_joint_speeds=model.robot.drives.max_speed,
            home_yaw=layout.home_yaw,
            reach=reach,
            period=model.period,
        )

    def compute_joint_velocities(self, angles: Array, commands: Array) -> Array:
        velocities = commands[:, :4] * self._command_scales
        return _solve(self._chain, self._limits, np.ascontiguousarray(angles), velocities)


class ToolVelocity(Controller[ManipulationPlant]):
    """A command is the tool's velocity along x, y and z, its yaw rate, and the gripper's."""

    command = "tool velocities"

    def __init__(self, plant: ManipulationPlant) -> None:
        super().__init__(plant)
        self._solver = ToolVelocitySolver(plant.model)
        self.command_space = Box(-1, 1, (len(self.signals()),), np.float32)

    def signals(self) -> list[Signal]:
        model = self.plant.model
        return [
            *make_signals("xyz", "m/s", [model.tool_speed] * 3),
            Signal("yaw", "rad/s", model.yaw_speed),
            *([GRIPPER_SIGNAL] if model.grasps_objects else []),
        ]

    def carry_out(self, commands: Array) -> None:
        self.drive(self.plant.all_indices, commands)

    def drive(self, indices: Array, commands: Array) -> None:
        """Apply `commands` for one period to the environments `indices`."""
        velocities = self._solver.compute_joint_velocities(self.plant.angles[indices], commands)
        self.plant.drive(indices, velocities, commands[:, -1])


@jit_cached
def _solve(chain: KinematicChain, limits: _Limits, angles: Array, velocities: Array) -> Array:
    count, joint_count = angles.shape
    poses, jacobians = compute_tool_kinematics(chain, angles)
    rate = _GAIN / limits.period
    twists = np.empty((count, 6))
    postures = np.zeros((count, joint_count))
    scales = np.empty((count, joint_count))
    for i in range(count):
        pose = poses[i]
        for axis in range(3):
            low = rate * (limits.tool_low[axis] - pose[axis, 3])
            high = rate * (limits.tool_high[axis] - pose[axis, 3])
            twists[i, axis] = min(max(velocities[i, axis], low), high)
        twists[i, 3] = -rate * pose[1, 2]
        twists[i, 4] = rate * pose[0, 2]
        yaw = math.atan2(pose[1, 0], pose[0, 0]) - limits.home_yaw
        yaw = (yaw + math.pi) % (2 * math.pi) - math.pi
        twists[i, 5] = min(max(velocities[i, 3], -rate * (_MAX_YAW + yaw)), rate * (_MAX_YAW - yaw))
        for joint in range(joint_count):
            scales[i, joint] = limits.joint_scales[joint]
            if joint_count > 6:  # A redundant arm also drifts towards its home posture.
                offset = limits.home_angles[joint] - angles[i, joint]
                postures[i, joint] = _POSTURE_GAIN / limits.period * offset
                for row in range(6):
                    twists[i, row] -= jacobians[i, row, joint] * postures[i, joint]

    weight = _ORIENTATION_WEIGHT * limits.reach
    damping = _DAMPING * limits.reach
    speeds = solve_damped_least_squares(jacobians, twists, weight, scales, damping)
    # Solve again without the joints that would run into a limit.
    for i in range(count):
        for joint in range(joint_count):
            next_angle = angles[i, joint] + speeds[i, joint] * limits.period
            if not chain.low[joint] < next_angle < chain.high[joint]:
                scales[i, joint] *= 0.05
    speeds = solve_damped_least_squares(jacobians, twists, weight, scales, damping)
    for i in range(count):
        excess = 1.0
        for joint in range(joint_count):
            speeds[i, joint] += postures[i, joint]
            excess = max(excess, abs(speeds[i, joint]) / limits.max_joint_speeds[joint])
        for joint in range(joint_count):
            speeds[i, joint] /= excess
    return speeds
