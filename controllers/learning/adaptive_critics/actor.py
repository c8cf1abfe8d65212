"""The adaptive critics' behavior policy. NumPy only."""

import numpy as np

from simyard.controllers.learning.adaptive_critics.settings import AdaptiveCriticSettings
from simyard.controllers.learning.rollout.policy_actor import PolicyActor
from simyard.controllers.policies.network import Weights
from simyard.sims.common.arrays import Array


class GaussianNoiseActor(PolicyActor[AdaptiveCriticSettings]):
    def _sample_noise(self, weights: Weights, rollout_length: int) -> Array:
        noise = super()._sample_noise(weights, rollout_length)
        noise *= np.exp(weights["log_std"])
        return noise
