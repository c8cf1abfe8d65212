"""Optimistic planning over a finite set of actions, in a deterministic or a stochastic model."""

import numpy as np

from simyard.controllers.agent import TaskContext
from simyard.controllers.linear.approximators import resolve_bounds
from simyard.controllers.linear.settings import DiscretizationSettings, PartitionSettings
from simyard.controllers.planners.optimistic.base import SearchPlanner, SearchSettings
from simyard.controllers.planners.optimistic.tree import ChildStatistics, SearchTreeBatch
from simyard.controllers.planners.tree_nodes import NODE_DTYPE
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import IncompatibleTaskError, InputError
from simyard.sims.mdp.dynamics import Dynamics
from simyard.sims.mdp.finite import FiniteModel, Termination

_REWARD_SAMPLE_COUNT = 2000


class OptimisticSettings(DiscretizationSettings, SearchSettings):
    rewards: tuple[float, float] | None = None
    """Minimum and maximum reward of a step. Default: the model's, or those of random steps."""


class Optimistic(SearchPlanner[OptimisticSettings]):
    """An agent that searches a tree of discrete actions, in a deterministic or stochastic model"""

    settings_class = OptimisticSettings

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        settings = self.settings
        self._transition_model = self.model_provider.get_transition_model("optimistic")
        if settings.gamma == 1:
            raise IncompatibleTaskError(
                "With gamma 1 a leaf's value has no bounds. Give algo.gamma below 1."
            )
        distribution = settings.discretize_actions(context.policy_spec)
        self._actions = distribution.decode(distribution.joint_actions)
        if isinstance(model := self._transition_model, FiniteModel):
            if settings.hold > 1:
                raise InputError("algo.hold is for tasks with continuous states.")
            table = model.table
            self._max_outcomes = int(np.diff(table.row_offsets).max())
            rewards = table.rewards[table.rewards > -np.inf] * settings.gamma**model.reward_delay
            # A terminal reward is received only once.
            always_terminates = _find_terminating_rows(model)[table.rewards.ravel() > -np.inf]
            value_bounds = _compute_value_bounds(
                rewards[~always_terminates],
                rewards[always_terminates],
                len(table.terminations) > 0,
                settings.gamma,
            )
        else:
            self._max_outcomes = 1
            rewards, terminated = self._sample_rewards(model)
            value_bounds = _compute_value_bounds(
                rewards[~terminated], rewards[terminated], bool(terminated.any()), settings.gamma
            )
        if settings.rewards:
            value_bounds = _compute_value_bounds(
                np.array(settings.rewards), np.zeros(0), True, settings.gamma
            )
        self._min_value, self._max_value = value_bounds
        node_count = settings.budget * len(self._actions) * self._max_outcomes
        self._set_search_size(
            node_count * (NODE_DTYPE.itemsize // 8 + context.policy_spec.observations.actor_size)
        )

    def compute_action_bounds(self, points: Array) -> tuple[Array, Array]:
        """Search, and return lower and upper bounds on the action values, [points, actions]."""
        settings = self.settings
        model = self._transition_model
        shape = len(self._actions), self._max_outcomes
        trees = SearchTreeBatch(len(points), settings.budget, shape, settings.gamma**settings.hold)
        tree_indices = np.arange(len(points))
        roots = model.get_state_indices(points) if isinstance(model, FiniteModel) else points
        states = np.zeros(
            (len(roots), 1 + settings.budget * trees.branching_factor, *roots.shape[1:]),
            roots.dtype,
        )
        states[:, 0] = roots
        for _ in range(settings.budget):
            leaves = states[tree_indices, trees.next_leaves]
            if isinstance(model, FiniteModel):
                next_states, *outcome_arrays = self._expand_finite(model, leaves)
            else:
                next_states, *outcome_arrays = self._expand_continuous(model, leaves)
            probabilities, rewards, continues = (
                array.reshape(-1, *shape) for array in outcome_arrays
            )
            states[:, trees.node_count : trees.node_count + trees.branching_factor] = (
                next_states.reshape(len(roots), trees.branching_factor, *roots.shape[1:])
            )
            trees.expand_leaves(
                ChildStatistics(
                    probabilities, rewards, continues * self._min_value, continues * self._max_value
                )
            )
        return trees.get_action_bounds()

    def _plan_actions(self, points: Array) -> Array:
        """Return the action with the highest lower bound."""
        return np.asarray(self._actions[self.compute_action_bounds(points)[0].argmax(axis=1)])

    def _expand_finite(self, model: FiniteModel, states: Array) -> tuple[Array, ...]:
        table = model.table
        rows = states[:, None] * len(self._actions) + range(len(self._actions))
        entries = table.row_offsets[rows][..., None] + np.arange(self._max_outcomes)
        rewards = table.rewards[states][..., None]
        valid = (entries < table.row_offsets[rows + 1][..., None]) & (rewards > -np.inf)
        entries *= valid
        rewards = np.where(valid, rewards, 0) * self.settings.gamma**model.reward_delay
        continues = model.continuation_probabilities[entries] > 0
        return table.next_states[entries], table.probabilities[entries] * valid, rewards, continues

    def _expand_continuous(self, model: Dynamics, states: Array) -> tuple[Array, ...]:
        state, action = np.divmod(np.arange(len(states) * len(self._actions)), len(self._actions))
        next_states, rewards, terminated = self._simulate_held_actions(
            model, states[state], self._actions[action]
        )
        return next_states, np.ones(len(rewards)), rewards, ~terminated

    def _sample_rewards(self, model: Dynamics) -> tuple[Array, Array]:
        """Return rewards that span the reward range, and their termination flags."""
        if model.reward_range or self.settings.rewards:
            return np.array(model.reward_range or self.settings.rewards), np.zeros(2, bool)
        context = self.task_context
        rng = np.random.default_rng(0)
        low, high, _ = resolve_bounds(
            self.model_provider.source, context.policy_spec, PartitionSettings.parse({})
        )
        states = rng.uniform(low, high, (_REWARD_SAMPLE_COUNT, len(low)))
        return model.step(states, rng.choice(self._actions, _REWARD_SAMPLE_COUNT))[1:]


def _find_terminating_rows(model: FiniteModel) -> Array:
    """Return, for each row, whether all its outcomes terminate the episode."""
    if not len(model.table.terminations):
        return np.zeros(model.table.rewards.size, bool)
    continuation_counts = np.concatenate(
        [[0], (model.table.terminations == Termination.NONE).cumsum()]
    )
    return np.asarray(np.diff(continuation_counts[model.table.row_offsets]) == 0)


def _compute_value_bounds(
    step_rewards: Array, terminal_rewards: Array, can_terminate: bool, gamma: float
) -> tuple[float, float]:
    """Return the range of returns. `step_rewards` may recur, and `terminal_rewards` cannot."""
    parts = [step_rewards / (1 - gamma), terminal_rewards]
    if can_terminate:
        parts.append(step_rewards)
    values = np.concatenate(parts)
    return float(values.min()), float(values.max())
