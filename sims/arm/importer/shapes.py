"""Load the geometry of a link."""

from typing import Any

import numpy as np

from simyard.sims.arm.geometry.meshes import (
    ConvexPiece,
    get_extreme_points,
    load_mesh_parts,
    make_primitive,
)
from simyard.sims.arm.importer.tree import Geometry, Link
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError


class MissingMeshError(InputError):
    """A mesh file is absent or unreadable."""


def load_parts(link: Link, geometry: Geometry) -> list[Any]:
    """Return the `trimesh` parts of the mesh file of `geometry`."""
    if geometry.path is None:
        raise MissingMeshError(f"the mesh {geometry.mesh} of link {link.name!r} was not found")
    try:
        return load_mesh_parts(geometry.path, geometry.size)
    except ValueError as error:
        raise MissingMeshError(
            f"the mesh {geometry.path} of link {link.name!r} is unreadable ({error})"
        ) from None


def load_triangles(link: Link, geometry: Geometry) -> Array:
    """Return the triangles [n, 3, 3] of a mesh, in the frame of `geometry`."""
    if geometry.triangles is not None:
        return geometry.triangles
    return np.vstack([part.triangles for part in load_parts(link, geometry)])


def load_vertices(link: Link) -> Array:
    """Return points that bound the link's readable geometry, in the link's frame."""
    vertices = [np.empty((0, 3))]
    for geometry in link.shapes:
        if geometry.kind != "mesh":
            points = expand_padding(make_primitive(geometry.kind, geometry.size))
        else:
            try:
                points = load_triangles(link, geometry).reshape(-1, 3)
            except MissingMeshError:
                continue  # Loading the convex pieces reports it.
        vertices.append(transform_points(geometry.pose, points))
    return np.vstack(vertices)


def expand_padding(piece: ConvexPiece) -> Array:
    """Return points whose hull has the bounding box of `piece`."""
    offsets = piece.padding * np.vstack([np.eye(3), -np.eye(3)])
    return (piece.points[:, None] + offsets).reshape(-1, 3) if piece.padding else piece.points


def compute_hull_points(triangles: Array) -> Array:
    """Return the extreme points of `triangles` [n, 3, 3]. Removing duplicates first saves time."""
    points = triangles.reshape(-1, 3)
    keys = points @ np.sqrt([2, 3, 5])
    return get_extreme_points(points[np.unique(keys, return_index=True)[1]])


def transform_points(pose: Array, points: Array) -> Array:
    return np.asarray(points @ pose[:3, :3].T + pose[:3, 3])


def serialize_visual(body_index: int, geometry: Geometry, link_pose: Array) -> dict[str, Any]:
    """Return an entry of `Robot.visuals`. Its keys are part of the stored format."""
    return {
        "body": body_index,
        "kind": geometry.kind,
        "size": geometry.size,
        "mesh": str(geometry.path or ""),
        "pose": (link_pose @ geometry.pose).tolist(),
        "colour": geometry.color,
    }
