"""Backgammon move generation, in Numba.

A board is [2, 25]: the checker counts of the player to move, and then the opponent's. Each side
indexes its own points from 0, next to bearing off, up to 23. Index 24 is the bar.
"""

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_inline, jit_kernel

BAR = 24
CHECKER_COUNT = 15
MAX_PLAYS = 3060  # The number of ways to distribute four moves among 15 checkers.
OPENING_BOARD = np.zeros((2, BAR + 1), np.int8)
OPENING_BOARD[:, [5, 7, 12, 23]] = 5, 3, 5, 2
_HOME_SIZE = 6
_NO_POINT = -1


def allocate_play_buffer() -> Array:
    """Return a buffer for `generate_plays`. A row is a move count, four points and four dice."""
    return np.empty((MAX_PLAYS + 1, 9), np.int8)


@jit_inline
def _can_move(board: Array, point: int, die: int) -> bool:
    if board[0, point] == 0 or (board[0, BAR] > 0 and point != BAR):
        return False
    if point >= die:
        return board[1, 23 - point + die] < 2  # type: ignore[no-any-return]
    # Bearing off needs every checker at home, and with an oversized die none on a higher point.
    for farther_point in range(_HOME_SIZE if point == die - 1 else min(point + 1, _HOME_SIZE), BAR):
        if board[0, farther_point] > 0:
            return False
    return True


@jit_inline
def _make_move(board: Array, point: int, die: int) -> bool:
    """Move a checker from `point` in place, and return whether it hit a blot."""
    board[0, point] -= 1
    if point < die:
        return False
    board[0, point - die] += 1
    hit = board[1, 23 - point + die]
    board[1, 23 - point + die] = 0
    board[1, BAR] += hit
    return hit > 0  # type: ignore[no-any-return]


@jit_inline
def _undo_move(board: Array, point: int, die: int, hit: int) -> None:
    board[0, point] += 1
    if point >= die:
        board[0, point - die] -= 1
        board[1, 23 - point + die] += hit
        board[1, BAR] -= hit


@jit_inline
def apply_play(board: Array, play: Array, next_board: Array) -> None:
    for point in range(BAR + 1):
        next_board[0, point] = board[0, point]
        next_board[1, point] = board[1, point]
    for move in range(play[0]):
        _make_move(next_board, play[1 + move], play[5 + move])


@jit_inline
def _hash_board(board: Array) -> int:
    """Return a hash that distinguishes the results of a non-double roll (at most two moves)."""
    board_hash = 0
    for point in range(BAR):
        board_hash = board_hash * 1_000_003 + board[0, point] + 16 * board[1, point]
    return board_hash * 31 + board[0, BAR]  # type: ignore[no-any-return]


@jit_kernel
def generate_plays(board: Array, high: int, low: int, plays: Array, hashes: Array) -> int:
    """Write one play for each distinct result into `plays`, and return their number.

    As many dice as possible must be used, and if only one can be, the higher. A pass counts as a
    play. The depth-first search modifies `board` and restores it.
    """
    current_play = plays[MAX_PLAYS]
    is_double = high == low
    max_moves = 4 if is_double else 2
    play_count = 0
    best_rank = -1
    hit_stack = 0  # One bit for each move made: whether it hit.
    for dice_order in range(1 if is_double else 2):
        for move in range(4):
            current_play[5 + move] = high if (move + dice_order) % 2 == 0 else low
        depth = 0
        point = BAR
        has_extension = False
        while depth >= 0:
            die = current_play[5 + min(depth, 3)]
            while point > _NO_POINT and not (depth < max_moves and _can_move(board, point, die)):
                point = point - 1 if depth < max_moves else _NO_POINT
            if point > _NO_POINT:
                current_play[1 + depth] = point
                hit_stack = 2 * hit_stack + _make_move(board, point, die)
                # The moves of a double commute, so only descending point order is searched.
                depth += 1
                point = point if is_double else BAR
                has_extension = False
                continue
            rank = 2 * depth + (depth == 1 and dice_order == 0)
            if not has_extension and rank >= best_rank:
                play_count = play_count * (rank == best_rank)
                best_rank = rank
                board_hash = 0 if is_double else _hash_board(board)
                is_duplicate = False
                for index in range(0 if is_double else play_count):
                    is_duplicate |= hashes[index] == board_hash
                if not is_duplicate and play_count < MAX_PLAYS:
                    hashes[play_count] = board_hash
                    current_play[0] = depth
                    for column in range(len(current_play)):
                        plays[play_count, column] = current_play[column]
                    play_count += 1
            depth -= 1
            has_extension = True
            if depth >= 0:
                _undo_move(board, current_play[1 + depth], current_play[5 + depth], hit_stack & 1)
                point = current_play[1 + depth] - 1
                hit_stack >>= 1
    return play_count


def plays_of(board: Array, dice: Array) -> list[tuple[Array, Array]]:
    """Return each legal play of one position, with the resulting board."""
    plays = allocate_play_buffer()
    results = []
    play_count = generate_plays(
        board.copy(), max(dice), min(dice), plays, np.empty(MAX_PLAYS, np.int64)
    )
    for play in plays[:play_count]:
        _apply_play_kernel(board, play, next_board := board.copy())
        results.append((play, next_board))
    return results


@jit_kernel
def _apply_play_kernel(board: Array, play: Array, next_board: Array) -> None:
    apply_play(board, play, next_board)
