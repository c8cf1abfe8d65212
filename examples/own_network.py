"""Your own network, written once for acting, learning and export.

simyard train CartPole-v1 --set algo.network=own_network:GatedNetwork
"""

import numpy as np

from simyard.services import Network


class GatedNetwork(Network):
    """A gated linear unit, with a skip connection."""

    def init_weights(self, rng):
        shape = self.feature_count, 32
        return {
            "value_weight": rng.normal(0, self.feature_count**-0.5, shape),
            "gate_weight": rng.normal(0, self.feature_count**-0.5, shape),
            "gate_bias": np.zeros(32),
        }

    def apply(self, xp, weights, features, images):
        gate = xp.tanh(features @ weights["gate_weight"] + weights["gate_bias"])
        return xp.concatenate([features, gate * (features @ weights["value_weight"])], axis=1)
