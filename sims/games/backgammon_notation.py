"""Backgammon notation: the board as text, and plays such as 24/18 13/11."""

import re
from itertools import pairwise

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.games.plays import BAR, CHECKER_COUNT, plays_of

_MOVE_PATTERN = re.compile(r"((?:\d{1,2}|bar)(?:\*?[/-](?:\d{1,2}|off))+)\*?(?:\(([1-4])\))?")
_MAX_LISTED_PLAYS = 40
_STACK_HEIGHT = 5


def format_board(board: Array) -> str:
    """Return the board as text. X moves from point 24 to point 1."""

    def format_cell(point: int, height: int) -> str:
        count, symbol = max((board[0, point], "X"), (board[1, 23 - point], "O"))
        if height == _STACK_HEIGHT - 1 and count > _STACK_HEIGHT:
            return str(count)
        return symbol if count > height else "."

    def format_row(cells: list[str]) -> str:
        return " |".join("".join(f"{cell:>3}" for cell in half) for half in (cells[:6], cells[6:]))

    top = range(12, 24)
    bottom = range(11, -1, -1)
    lines = [format_row([str(point + 1) for point in top])]
    lines += [
        format_row([format_cell(point, height) for point in top]) for height in range(_STACK_HEIGHT)
    ] + [""]
    lines += [
        format_row([format_cell(point, height) for point in bottom])
        for height in reversed(range(_STACK_HEIGHT))
    ]
    lines.append(format_row([str(point + 1) for point in bottom]))
    for symbol, side in zip("XO", board.astype(int), strict=True):
        pip_count = side @ np.arange(1, BAR + 2)
        lines.append(
            f"{symbol}: {side[BAR]} on the bar, {CHECKER_COUNT - side.sum()} off, {pip_count} pips"
        )
    return "\n".join(lines)


def format_play(play: Array) -> str:
    moves = zip(play[1 : 1 + play[0]].tolist(), play[5:].tolist(), strict=False)
    parts = (
        f"{'bar' if point == BAR else point + 1}/{point + 1 - die if point >= die else 'off'}"
        for point, die in moves
    )
    return " ".join(parts) or "pass"


def parse_play(board: Array, dice: Array, text: str) -> int:
    """Return the index of the legal play that reaches the position which `text` describes.

    Empty `text` selects a forced play.
    """
    plays = plays_of(board, dice)
    if len(plays) == 1 and text in ("", format_play(plays[0][0])):
        return 0
    player = np.append(0, board[0])  # Indexed by point number, with 0 for borne off.
    opponent = board[1].copy()
    matches = [_MOVE_PATTERN.fullmatch(token) for token in text.lower().replace(",", " ").split()]
    for match in matches:
        if not match:
            player[:] = -1
            break
        names = re.findall(r"\w+", match[1])
        points = [
            min(int({"bar": BAR + 1, "off": 0}.get(token, token)), BAR + 1) for token in names
        ]
        for start, end in list(pairwise(points)) * int(match[2] or 1):
            player[start], player[end] = player[start] - 1, player[end] + 1
            if 0 < end <= BAR and opponent[BAR - end] == 1:
                opponent[BAR - end] = 0
                opponent[BAR] += 1
    matching = [k for k, (_, next_board) in enumerate(plays) if (next_board[0] == player[1:]).all()]
    exact_matches = [k for k in matching if (plays[k][1][1] == opponent).all()]
    if len(exact_matches or matching) == 1:
        return (exact_matches or matching)[0]
    choices = [format_play(plays[k][0]) for k in matching or range(len(plays))]
    ellipsis = ["..."] if len(choices) > _MAX_LISTED_PLAYS else []
    choice_list = ", ".join(choices[:_MAX_LISTED_PLAYS] + ellipsis)
    reason = "could be played in several ways" if matching else "is not a legal play"
    raise InputError(f"That {reason}. Valid choices: {choice_list}.")
