"""Array helpers, including for the nested dicts and tuples that Gymnasium spaces describe."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Info = dict[str, Any]


# On a small array, `all`, `any` and `clip` take several times as long as the calls used here.
def is_finite(array: Array) -> bool:
    return array.dtype.kind in "biu" or np.count_nonzero(np.isfinite(array)) == array.size


def clip_array(array: Array, low: Any, high: Any) -> Array:
    return np.asarray(np.minimum(np.maximum(array, low), high))


def validate_float_array(values: Any, shape: tuple[int, ...], name: str) -> Array:
    """Return user-supplied `values` as floats; raise on a wrong shape or a non-finite value."""
    array = np.asarray(values, float)
    if array.shape != shape:
        raise ValueError(f"the {name} must have the shape {shape}, not {array.shape}")
    if not is_finite(array):
        raise ValueError(f"the {name} contain a NaN or an infinite value")
    return array


def validate_discrete_actions(actions: Array, num_actions: int) -> Array:
    integer_actions = actions.astype(np.int64)
    # Viewed as unsigned, a negative action exceeds `num_actions` too.
    if np.count_nonzero(
        (integer_actions.view(np.uint64) >= num_actions) | (integer_actions != actions)
    ):
        raise ValueError(f"an action must be an integer from 0 to {num_actions - 1}")
    return integer_actions


def tree_map(function: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Apply `function` to the corresponding leaves of trees with the structure of `tree`."""
    if isinstance(tree, np.ndarray):  # The common case, and a much faster check than Mapping
        return function(tree, *rest)
    if isinstance(tree, Mapping):
        return {key: tree_map(function, tree[key], *(other[key] for other in rest)) for key in tree}
    if isinstance(tree, tuple):
        return tuple(tree_map(function, *nodes) for nodes in zip(tree, *rest, strict=True))
    return function(tree, *rest)
