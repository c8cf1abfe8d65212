"""A policy that is linear in sparse features. A table is a special case."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from simyard.controllers.policies.distributions import DiagonalGaussian
from simyard.controllers.policies.network import Weights
from simyard.controllers.policies.observation_spec import MAX_FLOAT32_OFFSET, LeafSpec
from simyard.controllers.policies.policy import (
    LINEAR_WEIGHTS_KEY,
    PolicySpec,
    PolicyState,
    StandalonePolicy,
)
from simyard.sims.common.arrays import Array

if TYPE_CHECKING:
    from simyard.controllers.linear.encoder import FeatureEncoder


class LinearPolicy(StandalonePolicy):
    """Its outputs are the values of the joint actions, or for a Gaussian the raw action itself."""

    def __init__(self, policy_spec: PolicySpec, weights: Weights) -> None:
        super().__init__(policy_spec, weights)
        self.matrix = weights[LINEAR_WEIGHTS_KEY]
        self.output_count = self.matrix.shape[1]

    @cached_property
    def encoder(self) -> FeatureEncoder:
        """Imported lazily, because it loads Numba."""
        from simyard.controllers.linear.encoder import FeatureEncoder

        return FeatureEncoder.from_arrays(self.weights)

    def select_actions(
        self, features: Any, mask: Array | None, state: PolicyState
    ) -> tuple[Array, PolicyState]:
        distribution = self.policy_spec.actions
        outputs = self.encoder.compute_outputs(self.matrix, features)
        if isinstance(distribution, DiagonalGaussian):
            return distribution.decode(outputs), state
        if mask is not None:
            outputs[~distribution.get_joint_mask(mask)] = -np.inf
        return distribution.decode(distribution.joint_actions[outputs.argmax(axis=1)]), state

    def needs_float64(self, leaf: LeafSpec) -> bool:
        low, high = self._get_leaf_bounds(leaf)
        return bool((np.abs(low) > MAX_FLOAT32_OFFSET * (high - low)).any())

    def sample_leaf(self, leaf: LeafSpec, sample_count: int, rng: np.random.Generator) -> Array:
        low, high = self._get_leaf_bounds(leaf)
        return rng.uniform(low, high, (sample_count, leaf.size))

    def _encode_features(self, observations: Any) -> Array:
        return self.policy_spec.observations.flatten_values(observations)

    def _get_leaf_bounds(self, leaf: LeafSpec) -> tuple[Array, Array]:
        leaves = self.policy_spec.observations.actor_leaves
        start = sum(math.prod(other.shape) for other in leaves[: leaves.index(leaf)])
        low, high = self.encoder.get_bounds()
        return low[start : start + leaf.size], high[start : start + leaf.size]
