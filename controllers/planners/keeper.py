"""Rule-based baseline planners for the goalkeeper task."""

from typing import Any

import numpy as np

from simyard.controllers.agent import Planner
from simyard.controllers.low_level.keeper import POSITION_COMMAND
from simyard.sims.common.arrays import Array
from simyard.sims.goalkeeper import pitch


class StillKeeper(Planner):
    """Stays at the center of the goal."""

    reads = ("keeper",)
    commands = (POSITION_COMMAND,)

    def act(self, observations: Any) -> Array:
        return np.zeros_like(self.read(observations, "keeper"))


class FollowKeeper(Planner):
    """Follows the ball's current estimated y position."""

    reads = ("ball",)
    commands = (POSITION_COMMAND,)

    def act(self, observations: Any) -> Array:
        return _positions_to_commands(self.read(observations, "ball")[:, 1:])


class InterceptKeeper(Planner):
    """Moves to the ball's predicted crossing point, allowing for wall rebounds."""

    reads = ("heading", "doubt")
    commands = (POSITION_COMMAND,)
    # Tuned by the tune-intercept benchmark, on a seed that no reported result uses.
    restitution = 0.9
    velocity_std_scale = 0.8

    def reset_envs(self, indices: Array) -> None:
        """It has no state."""

    def act(self, observations: Any) -> Array:
        heading, velocity_std = (self.read(observations, name) for name in self.reads)
        for _ in range(2):
            overshoot = np.maximum(np.abs(heading) - pitch.WALL_Y, 0)
            heading -= np.sign(heading) * overshoot * (1 + self.restitution)
        # Shrink the target toward the center while the velocity estimate is uncertain.
        return _positions_to_commands(heading / (1 + (velocity_std / self.velocity_std_scale) ** 2))


def _positions_to_commands(positions: Array) -> Array:
    return np.asarray(np.clip(positions / pitch.MAX_POSITION, -1, 1))
