"""The reference trajectory that integrates joint velocity commands, for a controller to track."""

import math

import numpy as np

from simyard.sims.arm.model import ArmModel
from simyard.sims.arm.plant import JointState
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached

# The reference leads a stalled arm by at most this long at cruise speed.
_ANTI_WINDUP_SECONDS = 0.1


def limit_to_braking_speeds(model: ArmModel, angles: Array, speeds: Array, seconds: float) -> Array:
    """Clip `speeds` [n, joints] so that each joint can still stop before its limits."""
    chain = model.robot.chain
    acceleration = model.robot.tuning.acceleration
    return _limit_to_braking_speeds(
        speeds, angles, chain.low, chain.high, acceleration, max(3 * seconds, 0.15)
    )


@jit_cached
def _limit_to_braking_speeds(
    speeds: Array, angles: Array, low: Array, high: Array, acceleration: Array, seconds: float
) -> Array:
    limited = np.empty(speeds.shape)
    for i in range(len(speeds)):
        for j in range(len(low)):
            speed = speeds[i, j]
            distance = max(high[j] - angles[i, j] if speed > 0 else angles[i, j] - low[j], 0.0)
            max_speed = min(distance / seconds, math.sqrt(acceleration[j] * distance))
            limited[i, j] = math.copysign(min(abs(speed), max_speed), speed)
    return limited


class ReferenceTrajectory:
    """Ramps the speeds linearly over a control period, to `commands` times the cruise speeds.

    The ramp is bounded by the arm's acceleration limits.
    """

    def __init__(self, num_envs: int, model: ArmModel) -> None:
        self._model = model
        joint_count = len(model.joint_scales)
        self.angles, self.speeds, self.accelerations = np.zeros((3, num_envs, joint_count))

    def reset_state(self, indices: Array, joints: JointState) -> None:
        self.angles[indices] = joints.angles[indices]
        self.speeds[indices] = self.accelerations[indices] = 0

    def set_command(
        self, commands: Array, seconds: float, joints: JointState, rows: Array | slice
    ) -> None:
        cruise = self._model.robot.tuning.cruise
        angles = joints.angles[rows]
        anti_windup_limit = _ANTI_WINDUP_SECONDS * cruise
        self.angles[rows] = self.angles[rows].clip(
            angles - anti_windup_limit, angles + anti_windup_limit
        )
        target_speeds = limit_to_braking_speeds(
            self._model, self.angles[rows], commands * cruise, seconds
        )
        max_acceleration = self._model.robot.tuning.acceleration
        self.accelerations[rows] = ((target_speeds - self.speeds[rows]) / seconds).clip(
            -max_acceleration, max_acceleration
        )

    def advance(self, seconds: float) -> None:
        self.angles += (self.speeds + self.accelerations * seconds / 2) * seconds
        self.speeds += self.accelerations * seconds
