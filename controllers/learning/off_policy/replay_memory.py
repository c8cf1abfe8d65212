"""The hidden states of replayed sequences, as pure functions on JAX arrays.

A sequence starts from the state that its actor stored, and a burn-in updates that for the current
weights (Kapturowski et al. 2019).
"""

from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simyard.controllers.learning.common.backend import XP
from simyard.controllers.learning.common.optimizers import Parameters
from simyard.controllers.learning.common.recurrence import advance_memory, unroll_memory
from simyard.controllers.policies.policy import PolicySpec


def flatten_sequences(tree: Any) -> Any:
    """Convert arrays of [n, length, ...] to [n * length, ...]."""
    return jax.tree.map(partial(jax.lax.collapse, start_dimension=0, stop_dimension=2), tree)


def compute_hidden(policy_spec: PolicySpec, actor: Parameters, batch: Any) -> Array:
    """Return the hidden state [n * length, width] at each `x` of a `ReplayBatch` of sequences."""
    x = jax.tree.map(
        lambda *parts: jnp.concatenate(parts, axis=1), batch.history.burn_in_x, batch.x
    )
    inputs = policy_spec.architecture.encode(XP, actor, x), batch.history.sequences
    hidden = unroll_memory(actor, *jax.tree.map(lambda array: array.swapaxes(0, 1), inputs))
    return jax.lax.collapse(hidden[-batch.reward.shape[1] :].swapaxes(0, 1), 0, 2)


def compute_following_hidden(
    policy_spec: PolicySpec, actor: Parameters, batch: Any, hidden: Array, actions: Array
) -> list[Array]:
    """Return the hidden state at each `intermediate_x` of the flat `batch`, and then at `next_x`.

    `actions` are the flattened `History.actions`.
    """
    advance = partial(advance_memory, policy_spec.actions, actor)
    encode = partial(policy_spec.architecture.encode, XP, actor)
    results = []
    for index in range(actions.shape[1] - 1):
        x = jax.tree.map(itemgetter(np.s_[:, index]), batch.intermediate_x)
        advanced = advance(hidden=hidden, action=actions[:, index], next_encoded=encode(x))
        hidden = jnp.where(batch.intermediate_discount[:, index, None] > 0, advanced, hidden)
        results.append(hidden)
    next_encoded = encode(batch.next_x)
    return [*results, advance(hidden=hidden, action=actions[:, -1], next_encoded=next_encoded)]
