"""The plant for a batch of arms: joint sensors, torque inputs and velocity motors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from simyard.sims.arm.model import ArmModel
from simyard.sims.arm.simulation.backend import Arms, limit_speeds, make_backend
from simyard.sims.common.arrays import Array, clip_array, validate_float_array
from simyard.sims.common.fields import Signal, make_signals
from simyard.sims.jit.kernels import jit_cached
from simyard.sims.physics.divergence import DivergenceError

Rows = Array | slice
ALL_ROWS = slice(None)
ANGLE_UNIT = "rad, or m for a prismatic joint"
SPEED_UNIT = "rad/s, or m/s for a prismatic joint"
_StepMethod = Callable[[Arms, Array, float], tuple[Array, Array]]


class JointState(NamedTuple):
    """Arrays [n, joints] in rad and rad/s, or m and m/s for a prismatic joint."""

    angles: Array
    speeds: Array


class ArmPlant:
    """A batch of arms. Inputs are [n, joints]. With `rows`, only those arms and clocks advance."""

    def __init__(self, num_envs: int, model: ArmModel) -> None:
        self.count = num_envs
        self.model = model
        self.robot = model.robot
        shape = num_envs, len(self.robot.joints)
        self.action_space = Box(-1, 1, shape[1:], np.float32)
        self.joints = JointState(np.zeros(shape), np.zeros(shape))
        self.clock = np.zeros(num_envs)
        """Seconds since each episode began."""
        self.motion_segments: list[tuple[Array, float]] = []
        """The final angles and duration of each plant step, until the world clears the list."""
        settings = model.settings
        body_count = len(self.robot.bodies.masses)
        self._mass_scales = np.ones((num_envs, body_count)) if settings.mass_spread else None
        self._friction = np.zeros(shape) if settings.friction else None
        self._backend = make_backend(settings.engine, self.robot, num_envs, model.time_scale)

    def reset_state(self, indices: Array, angles: Array, uniform: Callable[..., Array]) -> None:
        """Put the arms at rest at `angles`, and randomize masses and friction with `uniform`."""
        settings = self.model.settings
        robot = self.robot
        self.joints.angles[indices] = angles
        self.joints.speeds[indices] = 0
        self.clock[indices] = 0
        if self._mass_scales is not None:
            spread = settings.mass_spread
            self._mass_scales[indices] = uniform(
                indices, 1 - spread, 1 + spread, self._mass_scales.shape[1]
            )
        if self._friction is not None:
            max_friction = settings.friction * robot.tuning.torque
            added_friction = uniform(indices, 0, max_friction, len(max_friction))
            self._friction[indices] = robot.drives.friction + added_friction

    def signals(self) -> list[Signal]:
        return make_signals(
            self.robot.joints, "N m, or N for a prismatic joint", self.robot.tuning.torque
        )

    def apply(self, actions: Array) -> None:
        """Apply raw actions: joint torques, as fractions of `robot.tuning.torque`."""
        self.apply_torques(actions * self.robot.tuning.torque, self.model.period)

    def apply_torques(self, torques: Array, seconds: float, rows: Rows = ALL_ROWS) -> None:
        """Apply `torques`, in N m or N and clipped to the effort limits, for `seconds`."""
        max_effort = self.robot.drives.max_effort
        torques = validate_float_array(torques, self.joints.angles.shape, "torques")
        torques = clip_array(torques, -max_effort, max_effort)
        self._step(self._backend.step_torques, torques, seconds, rows)

    def drive_speeds(self, setpoints: Array, seconds: float, rows: Rows = ALL_ROWS) -> None:
        """Track velocity `setpoints` with the motors, within their effort limits, for `seconds`."""
        setpoints = validate_float_array(setpoints, self.joints.angles.shape, "speeds")
        setpoints = limit_speeds(self.robot, setpoints, self.joints.angles, seconds)
        self._step(self._backend.step_motors, setpoints, seconds, rows)

    def close(self) -> None:
        self._backend.close()

    def _step(self, step: _StepMethod, inputs: Array, seconds: float, rows: Rows) -> None:
        arms = Arms(*self.joints, self._mass_scales, self._friction)
        if rows is not ALL_ROWS:
            arms = arms.select(rows)
            inputs = inputs[rows]
        if not len(inputs):
            return
        try:
            angles, speeds = step(arms, inputs, seconds)
        except DivergenceError as error:
            index = int(np.arange(self.count)[rows][error.index])
            raise DivergenceError(index, error.reason) from None
        chain = self.robot.chain
        _clip_to_limits(angles, speeds, chain.low, chain.high, self.robot.drives.max_speed)
        # The arrays are new, since a controller may keep the old.
        joints = JointState(angles, speeds)
        if rows is not ALL_ROWS:
            joints = JointState(self.joints.angles.copy(), self.joints.speeds.copy())
            joints.angles[rows] = angles
            joints.speeds[rows] = speeds
        self.joints = joints
        self.clock[rows] += seconds
        self.motion_segments.append((joints.angles, seconds))


@jit_cached
def _clip_to_limits(
    angles: Array, speeds: Array, low: Array, high: Array, max_speed: Array
) -> None:
    """Remove any residual overshoot, in place. A joint at a limit cannot move into it."""
    for i, j in np.ndindex(angles.shape):
        lower = 0.0 if angles[i, j] <= low[j] else -max_speed[j]
        upper = 0.0 if angles[i, j] >= high[j] else max_speed[j]
        speeds[i, j] = min(max(speeds[i, j], lower), upper)
        angles[i, j] = min(max(angles[i, j], low[j]), high[j])
