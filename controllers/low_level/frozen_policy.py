"""A trained policy used as a low-level control law."""

from copy import copy
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from gymnasium import Space

from simyard.controllers.policies.observation_history import HistorySpec, ObservationHistory
from simyard.controllers.policies.policy import ALL_ENVS, Policy
from simyard.sims.common.arrays import Array
from simyard.sims.common.fields import ObservationLayout


class TrackingPlant(Protocol):
    """The plant of a command-tracking task."""

    fields: ObservationLayout

    @property
    def action_space(self) -> Space[Array]: ...

    def observe(self) -> Array: ...


@dataclass(frozen=True)
class FrozenPolicy:
    policy: Policy
    history_length: int
    """The `task.history` setting that the policy was trained with."""

    def bind_to_plant(self, plant: TrackingPlant, num_envs: int) -> BoundPolicy:
        spaces = plant.fields.make_space(), plant.action_space
        policy = copy(self.policy)  # Shares the weights. The reset gives it its own state.
        policy.reset(range(num_envs))
        history_spec = HistorySpec.from_spaces(self.history_length, *spaces)
        return BoundPolicy(policy, plant, ObservationHistory(history_spec, num_envs))


@dataclass(frozen=True)
class BoundPolicy:
    """A frozen policy with its plant and its per-environment observation history."""

    policy: Policy
    plant: TrackingPlant
    history: ObservationHistory

    def reset_state(self, indices: Array) -> None:
        self.policy.reset_envs(indices)
        self.history.reset_envs(indices, self.plant.observe())

    def act(self, indices: Array | slice = ALL_ENVS) -> Array:
        """Return actions for the environments `indices`, and record them in the history."""
        observations = self.plant.observe()
        actions = self.policy.act(self.history.append_history(observations), indices)
        self.history.record_step(observations, actions, indices)
        return np.asarray(actions[indices], float)
