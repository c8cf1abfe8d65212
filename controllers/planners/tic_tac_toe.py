"""Tic-tac-toe's built-in players."""

from typing import Any

import numpy as np

from simyard.controllers.agent import Planner
from simyard.sims.common.arrays import Array
from simyard.sims.games.tic_tac_toe import PLACE_VALUES, select_minimax_actions


class Minimax(Planner):
    """Plays optimally, and so never loses. Ties are broken at random."""

    reads = ("board",)
    player = "minimax"

    def act(self, observations: Any) -> Array:
        uniforms = np.array([rng.random(10) for rng in self.generators])
        positions = self.read(observations, "board") @ PLACE_VALUES
        return select_minimax_actions(
            positions, self.model.get_blunder_probability(self.player), uniforms
        )


class Imperfect(Minimax):
    """Plays optimally, except for a random move with probability task.blunders."""

    player = "imperfect"
