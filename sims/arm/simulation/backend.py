"""The interface between the arm's plant and a physics engine, and what the engines share."""

import math
import pkgutil
from typing import NamedTuple, Protocol

import numpy as np

from simyard.sims.arm.robot import Robot
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached

# An engine is imported only when it is chosen.
_BACKENDS = {
    "mujoco": "simyard.sims.arm.simulation.mujoco_backend:MuJoCoBackend",
    "pybullet": "simyard.sims.arm.simulation.pybullet_backend:PyBulletBackend",
}


class Arms(NamedTuple):
    """The state and the randomized parameters of n arms. None means the robot's own values."""

    angles: Array
    speeds: Array
    mass_scales: Array | None = None
    """[n, bodies]. It multiplies each body's mass and inertia."""
    friction: Array | None = None
    """[n, joints]. It replaces `drives.friction`."""

    def select(self, rows: Array | slice) -> Arms:
        return Arms._make(None if array is None else array[rows] for array in self)


class PhysicsBackend(Protocol):
    """Integrates arms under gravity, with their joints' armature, damping, friction and limits.

    Each step returns new arrays [n, joints] of the final angles and speeds. A row's result depends
    only on that row's arguments. A parameter of `Arms` is given in every step or in none.
    """

    def step_torques(self, arms: Arms, torques: Array, seconds: float) -> tuple[Array, Array]:
        """Apply `torques`, which are within the effort limits, for `seconds`."""

    def step_motors(self, arms: Arms, setpoints: Array, seconds: float) -> tuple[Array, Array]:
        """Track feasible velocity `setpoints` for `seconds`, with up to the maximum efforts."""

    def close(self) -> None:
        """Release the engine's resources."""


def make_backend(engine: str, robot: Robot, count: int, time_scale: float = 1.0) -> PhysicsBackend:
    """Return a backend for up to `count` arms that are `time_scale` times slower than nominal."""
    backend: PhysicsBackend = pkgutil.resolve_name(_BACKENDS[engine])(robot, count, time_scale)
    return backend


def count_substeps(seconds: float, min_rate_hz: float) -> int:
    return max(math.ceil(seconds * min_rate_hz - 1e-9), 1)


def get_actuated_bodies(robot: Robot) -> Array:
    """Return the body of each actuated joint. The other bodies' joints mimic these."""
    return np.asarray(np.argmax(make_gear_matrix(robot) == 1, axis=1))


def make_gear_matrix(robot: Robot) -> Array:
    """Return the matrix [joints, bodies] that maps actuated joints' angles to every joint's."""
    chain = robot.chain
    return np.asarray(np.eye(len(chain.low))[:, chain.dof_indices] * chain.gear_ratios)


def limit_speeds(robot: Robot, speeds: Array, angles: Array, seconds: float) -> Array:
    """Return the nearest speeds that keep each joint within its limits for `seconds`."""
    chain = robot.chain
    return _limit_speeds(speeds, angles, chain.low, chain.high, robot.drives.max_speed, seconds)


def compute_speed_bounds(robot: Robot, angles: Array, seconds: float) -> tuple[Array, Array]:
    """Return the lowest and highest speeds that keep each joint within its limits for `seconds`."""
    chain = robot.chain
    return _compute_speed_bounds(angles, chain.low, chain.high, robot.drives.max_speed, seconds)


@jit_cached
def _limit_speeds(
    speeds: Array, angles: Array, low: Array, high: Array, max_speed: Array, seconds: float
) -> Array:
    limited, upper = _compute_speed_bounds(angles, low, high, max_speed, seconds)
    for i, j in np.ndindex(angles.shape):
        limited[i, j] = min(max(speeds[i, j], limited[i, j]), upper[i, j])
    return limited


@jit_cached
def _compute_speed_bounds(
    angles: Array, low: Array, high: Array, max_speed: Array, seconds: float
) -> tuple[Array, Array]:
    lower = np.empty(angles.shape)
    upper = np.empty(angles.shape)
    for i, j in np.ndindex(angles.shape):
        upper[i, j] = min((high[j] - angles[i, j]) / seconds, max_speed[j])
        lower[i, j] = min(max((low[j] - angles[i, j]) / seconds, -max_speed[j]), upper[i, j])
    return lower, upper
