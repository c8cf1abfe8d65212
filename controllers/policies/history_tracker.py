"""The history of a deployed policy, whose caller passes an environment's own observations."""

from collections.abc import Callable, Mapping
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from simyard.controllers.policies.observation_history import (
    PAST_ACTIONS_KEY,
    HistorySpec,
    ObservationHistory,
)
from simyard.sims.common.arrays import Array, tree_map
from simyard.sims.common.errors import InputError


class HistoryTracker:
    """It assumes that each action that it returns is executed."""

    def __init__(self, spec: HistorySpec, stacked_shape: tuple[int, ...]) -> None:
        """`stacked_shape` is that of the policy's input, if the history is flat."""
        self._spec = spec
        self._stacked_shape = stacked_shape
        self._history: ObservationHistory | None = None
        self._starting_indices: list[int] = []

    def is_stacked(self, observation: Any) -> bool:
        """Return whether `observation` has its history already."""
        if self._spec.is_flat:
            return bool(np.shape(observation)[-1:] == self._stacked_shape)
        return isinstance(observation, Mapping) and PAST_ACTIONS_KEY in observation

    def reset_envs(self, indices: Array) -> None:
        self._starting_indices += list(indices)

    def act(self, policy: Callable[[Any, Any], Array], observation: Any, action_mask: Any) -> Any:
        """Return the result of `policy` for one observation, or for a batch, with its history."""
        first_leaf = self._spec.leaves[0]
        path = first_leaf.path[not self._spec.is_dict :]
        batch: Any = tree_map(np.asarray, observation) if path else np.asarray(observation)
        first_array = reduce(getitem, path, batch)
        if is_single := first_array.ndim <= len(first_leaf.shape):
            batch = tree_map(lambda array: array[None], batch)
            if action_mask is not None:
                action_mask = np.hstack(action_mask)[None]
        num_envs = 1 if is_single else len(first_array)
        if not self._history:
            self._history = ObservationHistory(self._spec, num_envs)
            self._starting_indices = list(range(num_envs))
        if num_envs != self._history.num_envs:
            raise InputError(
                f"The policy has the history of {self._history.num_envs} environments, and got "
                f"{num_envs} observations. Call reset() first."
            )
        self._history.reset_envs(np.array(self._starting_indices, int), batch)
        self._starting_indices = []
        actions = policy(self._history.append_history(batch), action_mask)
        self._history.record_step(batch, actions)
        return actions[0] if is_single else actions
