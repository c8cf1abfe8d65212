"""A policy whose network outputs the parameters of an action distribution."""

from functools import partial
from typing import Any

import numpy as np

from simyard.controllers.policies.architecture import join_inputs, split_inputs
from simyard.controllers.policies.network import ArrayNamespace, Weights, normalize, subtract_offset
from simyard.controllers.policies.observation_spec import LeafSpec
from simyard.controllers.policies.policy import PolicySpec, PolicyState, StandalonePolicy
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError

STATE_KEY = "state"


class NeuralPolicy(StandalonePolicy):
    """Selects the distribution's mode. Its weights are `actor/*`, `mean`, `scale` and `offset`."""

    def __init__(self, policy_spec: PolicySpec, weights: Weights) -> None:
        super().__init__(policy_spec, weights)
        if not policy_spec.network:
            raise ValueError("a neural policy needs a `network`")
        self.network = policy_spec.network.bind(weights, "actor")
        self.output_count = policy_spec.actions.output_dim

    def get_initial_state(self, num_envs: int) -> PolicyState:
        size = self.policy_spec.state_size
        return {STATE_KEY: np.zeros((num_envs, size), np.float32)} if size else {}

    def compute_outputs(self, features: Any, shard_size: int) -> Array:
        """Return the outputs of a policy without memory, for float32 features minus any offset."""
        return self._apply_network(features, {}, shard_size)[0]

    def compute_step(
        self, observations: Any, state: PolicyState, shard_size: int
    ) -> tuple[Array, PolicyState]:
        """The caller writes the encoding of its action into the next state's last columns."""
        return self._apply_network(self._encode_features(observations, False), state, shard_size)

    def select_actions(
        self, features: Any, mask: Array | None, state: PolicyState
    ) -> tuple[Array, PolicyState]:
        distribution = self.policy_spec.actions
        outputs, state = self._apply_network(features, state, 1)
        raw_actions = distribution.get_mode(outputs, mask)
        if state:
            encoding = distribution.encode_action(np, raw_actions)
            state[STATE_KEY][:, self.policy_spec.memory_size :] = encoding
        return distribution.decode(raw_actions), state

    def record_actions(self, raw_actions: Array) -> None:
        """Replace the latest actions in a recurrent state with those that were executed."""
        encoding = self.policy_spec.actions.encode_action(np, raw_actions)
        self._state[STATE_KEY][:, self.policy_spec.memory_size :] = encoding

    def _apply_network(
        self, inputs: Any, state: PolicyState, shard_size: int
    ) -> tuple[Array, PolicyState]:
        """The rounding of a float32 matrix product depends on the batch size.

        Multiplying `shard_size` rows at a time makes each row's result independent of it.
        """
        architecture = self.policy_spec.architecture
        features, images = split_inputs(inputs)
        batch_size = len(features)
        x = normalize(np, features, self.weights["mean"], self.weights["scale"])
        if architecture.encoder.network:
            x = self._apply_encoder(x, images, shard_size)
        x = x.reshape(-1, shard_size, x.shape[1])
        if not architecture.memory_size:
            return np.asarray(self.network.apply(np, x)).reshape(batch_size, -1), state
        state = state or self.get_initial_state(batch_size)
        if (state_count := len(state[STATE_KEY])) != batch_size:
            raise InputError(
                f"The policy holds the state of {state_count} episodes, but got {batch_size} "
                "observations. Call reset() before changing the batch size."
            )
        shard_states = state[STATE_KEY].reshape(len(x), shard_size, -1)
        outputs, hidden = architecture.step_memory(np, self.weights, x, shard_states)
        next_state = self.get_initial_state(batch_size)
        next_state[STATE_KEY][:, : architecture.memory_size] = hidden.reshape(batch_size, -1)
        return outputs.reshape(batch_size, -1), next_state

    def _apply_encoder(self, features: Array, images: tuple[Array, ...], shard_size: int) -> Any:
        encoder = self.policy_spec.architecture.encoder
        if not self.policy_spec.network_class:
            matmul = partial(_multiply_shards, len(features) // shard_size)
            return encoder.apply(ArrayNamespace(np, matmul=matmul), self.weights, features, images)
        # A user's network may multiply in ways that the namespace cannot intercept.
        shards = (slice(start, start + shard_size) for start in range(0, len(features), shard_size))
        outputs = [
            encoder.apply(np, self.weights, features[shard], [x[shard] for x in images])
            for shard in shards
        ]
        return np.concatenate(outputs, dtype=np.float32)

    def needs_float64(self, leaf: LeafSpec) -> bool:
        return bool(self._get_leaf_weights("offset", leaf).any())

    def sample_leaf(self, leaf: LeafSpec, sample_count: int, rng: np.random.Generator) -> Array:
        if leaf.image and self.policy_spec.observations.encodes_images:
            pixels = rng.random((sample_count, leaf.size), np.float32) / (leaf.image.scale or 0.1)
            return pixels if leaf.image.dtype == "float32" else pixels.round()
        mean = self._get_leaf_weights("mean", leaf)
        scale = self._get_leaf_weights("scale", leaf)
        std = 1 / np.where(scale == 0, 1, scale)  # A masked feature has a scale of 0.
        samples = rng.normal(mean, std, (sample_count, leaf.size))
        return samples + self._get_leaf_weights("offset", leaf)

    def _encode_features(self, observations: Any, validate: bool = True) -> Any:
        spec = self.policy_spec.observations
        images = [
            x.astype(np.float32) if x.itemsize > 4 else x
            for x in spec.get_actor_images(observations, validate)
        ]
        features = spec.encode(observations, include_critic_only=False, validate=validate)
        # The memory layout affects the rounding of a matrix product.
        features = np.ascontiguousarray(subtract_offset(features, self.weights.get("offset")))
        return join_inputs(features, images)

    def _get_leaf_weights(self, key: str, leaf: LeafSpec) -> Array:
        """Return the columns of `leaf` in the normalizer's array `key`, or zeros if it has none."""
        leaves = self.policy_spec.observations.feature_leaves
        if key not in self.weights or leaf not in leaves:
            return np.zeros(leaf.size)
        start = sum(other.size for other in leaves[: leaves.index(leaf)])
        return self.weights[key][start : start + leaf.size]


def _multiply_shards(shard_count: int, x: Array, weight: Array) -> Any:
    return (x.reshape(shard_count, -1, x.shape[-1]) @ weight).reshape(*x.shape[:-1], -1)
