"""Two POMDPs from the literature."""

import numpy as np
from scipy import sparse

from simyard.controllers.planners.belief.finite import FinitePOMDP
from simyard.services import finite_model

ROCK_POSITIONS = (2, 0), (0, 1), (3, 1), (6, 3), (2, 4), (3, 4), (5, 5), (1, 6)


def make_tiger():
    """Return the Tiger problem. Its actions are listen, open left and open right."""
    transitions = [np.eye(2), np.full((2, 2), 0.5), np.full((2, 2), 0.5)]
    model = finite_model(transitions, np.array([[-1.0, -100, 10], [-1, 10, -100]]), 0.95)
    return FinitePOMDP(model, [[[0.85, 0.15], [0.15, 0.85]], transitions[1], transitions[2]])


def make_rock_sample(side=7, rocks=ROCK_POSITIONS, half_efficiency=20.0):
    """Return the model and observation probabilities of RockSample (Smith and Simmons 2004).

    A state is (x, y, bitmask of good rocks), and the last state is terminal. The actions are
    north, south, east, west, sample, and one check per rock.
    """
    shape = side, side, 2 ** len(rocks)
    x, y, good_mask = np.indices(shape).reshape(3, -1)
    terminal_state = x.size
    states = np.arange(x.size)
    next_states = []
    rewards = []
    for east, north in ((0, 1), (0, -1), (1, 0), (-1, 0)):
        inside = (x + east >= 0) & (x + east < side) & (y + north >= 0) & (y + north < side)
        neighbors = np.ravel_multi_index((x + east, y + north, good_mask), shape, mode="clip")
        next_states.append(np.where(inside, neighbors, terminal_state))
        rewards.append(np.where(inside, 0, 10 if east == 1 else -100))
    rock_bit = sum(((x == a) & (y == b)) << rock for rock, (a, b) in enumerate(rocks))
    next_states += [np.where(rock_bit, states - (good_mask & rock_bit), terminal_state)] + [
        states
    ] * len(rocks)
    rewards += [np.where(rock_bit, np.where(good_mask & rock_bit, 10, -10), -100)] + [
        0 * states
    ] * len(rocks)
    sensing = np.tile([1.0, 0.0], (len(next_states), terminal_state + 1, 1))
    for rock, (a, b) in enumerate(rocks):
        accuracy = (1 + 2 ** (-np.hypot(x - a, y - b) / half_efficiency)) / 2
        good_reading_probability = np.where(good_mask >> rock & 1, accuracy, 1 - accuracy)
        sensing[5 + rock, :terminal_state] = np.column_stack(
            [1 - good_reading_probability, good_reading_probability]
        )
    matrices = [
        sparse.eye_array(terminal_state + 1, format="csr")[np.append(successors, terminal_state)]
        for successors in next_states
    ]
    starts = np.append((x == 0) & (y == side // 2), 0) / shape[2]
    reward_table = np.pad(np.transpose(rewards), ((0, 1), (0, 0)))
    return finite_model(matrices, reward_table, 0.95, ends=[terminal_state], starts=starts), sensing


def run_episode(model, sensing, search, state, rng, expansions, max_steps=100):
    """Return the discounted return from the true `state`. Transitions must be deterministic."""
    discounted_return = 0.0
    for step in range(max_steps):
        action = search.search(expansions)
        discounted_return += model.gamma**step * model.table.rewards[state, action]
        state = model.table.next_states[model.table.row_offsets[state * model.shape[1] + action]]
        if model.is_terminal[state]:
            break
        assert search.follow(action, rng.choice(sensing.shape[2], p=sensing[action, state]))
    return discounted_return
