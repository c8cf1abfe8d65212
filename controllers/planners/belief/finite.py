"""A tabular POMDP for `BeliefSearch`."""

from typing import Any, NamedTuple

import numpy as np

from simyard.controllers.dynamic_programming.solvers import (
    compute_q_table,
    make_policy_model,
    solve_model,
)
from simyard.controllers.planners.belief.search import LOWER, PROBABILITY, REWARD, UPPER, Branches
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.jit.kernels import jit_cached
from simyard.sims.mdp.finite import FiniteModel, TransitionTable


class SparseBelief(NamedTuple):
    """A belief as its support and the probabilities of those states."""

    states: Array
    probabilities: Array


class FinitePOMDP:
    """A finite `model` with `sensing`, P(observation | action, next state).

    `sensing` is [actions, states, observations]. The upper bound on a belief's value is QMDP, which
    assumes full observability after one step. The lower bound is the best blind policy, which
    repeats one action forever.
    """

    def __init__(self, model: FiniteModel, sensing: Any) -> None:
        self._table = model.table
        self._observation_model = np.ascontiguousarray(sensing, float)
        state_count, action_count = model.shape
        shape = self._observation_model.shape
        if len(shape) != 3 or shape[:2] != (action_count, state_count):
            raise InputError(
                f"sensing has the shape {shape}, not ({action_count}, {state_count}, any)."
            )
        if not (
            (self._observation_model >= 0).all()
            and np.allclose(self._observation_model.sum(axis=2), 1)
        ):
            raise InputError("In sensing, each action's and state's probabilities must sum to 1.")
        if model.gamma is None or model.gamma == 1 or model.action_mask is not None:
            raise InputError("A POMDP needs a gamma below 1, and every action in every state.")
        self.gamma = gamma = model.gamma
        blind_models = (
            make_policy_model(model, np.broadcast_to(one_hot, model.shape))
            for one_hot in np.eye(action_count)
        )
        blind_values = np.transpose(
            [solve_model(blind_model, gamma).values for blind_model in blind_models]
        )
        qmdp_values = compute_q_table(model, gamma, solve_model(model, gamma).values)
        self._alpha_vectors = np.ascontiguousarray(np.hstack([blind_values, qmdp_values]))
        self._continuation_probabilities = model.continuation_probabilities
        self._scratch = np.zeros(state_count)
        self.start: SparseBelief = self.make_belief(model.initial_distribution)

    def make_belief(self, probabilities: Any) -> SparseBelief:
        """Validate a dense probability vector, and convert it to a sparse belief."""
        probabilities = np.asarray(probabilities, float)
        state_count = len(self._scratch)
        if (
            probabilities.shape != (state_count,)
            or not (probabilities >= 0).all()
            or abs(probabilities.sum() - 1) > 1e-5
        ):
            raise InputError(
                f"A belief needs a probability for each of {state_count} states, summing to 1."
            )
        return SparseBelief(np.flatnonzero(probabilities), probabilities[probabilities > 0])

    def branches(self, belief: Any) -> Branches:
        """Return the successors of `belief`. Observation -1 denotes termination."""
        belief = belief if isinstance(belief, SparseBelief) else self.make_belief(belief)
        model_arrays = (
            self._table,
            self._continuation_probabilities,
            self._observation_model,
            self._alpha_vectors,
            self._scratch,
        )
        labels, statistics, belief_offsets, states, probabilities = _compute_branches(
            *model_arrays, *belief
        )
        spans = map(slice, belief_offsets[:-1].tolist(), belief_offsets[1:].tolist(), strict=True)
        return Branches(
            labels[0],
            labels[1],
            statistics,
            [SparseBelief(states[span], probabilities[span]) for span in spans],
        )


@jit_cached
def _compute_branches(
    table: TransitionTable,
    continuation_probabilities: Array,
    observation_model: Array,
    alpha_vectors: Array,
    scratch: Array,
    states: Array,
    probabilities: Array,
) -> tuple[Array, Array, Array, Array, Array]:
    action_count, state_count, observation_count = observation_model.shape
    max_rows = action_count * (observation_count + 1)
    max_entries = 0
    for state in states:
        max_entries += int(
            table.row_offsets[(state + 1) * action_count] - table.row_offsets[state * action_count]
        )
    max_entries = min(max_entries, action_count * state_count) * observation_count
    labels = np.empty((2, max_rows), np.int64)
    statistics = np.zeros((max_rows, 4))
    belief_offsets = np.zeros(max_rows + 1, np.int64)
    reached_states = np.empty(state_count, np.int64)
    new_states = np.empty(max_entries, np.int64)
    new_probabilities = np.empty(max_entries)
    row_count = 0
    alpha_sums = np.empty(2 * action_count)
    for action in range(action_count):
        reward = 0.0
        termination_probability = 0.0
        reached_count = 0
        for index, state in enumerate(states):
            reward += probabilities[index] * table.rewards[state, action]
            row = state * action_count + action
            for entry in range(table.row_offsets[row], table.row_offsets[row + 1]):
                next_state = table.next_states[entry]
                probability = probabilities[index] * continuation_probabilities[entry]
                termination_probability += probabilities[index] * (
                    table.probabilities[entry] - continuation_probabilities[entry]
                )
                if probability > 0 and scratch[next_state] == 0:
                    reached_states[reached_count] = next_state
                    reached_count += 1
                scratch[next_state] += probability
        for observation in range(-1, observation_count):
            end = belief_offsets[row_count]
            total = termination_probability if observation < 0 else 0.0
            alpha_sums[:] = 0
            for state in reached_states[: reached_count if observation >= 0 else 0]:
                joint_probability = scratch[state] * observation_model[action, state, observation]
                if joint_probability > 0:
                    new_states[end] = state
                    new_probabilities[end] = joint_probability
                    end += 1
                    total += joint_probability
                    for column in range(2 * action_count):
                        alpha_sums[column] += joint_probability * alpha_vectors[state, column]
            if total > 0:
                for index in range(belief_offsets[row_count], end):
                    new_probabilities[index] /= total
                labels[0, row_count] = action
                labels[1, row_count] = observation
                belief_offsets[row_count + 1] = end
                statistics[row_count, PROBABILITY] = total
                statistics[row_count, REWARD] = reward
                statistics[row_count, LOWER] = alpha_sums[:action_count].max() / total
                statistics[row_count, UPPER] = alpha_sums[action_count:].max() / total
                row_count += 1
        for state in reached_states[:reached_count]:
            scratch[state] = 0
    return (
        labels[:, :row_count].copy(),
        statistics[:row_count],
        belief_offsets[: row_count + 1],
        new_states,
        new_probabilities,
    )
