"""Triangle meshes for rendering. A pose is a [3, 4] frame, and a color is RGB from 0 to 255."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from simyard.sims.common.arrays import Array

_CREASE_ANGLE = math.radians(35)  # Sharper edges are not smoothed.
_SHADOW_OFFSET = 3e-4  # In meters above the surface, against z-fighting


class Mesh(NamedTuple):
    vertices: Array
    normals: Array
    """Unit vectors, one for each vertex."""
    faces: Array
    """[triangles, 3] vertex indices, counterclockwise when seen from outside."""


class MeshInstance(NamedTuple):
    mesh: Mesh
    pose: Array
    color: Sequence[float]
    is_lit: bool = True

    def make_shadow(self, height: float, color: Sequence[float]) -> MeshInstance:
        """Return the vertical projection onto the plane z = `height`."""
        pose = self.pose.copy()
        pose[2] = 0, 0, 0, height + _SHADOW_OFFSET
        return MeshInstance(self.mesh, pose, color, is_lit=False)


def make_pose(position: Any) -> Array:
    pose = np.eye(3, 4)
    pose[:, 3] = position
    return pose


def make_box_mesh(half_extents: Any) -> Mesh:
    top_corners = np.array([(-1, -1, 1), (1, -1, 1), (1, 1, 1), (-1, 1, 1)])
    sides = [
        np.roll(top_corners * (sign, 1, sign), shift, axis=1)
        for shift in range(3)
        for sign in (1, -1)
    ]
    faces = 4 * np.arange(6)[:, None, None] + [(0, 1, 2), (0, 2, 3)]
    return _make_mesh(np.vstack(sides) * half_extents, np.mean(sides, axis=1).repeat(4, 0), faces)


def make_sphere_mesh(radius: float) -> Mesh:
    polar, azimuth = np.mgrid[0 : np.pi : 17j, 0 : 2 * np.pi : 33j]
    normals = np.stack(
        [np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)], axis=-1
    )
    stride = polar.shape[1]
    corners = np.arange(polar.size).reshape(polar.shape)[:-1, :-1, None, None]
    faces = corners + np.array([(0, stride, stride + 1), (0, stride + 1, 1)])
    return _make_mesh(radius * normals, normals, faces)


def make_hull_mesh(points: Array, padding: float = 0.0) -> Mesh:
    """Return the convex hull of `points` [n, 3], inflated by `padding` meters."""
    # A minimal padding gives coplanar points a volume.
    offsets = make_sphere_mesh(padding).vertices if padding else 1e-4 * np.eye(4, 3)
    return make_polytope_mesh((points[:, None] + offsets).reshape(-1, 3))


def make_polytope_mesh(points: Array) -> Mesh:
    """Return the convex hull of `points` [n, 3], which must span a volume."""
    import trimesh

    hull = trimesh.convex.convex_hull(points)
    return make_smooth_mesh(hull.vertices, hull.faces)


def make_smooth_mesh(vertices: Array, faces: Array) -> Mesh:
    """Return a mesh whose normals are interpolated across all edges but the sharp ones."""
    import trimesh

    mesh = trimesh.graph.smooth_shade(trimesh.Trimesh(vertices, faces), _CREASE_ANGLE, None)
    return _make_mesh(mesh.vertices, mesh.vertex_normals, mesh.faces)


def decimate_mesh(mesh: Mesh, cell_size: float) -> Mesh:
    """Move the vertices in each grid cell to their mean, and drop the triangles that collapse."""
    cells = np.rint(mesh.vertices / cell_size).astype(np.int64) @ (1, 2**20, 2**40)
    _, cell_indices, counts = np.unique(cells, return_inverse=True, return_counts=True)
    sums = np.column_stack([np.bincount(cell_indices, column) for column in mesh.vertices.T])
    corner_cells = cell_indices[mesh.faces]
    faces = mesh.faces[(corner_cells != np.roll(corner_cells, 1, axis=1)).all(axis=1)]
    kept, faces = np.unique(faces, return_inverse=True)
    return _make_mesh((sums / counts[:, None])[cell_indices[kept]], mesh.normals[kept], faces)


def _make_mesh(vertices: Array, normals: Array, faces: Array) -> Mesh:
    """Use fixed dtypes and layouts, so that the rasterizer is compiled once."""
    return Mesh(
        np.array(vertices, np.float32, order="C").reshape(-1, 3),
        np.array(normals, np.float32, order="C").reshape(-1, 3),
        np.array(faces, np.int32, order="C").reshape(-1, 3),
    )
