"""Neural fitted Q-iteration (Riedmiller 2005)."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from simyard.controllers.learning.batch.learner import FittedQLearner
from simyard.controllers.learning.batch.least_squares import LeastSquaresFitter
from simyard.controllers.learning.batch.transitions import NextStates, TransitionBatch
from simyard.controllers.policies.network import (
    Weights,
    init_weights,
    normalize,
    subtract_offset,
)
from simyard.controllers.policies.observation_spec import MAX_FLOAT32_OFFSET
from simyard.sims.common.arrays import Array

_VALUE_UNIT_KEY = "value_unit"


class NeuralFittedQLearner(FittedQLearner):
    """The network has one head per action dimension, and a Q-value is the sum over the heads."""

    def _initialize_weights(self, seed: int) -> None:
        low, high, counts = self._bounds
        hidden = self._settings.hidden
        # Discrete dimensions are one-hot encoded, and need no scaling.
        mean = np.where(counts, 0, (low + high) / 2).repeat(np.maximum(counts, 1))
        scale = np.where(counts, 1, 2 / (high - low)).repeat(np.maximum(counts, 1))
        layer_sizes = len(mean), *hidden, self._distribution.output_dim
        self._weights = init_weights("actor", layer_sizes, 0.01, np.random.default_rng(seed))
        offset = np.where(np.abs(mean) * scale > MAX_FLOAT32_OFFSET, mean, 0)
        if offset.any():
            self._weights["offset"] = offset
            mean = mean - offset
        self._weights |= {"mean": mean.astype(np.float32), "scale": scale.astype(np.float32)}
        self._weights[_VALUE_UNIT_KEY] = np.zeros(())
        self._entries_per_sample = sum(layer_sizes)
        max_level_count = max(self._distribution.counts)
        self._output_indices = self._distribution.joint_actions + max_level_count * np.arange(
            self._distribution.action_dim
        )

    def _compute_q_values(self, points: Array) -> Array:
        network = self._settings.get_network_spec().bind(self._weights, "actor")
        outputs = network.apply(np, self._normalize_inputs(points))
        return np.asarray(
            outputs[:, self._output_indices].sum(axis=2) * self._weights[_VALUE_UNIT_KEY]
        )

    def _make_fit_function(
        self, batch: TransitionBatch, next_states: NextStates
    ) -> Callable[[Array], Array]:
        settings = self._settings
        if not self._weights[_VALUE_UNIT_KEY]:
            value_magnitude = np.sqrt(np.mean(batch.rewards**2)) / max(1 - settings.gamma, 0.01)
            self._weights = self._weights | {_VALUE_UNIT_KEY: np.array(value_magnitude / 2)}
        layers = {name: array for name, array in self._weights.items() if name.startswith("actor/")}
        end_offsets = np.cumsum([array.size for array in layers.values()])

        def unflatten_weights(flat_weights: Any) -> Weights:
            pairs = zip(layers.items(), end_offsets, strict=True)
            return {
                name: flat_weights[end - x.size : end].reshape(x.shape) for (name, x), end in pairs
            }

        def predict(weights: Any, data: Any) -> Any:
            # float32 halves the time of a step, and is the dtype of the stored policy.
            network_weights = unflatten_weights(weights.astype(np.float32))
            outputs = settings.get_network_spec().bind(network_weights, "actor").apply(jnp, data[0])
            return (outputs * data[1]).sum(axis=1)

        weighted_action_mask = np.zeros(
            (len(batch.action_indices), self._distribution.output_dim), np.float32
        )
        sqrt_weights = np.sqrt(batch.sample_weights / batch.sample_weights.mean())
        np.put_along_axis(
            weighted_action_mask,
            self._output_indices[batch.action_indices],
            sqrt_weights[:, None],
            axis=1,
        )
        data = self._normalize_inputs(batch.points), weighted_action_mask
        fitter = LeastSquaresFitter(settings.fitter, settings.fit_steps, predict, data)

        def fit_targets(targets: Array) -> Array:
            old_weights = np.concatenate(
                [self._weights[name].ravel() for name in layers], dtype=float
            )
            new_weights = fitter(
                old_weights, sqrt_weights * targets / (self._weights[_VALUE_UNIT_KEY] or 1)
            )
            self._weights = self._weights | unflatten_weights(new_weights.astype(np.float32))
            return self._compute_q_values(next_states.points)

        return fit_targets

    def _normalize_inputs(self, points: Array) -> Array:
        features = self._rollout_spec.policy_spec.observations.encode_values(points)
        features = subtract_offset(features, self._weights.get("offset"))
        return np.asarray(normalize(np, features, self._weights["mean"], self._weights["scale"]))
