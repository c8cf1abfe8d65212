"""Collision-free paths in any configuration space: RRT-Connect, shortcuts and smoothing."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from simyard.sims.common.arrays import Array

_MAX_ITERATIONS = 3000
_SHORTCUT_ATTEMPTS = 80
_SMOOTHING_ROUNDS = 30


@dataclass(frozen=True)
class ConfigurationSpace:
    low: Array
    high: Array
    is_free: Callable[[Array], Array]
    """Maps points [n, dimensions] to a mask [n] of the collision-free ones."""
    resolution: Array
    """The maximum step along each dimension between two collision checks."""
    max_extension_steps: int = 20
    """The maximum number of such steps in one extension towards a random sample."""

    def interpolate_segment(self, start: Array, end: Array) -> Array:
        """Return the points to check after `start`, up to and including `end`."""
        point_count = int(np.abs((end - start) / self.resolution).max()) + 1
        return np.asarray(
            start + np.arange(1, point_count + 1)[:, None] / point_count * (end - start)
        )

    def interpolate_path(self, path: Array) -> Array:
        return np.vstack(
            [path[:1], *(self.interpolate_segment(*endpoints) for endpoints in pairwise(path))]
        )


class _Tree:
    def __init__(self, roots: Array, space: ConfigurationSpace) -> None:
        self._space = space
        self._parents = [-1] * len(roots)
        self._points = np.empty((len(roots) + _MAX_ITERATIONS, roots.shape[1]))
        self._points[: len(roots)] = roots

    def extend_towards(self, target: Array, max_steps: int | None) -> tuple[Array | None, bool]:
        """Add the farthest free node towards `target`. Return it, and whether it is `target`."""
        points = self._points[: len(self._parents)]
        nearest = int(np.square((points - target) / self._space.resolution).sum(axis=1).argmin())
        segment = self._space.interpolate_segment(points[nearest], target)
        is_free = np.append(self._space.is_free(segment[:max_steps]), False)
        if not (step_count := int(is_free.argmin())):
            return None, False
        self._points[len(points)] = segment[step_count - 1]
        self._parents.append(nearest)
        return segment[step_count - 1], step_count == len(segment)

    def get_latest_branch(self) -> Array:
        """Return the path from a root to the most recently added node."""
        nodes = [len(self._parents) - 1]
        while self._parents[nodes[-1]] >= 0:
            nodes.append(self._parents[nodes[-1]])
        return self._points[nodes[::-1]]


def plan_rrt_connect(
    space: ConfigurationSpace, start: Array, goals: Array, rng: np.random.Generator
) -> Array | None:
    """Return waypoints from `start` to one of `goals` (RRT-Connect, Kuffner and LaValle 2000)."""
    trees = _Tree(start[None], space), _Tree(goals, space)
    for iteration in range(_MAX_ITERATIONS):
        active_tree, other_tree = trees[iteration % 2], trees[1 - iteration % 2]
        node, _ = active_tree.extend_towards(
            rng.uniform(space.low, space.high), space.max_extension_steps
        )
        if node is not None and other_tree.extend_towards(node, None)[1]:
            return np.vstack([trees[0].get_latest_branch(), trees[1].get_latest_branch()[-2::-1]])
    return None


def shortcut_path(space: ConfigurationSpace, path: Array, rng: np.random.Generator) -> Array:
    """Replace sections between random points of the path by collision-free straight segments."""
    for _ in range(_SHORTCUT_ATTEMPTS):
        if len(path) < 3:
            break
        positions = np.sort(rng.uniform(0, len(path) - 1, 2))
        first, last = positions.astype(int)
        endpoints = [
            path[k] + x % 1 * (path[k + 1] - path[k])
            for k, x in zip((first, last), positions, strict=True)
        ]
        if first != last and space.is_free(space.interpolate_segment(*endpoints)).all():
            path = np.vstack([path[: first + 1], endpoints, path[last + 1 :]])
    return path


def smooth_path(space: ConfigurationSpace, path: Array, point_count: int) -> Array:
    """Resample the path to `point_count` even points, and smooth it where collision-free."""
    arc_lengths = np.append(
        0, np.linalg.norm(np.diff(path, axis=0) / space.resolution, axis=1).cumsum()
    )
    sample_lengths = np.linspace(0, arc_lengths[-1], point_count)
    points = np.column_stack([np.interp(sample_lengths, arc_lengths, column) for column in path.T])
    for _ in range(_SMOOTHING_ROUNDS):
        smoothed = (points[:-2] + 2 * points[1:-1] + points[2:]) / 4
        points[1:-1] = np.where(space.is_free(smoothed)[:, None], smoothed, points[1:-1])
    return points
