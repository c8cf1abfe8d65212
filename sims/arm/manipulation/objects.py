"""The shape of the manipulated object: a cube, a cylinder or the user's mesh."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from simyard.sims.arm.geometry.meshes import ConvexPiece, load_mesh_parts, make_primitive
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError, make_unknown_name_error
from simyard.sims.common.storage import (
    SAFETENSORS_SUFFIX,
    SerializedFile,
    compute_short_digest,
    load_arrays,
    wrap_format_errors,
)
from simyard.sims.scene.shapes import simplify_pieces

BUILT_IN_OBJECTS = "cube", "cylinder"
_PIECE_DIRECTION_COUNT = 60
# The decomposition's tolerances are fractions of a length: this many times the object's size.
_DECOMPOSITION_LENGTH_FACTOR = 8


@dataclass(frozen=True)
class ObjectShape:
    """An object as it rests on the table, centered on its center of mass and narrowest along y."""

    pieces: list[ConvexPiece]
    volume: float
    unit_inertia: Array
    """The inertia [3, 3] for a mass of 1 kg."""

    @cached_property
    def points(self) -> Array:
        return np.vstack([piece.points for piece in self.pieces])

    @cached_property
    def extents(self) -> Array:
        return np.asarray(np.ptp(self.points, axis=0))

    @cached_property
    def width(self) -> float:
        return float(self.extents[1])

    @cached_property
    def rest_height(self) -> float:
        """The height of its center above the table."""
        return float(-self.points[:, 2].min())

    def resize(self, width: float) -> ObjectShape:
        scale = width / self.width
        pieces = [ConvexPiece(scale * piece.points) for piece in self.pieces]
        return ObjectShape(pieces, scale**3 * self.volume, scale**2 * self.unit_inertia)

    def serialize(self) -> SerializedFile:
        """Return the contents of `object.safetensors`. The keys are part of the stored format."""
        arrays = {
            "points": self.points,
            "starts": np.cumsum([0, *(len(piece.points) for piece in self.pieces)]),
            "volume": np.array([self.volume]),
            "inertia": np.ascontiguousarray(self.unit_inertia),
        }
        return SerializedFile(arrays, {"digest": compute_short_digest(self.points.tobytes())})


def make_built_in_shape(name: str, width: float) -> ObjectShape:
    """Return a cube, or an upright cylinder that is as tall as it is wide."""
    if name == "cube":
        shape = ObjectShape([make_primitive("box", (1, 1, 1))], 1.0, np.eye(3) / 6)
    else:
        inertia = np.diag([7 / 48, 7 / 48, 1 / 8])
        shape = ObjectShape([make_primitive("cylinder", (0.5, 1))], np.pi / 4, inertia)
    return shape.resize(width)


def load_shape(file_name: str) -> ObjectShape:
    """Return the shape in a mesh file, or in a run's copy of one."""
    path = Path(file_name).expanduser()
    if not path.is_file():
        raise make_unknown_name_error(
            "task.object", file_name, BUILT_IN_OBJECTS, "Also the path of a mesh file."
        )
    if path.suffix != SAFETENSORS_SUFFIX:
        try:
            return _parse_mesh(path)
        except ValueError as error:
            raise InputError(f"Cannot use the object {path}: {error}.") from None
    arrays = load_arrays(path)[0]
    with wrap_format_errors(path):
        pieces = [ConvexPiece(arrays["points"][a:b]) for a, b in pairwise(arrays["starts"])]
        return ObjectShape(pieces, float(arrays["volume"][0]), arrays["inertia"])


def _parse_mesh(path: Path) -> ObjectShape:
    # Only the driver parses files, so workers skip these imports.
    import trimesh

    from simyard.sims.arm.geometry.decomposition import decompose_mesh

    parts = load_mesh_parts(path, (1, 1, 1))
    mesh: Any = trimesh.util.concatenate(parts)
    mesh.merge_vertices(merge_tex=True, merge_norm=True)
    size = float(np.linalg.norm(mesh.extents))
    if np.linalg.matrix_rank(mesh.vertices - mesh.vertices.mean(axis=0), 1e-4 * size) < 3:
        raise ValueError("it is flat")
    hull = mesh.convex_hull
    solid = mesh if mesh.is_volume else hull
    center = solid.center_mass
    rotation = _find_rest_rotation(hull.triangles - center, hull.face_normals)
    pieces = [
        simplify_pieces([ConvexPiece((piece.points - center) @ rotation.T)], _PIECE_DIRECTION_COUNT)
        for piece in decompose_mesh(parts, _DECOMPOSITION_LENGTH_FACTOR * size)
    ]
    unit_inertia = rotation @ solid.moment_inertia @ rotation.T / solid.mass
    return ObjectShape(pieces, float(solid.volume), unit_inertia)


def _find_rest_rotation(triangles: Array, normals: Array) -> Array:
    """Return the rotation onto the stable hull face that is nearest to the file's own bottom.

    `triangles` are the hull's, relative to the center of mass. The result is narrowest along y.
    """
    heights = np.einsum("ij,ij->i", triangles[:, 0], normals)
    edges = np.roll(triangles, -1, axis=1) - triangles
    turns = np.einsum("ijk,ik->ij", np.cross(triangles, edges), normals)
    is_stable = (turns >= -1e-9 * np.abs(turns).max()).all(axis=1) | (heights == heights.min())
    up = -normals[is_stable][normals[is_stable, 2].argmin()]
    tangents = np.linalg.svd(up[None])[2][1:]
    angles = np.radians(np.arange(180))
    directions = np.column_stack([np.cos(angles), np.sin(angles)]) @ tangents
    y_axis = directions[np.ptp(triangles.reshape(-1, 3) @ directions.T, axis=0).argmin()]
    return np.array([np.cross(y_axis, up), y_axis, up])
