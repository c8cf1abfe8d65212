"""The goalkeeper's controllers. A command is a position, as a fraction of `MAX_POSITION`."""

import numpy as np

from simyard.controllers.controller import Controller
from simyard.controllers.low_level.frozen_policy import FrozenPolicy
from simyard.sims.common.arrays import Array
from simyard.sims.common.fields import Signal
from simyard.sims.goalkeeper import pitch
from simyard.sims.goalkeeper.plant import CONTROL_PERIOD, KeeperPlant, compute_step_response
from simyard.sims.goalkeeper.tracking_task import KeeperTrackingAdapter

POSITION_COMMAND = "a position"
_CONTROL_STEPS_PER_FRAME = round(pitch.FRAME_SECONDS / CONTROL_PERIOD)
# In 1/s. Braking starts 3 cm from the target, the stopping distance at maximum speed.
_POSITION_GAIN = 30.0


class KeeperServo(Controller[KeeperPlant]):
    """A position loop around a deadbeat speed loop, within the voltage limit."""

    command = POSITION_COMMAND

    def __init__(self, plant: KeeperPlant) -> None:
        super().__init__(plant)
        self.command_space = plant.action_space

    def signals(self) -> list[Signal]:
        return [Signal("keeper position", "m", pitch.MAX_POSITION)]

    def carry_out(self, commands: Array) -> None:
        plant = self.plant
        targets = commands[:, 0] * pitch.MAX_POSITION
        for _ in range(_CONTROL_STEPS_PER_FRAME):
            target_speeds = _POSITION_GAIN * (
                targets - plant.positions - plant.speeds * CONTROL_PERIOD / 2
            )
            steady_speeds = plant.speeds + (target_speeds - plant.speeds) / compute_step_response(
                CONTROL_PERIOD
            )
            plant.apply_volts(
                pitch.MAX_VOLTAGE * np.clip(steady_speeds / pitch.MAX_SPEED, -1, 1), CONTROL_PERIOD
            )


class LearnedKeeperController(KeeperServo):
    """Sets the voltages with a policy that was trained on keeper-track."""

    def __init__(self, frozen_policy: FrozenPolicy, plant: KeeperPlant) -> None:
        super().__init__(plant)
        self._adapter = KeeperTrackingAdapter(plant)
        self._policy = frozen_policy.bind_to_plant(self._adapter, plant.count)

    def begin(self, indices: Array) -> None:
        self._adapter.targets[indices] = self.plant.positions[indices]
        self._policy.reset_state(indices)

    def carry_out(self, commands: Array) -> None:
        self._adapter.targets[:] = commands[:, 0] * pitch.MAX_POSITION
        for _ in range(_CONTROL_STEPS_PER_FRAME):
            self._adapter.apply(self._policy.act())
