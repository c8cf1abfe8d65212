"""The sequences of steps on which a recurrent policy trains. NumPy only."""

import math
from typing import Any, NamedTuple


class Sequences(NamedTuple):
    """What a recurrent cell needs besides the observations, as arrays of [steps, count, ...]."""

    state: Any
    """The policy's state before each step: its hidden state, and the previous action's encoding."""
    restarts: Any
    """True where a step does not continue the one before it, and so starts from its `state`."""


def find_restarts(xp: Any, terminated: Any, truncated: Any, valid: Any) -> Any:
    """Return `Sequences.restarts` for the flags [steps, count] of consecutive steps."""
    has_ended = terminated | truncated | ~valid
    return xp.concatenate([xp.ones_like(has_ended[:1]), has_ended[:-1]])


def get_sequence_shape(minibatch_size: int, max_length: int) -> tuple[int, int]:
    """Return the length and the number of the sequences in a minibatch."""
    length = min(max_length, minibatch_size)
    return length, minibatch_size // length


def split_rollout(rollout_length: int, max_length: int) -> tuple[int, int]:
    """Return the length and the number of the sequences that cover a rollout with least padding."""
    count = math.ceil(rollout_length / max_length)
    return math.ceil(rollout_length / count), count
