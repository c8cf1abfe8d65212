"""Convex pieces as the primitives that physics engines collide fastest."""

from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np

from simyard.sims.arm.geometry.meshes import ConvexPiece, sample_sphere_directions
from simyard.sims.common.arrays import Array

_MIN_THICKNESS = 1e-4  # m


class Primitive(NamedTuple):
    kind: Literal["sphere", "capsule", "box"]
    center: Array
    rotation: Array
    size: tuple[float, float, float]
    """A box's half extents, or the radius and then the half length along z."""


def find_primitive(piece: ConvexPiece) -> Primitive | None:
    """Return the sphere, capsule or box that `piece` is, if any."""
    points = piece.points
    center = points.mean(axis=0)
    edges = points[1:] - points[0]
    if len(points) <= 2:
        length = float(np.linalg.norm(edges))
        if length < _MIN_THICKNESS:
            return Primitive("sphere", center, np.eye(3), (piece.padding, 0, 0))
        axes = np.linalg.svd(edges)[2][::-1]
        return Primitive("capsule", center, _make_rotation(axes), (piece.padding, length / 2, 0))
    if len(points) != 8 or piece.padding:
        return None
    for sides in map(np.array, combinations(edges, 3)):
        lengths = np.linalg.norm(sides, axis=1)
        axes = sides / np.maximum(lengths, _MIN_THICKNESS)[:, None]
        if np.allclose(axes @ axes.T, np.eye(3), atol=1e-5) and np.allclose(
            np.abs((points - center) @ axes.T), lengths / 2, atol=1e-6
        ):
            return Primitive("box", center, _make_rotation(axes), tuple(lengths / 2))
    return None


def get_hull_vertices(piece: ConvexPiece) -> Array:
    """Return points whose hull has a volume, and approximates `piece` with its padding."""
    centered = piece.points - piece.points.mean(axis=0)
    if not piece.padding and np.linalg.matrix_rank(centered, _MIN_THICKNESS) == 3:
        return piece.points
    directions = sample_sphere_directions(40)
    supports = piece.points[np.argmax(directions @ centered.T, axis=1)]
    return np.asarray(supports + max(piece.padding, _MIN_THICKNESS) * directions)


def simplify_pieces(pieces: list[ConvexPiece], direction_count: int) -> ConvexPiece:
    """Return one hull of `pieces`, from their extreme points in about that many directions."""
    if len(pieces) == 1 and len(pieces[0].points) <= direction_count:
        return pieces[0]
    points = np.vstack([get_hull_vertices(piece) for piece in pieces])
    normalized = (points - points.mean(axis=0)) / np.ptp(points, axis=0)
    scores = sample_sphere_directions(direction_count) @ normalized.T
    return ConvexPiece(points[np.unique(scores.argmax(axis=1))])


def _make_rotation(axes: Array) -> Array:
    """Return the right-handed rotation whose columns are the rows of `axes`, up to a sign."""
    return np.column_stack([np.cross(axes[1], axes[2]), axes[1], axes[2]])
