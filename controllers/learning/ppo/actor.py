"""PPO's behavior policy. NumPy only."""

import numpy as np

from simyard.controllers.learning.ppo.settings import PPOSettings
from simyard.controllers.learning.rollout.policy_actor import PolicyActor
from simyard.controllers.policies.distributions import DiagonalGaussian
from simyard.controllers.policies.network import Weights
from simyard.sims.common.arrays import Array


class PPOActor(PolicyActor[PPOSettings]):
    """Records each action's `log_prob`, and its `mask` if the task has one."""

    def _sample_noise(self, weights: Weights, rollout_length: int) -> Array:
        noise = super()._sample_noise(weights, rollout_length)
        if not isinstance(self._distribution, DiagonalGaussian):
            return noise
        # The marginal noise stays standard normal, so the policy's likelihood still applies
        # (Hollenstein, Martius and Piater 2024).
        if correlation := self._settings.noise_memory:
            for t in range(1, rollout_length):
                noise[t] = correlation * noise[t - 1] + (1 - correlation**2) ** 0.5 * noise[t]
        noise *= np.exp(weights["log_std"])
        return noise

    def _make_extras(self, action: Array) -> dict[str, Array]:
        extras = {"mask": np.array(self._masks)} if self._masks else {}
        outputs = np.array(self._outputs)
        log_std = self._policy.weights.get("log_std")
        log_prob = self._distribution.log_prob(np, outputs, log_std, action, extras.get("mask"))
        return extras | {"log_prob": log_prob}
