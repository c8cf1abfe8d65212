"""Joint sensors with latency and Gaussian noise, as the planner observes them."""

import numpy as np

from simyard.sims.arm.model import ReachModel
from simyard.sims.arm.plant import JointState
from simyard.sims.common.arrays import Array
from simyard.sims.world import World

_SPEED_NOISE_FACTOR = 10.0  # The ratio of speed noise to angle noise, in 1/s


class JointSensors:
    def __init__(self, world: World) -> None:
        self._world = world
        model: ReachModel = world.model
        self._latency = model.settings.latency
        self._noise_std = model.settings.noise * np.outer(
            [1, _SPEED_NOISE_FACTOR], model.joint_scales
        )
        self._delays = np.zeros(world.count)
        # The angles and speeds at the end of each recent command, newest first, and their ages.
        self._history = np.zeros((world.count, 1, *self._noise_std.shape))
        self._ages = np.zeros((world.count, 1))
        self.is_exact = not (model.settings.latency or model.settings.noise)

    def reset_state(self, indices: Array, joints: JointState) -> None:
        self._history[indices] = np.stack(joints, axis=1)[indices, None]
        self._ages[indices, 1:] = np.inf
        if self._latency:
            self._delays[indices] = self._world.uniform(indices, 0, self._latency)

    def record_state(self, joints: JointState, seconds: Array) -> None:
        history_length = (self._ages <= self._latency).sum(axis=1).max()
        newest = np.stack(joints, axis=1)[:, None]
        self._history = np.concatenate([newest, self._history[:, :history_length]], axis=1)
        self._ages = np.column_stack(
            [0 * seconds, self._ages[:, :history_length] + seconds[:, None]]
        )

    def read_state(self, indices: Array) -> JointState:
        """Return the delayed, noisy state, interpolated in time and clamped to the episode."""
        ages = self._ages[indices]
        delays = self._delays[indices]
        newer = (ages <= delays[:, None]).sum(axis=1) - 1
        older = np.minimum(newer + 1, ages.shape[1] - 1)
        newer_age, older_age = (self._ages[indices, column] for column in (newer, older))
        fraction = np.where(
            older > newer, (delays - newer_age) / (older_age - newer_age + 1e-12), 0
        )
        readings = self._history[indices, newer]
        readings += fraction[:, None, None] * (self._history[indices, older] - readings)
        if self._noise_std.any():
            readings += self._noise_std * self._world.normal(indices, *self._noise_std.shape)
        return JointState(readings[:, 0].copy(), readings[:, 1].copy())
