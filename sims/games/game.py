"""The base class of board games, played against a built-in opponent or in self-play."""

from abc import abstractmethod
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from simyard.sims.common.arrays import Array, validate_discrete_actions
from simyard.sims.common.errors import InputError
from simyard.sims.jit.rng import create_streams, sample_uniform_batch, seed_streams
from simyard.sims.rendering.chart_world import ChartWorld
from simyard.sims.world import Outcome


class Game(ChartWorld):
    """Positions are relative to the player to move. The reward is 1 for a win, -1 for a loss."""

    metrics = ("lost",)
    period = 1.0
    action_space: Discrete
    input_help: str
    """Instructions that tell a human player how to type a move."""

    def __init__(self, num_envs: int, model: Any) -> None:
        super().__init__(num_envs, model)
        self._self_play = model.settings.opponent == "self"
        self.done = np.zeros(num_envs, bool)
        self.results = np.zeros(num_envs)
        """Relative to the side that the agent last moved for."""
        self.move_counts, self._agent_is_second = np.zeros((2, num_envs), int)
        self.rng_streams = create_streams(num_envs)

    @abstractmethod
    def reset_boards(self, indices: Array) -> None:
        """Reset these environments to the opening position."""

    @abstractmethod
    def apply_moves(self, indices: Array, actions: Array) -> tuple[Array, Array]:
        """Play `actions`. Return whether each game is over, and its result for the mover."""

    @abstractmethod
    def select_opponent_actions(self, indices: Array) -> Array:
        """Return the built-in opponent's actions in these environments."""

    @abstractmethod
    def format_position(self, index: int, flip: bool = False) -> str:
        """Return the position as text for the player to move, or with `flip` for the other."""

    @abstractmethod
    def format_move(self, index: int, action: int) -> str:
        """Return `action` in the game's notation."""

    @abstractmethod
    def parse_move(self, index: int, text: str) -> int:
        """Return the action for `text`. Raise InputError if it is not a legal move."""

    def enable_training_mode(self, self_play: bool) -> None:
        if self._self_play and not self_play:
            raise InputError(
                "With task.opponent=self this learner would help both sides to end the game. Give "
                "it another opponent, or use --algo afterstate with algo.self_play."
            )
        self._self_play = self_play

    def reset_state(self, indices: Array) -> None:
        self.done[indices] = self.results[indices] = self.move_counts[indices] = 0
        self._agent_is_second[indices] = 0
        seed_streams(self.rng_streams, indices, self.generators)
        self.reset_boards(indices)
        if not self._self_play:
            opponent_first = indices[sample_uniform_batch(self.rng_streams, indices)[:, 0] < 0.5]
            self._agent_is_second[opponent_first] = 1
            self._play_turn(opponent_first, self.select_opponent_actions(opponent_first), -1)

    def apply(self, actions: Array) -> None:
        actions = validate_discrete_actions(actions, int(self.action_space.n))
        active = np.flatnonzero(~self.done)
        self._play_turn(active, actions[active], 1)
        if not self._self_play:
            active = np.flatnonzero(~self.done)
            self._play_turn(active, self.select_opponent_actions(active), -1)

    def compute_outcome(self) -> Outcome:
        # In self-play the metrics are relative to the side that moved first.
        results = np.where(
            self._self_play & (self.move_counts % 2 == 0), -self.results, self.results
        )
        info = {"success": results > 0, "lost": results < 0}
        return Outcome(self.results, self.done, np.zeros_like(self.done), info)

    def upstream(self) -> list[str]:
        return ["The game's rules."]

    def is_opponent_turn(self, index: int) -> bool:
        """Return whether the player to move is not the one that renderings treat as the agent."""
        return bool(self.move_counts[index] % 2 != self._agent_is_second[index])

    def format_result(self, index: int) -> str:
        """Return the result for the side that renderings treat as the agent, if the game ended."""
        if not self.done[index]:
            return ""
        sign = -1 if self._self_play and not self.is_opponent_turn(index) else 1
        return ("A draw.", "It won.", "It lost.")[int(self.results[index] * sign)]

    def _play_turn(self, indices: Array, actions: Array, sign: int) -> None:
        if len(indices):
            self.done[indices], results = self.apply_moves(indices, actions)
            self.results[indices] = sign * results
            self.move_counts[indices] = self.move_counts[indices] + 1
