"""A gated recurrent unit (Cho et al. 2014) over an array namespace `xp`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from simyard.controllers.policies.network import Weights, make_orthogonal_matrix

INPUT_WEIGHT_KEY = "actor/memory/input_weight"
ACTION_WEIGHT_KEY = "actor/memory/action_weight"
HIDDEN_WEIGHT_KEY = "actor/memory/hidden_weight"
BIAS_KEY = "actor/memory/bias"


class GruCell(NamedTuple):
    """The columns of each array are the reset gate, the update gate and the candidate."""

    input_weight: Any
    action_weight: Any
    hidden_weight: Any
    bias: Any

    @classmethod
    def from_weights(cls, weights: Mapping[str, Any]) -> GruCell:
        keys = INPUT_WEIGHT_KEY, ACTION_WEIGHT_KEY, HIDDEN_WEIGHT_KEY, BIAS_KEY
        return cls(*(weights[key] for key in keys))

    def project(self, xp: Any, x: Any, previous_action: Any) -> Any:
        """Return the inputs' terms of the gates, which need no scan over time."""
        action_terms = xp.matmul(previous_action, self.action_weight)
        return xp.matmul(x, self.input_weight) + action_terms + self.bias

    def step(self, xp: Any, gates: Any, hidden: Any) -> Any:
        """Return the next hidden state, given `gates` from `project`."""
        size = self.hidden_weight.shape[0]
        recurrent = xp.matmul(hidden, self.hidden_weight)
        # The logistic function, in a form that does not overflow
        sigmoid = xp.tanh((gates[..., : 2 * size] + recurrent[..., : 2 * size]) * 0.5) * 0.5 + 0.5
        reset, update = sigmoid[..., :size], sigmoid[..., size:]
        candidate = xp.tanh(gates[..., 2 * size :] + reset * recurrent[..., 2 * size :])
        return candidate + update * (hidden - candidate)


def init_gru_weights(
    input_size: int, action_size: int, hidden_size: int, rng: np.random.Generator
) -> Weights:
    rows = {
        INPUT_WEIGHT_KEY: input_size,
        ACTION_WEIGHT_KEY: action_size,
        HIDDEN_WEIGHT_KEY: hidden_size,
    }
    weights = {
        key: np.hstack([make_orthogonal_matrix((count, hidden_size), 1, rng) for _ in range(3)])
        for key, count in rows.items()
    }
    # The units start with time constants of 1 to 55 steps (Tallec and Ollivier 2018). With a zero
    # bias, a cue and its gradient would halve in every step.
    bias = np.zeros(3 * hidden_size, np.float32)
    bias[hidden_size : 2 * hidden_size] = np.linspace(-1, 4, hidden_size)
    return weights | {BIAS_KEY: bias}
