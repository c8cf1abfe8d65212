"""The behavior policy of a user's algorithm."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from simyard.controllers.learning.common.rollout_spec import RolloutSpec
from simyard.controllers.learning.plugins.base import CustomAlgorithm, OnPolicyAlgorithm
from simyard.controllers.learning.plugins.settings import CustomSettings
from simyard.controllers.learning.rollout.policy_actor import PolicyActor
from simyard.controllers.policies.distributions import Categorical
from simyard.controllers.policies.network import Weights
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.vector.env_batch import EnvBatch, Transition, wrap_user_errors


class CustomActor(PolicyActor[CustomSettings]):
    """Records `outputs` and any `mask` for an on-policy algorithm, and else any `next_mask`."""

    def __init__(
        self,
        algorithm_class: type[CustomAlgorithm],
        settings: CustomSettings,
        rollout_spec: RolloutSpec,
        envs: EnvBatch,
        rngs: Sequence[np.random.Generator],
    ) -> None:
        super().__init__(settings, rollout_spec, envs, rngs)
        with wrap_user_errors(f"while building {algorithm_class.__name__}"):
            self._algorithm = algorithm_class(settings, rollout_spec.policy_spec)
        self._action_dtype = np.int64 if isinstance(self._distribution, Categorical) else np.float32
        self._next_masks: list[Array | None] = []

    def begin_rollout(self, weights: Weights, observation: Any, rollout_length: int) -> None:
        super().begin_rollout(weights, observation, rollout_length)
        self._next_masks = []

    def observe(self, step_index: int, transition: Transition) -> None:
        super().observe(step_index, transition)
        if self._masks:
            self._next_masks.append(self._get_mask(transition.next_observation))

    def _sample_noise(self, weights: Weights, rollout_length: int) -> Array:
        shape = rollout_length, self._shard_size
        with wrap_user_errors("in the algorithm's sample_noise"):
            noise = [self._algorithm.sample_noise(rng, shape) for rng in self._rngs]
            return np.concatenate(noise, axis=1)

    def _sample_actions(self, outputs: Array, noise: Array, mask: Array | None) -> Array:
        with wrap_user_errors("in the algorithm's explore"):
            actions = self._algorithm.explore(outputs, noise, mask, self._policy.weights)
            actions = np.asarray(actions, self._action_dtype)
        if actions.shape != (expected := (len(outputs), self._distribution.action_dim)):
            raise InputError(f"explore must return the shape {expected}, got {actions.shape}.")
        return actions

    def _make_extras(self, action: Array) -> dict[str, Array]:
        if not isinstance(self._algorithm, OnPolicyAlgorithm):
            return {"next_mask": np.array(self._next_masks)} if self._masks else {}
        extras = {"mask": np.array(self._masks)} if self._masks else {}
        return extras | {"outputs": np.array(self._outputs)}
