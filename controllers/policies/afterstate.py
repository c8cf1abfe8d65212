"""A policy that values each action's afterstate with a network, and selects the best."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from simyard.controllers.policies.network import Weights, normalize
from simyard.controllers.policies.policy import Policy, PolicySpec, PolicyState
from simyard.sims.afterstates import Candidates
from simyard.sims.common.arrays import Array

if TYPE_CHECKING:
    from simyard.sims.world import Model

_BLOCK_ROWS = 96
"""Rows in each matrix product. Fixed, so that values do not depend on the batch size."""


def build_critic_inputs(xp: Any, forecast: Callable[[Any], Any], x: Any, series_length: int) -> Any:
    """Return `x` with its first `series_length` features replaced by their forecast."""
    if not series_length:
        return x
    return xp.concatenate([forecast(x[..., :series_length]), x[..., series_length:]], axis=-1)


class AfterstatePolicy(Policy):
    """Scores each candidate as its known reward plus the value of its afterstate."""

    search_agent = "simyard.controllers.planners.lookahead:Lookahead"

    def __init__(self, policy_spec: PolicySpec, weights: Weights) -> None:
        super().__init__(policy_spec, weights)
        network = policy_spec.network
        if not (network and policy_spec.afterstates):
            raise ValueError("an afterstate policy needs a `network` and `afterstates`")
        self.afterstates = policy_spec.afterstates
        self._critic = network.bind(weights, "actor")
        if self.afterstates.history:
            self._forecaster = network.bind(weights, "model")

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(self.afterstates.space)

    @staticmethod
    def find_mismatch(spec: PolicySpec, task_spec: PolicySpec, model: Model | None) -> str | None:
        current = model.afterstates if model else None
        if current and spec.afterstates and current.has_same_encoding(spec.afterstates):
            return None
        return f"it values the afterstates {spec.afterstates}, and this task gives {current}"

    def bind_model(self, model: Model) -> Policy:
        """Use the afterstates of `model`, whose size or costs may differ from training."""
        policy_spec = replace(self.policy_spec, afterstates=model.afterstates)
        return AfterstatePolicy(policy_spec, self.weights)

    def compute_values(self, features: Array) -> Array:
        row_count = len(features)
        weights = self.weights
        if "mean" in weights:
            features = normalize(np, features, weights["mean"], weights["scale"])
        full_block_rows = row_count - row_count % _BLOCK_ROWS
        padded_block = np.zeros((_BLOCK_ROWS, features.shape[1]), np.float32)
        padded_block[: row_count - full_block_rows] = features[full_block_rows:]
        return np.concatenate(
            [self._forward_blocks(features[:full_block_rows]), self._forward_blocks(padded_block)]
        )[:row_count]

    def score_candidates(self, observations: Mapping[str, Array]) -> tuple[Candidates, Array]:
        candidates = self.afterstates.candidates(observations)
        return candidates, candidates.rewards + np.where(
            candidates.terminal, 0, self.compute_values(candidates.features)
        )

    def compute_actions(self, observations: Any, state: PolicyState) -> tuple[Array, PolicyState]:
        candidates, scores = self.score_candidates(observations)
        return np.asarray(candidates.actions[segment_argmax(candidates.offsets, scores)]), state

    def _validate_external_batch(self, observations: Any) -> Any:
        return self.afterstates.validate_observations(observations)

    def _forward_blocks(self, x: Array) -> Array:
        x = x.reshape(-1, _BLOCK_ROWS, x.shape[1])
        x = build_critic_inputs(np, self._forecast_series, x, self.afterstates.history)
        return np.ravel(self._critic.apply(np, x))

    def _forecast_series(self, series: Array) -> Any:
        return self._forecaster.apply(np, series)


def segment_argmax(offsets: Array, scores: Array) -> Array:
    """Return the index of the first maximum in each segment `offsets[k]:offsets[k + 1]`."""
    maxima = np.maximum.reduceat(scores, offsets[:-1]).repeat(np.diff(offsets))
    rows = np.flatnonzero(~(scores < maxima))
    return rows[rows.searchsorted(offsets[:-1])]
