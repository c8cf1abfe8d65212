"""A batch of environments with flat observations and integer actions, for linear learners."""

import numpy as np

from simyard.controllers.learning.common.observation_batch import ObservationBatch
from simyard.controllers.learning.common.rollout_spec import RolloutSpec
from simyard.controllers.policies.distributions import Categorical
from simyard.sims.common.arrays import Array
from simyard.sims.common.seeding import SeedStream, derive_seed
from simyard.sims.vector.env_batch import EnvBatch, EnvSource, Transition


class EnvStepper:
    def __init__(self, env_source: EnvSource, rollout_spec: RolloutSpec) -> None:
        self._envs = EnvBatch(env_source, rollout_spec.num_envs)
        self._observation_spec = rollout_spec.policy_spec.observations
        self._envs.enable_training_mode()
        distribution = rollout_spec.policy_spec.actions
        assert isinstance(distribution, Categorical)
        self._distribution = distribution
        self._env_actions = distribution.decode(distribution.joint_actions)
        seeds = (
            derive_seed(
                rollout_spec.seed, SeedStream.TRAINING_ENVS, rollout_spec.first_update, index
            )
            for index in range(rollout_spec.num_envs)
        )
        self.observation = self._envs.reset(list(seeds))
        self._empty_masks = np.zeros((rollout_spec.num_envs, 0), bool)
        self._running_returns = np.zeros(rollout_spec.num_envs)
        self.observation_batch = self._flatten_observation(self.observation)
        self._returns: list[float] = []
        self._successes: list[float] = []

    def step_discrete(self, action_indices: Array) -> tuple[Transition, ObservationBatch]:
        """Step with joint action indices. Return the transition and the pre-reset observations."""
        return self.step_envs(self._env_actions[action_indices])

    def step_envs(self, actions: Array) -> tuple[Transition, ObservationBatch]:
        transition = self._envs.step(actions)
        self.observation = transition.observation
        self.observation_batch = self._flatten_observation(transition.observation)
        self._running_returns += transition.reward * transition.valid
        if (done := transition.terminated | transition.truncated).any():
            self._returns += self._running_returns[done].tolist()
            self._successes += transition.episode_metrics["success"][done].tolist()
            self._running_returns[done] = 0
        next_observations = (
            self.observation_batch
            if transition.next_observation is transition.observation
            else self._flatten_observation(transition.next_observation)
        )
        if self._observation_spec.has_mask:
            needs_no_action = transition.terminated | ~transition.valid
            for batch, is_exempt in (
                (next_observations, needs_no_action),
                (self.observation_batch, self._envs.resetting),
            ):
                self._envs.check_rows(
                    batch.action_masks.any(axis=1) | is_exempt, "an empty action mask"
                )
            self.observation_batch.action_masks[self._envs.resetting] = True
        return transition, next_observations

    def pop_finished_episodes(self) -> tuple[Array, Array]:
        """Return the returns and successes of the episodes finished since the last call."""
        result = np.array(self._returns), np.array(self._successes)
        self._returns = []
        self._successes = []
        return result

    def close(self) -> None:
        self._envs.close()

    def _flatten_observation(self, observation: object) -> ObservationBatch:
        mask = self._distribution.pad_mask(self._observation_spec.get_mask(observation))
        action_masks = (
            self._empty_masks if mask is None else self._distribution.get_joint_mask(mask)
        )
        if not self._envs.step_count and mask is not None:
            self._envs.check_rows(action_masks.sum(axis=1) > 0, "an empty action mask")
        return ObservationBatch(self._observation_spec.flatten_values(observation), action_masks)
