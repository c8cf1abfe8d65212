"""Optimistic planning with continuous actions (after Busoniu, Daniels, Munos and Babuska 2013)."""

import math

import numpy as np
from pydantic import Field

from simyard.controllers.agent import TaskContext
from simyard.controllers.planners.optimistic.base import SearchPlanner, SearchSettings
from simyard.controllers.policies.distributions import DiagonalGaussian
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import IncompatibleTaskError


class OptimisticContinuousSettings(SearchSettings):
    budget: int = Field(400, ge=1)
    """Boxes of action sequences split per decision."""
    lookahead: int = Field(8, ge=1, le=1000)
    """Length of an action sequence."""
    focus: float = Field(0.7, gt=0, le=1)
    """Resolution of each action in a sequence, relative to the previous action."""


class OptimisticContinuous(SearchPlanner[OptimisticContinuousSettings]):
    """An agent that searches sequences of continuous actions

    It trisects boxes of action sequences, and evaluates each box at its center. The Lipschitz
    constant of the return is unknown, so each round splits the best box of every size.
    """

    settings_class = OptimisticContinuousSettings

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        settings = self.settings
        distribution = context.policy_spec.actions
        self._dynamics = self.model_provider.get_dynamics("optimistic-continuous")
        if (
            not isinstance(distribution, DiagonalGaussian)
            or None in distribution.low + distribution.high
        ):
            raise IncompatibleTaskError(
                "optimistic-continuous needs bounded Box actions. Valid choice: optimistic."
            )
        # Round r splits a box at each of r depths, up to half as many depths as there are rounds.
        self._distribution = distribution
        self._round_count = max(round(math.sqrt(settings.budget * 8 / 3)), 1)
        depth_count = math.ceil(self._round_count / 2)
        self._set_search_size(
            (depth_count + 1)
            * 3
            * self._round_count
            * (settings.lookahead * distribution.action_dim + 1)
        )
        weights = (settings.focus ** np.arange(settings.lookahead)).repeat(distribution.action_dim)
        widths = np.full(len(weights), 2.0)
        self._split_offsets = np.zeros((depth_count, len(weights)))
        for offset in self._split_offsets:
            widths[axis := (weights * widths).argmax()] /= 3
            offset[axis] = widths[axis]

    def _plan_actions(self, points: Array) -> Array:
        batch_size = len(points)
        depth_count, sequence_dim = self._split_offsets.shape
        centers = np.zeros((batch_size, depth_count + 1, 3 * self._round_count, sequence_dim))
        values = np.full(centers.shape[:3], -np.inf)
        values[:, 0, 0] = self._evaluate_sequences(points, centers[:, 0, 0])
        for round_index in range(self._round_count):
            tree, depth = np.nonzero(values[:, :depth_count].max(axis=2) > -np.inf)
            best = tree, depth, values[tree, depth].argmax(axis=1)
            child_centers = centers[best][:, None] + self._split_offsets[depth, None] * [
                [0],
                [-1],
                [1],
            ]
            outer_values = self._evaluate_sequences(
                points[tree].repeat(2, axis=0), child_centers[:, 1:].reshape(-1, sequence_dim)
            )
            child_values = np.column_stack([values[best], outer_values.reshape(-1, 2)])
            values[best] = -np.inf
            slots = slice(3 * round_index, 3 * round_index + 3)
            centers[tree, depth + 1, slots] = child_centers
            values[tree, depth + 1, slots] = child_values
        best_sequences = centers.reshape(batch_size, -1, sequence_dim)[
            range(batch_size), values.reshape(batch_size, -1).argmax(axis=1)
        ]
        return self._distribution.decode(best_sequences[:, : self._distribution.action_dim])

    def _evaluate_sequences(self, states: Array, sequences: Array) -> Array:
        settings = self.settings
        returns = np.zeros(len(states))
        terminated = np.zeros(len(states), bool)
        for step, raw_actions in enumerate(np.split(sequences, settings.lookahead, axis=1)):
            states, rewards, step_terminated = self._simulate_held_actions(
                self._dynamics, states, self._distribution.decode(raw_actions)
            )
            returns += settings.gamma ** (step * settings.hold) * rewards * ~terminated
            terminated |= step_terminated
        return returns
