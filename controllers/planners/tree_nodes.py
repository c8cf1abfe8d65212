"""Search tree nodes that hold a lower and an upper bound on their value."""

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_inline

NO_PARENT = -1
NODE_DTYPE = np.dtype(
    [(name, float) for name in ("probability", "reward", "lower", "upper", "leaf_error")]
    + [
        (name, np.int32)
        for name in ("action", "parent", "first_child", "child_count", "best_leaf", "sibling_index")
    ]
)
"""A node's `child_count` children are contiguous from `first_child`, sorted by action.
`best_leaf` is the next leaf to expand in its subtree, and `leaf_error` is that leaf's contribution
to its gap `upper - lower`."""


@jit_inline
def init_child(
    nodes: Array,
    parent: int,
    index: int,
    action: int,
    statistics: tuple[float, float, float, float],
) -> None:
    """Initialize leaf `index` from `statistics`: (probability, reward, lower, upper)."""
    child = nodes[index]
    child.probability, child.reward, child.lower, child.upper = statistics
    child.action = action
    child.parent = parent
    child.best_leaf = index
    child.child_count = 0
    child.sibling_index = index - nodes[parent].first_child
    child.leaf_error = child.upper - child.lower


@jit_inline
def backup_bounds(nodes: Array, node_index: int, gamma: float) -> None:
    """Propagate the bounds from the newly expanded node `node_index` up to the root.

    Among the leaves under actions of the highest upper bound, the next to expand is the one with
    the largest probability * discount * (upper - lower).
    """
    while node_index != NO_PARENT:
        node = nodes[node_index]
        node.lower = node.upper = -np.inf
        index = node.first_child
        stop = node.first_child + node.child_count
        while index < stop:
            lower = upper = total_probability = 0.0
            action = nodes[index].action
            leaf_error = -1.0
            best_leaf = 0
            while index < stop and nodes[index].action == action:
                child = nodes[index]
                index += 1
                total_probability += child.probability
                lower += child.probability * (child.reward + gamma * child.lower)
                upper += child.probability * (child.reward + gamma * child.upper)
                if gamma * child.probability * child.leaf_error > leaf_error:
                    leaf_error = gamma * child.probability * child.leaf_error
                    best_leaf = child.best_leaf
            if total_probability > 0:
                node.lower = max(node.lower, lower)
                if upper > node.upper:
                    node.upper = upper
                    node.leaf_error = leaf_error
                    node.best_leaf = best_leaf
        node_index = node.parent
