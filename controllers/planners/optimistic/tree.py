"""A batch of search trees, with a lower and an upper bound on each node's value."""

from typing import NamedTuple

import numpy as np

from simyard.controllers.planners.tree_nodes import NO_PARENT, NODE_DTYPE, backup_bounds, init_child
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_kernel


class ChildStatistics(NamedTuple):
    """Arrays [trees, actions, outcomes]. An action whose probabilities are all 0 is forbidden."""

    probabilities: Array
    rewards: Array
    lower: Array
    upper: Array


class SearchTreeBatch:
    """Search trees that expand one leaf each per step, as selected by `backup_bounds`.

    With one outcome per action this is OPD (Hren and Munos 2008), and with several it is OP-MDP
    (Busoniu and Munos 2012).
    """

    def __init__(
        self, tree_count: int, expansions: int, shape: tuple[int, int], gamma: float
    ) -> None:
        self.branching_factor = shape[0] * shape[1]
        self.node_count = 1
        self._shape = shape
        self._gamma = gamma
        self._nodes = np.zeros((tree_count, 1 + expansions * self.branching_factor), NODE_DTYPE)
        self._nodes["leaf_error"][:, 0] = np.inf
        self._nodes["parent"][:, 0] = NO_PARENT
        self.next_leaves = np.zeros(tree_count, int)
        """The node to expand next in each tree. Its children will start at index `node_count`."""

    def expand_leaves(self, children: ChildStatistics) -> None:
        _expand_leaves(self._nodes, self.next_leaves, self.node_count, children, self._gamma)
        self.node_count += self.branching_factor

    def get_action_bounds(self) -> tuple[Array, Array]:
        """Return lower and upper bounds on the root's action values, [trees, actions]."""
        root_children = self._nodes[:, 1 : 1 + self.branching_factor].reshape(
            len(self._nodes), *self._shape
        )
        probabilities = root_children["probability"]
        rewards = root_children["reward"]
        lower, upper = (
            (probabilities * (rewards + self._gamma * root_children[bound])).sum(axis=2)
            for bound in ("lower", "upper")
        )
        allowed = probabilities.any(axis=2)
        return np.where(allowed, lower, -np.inf), np.where(allowed, upper, -np.inf)


@jit_kernel
def _expand_leaves(
    trees: Array, leaves: Array, first_child: int, children: ChildStatistics, gamma: float
) -> None:
    _, action_count, outcome_count = children.probabilities.shape
    for tree in range(len(trees)):
        nodes = trees[tree]
        leaf = leaves[tree]
        if nodes[0].leaf_error <= 0:  # The root's value is exact.
            continue
        nodes[leaf].first_child = first_child
        nodes[leaf].child_count = action_count * outcome_count
        for action in range(action_count):
            for outcome in range(outcome_count):
                key = tree, action, outcome
                index = first_child + action * outcome_count + outcome
                statistics = (
                    children.probabilities[key],
                    children.rewards[key],
                    children.lower[key],
                    children.upper[key],
                )
                init_child(nodes, leaf, index, action, statistics)
        backup_bounds(nodes, leaf, gamma)
        leaves[tree] = nodes[0].best_leaf
