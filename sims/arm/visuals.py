"""An arm's visual geometry, as meshes to render."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simyard.sims import get_cache_directory
from simyard.sims.arm.built_in.files import resolve_data_path
from simyard.sims.arm.geometry.meshes import load_mesh_parts, make_primitive
from simyard.sims.arm.kinematics import compute_forward_kinematics
from simyard.sims.arm.robot import Robot
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.common.storage import compute_short_digest, load_arrays, save_arrays
from simyard.sims.jit.kernel_cache import compute_source_digest
from simyard.sims.rendering.meshes import (
    Mesh,
    MeshInstance,
    decimate_mesh,
    make_hull_mesh,
    make_smooth_mesh,
)

_DEFAULT_COLORS = (0.78, 0.8, 0.84), (0.36, 0.56, 0.8)
# Decimation cells, as fractions of the arm's reach. The first is about two pixels of a video.
_CELL_SIZE = 1 / 130
_SHADOW_CELL_SIZE = 1 / 50
_MESH_KEYS = "vertices", "normals", "faces"
Visual = Mapping[str, Any]


class BodyMesh(NamedTuple):
    body_index: int
    mesh: Mesh
    color: Sequence[float]
    """RGB, from 0 to 255."""


class RobotVisuals:
    """A robot's visual meshes. A body with unreadable meshes falls back to its collision shapes."""

    def __init__(self, robot: Robot) -> None:
        self._robot = robot
        parts = load_visual_meshes(robot.visuals)
        drawn_bodies = {part.body_index for part in parts}
        parts += load_visual_meshes(
            [visual for visual in _describe_shapes(robot) if visual["body"] not in drawn_bodies]
        )
        self._parts = [
            part._replace(mesh=decimate_mesh(part.mesh, _CELL_SIZE * robot.reach)) for part in parts
        ]
        self._shadow_meshes = [
            decimate_mesh(part.mesh, _SHADOW_CELL_SIZE * robot.reach) for part in self._parts
        ]

    def get_instances(self, angles: Array) -> list[MeshInstance]:
        frames = np.empty((len(self._robot.chain.axes) + 1, 3, 4))
        compute_forward_kinematics(self._robot.chain, angles, frames)
        return self.get_instances_at(frames)

    def get_instances_at(self, frames: Array) -> list[MeshInstance]:
        """`frames` [bodies + 1, 3, 4] transform each body from the zero pose."""
        return [MeshInstance(mesh, frames[body], color) for body, mesh, color in self._parts]

    def make_shadows(
        self, instances: Sequence[MeshInstance], height: float, color: Sequence[float]
    ) -> list[MeshInstance]:
        """Return the shadows of a result of `get_instances`, with coarser meshes."""
        return [
            instance._replace(mesh=mesh).make_shadow(height, color)
            for instance, mesh in zip(instances, self._shadow_meshes, strict=True)
        ]


def load_visual_meshes(visuals: Sequence[Visual]) -> list[BodyMesh]:
    """Return the meshes of the bodies whose `visuals`, as in `Robot.visuals`, are all readable.

    The result is cached on disk, since building it takes longer than rendering a video.
    """
    if not visuals:
        return []
    key = compute_short_digest(json.dumps(visuals).encode())
    cache_path = get_cache_directory("meshes") / f"{key}.safetensors"
    stamp = [compute_source_digest(Path(__file__)), *map(_get_file_stamp, visuals)]
    with suppress(InputError):
        arrays, header = load_arrays(cache_path)
        if header["stamp"] == stamp:
            return [
                BodyMesh(body, Mesh(*(arrays[f"{index}/{key}"] for key in _MESH_KEYS)), color)
                for index, (body, color) in enumerate(header["parts"])
            ]
    parts = _build_meshes(visuals)
    arrays = {
        f"{index}/{key}": array
        for index, part in enumerate(parts)
        for key, array in zip(_MESH_KEYS, part.mesh, strict=True)
    }
    header = {"stamp": stamp, "parts": [(part.body_index, part.color) for part in parts]}
    with suppress(OSError):
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        save_arrays(cache_path, arrays, header)
    return parts


def _get_file_stamp(visual: Visual) -> list[int] | None:
    if visual["kind"] == "mesh":
        with suppress(OSError, ValueError):
            status = resolve_data_path(visual["mesh"]).stat()
            return [status.st_size, status.st_mtime_ns]
    return None


def _describe_shapes(robot: Robot) -> Iterator[Visual]:
    shapes = robot.shapes
    for piece, body_index in enumerate(shapes.body_indices.tolist()):
        points = shapes.points[shapes.point_offsets[piece] : shapes.point_offsets[piece + 1]]
        yield {
            "body": body_index,
            "kind": "hull",
            "points": points.tolist(),
            # The taper prevents z-fighting between the capsule ends that meet at a joint.
            "padding": float(shapes.paddings[piece]) * 0.96**body_index,
        }


def _build_meshes(visuals: Sequence[Visual]) -> list[BodyMesh]:
    parts: list[BodyMesh] = []
    for _, body_visuals in groupby(sorted(visuals, key=itemgetter("body")), itemgetter("body")):
        with suppress(OSError, ValueError):
            parts += [part for visual in body_visuals for part in _read_visual(visual)]
    return parts


def _read_visual(visual: Visual) -> Iterator[BodyMesh]:
    """Yield a visual's meshes. Its own color overrides theirs, unless they have several."""
    colors: list[tuple[float, ...] | None] = [None]
    if visual["kind"] == "hull":
        meshes = [make_hull_mesh(np.array(visual["points"]), visual["padding"])]
    elif visual["kind"] == "mesh":
        parts = load_mesh_parts(resolve_data_path(visual["mesh"]), tuple(visual["size"]))
        colors = [_get_mesh_color(part) for part in parts]
        parts = [part.apply_transform(visual["pose"]) for part in parts]
        meshes = [make_smooth_mesh(part.vertices, part.faces) for part in parts]
    else:
        piece = make_primitive(visual["kind"], tuple(visual["size"]))
        meshes = [make_hull_mesh(*piece.apply_transform(np.array(visual["pose"])))]
    for mesh, mesh_color in zip(meshes, colors, strict=True):
        color = (
            (mesh_color if len(set(colors)) > 1 else None)
            or visual.get("colour")
            or mesh_color
            or _DEFAULT_COLORS[visual["body"] % 2]
        )
        yield BodyMesh(visual["body"], mesh, (255 * np.clip(color[:3], 0.0, 1.0)).tolist())


def _get_mesh_color(mesh: Any) -> tuple[float, ...] | None:
    material = getattr(mesh.visual, "material", None)
    if material is None:
        return None
    texture = getattr(material, "image", None) or getattr(material, "baseColorTexture", None)
    if texture is not None and getattr(mesh.visual, "uv", None) is not None:
        return tuple(np.median(mesh.visual.to_color().vertex_colors, axis=0) / 255)
    return tuple(material.main_color / 255)
