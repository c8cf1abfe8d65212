"""Backgammon's afterstates, with TD-Gammon's input encoding, and its board transition."""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from gymnasium import spaces

from simyard.sims.afterstates import Afterstates, Candidates
from simyard.sims.common.arrays import Array
from simyard.sims.games.plays import (
    BAR,
    CHECKER_COUNT,
    MAX_PLAYS,
    allocate_play_buffer,
    apply_play,
    generate_plays,
)
from simyard.sims.jit.kernels import jit_cached, jit_kernel

_ROLLS = np.array(list(combinations_with_replacement(range(6, 0, -1), 2)), np.int8)
_ROLL_PROBABILITIES = np.where(_ROLLS[:, 0] == _ROLLS[:, 1], 1, 2) / 36
_FEATURES_PER_SIDE = 4 * BAR + 2


@dataclass(frozen=True)
class BackgammonAfterstates(Afterstates):
    """For each side: four features a point, one for the bar and one for checkers borne off.

    TD-Gammon's other two inputs encode whose turn it is, which here is always the second side's.
    """

    size = 2 * _FEATURES_PER_SIDE
    alternating = True

    @property
    def space(self) -> spaces.Dict:
        board = spaces.Box(0, CHECKER_COUNT, (2, BAR + 1), np.int8)
        dice = spaces.Box(1, 6, (2,), np.int8)
        return spaces.Dict({"board": board, "dice": dice})

    def candidates(self, observations: Any) -> Candidates:
        offsets, boards = _enumerate_afterstates(
            observations["board"].copy(), observations["dice"], allocate_play_buffer()
        )
        features = np.zeros((len(boards), self.size), np.float32)
        won = np.empty(len(boards), bool)
        _encode_features(boards, features, won)
        actions = np.arange(len(boards)) - offsets[:-1].repeat(np.diff(offsets))
        return Candidates(offsets, features, 1.0 * won, won, actions)

    def following(self, observations: Any, actions: Array) -> tuple[Any, Array]:
        boards = step_boards(observations["board"], observations["dice"], actions)
        dice = np.tile(_ROLLS, (len(boards), 1))
        return {"board": boards.repeat(len(_ROLLS), axis=0), "dice": dice}, _ROLL_PROBABILITIES


def step_boards(boards: Array, dice: Array, actions: Array) -> Array:
    """Return the next boards, relative to the opponent. Actions wrap around the legal plays."""
    next_boards = np.empty_like(boards)
    hashes = np.empty(MAX_PLAYS, np.int64)
    _step_boards_kernel(boards.copy(), dice, actions, next_boards, allocate_play_buffer(), hashes)
    return np.ascontiguousarray(next_boards[:, ::-1])


@jit_kernel
def _step_boards_kernel(
    boards: Array, dice: Array, actions: Array, next_boards: Array, plays: Array, hashes: Array
) -> None:
    for env_index, (first_die, second_die) in enumerate(dice):
        play_count = generate_plays(
            boards[env_index], max(first_die, second_die), min(first_die, second_die), plays, hashes
        )
        apply_play(
            boards[env_index], plays[actions[env_index] % play_count], next_boards[env_index]
        )


@jit_cached
def _enumerate_afterstates(boards: Array, dice: Array, plays: Array) -> tuple[Array, Array]:
    offsets = np.zeros(len(boards) + 1, np.int64)
    hashes = np.empty(MAX_PLAYS, np.int64)
    next_boards = np.empty((24 * len(boards) + MAX_PLAYS, 2, BAR + 1), np.int8)
    for env_index, (first_die, second_die) in enumerate(dice):
        board = boards[env_index]
        first_row = offsets[env_index]
        offsets[env_index + 1] = first_row + generate_plays(
            board, max(first_die, second_die), min(first_die, second_die), plays, hashes
        )
        if offsets[env_index + 1] > len(next_boards):
            next_boards = np.concatenate((next_boards, next_boards))
        for row in range(first_row, offsets[env_index + 1]):
            apply_play(board, plays[row - first_row], next_boards[row])
    return offsets, next_boards[: offsets[-1]]


@jit_kernel
def _encode_features(boards: Array, features: Array, won: Array) -> None:
    for row in range(len(boards)):
        for side in range(1, -1, -1):
            side_offset = side * _FEATURES_PER_SIDE
            remaining = np.int64(boards[row, side, BAR])
            for point in range(BAR):
                count = boards[row, side, point]
                column = side_offset + 4 * point
                features[row, column] = count >= 1
                features[row, column + 1] = count >= 2
                features[row, column + 2] = count >= 3
                features[row, column + 3] = max(count - 3, 0) / 2
                remaining += count
            features[row, side_offset + _FEATURES_PER_SIDE - 2] = boards[row, side, BAR] / 2
            features[row, side_offset + _FEATURES_PER_SIDE - 1] = 1 - remaining / CHECKER_COUNT
            won[row] = remaining == 0
