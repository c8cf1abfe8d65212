"""Unrolling a policy's recurrent cell in a learner, as pure functions on JAX arrays."""

import jax
import jax.numpy as jnp
from jax import Array

from simyard.controllers.learning.common.backend import XP
from simyard.controllers.learning.common.optimizers import Parameters
from simyard.controllers.learning.common.sequences import Sequences
from simyard.controllers.policies.distributions import ActionDistribution
from simyard.controllers.policies.recurrent import GruCell


def unroll_memory(actor: Parameters, encoded: Array, sequences: Sequences) -> Array:
    """Return the hidden state after each step. No gradient crosses a restart.

    `encoded` is [steps, count, width], or flattened to [steps * count, width]. So is the result.
    """
    cell = GruCell.from_weights(actor)
    stored, previous_action = jnp.split(sequences.state, [len(cell.hidden_weight)], axis=-1)
    gates = cell.project(XP, encoded.reshape(*stored.shape[:2], -1), previous_action)

    def run_step(hidden: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        step_gates, step_stored, restarts = inputs
        hidden = cell.step(XP, step_gates, jnp.where(restarts[:, None], step_stored, hidden))
        return hidden, hidden

    _, hidden = jax.lax.scan(run_step, stored[0], (gates, stored, sequences.restarts))
    return hidden.reshape(*encoded.shape[:-1], -1)


def advance_memory(
    distribution: ActionDistribution,
    actor: Parameters,
    *,
    hidden: Array,
    action: Array,
    next_encoded: Array,
) -> Array:
    """Return the hidden state at the observation that `action` led to, before any autoreset."""
    cell = GruCell.from_weights(actor)
    gates = cell.project(XP, next_encoded, distribution.encode_action(jnp, action))
    next_hidden: Array = cell.step(XP, gates, hidden)
    return next_hidden


def refresh_states(sequences: Sequences, hidden: Array) -> Sequences:
    """Return `sequences` with the hidden states of `unroll_memory` in place of the stored ones."""
    hidden = hidden.reshape(*sequences.restarts.shape, -1)
    state = jnp.asarray(sequences.state).at[1:, :, : hidden.shape[2]].set(hidden[:-1])
    return sequences._replace(
        state=jnp.where(sequences.restarts[..., None], sequences.state, state)
    )


def append_hidden(encoded: Array, hidden: Array | None) -> Array:
    """Return the input of an MLP that follows the cell, if there is one."""
    return encoded if hidden is None else jnp.concatenate([encoded, hidden], axis=-1)
