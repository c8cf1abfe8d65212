"""Tic-tac-toe. A position has one base-3 digit per square: 0 empty, 1 mover or 2 opponent."""

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces
from pydantic import Field

from simyard.sims.afterstates import Afterstates, Candidates
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.common.keys import ACTION_MASK_KEY
from simyard.sims.games.game import Game
from simyard.sims.jit.rng import sample_uniform_batch
from simyard.sims.world import Model, TaskSettings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLACE_VALUES = 3 ** np.arange(9)
_SQUARES = np.arange(9).reshape(3, 3)
_WINNING_LINES = np.array([*_SQUARES, *_SQUARES.T, _SQUARES.diagonal(), _SQUARES[::-1].diagonal()])
SYMMETRIES = [
    np.rot90(grid, rotations).ravel() for grid in (_SQUARES, _SQUARES.T) for rotations in range(4)
]


class PositionTables(NamedTuple):
    """Lookup tables with a row for each of the 3**9 positions."""

    boards: Array
    swapped_positions: Array
    """The same position relative to the other player."""
    canonical_positions: Array
    """The smallest position among the eight symmetric ones."""
    is_lost: Array
    is_terminal: Array
    next_positions: Array
    """[positions, squares]: the opponent's position after a move, or -1 if it is occupied."""
    q_values: Array
    """[positions, squares]: the minimax value of a move, or -2 if the square is occupied."""


@cache
def get_position_tables() -> PositionTables:
    boards = np.arange(3**9)[:, None] // PLACE_VALUES % 3
    swapped = -boards % 3 @ PLACE_VALUES
    mark_counts = np.count_nonzero(boards, axis=1)
    is_lost = (boards[:, _WINNING_LINES] == 2).all(axis=2).any(axis=1)
    is_terminal = is_lost | (mark_counts == 9)
    q_values = np.full(boards.shape, -2)
    next_positions = np.where(boards == 0, swapped[:, None] + 2 * PLACE_VALUES, -1)
    values = -1 * is_lost
    for mark_count in range(8, -1, -1):
        layer = (mark_counts == mark_count) & ~is_terminal
        q_values[layer] = np.where(next_positions[layer] < 0, -2, -values[next_positions[layer]])
        values[layer] = q_values[layer].max(axis=1)
    canonical = np.min(
        [boards[:, permutation] @ PLACE_VALUES for permutation in SYMMETRIES], axis=0
    )
    return PositionTables(
        boards, swapped, canonical, is_lost, is_terminal, next_positions, q_values
    )


def select_minimax_actions(positions: Array, blunder_probability: float, uniforms: Array) -> Array:
    """Return an optimal move, or with `blunder_probability` a random one. `uniforms` is [n, 10]."""
    q_values = get_position_tables().q_values[positions]
    q_values = np.where(uniforms[:, :1] < blunder_probability, np.minimum(q_values, -1), q_values)
    return np.asarray((q_values + uniforms[:, 1:]).argmax(axis=1))


def build_observations(positions: Array) -> dict[str, Array]:
    boards = get_position_tables().boards[positions]
    return {"board": boards, ACTION_MASK_KEY: (boards == 0).astype(np.int8)}


@dataclass(frozen=True)
class TicTacToeAfterstates(Afterstates):
    """One binary feature for each player and square."""

    symmetries: bool
    size = 18
    alternating = True
    encoding_fields = ("symmetries",)

    @property
    def space(self) -> spaces.Dict:
        return spaces.Dict({"board": spaces.MultiDiscrete([3] * 9)})

    def candidates(self, observations: Any) -> Candidates:
        tables = get_position_tables()
        next_positions = tables.next_positions[observations["board"] @ PLACE_VALUES]
        if not (counts := (next_positions >= 0).sum(axis=1)).all():
            raise InputError("The board is full.")
        squares = np.nonzero(next_positions >= 0)[1]
        next_positions = next_positions[next_positions >= 0]
        boards = tables.boards[
            tables.canonical_positions[next_positions] if self.symmetries else next_positions
        ]
        features = np.hstack([boards == 1, boards == 2], dtype=np.float32)
        offsets = np.append(0, counts.cumsum())
        return Candidates(
            offsets,
            features,
            1.0 * tables.is_lost[next_positions],
            tables.is_terminal[next_positions],
            squares,
        )

    def following(self, observations: Any, actions: Array) -> tuple[Any, Array]:
        positions = observations["board"] @ PLACE_VALUES
        next_positions = get_position_tables().next_positions[positions, actions]
        return build_observations(next_positions), np.ones(1)


class TicTacToeSettings(TaskSettings):
    agent_keys = (*TaskSettings.agent_keys, "symmetries")
    reported_keys = ("opponent",)

    opponent: Literal["random", "imperfect", "minimax", "self"] = "imperfect"
    """random, imperfect, minimax, or self for self-play, where the agent moves for both sides."""
    blunders: float = Field(0.3, ge=0, le=1)
    """The probability that an imperfect player moves at random instead of optimally."""
    symmetries: bool = True
    """Whether a learner treats the eight rotations and reflections of a position as one."""


class TicTacToeModel(Model[TicTacToeSettings]):
    gamma = 1.0

    def __init__(self, settings: TicTacToeSettings) -> None:
        super().__init__(settings)
        self.afterstates = TicTacToeAfterstates(settings.symmetries)

    def get_symmetries(self) -> list[tuple[Array, Array]]:
        return (
            [(permutation, permutation.argsort()) for permutation in SYMMETRIES]
            if self.settings.symmetries
            else []
        )

    def get_blunder_probability(self, player: str) -> float:
        return float({"random": 1, "minimax": 0}.get(player, self.settings.blunders))


class TicTacToe(Game):
    """A move to an occupied square loses the game."""

    settings_class = TicTacToeSettings
    model_class = TicTacToeModel
    input_help = "You are X. Type a square's number."

    def __init__(self, num_envs: int, model: TicTacToeModel) -> None:
        super().__init__(num_envs, model)
        self.action_space = spaces.Discrete(9)
        self._positions = np.zeros(num_envs, int)
        self.observation_space = spaces.Dict(
            {**model.afterstates.space, ACTION_MASK_KEY: spaces.MultiBinary(9)}  # type: ignore[union-attr]
        )

    def reset_boards(self, indices: Array) -> None:
        self._positions[indices] = 0

    def apply_moves(self, indices: Array, actions: Array) -> tuple[Array, Array]:
        tables = get_position_tables()
        positions = self._positions[indices]
        is_occupied = tables.next_positions[positions, actions] < 0
        next_positions = np.where(
            is_occupied,
            tables.swapped_positions[positions],
            tables.next_positions[positions, actions],
        )
        self._positions[indices] = next_positions
        results = np.where(is_occupied, -1, tables.is_lost[next_positions])
        return is_occupied | tables.is_terminal[next_positions], results

    def select_opponent_actions(self, indices: Array) -> Array:
        blunder_probability = self.model.get_blunder_probability(self.settings.opponent)
        return select_minimax_actions(
            self._positions[indices],
            blunder_probability,
            sample_uniform_batch(self.rng_streams, indices, 10),
        )

    def observe(self) -> Any:
        return build_observations(self._positions)

    def format_position(self, index: int, flip: bool = False) -> str:
        board = self._get_board(index, flip)
        symbols = [(str(square + 1), "X", "O")[mark] for square, mark in enumerate(board)]
        return "\n---+---+---\n".join(" " + " | ".join(symbols[k : k + 3]) for k in (0, 3, 6))

    def format_move(self, index: int, action: int) -> str:
        return str(action + 1)

    def parse_move(self, index: int, text: str) -> int:
        empty_squares = [
            str(square + 1) for square in np.flatnonzero(self._get_board(index, False) == 0)
        ]
        if text not in empty_squares:
            raise InputError(
                f"That is not a free square. Valid choices: {', '.join(empty_squares)}."
            )
        return int(text) - 1

    def get_snapshot(self, index: int) -> Any:
        return self._get_board(index, self.is_opponent_turn(index)), self.format_result(index)

    def plot_episode(self, figure: Figure, snapshots: list[Any], snapshot_count: int) -> None:
        axes = figure.subplots()
        board, result_text = snapshots[snapshot_count - 1]
        for draw_lines in (axes.hlines, axes.vlines):
            draw_lines([0.5, 1.5], -0.5, 2.5, "black")
        for mark, style in ((1, "C0x"), (2, "C1o")):
            row, column = np.divmod(np.flatnonzero(board == mark), 3)
            axes.plot(column, 2 - row, style, markersize=55, markeredgewidth=6, fillstyle="none")
        axes.set(aspect=1, title=f"The agent is X. {result_text}")
        axes.axis("off")

    def _get_board(self, index: int, flip: bool) -> Array:
        tables = get_position_tables()
        position = self._positions[index]
        return np.asarray(tables.boards[tables.swapped_positions[position] if flip else position])
