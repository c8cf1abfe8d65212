"""The gradient optimizers that the learners share."""

import re
from typing import Any

import optax
from jax import Array

Parameters = dict[str, Array]
_MLP_MATRIX_KEY = re.compile(r"[^/]+/(\d+)/weight")
_MUON_STEP_RMS = 0.6  # In multiples of the learning rate


def make_optimizer(kind: str, max_grad_norm: float, weight_decay: float = 0.0) -> Any:
    """Return an optimizer with learning rate 1. Muon leaves biases and the last layer to Adam."""
    clip = optax.clip_by_global_norm(max_grad_norm)
    if kind == "adam":
        return optax.chain(clip, optax.adam(1.0, eps=1e-5))

    def select_hidden_matrices(network: Parameters) -> dict[str, Any]:
        matches = filter(None, map(_MLP_MATRIX_KEY.fullmatch, network))
        layer_indices = {match[0]: int(match[1]) for match in matches}
        output_layer = max(layer_indices.values())
        matrix_dimensions = optax.contrib.MuonDimensionNumbers()
        # Optax calls this again with placeholders, which have no `ndim`, for Adam's arrays.
        return {
            name: matrix_dimensions
            if name.endswith("weight")
            and getattr(x, "ndim", 0) == 2
            and layer_indices.get(name) != output_layer
            else None
            for name, x in network.items()
        }

    muon = optax.contrib.muon(
        1.0,
        beta=0.9,
        weight_decay=weight_decay,
        muon_weight_dimension_numbers=select_hidden_matrices,
        consistent_rms=_MUON_STEP_RMS,
    )
    return optax.chain(clip, muon)
