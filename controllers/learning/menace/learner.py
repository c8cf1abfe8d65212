"""MENACE (Michie 1961): actions are sampled in proportion to per-state counts, called beads."""

import numpy as np

from simyard.controllers.learning.common.communicator import Communicator
from simyard.controllers.learning.common.env_stepper import EnvStepper
from simyard.controllers.learning.common.in_process import InProcessLearner, StepQuota
from simyard.controllers.learning.common.learner import UpdateResult
from simyard.controllers.learning.common.rollout_spec import RolloutSpec
from simyard.controllers.learning.menace.settings import MenaceSettings
from simyard.controllers.linear import approximators
from simyard.controllers.policies.distributions import Categorical
from simyard.controllers.policies.network import Weights
from simyard.controllers.policies.policy import LINEAR_WEIGHTS_KEY
from simyard.sims.capabilities import SupportsSymmetries
from simyard.sims.common.arrays import Array
from simyard.sims.common.seeding import SeedStream, derive_generator


class MenaceLearner(InProcessLearner):
    """Symmetric states have separate table rows, which are updated together."""

    max_update_steps = 8192

    def __init__(
        self, settings: MenaceSettings, rollout_spec: RolloutSpec, communicator: Communicator
    ) -> None:
        model_provider = rollout_spec.model_provider
        distribution = rollout_spec.policy_spec.actions
        bounds = approximators.get_discrete_bounds(rollout_spec.policy_spec)
        assert isinstance(distribution, Categorical)
        self._settings = settings
        self._encoder = approximators.build_table_encoder(bounds, distribution.joint_action_count)
        self._bead_counts = np.full(
            (self._encoder.feature_count, distribution.joint_action_count), float(settings.beads)
        )
        self._stepper = EnvStepper(model_provider.source, rollout_spec)
        self._rng = derive_generator(
            rollout_spec.seed, SeedStream.EXPLORATION, rollout_spec.first_update
        )
        identity_symmetry = [
            (np.arange(len(bounds.low)), np.arange(distribution.joint_action_count))
        ]
        model = model_provider.model
        symmetries: list[tuple[Array, Array]] = (
            model.get_symmetries() if isinstance(model, SupportsSymmetries) else []
        )
        self._symmetries = symmetries or identity_symmetry
        self._episode_bead_indices: list[list[Array]] = [[] for _ in range(rollout_spec.num_envs)]
        self._running_returns = np.zeros(rollout_spec.num_envs)

    def update(self, quota: StepQuota, update_index: int, progress: float) -> UpdateResult:
        stepper = self._stepper
        settings = self._settings
        steps_taken = 0
        while steps_taken < quota.steps:
            points, action_masks = stepper.observation_batch
            state_indices = [
                self._encoder.compute_features(points[:, permutation]).indices
                for permutation, _ in self._symmetries
            ]
            bead_counts = self._bead_counts[state_indices[0]] * (
                action_masks if action_masks.size else 1
            )
            if (is_empty := ~bead_counts.any(axis=1)).any():
                self._bead_counts[np.array(state_indices)[:, is_empty]] = settings.beads
                continue
            cumulative_counts = bead_counts.cumsum(axis=1)
            action_indices = (
                cumulative_counts
                <= self._rng.random((len(cumulative_counts), 1)) * cumulative_counts[:, -1:]
            ).sum(axis=1)
            symmetric_actions = np.transpose(
                [permutation[action_indices] for _, permutation in self._symmetries]
            )
            transition, _ = stepper.step_discrete(action_indices)
            flat_indices = (
                np.transpose(state_indices) * self._bead_counts.shape[1] + symmetric_actions
            )
            for env_index in np.flatnonzero(transition.valid):
                self._episode_bead_indices[env_index].append(flat_indices[env_index])
            self._running_returns += transition.reward * transition.valid
            for env_index in np.flatnonzero(transition.terminated | transition.truncated):
                return_sign = int(np.sign(self._running_returns[env_index]))
                visited_indices = np.unique(self._episode_bead_indices[env_index])
                bead_change = (settings.draw, settings.win, -settings.loss)[return_sign]
                self._bead_counts.flat[visited_indices] = np.maximum(
                    self._bead_counts.flat[visited_indices] + bead_change, 0
                )
                self._episode_bead_indices[env_index] = []
                self._running_returns[env_index] = 0
            steps_taken += int(transition.valid.sum())
        returns, successes = stepper.pop_finished_episodes()
        return UpdateResult(steps_taken, len(returns), returns, successes)

    def get_policy_weights(self) -> Weights:
        return {LINEAR_WEIGHTS_KEY: self._bead_counts.copy(), **self._encoder.to_arrays()}

    def get_state(self) -> Weights:
        return {"beads": self._bead_counts.copy()}

    def restore_state(self, state: Weights, weights_only: bool) -> None:
        self._bead_counts[...] = state["beads"]

    def close(self) -> None:
        self._stepper.close()
