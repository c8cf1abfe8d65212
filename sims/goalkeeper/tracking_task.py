"""The training task of a learned keeper controller: track random positions with voltages."""

from types import MappingProxyType

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.common.fields import ObservationLayout, Signal
from simyard.sims.goalkeeper import pitch
from simyard.sims.goalkeeper.plant import CONTROL_PERIOD, KeeperPhysics, KeeperPlant
from simyard.sims.world import Model, Outcome, TaskSettings, World

_STEPS_PER_TARGET = 20
_EPISODE_STEPS = 60


class KeeperTrackingAdapter:
    """A learned controller's observations and actions, shared by training and inference."""

    def __init__(self, keeper_plant: KeeperPlant) -> None:
        self._keeper_plant = keeper_plant
        self.action_space = keeper_plant.action_space
        self.targets = np.zeros(keeper_plant.count)
        self.fields = ObservationLayout({"speed": 1, "error": 1})

    def observe(self) -> Array:
        error = np.arcsinh(50 * (self.targets - self._keeper_plant.positions))
        return self.fields.concatenate_fields({"speed": self._keeper_plant.speeds, "error": error})

    def signals(self) -> list[Signal]:
        return self._keeper_plant.signals()

    def apply(self, actions: Array) -> None:
        self._keeper_plant.apply_volts(actions[:, 0] * pitch.MAX_VOLTAGE, CONTROL_PERIOD)


class KeeperTrack(World[Model, TaskSettings, KeeperTrackingAdapter]):
    metrics = ("error",)
    units = MappingProxyType({"speed": "m/s", "error": "asinh(50 * (target - position in m))"})
    period = CONTROL_PERIOD
    episode_steps = _EPISODE_STEPS

    def __init__(self, num_envs: int, model: Model) -> None:
        super().__init__(num_envs, model)
        self._physics = KeeperPhysics(num_envs)
        self._keeper_plant = KeeperPlant(num_envs, model, self._physics)
        self.plant = KeeperTrackingAdapter(self._keeper_plant)
        self.fields = self.plant.fields
        self.observation_space = self.fields.make_space()
        self._step_counts = np.zeros(num_envs, int)

    def begin(self, indices: Array) -> None:
        self._keeper_plant.reset_state(
            indices, self.uniform(indices, -pitch.MAX_POSITION, pitch.MAX_POSITION)
        )
        self._step_counts[indices] = 0
        self._sample_targets(indices)

    def conclude(self) -> Outcome:
        self._step_counts += 1
        self._physics.frame_states.clear()
        error = np.abs(self.plant.targets - self._keeper_plant.positions)
        truncated = self._step_counts >= _EPISODE_STEPS
        self._sample_targets(
            np.flatnonzero((self._step_counts % _STEPS_PER_TARGET == 0) & ~truncated)
        )
        return Outcome(
            1 - np.arcsinh(100 * error) / 4, np.zeros_like(truncated), truncated, {"error": error}
        )

    def observe(self) -> Array:
        return self.plant.observe()

    def upstream(self) -> list[str]:
        return ["The planner that gives the target, and the error from it."]

    def close(self) -> None:
        self._physics.close()

    def _sample_targets(self, indices: Array) -> None:
        """Sample new targets. Cubing makes most displacements short."""
        displacements = 0.4 * self.uniform(indices, -1, 1) ** 3
        targets = self._keeper_plant.positions[indices] + displacements
        self.plant.targets[indices] = targets.clip(-pitch.MAX_POSITION, pitch.MAX_POSITION)
