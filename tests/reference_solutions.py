"""Reference solutions for the games and operations tasks, independent of their implementations."""

import itertools
from functools import cache

import numpy as np
from scipy import sparse

WINNING_LINES = (
    (0, 1, 2),
    (3, 4, 5),
    (6, 7, 8),
    (0, 3, 6),
    (1, 4, 7),
    (2, 5, 8),
    (0, 4, 8),
    (2, 4, 6),
)


def compute_erlang_b(load, channels):
    blocking = 1.0
    for count in range(1, channels + 1):
        blocking = load * blocking / (count + load * blocking)
    return blocking


def count_losing_games(policy):
    """Return the number of games that a tic-tac-toe `policy` can lose, moving first or second."""

    def has_won(board, mark):
        return any(all(board[square] == mark for square in line) for line in WINNING_LINES)

    @cache
    def count_after_policy_move(board):
        if has_won(board, 2) or all(board):
            return has_won(board, 2)
        square = policy({"board": np.array(board), "action_mask": np.equal(board, 0)})
        assert board[square] == 0
        return count_after_opponent_move((*board[:square], 1, *board[square + 1 :]))

    def count_after_opponent_move(board):
        empty_squares = (
            [] if has_won(board, 1) else [square for square in range(9) if not board[square]]
        )
        return sum(
            count_after_policy_move((*board[:square], 2, *board[square + 1 :]))
            for square in empty_squares
        )

    return count_after_policy_move((0,) * 9) + count_after_opponent_move((0,) * 9)


def compute_transfer_line_cost(line, policy=None):
    """Return the optimal average cost per period, by relative value iteration.

    `line` holds the task's settings. With a `policy`, return that policy's cost instead.
    """

    def get_machine_outcomes(condition, order):
        if condition > 4 or order == 2:
            down = max(condition, 5)
            recovery_probability = 1 / (line.repair if down == 6 else line.maintenance)
            return (0, recovery_probability), (down, 1 - recovery_probability)
        failure_probability = order * line.hazard * 3**condition
        wear_probability = order * line.wear
        next_condition = min(condition + 1, 4)
        return (
            (6, failure_probability),
            (next_condition, (1 - failure_probability) * wear_probability),
            (condition, (1 - failure_probability) * (1 - wear_probability)),
        )

    machine_count = line.machines
    shape = (7,) * machine_count + (line.capacity + 1,) * machine_count
    state_indices = {state: index for index, state in enumerate(np.ndindex(shape))}
    first_rows = []
    costs = []
    entries = []
    for state in state_indices:
        conditions = state[:machine_count]
        buffers = state[machine_count:]
        first_rows.append(len(costs))
        choices = []
        for k, condition in enumerate(conditions):
            can_produce = (k == 0 or buffers[k - 1] > 0) and buffers[k] < line.capacity
            choices.append([0] if condition >= 5 else [0, 1, 2] if can_produce else [0, 2])
        if policy:
            choices = policy({"conditions": list(conditions), "buffers": list(buffers)})[:, None]
        for orders in itertools.product(*choices):
            produced = [order == 1 for order in (*orders, 0)]
            next_buffers = [
                level + produced[k] - produced[k + 1] for k, level in enumerate(buffers)
            ]
            sales = (
                (next_buffers[-1], 1 - line.demand),
                (max(next_buffers[-1] - 1, 0), line.demand),
            )
            for *machine_outcomes, (last_buffer, probability) in itertools.product(
                *map(get_machine_outcomes, conditions, orders, strict=True), sales
            ):
                for _, outcome_probability in machine_outcomes:
                    probability *= outcome_probability
                next_conditions = (condition for condition, _ in machine_outcomes)
                next_state = *next_conditions, *next_buffers[:-1], last_buffer
                entries.append((probability, len(costs), state_indices[next_state]))
            costs.append(sum(next_buffers) + line.lost_cost * line.demand * (next_buffers[-1] == 0))
    probabilities, *coordinates = zip(*entries, strict=True)
    transitions = sparse.csr_array((probabilities, coordinates))
    costs = np.array(costs)
    values = np.zeros(len(state_indices))
    while True:
        residual = np.minimum.reduceat(costs + transitions @ values, first_rows) - values
        if np.ptp(residual) < 1e-4:
            return residual.mean()
        values += 0.9 * (residual - residual[0])


def sample_backgammon_position(rng):
    """Return a random board and dice, often with checkers on the bar or bearing off."""
    board = np.zeros((2, 25), np.int8)
    owners = rng.integers(2, size=24)
    for side, free in enumerate((owners == 0, owners[::-1] == 1)):
        points = np.flatnonzero(np.append(free, rng.random() < 0.5))
        points = points[points < rng.choice([6, 8, 25, 25])] if points[0] < 6 else points
        np.add.at(board[side], rng.choice(points, rng.choice([2, 7, 15, 15])), 1)
    return board, rng.integers(1, 7, 2)


def get_gnubg_afterstates(gnubg, board, dice):
    """Return the boards after GNU Backgammon's legal plays. It lists the side to move second."""
    keys = gnubg("moves", board[::-1].tolist(), *dice.tolist())
    boards = {
        np.array(gnubg("board_from_position_key", key), np.int8)[::-1].tobytes() for key in keys
    }
    return boards or {board.tobytes()}
