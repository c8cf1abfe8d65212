"""Adapting any agent to label a batch of episodes that start at different times. NumPy only."""

import copy
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, Protocol, runtime_checkable

import numpy as np

from simyard.controllers.agent import Agent, Planner, SupportsOnlineLearning
from simyard.controllers.learning.imitation.labels import encode_actions
from simyard.controllers.policies.neural import NeuralPolicy
from simyard.sims.common.arrays import Array, tree_map
from simyard.sims.vector.env_batch import Transition


@runtime_checkable
class SupportsPartialReset(Protocol):
    """An agent whose action for one environment does not depend on the rest of its batch."""

    def reset_envs(self, indices: Array) -> None:
        """Start new episodes in the environments `indices`. The others keep their state."""


@runtime_checkable
class SupportsLabeling(SupportsPartialReset, Protocol):
    """An agent that follows a plan, and has better actions for states that it did not lead to."""

    def label_actions(self, observations: Any) -> Array:
        """Return what `act` would, if it planned from these observations."""


class BatchTeacher:
    """One call labels every environment."""

    def __init__(self, agent: Any, seeds: Sequence[int]) -> None:
        self._agent = _copy_agent(agent)
        self._agent.reset(seeds)
        has_labels = isinstance(agent, SupportsLabeling)
        self._label_actions = self._agent.label_actions if has_labels else self._agent.act

    def reset_envs(self, indices: Array, seeds: Sequence[int]) -> None:
        self._agent.reset_envs(indices)

    def select_actions(self, observations: Any, indices: Array) -> Array:
        """Return the actions of the environments `indices`."""
        return np.asarray(np.asarray(self._label_actions(observations))[indices])

    def observe_transition(self, actions: Array, transition: Transition) -> None:
        """`actions` were executed, and may differ from the labels."""
        agent = self._agent
        if isinstance(agent, SupportsOnlineLearning):
            agent.observe_transition(transition)
        elif isinstance(agent, NeuralPolicy) and agent.policy_spec.memory_size:
            agent.record_actions(encode_actions(agent.policy_spec.actions, actions))


class ReplicatedTeacher:
    """A copy of the agent for each environment, since `Agent.reset` starts a whole batch."""

    def __init__(self, agent: Agent, seeds: Sequence[int]) -> None:
        self._agents = [_copy_agent(agent) for _ in seeds]
        self._learns_online = isinstance(agent, SupportsOnlineLearning)
        self.reset_envs(np.arange(len(seeds)), seeds)

    def reset_envs(self, indices: Array, seeds: Sequence[int]) -> None:
        for index, seed in zip(indices, seeds, strict=True):
            self._agents[index].reset([seed])

    def select_actions(self, observations: Any, indices: Array) -> Array:
        """Return the actions of the environments `indices`."""
        return np.concatenate(
            [self._agents[index].act(_select_row(observations, index)) for index in indices]
        )

    def observe_transition(self, actions: Array, transition: Transition) -> None:
        if self._learns_online:
            for index in np.flatnonzero(transition.valid):
                self._agents[index].observe_transition(Transition(*_select_row(transition, index)))


def make_teacher(agent: Agent, seeds: Sequence[int]) -> BatchTeacher | ReplicatedTeacher:
    is_batched = isinstance(agent, SupportsPartialReset)
    return BatchTeacher(agent, seeds) if is_batched else ReplicatedTeacher(agent, seeds)


def _copy_agent(agent: Any) -> Any:
    """Return a copy with its own state. A planner's copies share its read-only task context."""
    shared = (
        [agent.task_context, agent.model, agent.model_provider]
        if isinstance(agent, Planner)
        else []
    )
    return copy.deepcopy(agent, {id(value): value for value in shared})


def _select_row(batch: Any, index: int | np.integer) -> Any:
    return tree_map(itemgetter(slice(index, index + 1)), batch)
