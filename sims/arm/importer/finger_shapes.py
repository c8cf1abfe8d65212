"""Geometry in a gripper's frame, where y is the closing axis and z is the approach axis."""

from itertools import pairwise

import numpy as np

from simyard.sims.arm.geometry.concavity import compute_hull
from simyard.sims.arm.geometry.meshes import ConvexPiece
from simyard.sims.arm.importer.shapes import compute_hull_points, expand_padding
from simyard.sims.common.arrays import Array

_LEVEL_COUNT = 64
_CONCAVITY_TOLERANCE_METERS = 1e-3
_MAX_SLICE_COUNT = 5


def slice_finger(triangles: Array, side: int) -> list[ConvexPiece]:
    """Cut a mesh across z, into convex pieces that follow its surface towards `-side` on y.

    A single hull would fill the hollow of a hooked finger, or the corner of a fixed jaw.
    """
    edges = get_edges(triangles)
    levels = np.unique(np.linspace(edges[..., 2].min(), edges[..., 2].max(), _LEVEL_COUNT))
    sections = [side * clip_edges(edges, level, level)[:, 1] for level in levels]
    levels = levels[[len(section) > 0 for section in sections]]
    profile = np.array([section.min() for section in sections if len(section)])
    cuts = [0, len(levels) - 1]
    while len(levels) > 2 and len(cuts) <= _MAX_SLICE_COUNT:
        depths = np.zeros(len(levels))
        for start, end in pairwise(cuts):
            span = slice(start, end + 1)
            depths[span] = profile[span] - _compute_lower_envelope(levels[span], profile[span])
        if depths.max() <= _CONCAVITY_TOLERANCE_METERS:
            break
        cuts = sorted([*cuts, int(depths.argmax())])
    heights = [-np.inf, *levels[cuts[1:-1]], np.inf]
    return [
        ConvexPiece(compute_hull_points(clip_edges(edges, low, high)))
        for low, high in pairwise(heights)
    ]


def get_edges(triangles: Array) -> Array:
    """Return the edges [3 n, 2, 3] of `triangles` [n, 3, 3]."""
    return triangles[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2, 3)


def clip_edges(edges: Array, low: float, high: float) -> Array:
    """Return the endpoints [n, 3] of the parts of `edges` whose z is from `low` to `high`."""
    heights = edges[..., 2]
    points = [edges[(low <= heights) & (heights <= high)]]
    for level in {low, high}:
        crossing = edges[(heights[:, 0] < level) != (heights[:, 1] < level)]
        start, end = crossing[:, 0], crossing[:, 1]
        points.append(start + (end - start) * (level - start[:, 2:]) / (end - start)[:, 2:])
    return np.vstack(points)


class ConvexSolid:
    """The edges and face planes of a convex piece."""

    def __init__(self, piece: ConvexPiece) -> None:
        hull = compute_hull(expand_padding(piece))
        self.edges = get_edges(hull.points[hull.simplices])
        self._planes = hull.equations

    def cast_rays(self, origins: Array, direction: Array) -> float:
        """Return the distance along `direction` to the first hit from `origins` [n, 3], or inf."""
        heights = origins @ self._planes[:, :3].T + self._planes[:, 3]
        rates = self._planes[:, :3] @ direction
        rates[np.abs(rates) < 1e-12] = 1e-12
        distances = -heights / rates
        entries = distances[:, rates < 0].max(axis=1, initial=0)
        exits = distances[:, rates > 0].min(axis=1, initial=np.inf)
        return float(entries[entries < exits].min(initial=np.inf))


def _compute_lower_envelope(xs: Array, ys: Array) -> Array:
    """Return the greatest convex function below the points, at each of the increasing `xs`."""
    corners = [0]
    while (last := corners[-1]) < len(xs) - 1:
        slopes = (ys[last + 1 :] - ys[last]) / (xs[last + 1 :] - xs[last])
        corners.append(last + 1 + int(slopes.argmin()))
    return np.asarray(np.interp(xs, xs[corners], ys[corners]))
