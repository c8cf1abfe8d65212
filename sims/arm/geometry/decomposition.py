"""Approximate convex decomposition of a link's collision geometry.

The pieces cover the geometry's whole surface, and extend into free space by a bounded distance.
V-HACD and other voxel methods guarantee neither, and take seconds for each mesh.
"""

import heapq
import itertools
from typing import Any

import numpy as np

from simyard.sims.arm.geometry.concavity import (
    compute_hull,
    compute_normals,
    compute_patch_concavity,
    compute_union_concavity,
    get_hull_points,
    sample_face_indices,
    sample_triangles,
)
from simyard.sims.arm.geometry.meshes import ConvexPiece, get_extreme_points
from simyard.sims.common.arrays import Array

# Concavities, as fractions of the arm's length. An ordinary link is within the first.
_SINGLE_HULL_TOLERANCE = 0.06
_PIECE_TOLERANCE = 0.01
_MAX_SPLIT_COUNT = 256
_MAX_UNMERGED_COUNT = 12
_SPLIT_SAMPLE_COUNT = 400
_FACE_PLANE_COUNT = 8


def decompose_mesh(parts: list[Any], arm_length: float) -> list[ConvexPiece]:
    """Return convex pieces for the `trimesh` parts of one mesh file: one, if it is nearly convex.

    Otherwise each connected component is split by planes, the most concave patch first.
    """
    mesh = np.vstack([part.triangles for part in parts])
    tolerance = _SINGLE_HULL_TOLERANCE * arm_length
    if compute_patch_concavity(mesh, mesh, tolerance) <= tolerance:
        return [ConvexPiece(get_extreme_points(np.vstack([part.vertices for part in parts])))]

    tolerance = _PIECE_TOLERANCE * arm_length
    queue: list[tuple[float, int, Array]] = []
    counter = itertools.count()

    def enqueue_patches(patch: Array) -> None:
        for component in _split_components(patch):
            concavity = tolerance
            if np.linalg.norm(np.ptp(component, axis=(0, 1))) > 2 * tolerance:
                concavity = compute_patch_concavity(component, mesh, tolerance)
            heapq.heappush(queue, (-concavity, next(counter), component))

    enqueue_patches(mesh)
    for _ in range(_MAX_SPLIT_COUNT):
        if -queue[0][0] <= tolerance:
            break
        for half in _split_patch(heapq.heappop(queue)[2], tolerance):
            enqueue_patches(half)
    return [ConvexPiece(get_hull_points(patch.reshape(-1, 3))) for _, _, patch in queue]


def merge_convex_pieces(pieces: list[ConvexPiece], arm_length: float) -> list[ConvexPiece]:
    """Reduce a body's many pieces, by merging the groups whose union is nearly convex."""
    if len(pieces) <= _MAX_UNMERGED_COUNT:
        return pieces
    return _merge_group(pieces, _SINGLE_HULL_TOLERANCE * arm_length, arm_length)


def _merge_group(
    pieces: list[ConvexPiece], tolerance: float, arm_length: float
) -> list[ConvexPiece]:
    if len(pieces) == 1:
        return pieces
    points = np.vstack([piece.points for piece in pieces])
    hull = ConvexPiece(get_extreme_points(points), max(piece.padding for piece in pieces))
    if compute_union_concavity(pieces, hull) <= tolerance:
        return [hull]
    centers = np.array([piece.points.mean(axis=0) for piece in pieces])
    order = np.argsort(centers[:, np.ptp(centers, axis=0).argmax()], kind="stable")
    merged = []
    for indices in np.array_split(order, 2):
        group = [pieces[index] for index in indices]
        merged += _merge_group(group, _PIECE_TOLERANCE * arm_length, arm_length)
    return merged


def _split_components(triangles: Array) -> list[Array]:
    """Group `triangles` [n, 3, 3] by the vertex positions that they share."""
    from trimesh.graph import connected_component_labels
    from trimesh.grouping import unique_rows

    vertices, indices = unique_rows(triangles.reshape(-1, 3), digits=5)
    faces = indices.reshape(-1, 3)
    edges = np.vstack([faces[:, :2], faces[:, 1:]])
    labels = connected_component_labels(edges, len(vertices))[faces[:, 0]]
    order = np.argsort(labels, kind="stable")
    return np.split(triangles[order], np.flatnonzero(np.diff(labels[order])) + 1)


def _split_patch(patch: Array, tolerance: float) -> list[Array]:
    """Cut `patch` in two, by the candidate plane that leaves the least total hull volume."""
    from trimesh.intersections import slice_faces_plane

    vertices = patch.reshape(-1, 3)
    vertex_stride = 1 + len(vertices) // _SPLIT_SAMPLE_COUNT
    samples = np.vstack([sample_triangles(patch, _SPLIT_SAMPLE_COUNT), vertices[::vertex_stride]])
    # Thickening gives a flat patch a volume, so that its area counts.
    offsets = np.random.default_rng(0).uniform(-tolerance, tolerance, samples.shape) / 2
    thickened = samples + offsets
    diameter = np.linalg.norm(np.ptp(samples, axis=0))

    def compute_cost(plane: tuple[Array, Array]) -> float:
        heights = (samples - plane[1]) @ plane[0]
        is_above = heights > 0
        if is_above.all() or not is_above.any():
            return np.inf
        volume = sum(compute_hull(thickened[side]).volume for side in (is_above, ~is_above))
        # No single cut shrinks a ring's hull, so near ties go to a balanced cut across its width.
        imbalance = abs(is_above.mean() - 0.5)
        return float(volume * (1 + 0.2 * imbalance - 0.3 * np.ptp(heights) / diameter))

    normal, origin = min(_list_planes(patch, tolerance), key=compute_cost)
    faces = np.arange(len(vertices)).reshape(-1, 3)
    halves = (slice_faces_plane(vertices, faces, sign * normal, origin) for sign in (1, -1))
    return [half_vertices[half_faces] for half_vertices, half_faces, _ in halves if len(half_faces)]


def _list_planes(patch: Array, tolerance: float) -> list[tuple[Array, Array]]:
    """Return (normal, origin) pairs: axis-aligned planes, and those just off the largest faces."""
    low = patch.min(axis=(0, 1))
    extent = np.ptp(patch, axis=(0, 1))
    planes = [
        (axis, low + fraction * extent) for axis in np.eye(3) for fraction in (0.25, 0.5, 0.75)
    ]
    # Faces are sampled by area, and sampled coplanar faces are counted as one.
    faces = patch[sample_face_indices(patch, _SPLIT_SAMPLE_COUNT)]
    normals = compute_normals(faces)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-300
    offsets = np.einsum("nd,nd->n", normals, faces[:, 0])
    _, indices, counts = np.unique(
        np.column_stack([normals, offsets]).round(4), axis=0, return_index=True, return_counts=True
    )
    return planes + [
        (normals[index], normals[index] * (offsets[index] + side * tolerance))
        for index in indices[np.argsort(-counts, kind="stable")[:_FACE_PLANE_COUNT]]
        for side in (-0.01, 0.01)
    ]
