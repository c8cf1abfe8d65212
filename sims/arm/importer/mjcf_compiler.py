"""Compile an MJCF file with MuJoCo, without the assets that only rendering needs."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from simyard.sims.arm.importer.files import MAX_FILE_BYTES
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.common.storage import read_text

PLACEHOLDER_MASS = 1e-8
"""The mass in kg of a geom whose mesh is not loaded. MuJoCo rejects a massless moving body."""
_PLACEHOLDER_RADIUS = 0.01
_FIRST_HIDDEN_GROUP = 3  # Viewers hide these groups, so models keep collision shapes in them.
_GEOM = mujoco.mjtGeom


class MeshFile(NamedTuple):
    name: str
    path: Path | None
    """None if the file was not found, or the mesh is defined in the XML."""
    scale: tuple[float, ...]
    pose: Array
    """The pose of the scaled vertices in the geom's frame, from `refpos` and `refquat`."""


class GeomSource(NamedTuple):
    """What compiling discards about a geom."""

    is_collision: bool
    is_visual: bool
    mesh: MeshFile | None


class CompiledFile(NamedTuple):
    model: Any
    geoms: dict[int, GeomSource]
    """By id, without planes and height fields. A mesh that is not loaded is a sphere in `model`."""
    notes: list[str]


def compile_mjcf(root: Element, path: Path) -> CompiledFile:
    text = read_text(path, "file", MAX_FILE_BYTES)
    # MuJoCo reads only UTF-8, and selects its parser by the suffix.
    xml_path = str(path.with_suffix(".xml"))
    # Warnings concern solver options, and MuJoCo would print them and create MUJOCO_LOG.TXT.
    previous_handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda _: None)
    try:
        spec = mujoco.MjSpec.from_file(xml_path, include={xml_path: text.encode()})
        sources, notes = _strip_assets(spec, _find_mesh_files(spec, root, path))
        with warnings.catch_warnings(action="ignore"):
            model = spec.compile()
    except (ValueError, mujoco.FatalError) as error:
        reason = " ".join(str(error).split()).removeprefix("Error: ").rstrip(".")
        raise InputError(f"MuJoCo cannot load it: {reason}.") from None
    finally:
        mujoco.set_mju_user_warning(previous_handler)
    return CompiledFile(model, {geom.id: source for geom, source in sources}, notes)


def make_pose(position: Array, quaternion: Array) -> Array:
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_quat(quaternion, scalar_first=True).as_matrix()
    pose[:3, 3] = position
    return pose


def _find_mesh_files(spec: Any, root: Element, path: Path) -> dict[str, MeshFile]:
    # The meshes of an attached model have its prefix, and are relative to its own file.
    model_files = {x.get("name"): x.attrib["file"] for x in root.findall("asset/model[@file]")}
    directories = [
        (attachment.get("prefix", ""), (path.parent / model_files[name]).parent)
        for attachment in root.iter("attach")
        if (name := attachment.get("model")) in model_files
    ]
    files = {}
    for mesh in spec.meshes:
        name = mesh.file.replace("\\", "/")
        name = Path(name).name if spec.strippath else name
        candidates = [
            directory / mesh.compiler.meshdir.replace("\\", "/") / name
            for prefix, directory in [*directories, ("", path.parent)]
            if mesh.name.startswith(prefix)
        ]
        mesh_path = next((candidate for candidate in candidates if candidate.is_file()), None)
        pose = np.linalg.inv(make_pose(mesh.refpos, mesh.refquat))
        pose[:3, 3] *= mesh.scale
        files[mesh.name] = MeshFile(Path(name).name, mesh_path, tuple(mesh.scale.tolist()), pose)
        if mesh_path:
            mesh.file = str(mesh_path)
    return files


def _strip_assets(
    spec: Any, mesh_files: dict[str, MeshFile]
) -> tuple[list[tuple[Any, GeomSource]], list[str]]:
    """Keep only the meshes that exist, and that collide or determine a mass."""
    spec.compiler.discardvisual = spec.compiler.fusestatic = spec.strippath = False
    paired_geoms = {name for pair in spec.pairs for name in (pair.geomname1, pair.geomname2)}

    def is_collision(geom: Any) -> bool:
        is_hidden = geom.group >= _FIRST_HIDDEN_GROUP
        return bool(geom.contype or geom.conaffinity or is_hidden or geom.name in paired_geoms)

    sources = []
    inexact_bodies: dict[str, None] = {}
    for body in spec.bodies:
        has_collisions = any(map(is_collision, body.geoms))
        infers_mass = spec.compiler.inertiafromgeom == 1 or not body.explicitinertial
        for geom in body.geoms:
            if geom.type in (_GEOM.mjGEOM_PLANE, _GEOM.mjGEOM_HFIELD):
                _replace_with_placeholder(geom)
                continue
            mesh = mesh_files.get(geom.meshname)
            source = GeomSource(is_collision(geom), geom.group < _FIRST_HIDDEN_GROUP, mesh)
            is_fitted = geom.type not in (_GEOM.mjGEOM_MESH, _GEOM.mjGEOM_SDF)
            has_mass = infers_mass and (geom.density if np.isnan(geom.mass) else geom.mass) > 0
            if mesh and mesh.name and not mesh.path:
                _replace_with_placeholder(geom)
                if has_mass:
                    inexact_bodies[body.name] = None
            elif mesh and is_fitted:
                source = source._replace(mesh=None)
            elif mesh and has_collisions and not (source.is_collision or has_mass):
                _replace_with_placeholder(geom)
            sources.append((geom, source))
            geom.contype = geom.conaffinity = 0  # The compiler then computes no convex hull.
    used_meshes = {geom.meshname for geom in spec.geoms}
    unused_meshes = [mesh for mesh in spec.meshes if mesh.name not in used_meshes]
    for material in spec.materials:
        material.textures = [""] * len(material.textures)
    for element in (*spec.sensors, *spec.skins, *spec.textures, *spec.hfields, *unused_meshes):
        spec.delete(element)
    notes = [f"The inertia of {name} omits a missing mesh." for name in inexact_bodies]
    return sources, notes


def _replace_with_placeholder(geom: Any) -> None:
    """Keep the geom, so that the compiler resolves its pose."""
    geom.type = _GEOM.mjGEOM_SPHERE
    geom.size = [_PLACEHOLDER_RADIUS, 0, 0]
    geom.meshname = geom.hfieldname = ""
    if np.isnan(geom.mass):
        geom.mass = PLACEHOLDER_MASS
