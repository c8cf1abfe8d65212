"""Two chain MDPs: the cleaning robot and machine replacement."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from simyard.sims.common.errors import InputError
from simyard.sims.mdp.finite import FiniteModel, Termination
from simyard.sims.mdp.finite_world import FiniteSettings, GridLayoutWorld
from simyard.sims.mdp.grid_layout import GridLayout
from simyard.sims.mdp.tabulation import build_from_outcomes

_CELL_COUNT = 6
_CHARGER_REWARD = 1.0
_CAN_REWARD = 5.0
_SLIP_PROBABILITIES = {1: 0.8, 0: 0.15, -1: 0.05}


class CleaningRobotSettings(FiniteSettings):
    slip: bool = False
    """A move succeeds with probability 0.8, stalls with 0.15, and reverses with 0.05."""

    def build_finite_model(self) -> FiniteModel:
        moves = np.array([-1, 1])
        cells = np.arange(_CELL_COUNT)
        actions = np.arange(2)
        interior_cells = cells[1:-1, None]
        terminal_cells = cells[[0, -1], None]
        cell_rewards = np.array([_CHARGER_REWARD, *[0] * len(interior_cells), _CAN_REWARD])
        groups: list[Any] = [
            (terminal_cells, actions, terminal_cells, 1, 0, Termination.TERMINATED)
        ]
        for sign, probability in (_SLIP_PROBABILITIES if self.slip else {1: 1.0}).items():
            next_cells = interior_cells + sign * moves
            rewards = cell_rewards[next_cells]
            groups.append((interior_cells, actions, next_cells, probability, rewards, rewards > 0))
        markers = {(0, 0): "G", (_CELL_COUNT - 1, 0): "G"}
        layout = GridLayout(_to_xy(cells), _to_xy(moves), markers, ("cell", ""))
        return build_from_outcomes(
            range(_CELL_COUNT),
            moves.tolist(),
            groups,
            gamma=0.5,
            max_episode_steps=100,
            grid_layout=layout,
        )


class MachineReplacementSettings(FiniteSettings):
    revenues: tuple[float, ...] = Field((1, 0.9, 0.8, 0.7, 0.6), min_length=1, max_length=100_000)
    """Reward per step at each wear level."""
    cost: float = 1.0
    """Cost of replacing the machine."""
    wear: tuple[Annotated[float, Field(ge=0, le=1)], ...] = Field((0.3, 0.1), max_length=100)
    """Probabilities of wearing by 1, 2, ... levels per step. Wear past the last one is ignored."""

    def build_finite_model(self) -> FiniteModel:
        if sum(self.wear) > 1 + 1e-9:
            raise InputError(
                f"The probabilities in task.wear sum to {sum(self.wear):g}, more than 1."
            )
        revenues = np.array(self.revenues)
        levels = np.arange(len(self.revenues))
        groups: list[Any] = [(levels, 1, 0, 1.0, revenues[0] - self.cost, Termination.NONE)]
        for increment, probability in enumerate([max(1 - sum(self.wear), 0), *self.wear]):
            next_levels = np.where(levels + increment < len(levels), levels + increment, levels)
            groups.append((levels, 0, next_levels, probability, revenues, Termination.NONE))
        layout = GridLayout(_to_xy(levels + 1), np.zeros((2, 2)), {}, ("level of wear", ""))
        return build_from_outcomes(
            range(1, len(levels) + 1),
            ["wait", "replace"],
            groups,
            gamma=0.9,
            max_episode_steps=100,
            coordinates=levels[:, None] + 1,
            grid_layout=layout,
        )


class CleaningRobot(GridLayoutWorld):
    settings_class = CleaningRobotSettings


class MachineReplacement(GridLayoutWorld):
    settings_class = MachineReplacementSettings


def _to_xy(x: np.ndarray) -> np.ndarray:
    return np.stack([x, 0 * x], axis=1)
