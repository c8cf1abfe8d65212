"""The states that `solve` reports, and an agent's policy on them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from simyard.controllers.agent import Agent, RandomAgent
from simyard.controllers.linear.approximators import (
    build_fuzzy_encoder,
    get_core_points,
    resolve_bounds,
)
from simyard.controllers.linear.settings import PartitionSettings
from simyard.controllers.policies.distributions import Categorical, DiscretizedBox
from simyard.controllers.policies.policy import PolicySpec
from simyard.services.solving.snapshots import Snapshot
from simyard.services.tasks.instance import TaskInstance
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.mdp.finite import FiniteModel
from simyard.sims.vector.env_batch import wrap_user_errors

_TARGET_GRID_POINTS = 5000
_MAX_GRID_DIMENSIONS = 8
_BATCH_SIZE = 4096


@dataclass(frozen=True)
class StateSet:
    """The states of a finite model, or else a grid over the observation space."""

    task_instance: TaskInstance
    points: Array
    states: Sequence[Any]
    actions: Sequence[Any]
    model: FiniteModel | None = None
    action_encoding: Categorical | None = None
    """The encoding of `actions`. Set only for a grid."""

    @classmethod
    def from_task(
        cls, task_instance: TaskInstance, settings: Any, policy_spec: PolicySpec
    ) -> StateSet:
        if model := task_instance.model_provider.get_or_none(
            task_instance.model_provider.get_finite_model
        ):
            return cls(task_instance, model.state_vectors, model.states, model.actions, model)
        bounds = resolve_bounds(task_instance.source, policy_spec, settings)
        action_encoding = settings.discretize_actions(policy_spec)
        if len(bounds.low) > _MAX_GRID_DIMENSIONS:
            raise InputError(
                f"solve supports a grid over at most {_MAX_GRID_DIMENSIONS} observation "
                f"dimensions, and {task_instance.name} has {len(bounds.low)}. Use `simyard train`."
            )
        cells_per_axis = min(int(_TARGET_GRID_POINTS ** (1 / len(bounds.low))) | 1, 61)
        grid_settings = PartitionSettings.parse(
            {"cells": np.where(bounds.counts, bounds.counts, max(cells_per_axis, 3)).tolist()}
        )
        points = get_core_points(build_fuzzy_encoder(grid_settings, bounds, 1))
        points = points[(points < bounds.high)[:, bounds.counts > 0].all(axis=1)]
        points = np.where(bounds.counts, points.round(), points)
        actions = action_encoding.decode(action_encoding.joint_actions).tolist()
        return cls(task_instance, points, points.tolist(), actions, action_encoding=action_encoding)

    def build_result(self, solution: Snapshot) -> dict[str, Any]:
        policy = solution.policy.tolist()
        actions = self.actions
        return {
            "states": list(self.states),
            "actions": list(actions),
            "values": solution.values.tolist(),
            "policy": policy
            if isinstance(actions, range)
            else [actions[index] for index in policy],
        }

    def compute_action_indices(self, agent: Agent) -> Array:
        """Return the index of the agent's action per state, rounded to the nearest level."""
        action_batches = []
        for start in range(0, len(self.points), _BATCH_SIZE):
            with wrap_user_errors("in the agent"):
                agent.reset(range(len(self.points))[start : start + _BATCH_SIZE])
                action_batches.append(
                    agent.act(self._build_observations(slice(start, start + _BATCH_SIZE)))
                )
        actions = np.concatenate(action_batches).reshape(len(self.points), -1)
        action_encoding = self.action_encoding
        if isinstance(action_encoding, DiscretizedBox):
            _, _, center, half_range = action_encoding.base_distribution.scaling
            actions = (
                ((actions - center) / half_range + 1) / 2 * (action_encoding.counts[0] - 1)
            ).round()
        if action_encoding:
            zero_based = (actions.astype(int) - action_encoding.starts).T
            return np.asarray(
                np.ravel_multi_index(tuple(zero_based), action_encoding.counts, mode="clip")
            )
        return actions[:, 0]

    def get_action_probabilities(self, agent: Any) -> Array:
        """Return the policy on a finite model, [states, actions]. `agent` may be an array."""
        assert self.model
        model = self.model
        state_count, action_count = model.shape
        allowed = np.ones(model.shape, bool) if model.action_mask is None else model.action_mask
        if isinstance(agent, RandomAgent):
            return np.asarray(allowed / allowed.sum(axis=1, keepdims=True))
        if isinstance(agent, Agent):
            agent = [model.actions[index] for index in self.compute_action_indices(agent)]
        policy_table = agent.tolist() if isinstance(agent, np.ndarray) else list(agent)
        if len(policy_table) != state_count:
            raise InputError(
                f"A policy has an entry for each of {state_count} states, not {len(policy_table)}."
            )
        action_indices = {_make_hashable(label): index for index, label in enumerate(model.actions)}
        probabilities = np.zeros(model.shape)
        for state, entry in enumerate(policy_table):
            with suppress(TypeError, ValueError):  # An invalid entry is rejected below.
                if _make_hashable(entry) in action_indices:
                    probabilities[state, action_indices[_make_hashable(entry)]] = 1
                elif len(entry) == action_count:
                    probabilities[state] = entry
        sums = (probabilities * allowed).sum(axis=1)
        is_valid = (probabilities >= 0).all(axis=1) & (
            np.abs([sums - 1, probabilities.sum(axis=1) - 1]) < 1e-5
        ).all(axis=0)
        if not is_valid.all():
            state = int(is_valid.argmin())
            raise InputError(
                f"In state {model.states[state]!r} the policy has {policy_table[state]!r}, which "
                "is neither an allowed action, such as "
                f"{model.actions[allowed[state].argmax()]!r}, nor probabilities of allowed "
                "actions that sum to 1."
            )
        return np.asarray(probabilities * allowed / sums[:, None])

    def _build_observations(self, state_slice: slice) -> Any:
        observation_spec = self.task_instance.policy_spec.observations
        points = self.points[state_slice]
        arrays = [
            values.astype(int if leaf.counts else np.float32)
            for leaf, values in zip(
                observation_spec.actor_leaves, observation_spec.split_values(points), strict=True
            )
        ]
        if observation_spec.has_mask:
            mask_size = (
                sum(self.action_encoding.counts) if self.action_encoding else len(self.actions)
            )
            action_mask = self.model.action_mask if self.model else None
            arrays.append(
                np.ones((len(points), mask_size), bool)
                if action_mask is None
                else action_mask[state_slice]
            )
        return observation_spec.build_observations(arrays)


def _make_hashable(label: Any) -> Any:
    return tuple(map(_make_hashable, label)) if isinstance(label, list | np.ndarray) else label
