"""AEMS2 (Ross and Chaib-draa 2007): anytime heuristic search in a POMDP's belief tree."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from simyard.controllers.planners.tree_nodes import NO_PARENT, NODE_DTYPE, backup_bounds, init_child
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.jit.kernels import jit_kernel

PROBABILITY, REWARD, LOWER, UPPER = range(4)
_CONVERGENCE_TOLERANCE = 1e-9


class Branches(NamedTuple):
    """The successors of a belief: one row per action and observation, sorted by action."""

    actions: Array
    observations: Array
    statistics: Array
    """[rows, 4]: observation probability, reward, and the successor's lower and upper bounds."""
    beliefs: Sequence[Any] | Array


class BeliefModel(Protocol):
    """The POMDP interface of `BeliefSearch`. The problem chooses its belief representation."""

    @property
    def gamma(self) -> float: ...

    def branches(self, belief: Any) -> Branches: ...


class BeliefSearch:
    """An anytime search of `problem`'s belief tree, from the initial `belief`."""

    def __init__(self, problem: BeliefModel, belief: Any) -> None:
        self._problem = problem
        self.belief = belief
        self._nodes = np.zeros(1, NODE_DTYPE)
        self._nodes["parent"] = NO_PARENT
        self._nodes["leaf_error"] = np.inf
        self._nodes["lower"] = -np.inf
        self._nodes["upper"] = np.inf
        self._branches: dict[int, Branches] = {}
        """The successors of each expanded node, by node index."""
        self.node_count = 1

    @property
    def bounds(self) -> tuple[float, float]:
        """The lower and upper bounds on the value of the current belief."""
        return float(self._nodes[0]["lower"]), float(self._nodes[0]["upper"])

    def search(self, expansions: float = math.inf, seconds: float = math.inf) -> int:
        """Expand until either budget is spent. Return the action with the highest lower bound."""
        if not min(expansions, seconds) < math.inf:
            raise InputError("A search needs a budget: give expansions or seconds.")
        problem = self._problem
        branches = self._branches
        deadline = time.perf_counter() + seconds
        leaf, parent, sibling_index, leaf_error = _select_leaf(self._nodes)
        while not branches or (
            expansions > 0
            and leaf_error > _CONVERGENCE_TOLERANCE
            and time.perf_counter() < deadline
        ):
            belief = branches[parent].beliefs[sibling_index] if leaf else self.belief
            actions, _, statistics, _ = branches[leaf] = problem.branches(belief)
            first_child = self.node_count
            self.node_count += len(actions)
            if self.node_count > len(self._nodes):
                self._nodes = np.concatenate([self._nodes, np.zeros(self.node_count, NODE_DTYPE)])
            leaf, parent, sibling_index, leaf_error = _expand_leaf(
                self._nodes, first_child, actions, statistics, problem.gamma
            )
            expansions -= 1
        root_children = self._nodes[1 : 1 + len(branches[0].actions)]
        actions, action_indices = np.unique(root_children["action"], return_inverse=True)
        values = root_children["reward"] + problem.gamma * root_children["lower"]
        weighted_values = root_children["probability"] * values
        return int(actions[np.bincount(action_indices, weighted_values).argmax()])

    def follow(self, action: int, observation: int) -> bool:
        """Move the root to the next belief, keeping its subtree. Return False if impossible."""
        self.search(0)
        root = self._branches[0]
        rows = np.flatnonzero((root.actions == action) & (root.observations == observation))
        if not len(rows):
            return False
        old_nodes = self._nodes
        self._nodes = np.empty(self.node_count, NODE_DTYPE)
        old_indices, new_indices = np.empty((2, self.node_count), int)
        self.node_count = _copy_subtree(
            old_nodes, 1 + rows[0], self._nodes, old_indices, new_indices
        )
        expanded = np.flatnonzero(self._nodes["child_count"][: self.node_count])
        pairs = zip(expanded.tolist(), old_indices[expanded].tolist(), strict=True)
        self._branches = {new_index: self._branches[old_index] for new_index, old_index in pairs}
        self.belief = root.beliefs[rows[0]]
        return True


@jit_kernel
def _select_leaf(nodes: Array) -> tuple[int, int, int, float]:
    """Return the next leaf to expand, its parent, its sibling index and its error contribution."""
    leaf = nodes[0].best_leaf
    return leaf, nodes[leaf].parent, nodes[leaf].sibling_index, nodes[0].leaf_error


@jit_kernel
def _expand_leaf(
    nodes: Array, first_child: int, actions: Array, statistics: Array, gamma: float
) -> tuple[int, int, int, float]:
    leaf = nodes[0].best_leaf
    nodes[leaf].first_child = first_child
    nodes[leaf].child_count = len(actions)
    for row, values in enumerate(statistics):
        child_statistics = values[PROBABILITY], values[REWARD], values[LOWER], values[UPPER]
        init_child(nodes, leaf, first_child + row, actions[row], child_statistics)
    backup_bounds(nodes, leaf, gamma)
    return _select_leaf(nodes)


@jit_kernel
def _copy_subtree(
    old_nodes: Array, root: int, new_nodes: Array, old_indices: Array, new_indices: Array
) -> int:
    """Copy the subtree at `root` to `new_nodes`, breadth first. Return its node count."""
    new_nodes[0] = old_nodes[root]
    old_indices[0] = root
    new_indices[root] = 0
    new_nodes[0].parent = NO_PARENT
    index = 0
    node_count = 1
    while index < node_count:
        first_child = new_nodes[index].first_child
        new_nodes[index].first_child = node_count
        for child in range(first_child, first_child + new_nodes[index].child_count):
            new_nodes[node_count] = old_nodes[child]
            old_indices[node_count] = child
            new_indices[child] = node_count
            new_nodes[node_count].parent = index
            node_count += 1
        index += 1
    for index in range(node_count):
        new_nodes[index].best_leaf = new_indices[new_nodes[index].best_leaf]
    return node_count
