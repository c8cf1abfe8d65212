"""Advantage estimates and their moments, as pure functions on JAX arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def compute_gae(
    reward: Array,
    value: Array,
    next_value: Array,
    discount: Array,
    terminated: Array,
    truncated: Array,
    gae_lambda: float,
    importance_weight: Array | float = 1.0,
) -> Array:
    """Return generalized advantage estimates (Schulman et al. 2016), [steps, num_envs].

        delta_t = r_t + discount_t (1 - terminated_t) V(s'_t) - V(s_t)
        A_t = delta_t + discount_t lambda (1 - terminated_t) (1 - truncated_t) c_(t+1) A_(t+1)

    s' is the next state before any reset, so truncation bootstraps and termination does not.
    With `importance_weight` c = min(1, pi / mu) for a behavior policy mu, V + c A is the V-trace
    target of Espeholt et al. (2018).
    """
    delta = reward + discount * jnp.where(terminated, 0, next_value) - value
    decay = jnp.where(terminated | truncated, 0, discount * gae_lambda)

    def accumulate_advantage(next_advantage: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        step_delta, step_decay, step_weight = step
        advantage = step_delta + step_decay * next_advantage
        return step_weight * advantage, advantage

    sequences = delta, decay, jnp.broadcast_to(importance_weight, delta.shape)
    return jax.lax.scan(accumulate_advantage, jnp.zeros_like(delta[0]), sequences, reverse=True)[1]


def compute_weighted_moments(
    values: Array, weights: Array, all_reduce_sum: Callable[[Any], Any]
) -> tuple[Array, Array]:
    """Return the weighted means and variances along the last axis, over all learners."""
    count, sums = all_reduce_sum((weights.sum(), (weights * values).sum(axis=-1)))
    count = jnp.maximum(count, 1)
    mean = sums / count
    return mean, all_reduce_sum((weights * (values - mean[..., None]) ** 2).sum(axis=-1)) / count
