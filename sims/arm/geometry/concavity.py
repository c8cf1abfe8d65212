"""Concavity: how far a convex hull extends into the free space around the geometry it encloses."""

import math

import numpy as np
from scipy.spatial import ConvexHull

from simyard.sims.arm.geometry.gjk import compute_hull_distance, get_nearest_on_triangle
from simyard.sims.arm.geometry.meshes import ConvexPiece, get_extreme_points
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached, jit_inline, jit_kernel
from simyard.sims.jit.vec3 import Vec3, cross, dot, get_row

_SAMPLE_COUNT = 400
_MAX_HULL_POINT_COUNT = 5000


def compute_hull(points: Array) -> ConvexHull:
    """Return the hull of `points` [n, 3], which may be coplanar, collinear or a single point."""
    padded = np.vstack([points, points[:1].repeat(3, axis=0)])
    return ConvexHull(padded, qhull_options="QJ")


def get_hull_points(points: Array) -> Array:
    """Return the extreme points of `points` [n, 3]. Removing duplicates first saves time."""
    from trimesh.grouping import unique_rows

    return get_extreme_points(points[unique_rows(points, digits=5)[0]])


def sample_face_indices(triangles: Array, count: int) -> Array:
    """Return `count` seeded indices into `triangles` [n, 3, 3], in proportion to their areas."""
    weights = np.linalg.norm(compute_normals(triangles), axis=1) + 1e-30
    return np.random.default_rng(0).choice(len(triangles), count, p=weights / weights.sum())


def sample_triangles(triangles: Array, count: int) -> Array:
    """Return `count` seeded points, uniform over the area of `triangles` [n, 3, 3]."""
    faces = triangles[sample_face_indices(triangles, count)]
    barycentric = np.random.default_rng(1).dirichlet(np.ones(3), count)
    return np.asarray(np.einsum("nk,nkd->nd", barycentric, faces))


def compute_normals(triangles: Array) -> Array:
    """Return each triangle's normal, whose length is twice its area."""
    return np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])


def compute_patch_concavity(patch: Array, mesh: Array, tolerance: float) -> float:
    """Return the concavity in meters of `patch`, or `tolerance` if that is larger.

    Both are triangles [n, 3, 3]. `patch` is a part of `mesh`, whose interior is not free space.
    """
    samples = _sample_hull(patch.reshape(-1, 3))
    # An axis-aligned ray can hit only the triangles that overlap the samples on two axes.
    is_above = (mesh > samples.max(axis=0)).all(axis=1)
    is_below = (mesh < samples.min(axis=0)).all(axis=1)
    ray_targets = mesh[(is_above | is_below).sum(axis=1) <= 1]
    return _get_max_patch_distance(samples, patch, ray_targets, tolerance)


def compute_union_concavity(pieces: list[ConvexPiece], hull: ConvexPiece) -> float:
    """Return the concavity in meters of the union of `pieces`, which `hull` encloses."""
    distance_to_union = _get_max_union_distance(
        _sample_hull(hull.points),
        np.vstack([piece.points for piece in pieces]),
        np.cumsum([0, *(len(piece.points) for piece in pieces)]),
        np.array([piece.padding for piece in pieces], float),
    )
    return distance_to_union + hull.padding


def _sample_hull(points: Array) -> Array:
    """Return points on the hull's surface, and as many in its interior to detect cavities."""
    hull = compute_hull(get_hull_points(points) if len(points) > _MAX_HULL_POINT_COUNT else points)
    surface = sample_triangles(hull.points[hull.simplices], _SAMPLE_COUNT // 2)
    center = surface.mean(axis=0)
    scales = np.linspace(0, 1, len(surface))[:, None]
    return np.vstack([surface, center + scales * (surface - center)])


@jit_cached
def _get_max_union_distance(
    samples: Array, points: Array, offsets: Array, paddings: Array
) -> float:
    identity = np.eye(3, 4)
    max_distance = -math.inf
    for index in range(len(samples)):
        sample = samples[index : index + 1]
        nearest = math.inf
        for piece in range(len(paddings)):
            hull = points[offsets[piece] : offsets[piece + 1]]
            cutoff = nearest + paddings[piece]
            separation = compute_hull_distance(
                hull, identity, sample, identity, (0.0, 0.0, 1.0), cutoff
            )
            nearest = min(nearest, max(separation, 0.0) - paddings[piece])
            if nearest <= max_distance:
                break
        max_distance = max(max_distance, nearest)
    return max_distance


@jit_kernel
def _get_max_patch_distance(samples: Array, patch: Array, mesh: Array, tolerance: float) -> float:
    max_distance = tolerance
    for index in range(len(samples)):
        point = get_row(samples, index)
        nearest = math.inf
        for face in range(len(patch)):
            offset = get_nearest_on_triangle(
                _get_corner(patch, face, 0, point, 0),
                _get_corner(patch, face, 1, point, 0),
                _get_corner(patch, face, 2, point, 0),
            )
            nearest = min(nearest, math.sqrt(dot(offset, offset)))
            if nearest <= max_distance:
                break
        if nearest > max_distance and not _is_inside(point, mesh):
            max_distance = nearest
    return max_distance


@jit_kernel
def _is_inside(point: Vec3, mesh: Array) -> bool:
    """Return whether the winding number is positive along all six axis-aligned rays from `point`.

    One ray would do for a closed mesh. With six, the space between open sheets is outside.
    """
    for axis in range(3):
        forward_winding = 0
        backward_winding = 0
        for face in range(len(mesh)):
            a = _get_corner(mesh, face, 0, point, axis)
            b = _get_corner(mesh, face, 1, point, axis)
            c = _get_corner(mesh, face, 2, point, axis)
            # The ray's unnormalized barycentric coordinates in the triangle's projection.
            weights = cross((a[1], b[1], c[1]), (a[2], b[2], c[2]))
            if weights[0] * weights[1] > 0 and weights[0] * weights[2] > 0:
                orientation = 1 if weights[0] > 0 else -1
                if orientation * dot(weights, (a[0], b[0], c[0])) > 0:
                    forward_winding += orientation
                else:
                    backward_winding -= orientation
        if forward_winding <= 0 or backward_winding <= 0:
            return False
    return True


@jit_inline
def _get_corner(triangles: Array, face: int, corner: int, origin: Vec3, first_axis: int) -> Vec3:
    """Return a vertex relative to `origin`, with coordinates cycled to start at `first_axis`."""
    second_axis = (first_axis + 1) % 3
    third_axis = (first_axis + 2) % 3
    return (
        triangles[face, corner, first_axis] - origin[first_axis],
        triangles[face, corner, second_axis] - origin[second_axis],
        triangles[face, corner, third_axis] - origin[third_axis],
    )
