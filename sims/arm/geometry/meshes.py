"""Link geometry: convex pieces for collision checking, and triangle meshes for rendering."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simyard.sims.common.arrays import Array

# The extreme points in this many directions come within about 1% of a link's width of its hull.
_DIRECTION_COUNT = 400
_MAX_BYTES = 200 * 2**20
# glTF is Y-up by specification, and a URDF link is Z-up.
_Y_UP_TO_Z_UP = np.array([[1, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]], float)


class ConvexPiece(NamedTuple):
    """The convex hull of `points` [n, 3], inflated by `padding` meters."""

    points: Array
    padding: float = 0.0

    def apply_transform(self, pose: Array) -> ConvexPiece:
        return ConvexPiece(self.points @ pose[:3, :3].T + pose[:3, 3], self.padding)

    def get_bounds(self) -> tuple[Array, Array]:
        return self.points.min(axis=0) - self.padding, self.points.max(axis=0) + self.padding


def sample_sphere_directions(count: int) -> Array:
    """Return `count` unit vectors on a Fibonacci sphere, followed by the six axis directions."""
    z = 1 - (2 * np.arange(count) + 1) / count
    angle = np.pi * (3 - 5**0.5) * np.arange(count)
    radius = np.sqrt(1 - z * z)
    spiral = np.column_stack([radius * np.cos(angle), radius * np.sin(angle), z])
    return np.vstack([spiral, np.eye(3), -np.eye(3)])


def get_extreme_points(points: Array) -> Array:
    # Normalized to a cube first, so that a long link's sides get as many points as its ends.
    normalized = (points - points.mean(axis=0)) / (np.ptp(points, axis=0) + 1e-9)
    indices = [
        np.argmax(normalized @ direction)
        for direction in sample_sphere_directions(_DIRECTION_COUNT)
    ]
    return np.asarray(points[np.unique(indices)])


def make_primitive(kind: str, size: tuple[float, ...]) -> ConvexPiece:
    if kind == "box":
        return ConvexPiece((np.indices((2, 2, 2)).reshape(3, -1).T - 0.5) * size)
    if kind == "sphere":
        return ConvexPiece(np.zeros((1, 3)), size[0])
    radius, length = size
    ends = np.array([[0, 0, -length / 2], [0, 0, length / 2]])
    if kind == "capsule":
        return ConvexPiece(ends, radius)
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    rim = radius * np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
    return ConvexPiece(np.vstack([rim + ends[0], rim + ends[1]]))


def load_mesh_parts(path: Path, scale: tuple[float, ...]) -> list[Any]:
    """Return a mesh file's `trimesh` parts, in meters. Raise ValueError if it has none."""
    import trimesh

    if path.stat().st_size > _MAX_BYTES:
        raise ValueError("it is over the limit of 200 MB")
    try:
        scene: Any = trimesh.load_scene(path, process=False)
        # Of the common formats, only COLLADA declares its unit.
        if path.suffix.lower() == ".dae" and scene.units:
            scene = scene.convert_units("meters")
        if path.suffix.lower() in (".gltf", ".glb"):
            scene.apply_transform(_Y_UP_TO_Z_UP)
        parts = [
            part.apply_scale(scale) for part in scene.dump() if len(getattr(part, "faces", ()))
        ]
    except Exception as error:
        raise ValueError(str(error) or type(error).__name__) from None
    if not parts or not all(np.isfinite(part.vertices).all() for part in parts):
        raise ValueError("it contains no valid triangles")
    return parts
