"""The behavior policies of SAC and DQN. NumPy only."""

from typing import Any

import numpy as np

from simyard.controllers.learning.off_policy.settings import DQNSettings, SACSettings
from simyard.controllers.learning.rollout.policy_actor import PolicyActor
from simyard.controllers.policies.network import Weights
from simyard.sims.common.arrays import Array
from simyard.sims.vector.env_batch import Transition

# Dominates any action value, but not the logit of a masked action.
_RANDOM_ACTION_NOISE_SCALE = 1e7


class SACActor(PolicyActor[SACSettings]):
    """Samples from the policy, whose network also outputs the standard deviations."""


class DQNActor(PolicyActor[DQNSettings]):
    """Epsilon-greedy in each action dimension. Records `next_mask` if the task has a mask."""

    def begin_rollout(self, weights: Weights, observation: Any, rollout_length: int) -> None:
        super().begin_rollout(weights, observation, rollout_length)
        self._next_masks: list[Array | None] = []

    def observe(self, step_index: int, transition: Transition) -> None:
        super().observe(step_index, transition)
        if self._masks:
            self._next_masks.append(self._get_mask(transition.next_observation))

    def _sample_noise(self, weights: Weights, rollout_length: int) -> Array:
        noise = super()._sample_noise(weights, rollout_length)
        action_dim = self._distribution.action_dim
        uniforms = [
            rng.random((rollout_length, self._shard_size, action_dim)) for rng in self._rngs
        ]
        explores = np.concatenate(uniforms, axis=1) < weights["epsilon"]
        explores = explores.repeat(self._distribution.output_dim // action_dim, axis=2)
        noise *= np.where(explores, _RANDOM_ACTION_NOISE_SCALE, 0)
        return noise

    def _make_extras(self, action: Array) -> dict[str, Array]:
        return {"next_mask": np.array(self._next_masks)} if self._masks else {}
