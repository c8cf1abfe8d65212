"""The base class of low-level controllers, which execute an agent's commands on a plant."""

from abc import ABC, abstractmethod
from typing import Any

from gymnasium import Space

from simyard.sims.common.arrays import Array
from simyard.sims.common.fields import Signal
from simyard.sims.world import Plant


class Controller[PlantT = Plant](ABC):
    """Drives a plant. It has no access to the world, so it never sees the goal or the reward.

    `PlantT` is unbounded, since a plant may have motor inputs in place of `Plant`'s raw actions.
    """

    command: str = "its own commands"
    """The command type. A planner lists the types that it supports in `commands`."""
    command_space: Space[Any]
    """The space of one environment's command, which is the agent's action space."""

    def __init__(self, plant: PlantT) -> None:
        self.plant = plant

    def begin(self, indices: Array) -> None:  # noqa: B027
        """Reset the controller's state for the environments at `indices`."""

    def signals(self) -> list[Signal]:
        """Return the description of each command dimension, for an exported policy."""
        return []

    @abstractmethod
    def carry_out(self, commands: Array) -> None:
        """Step the plant until each environment's command is complete."""


class PassthroughController(Controller[Plant]):
    """Applies each command as the plant's raw action, for end-to-end learning."""

    command = "raw actions"

    def __init__(self, plant: Plant) -> None:
        super().__init__(plant)
        self.command_space = plant.action_space

    def signals(self) -> list[Signal]:
        return list(getattr(self.plant, "signals", list)())

    def carry_out(self, commands: Array) -> None:
        self.plant.apply(commands)
