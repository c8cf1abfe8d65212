"""PopArt value normalization: value = mean + std * output, with statistics of the targets."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from simyard.controllers.learning.common.optimizers import Parameters

_MIN_UPDATE_RATE = 0.1


def init_popart_state() -> Any:
    return {"mean": np.float32(0), "std": np.float32(1), "updates": np.float32(0)}


def update_popart(
    output_keys: tuple[str, str],
    network: Parameters,
    popart_state: Parameters,
    mean: Array,
    variance: Array,
) -> tuple[Parameters, Parameters]:
    """Update the target statistics while preserving the network's values (van Hasselt et al. 2016).

    This makes learning invariant to the scale of the rewards. `output_keys` are the keys of the
    output layer's matrix and bias in `network`.
    """
    rate = jnp.maximum(1 / (popart_state["updates"] + 1), _MIN_UPDATE_RATE)
    delta = mean - popart_state["mean"]
    new_variance = (1 - rate) * (popart_state["std"] ** 2 + rate * delta**2) + rate * variance
    new_mean = popart_state["mean"] + rate * delta
    std = jnp.maximum(jnp.sqrt(new_variance), 1e-6 + 1e-2 * jnp.abs(new_mean))
    weight_key, bias_key = output_keys
    network = network | {
        weight_key: network[weight_key] * popart_state["std"] / std,
        bias_key: (network[bias_key] * popart_state["std"] + popart_state["mean"] - new_mean) / std,
    }
    return network, {"mean": new_mean, "std": std, "updates": popart_state["updates"] + 1}
