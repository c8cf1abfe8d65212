"""Backgammon: single games with no doubling cube. A gammon counts as an ordinary win."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from gymnasium.spaces import Discrete

from simyard.sims.common.arrays import Array
from simyard.sims.games import backgammon_notation
from simyard.sims.games.backgammon_afterstates import BackgammonAfterstates, step_boards
from simyard.sims.games.game import Game
from simyard.sims.games.plays import BAR, CHECKER_COUNT, MAX_PLAYS, OPENING_BOARD, plays_of
from simyard.sims.jit.kernels import jit_kernel
from simyard.sims.jit.rng import sample_uniform, sample_uniform_batch
from simyard.sims.world import Model, TaskSettings

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class BackgammonSettings(TaskSettings):
    reported_keys = ("opponent",)

    opponent: Literal["random", "self"] = "random"
    """random, or self for self-play, in which the agent moves for both sides."""


class BackgammonModel(Model[BackgammonSettings]):
    gamma = 1.0
    afterstates = BackgammonAfterstates()


class Backgammon(Game):
    """An action is an index into the legal plays, modulo their number."""

    settings_class = BackgammonSettings
    model_class = BackgammonModel
    input_help = (
        "You are X, and move from 24 to 1. Type a play, such as 24/18 13/11, bar/22 or 6/off."
    )

    def __init__(self, num_envs: int, model: BackgammonModel) -> None:
        super().__init__(num_envs, model)
        self.action_space = Discrete(MAX_PLAYS)
        self.observation_space = model.afterstates.space
        self._boards = np.tile(OPENING_BOARD, (num_envs, 1, 1))
        self._dice = np.ones((num_envs, 2), np.int8)

    def reset_boards(self, indices: Array) -> None:
        self._boards[indices] = OPENING_BOARD
        _roll_dice(self.rng_streams, self._dice, indices, True)

    def apply_moves(self, indices: Array, actions: Array) -> tuple[Array, Array]:
        self._boards[indices] = next_boards = step_boards(
            self._boards[indices], self._dice[indices], actions
        )
        _roll_dice(self.rng_streams, self._dice, indices, False)
        won = np.count_nonzero(next_boards[:, 1], axis=1) == 0
        return won, won

    def select_opponent_actions(self, indices: Array) -> Array:
        return (2**40 * sample_uniform_batch(self.rng_streams, indices)[:, 0]).astype(np.int64)

    def observe(self) -> Any:
        return {"board": self._boards, "dice": self._dice}

    def format_position(self, index: int, flip: bool = False) -> str:
        board = backgammon_notation.format_board(self._boards[index, :: -1 if flip else 1])
        high, low = self._dice[index]
        return board if self.done[index] else f"{board}\nYou rolled {high} and {low}."

    def format_move(self, index: int, action: int) -> str:
        plays = plays_of(self._boards[index], self._dice[index])
        high, low = self._dice[index]
        play = backgammon_notation.format_play(plays[action % len(plays)][0])
        return f"{play} with {high} and {low}, in its own numbering"

    def parse_move(self, index: int, text: str) -> int:
        return backgammon_notation.parse_play(self._boards[index], self._dice[index], text)

    def get_snapshot(self, index: int) -> Any:
        board = self._boards[index, :: -1 if self.is_opponent_turn(index) else 1]
        return board.copy(), f"Move {self.move_counts[index]}. {self.format_result(index)}"

    def plot_episode(self, figure: Figure, snapshots: list[Any], snapshot_count: int) -> None:
        axes = figure.subplots()
        board, caption = snapshots[snapshot_count - 1]
        points = np.arange(BAR)
        point_x = np.append(np.abs(points - 11.5) + (np.abs(points - 11.5) > 6), 6.5)
        directions = np.append(np.where(points < 12, 1, -1), 1)
        for point, x, direction in zip(points, point_x, directions, strict=False):
            color = ("tan", "peru")[point % 2]
            axes.fill([x - 0.5, x, x + 0.5], -direction * np.array([5, 0.6, 5]), color, alpha=0.5)
        axes.axvspan(6, 7, color="tan")
        for side, color in enumerate(("white", "0.15")):
            checker_points = np.arange(BAR + 1).repeat(board[side])
            heights = (
                np.arange(len(checker_points)) - checker_points.searchsorted(checker_points)
            ) * np.minimum(4 / board[side, checker_points], 0.8)
            y = (1 - 2 * side) * directions[checker_points] * (heights - 4.6)
            axes.scatter(point_x[checker_points], y, 400, color, edgecolors="gray", zorder=3)
        borne_off = CHECKER_COUNT - board.sum(axis=1)
        title = f"The agent is white, with {borne_off[0]} off against {borne_off[1]}. {caption}"
        axes.set(xlim=(0, 13), ylim=(-5, 5), xticks=[], yticks=[], aspect=1, title=title)


@jit_kernel
def _roll_dice(rng_streams: Array, dice: Array, indices: Array, is_opening: bool) -> None:
    """Roll the dice of these environments, higher first. The opening roll is never a double."""
    for env_index in indices:
        first_die = second_die = 0
        while not first_die or (is_opening and first_die == second_die):
            first_die = 1 + int(6 * sample_uniform(rng_streams[env_index]))
            second_die = 1 + int(6 * sample_uniform(rng_streams[env_index]))
        dice[env_index, 0] = max(first_die, second_die)
        dice[env_index, 1] = min(first_die, second_die)
