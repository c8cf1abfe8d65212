"""Any URDF, xacro or MJCF file as the links and servos of a scene."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simyard.sims.arm.geometry.meshes import ConvexPiece, make_primitive
from simyard.sims.arm.importer import tree as source
from simyard.sims.arm.importer.builder import parse_tree
from simyard.sims.arm.importer.files import read_xml
from simyard.sims.arm.importer.inertia import InertiaEstimator, stack_bodies
from simyard.sims.arm.importer.shapes import (
    MissingMeshError,
    compute_hull_points,
    load_triangles,
    serialize_visual,
)
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError, make_unknown_name_error
from simyard.sims.scene.shapes import simplify_pieces
from simyard.sims.scene.spec import Inertial, Joint, Link, Servo

_DIRECTION_COUNT = 60  # A mesh's hull has about this many vertices.
_UNLIMITED_EFFORT = 1e6
_MIN_ROBOT_SIZE = 0.1  # m. It scales the estimates of missing inertias.


class SceneRobot(NamedTuple):
    """A robot file's content. Links that fixed joints connect are merged into one."""

    links: list[Link]
    """For `SceneSpec.links`. Link 0 is the base."""
    servos: list[Servo]
    """For `SceneSpec.servos`: one for each independent joint, in the file's order."""
    visuals: list[dict[str, Any]]
    link_indices: dict[str, int]
    notes: list[str]
    """What was estimated or ignored."""

    def get_link_index(self, name: str) -> int:
        """Return the index in `links` of the file's link or body `name`."""
        if name not in self.link_indices:
            raise make_unknown_name_error("link", name, self.link_indices)
        return self.link_indices[name]


def load_scene_robot(
    path: str | os.PathLike[str],
    *,
    stiffness: float,
    damping: float,
    xacro_args: Mapping[str, Any] | None = None,
) -> SceneRobot:
    """Read a URDF, xacro or MJCF file with any tree of hinges and sliders.

    Each independent joint gets a position servo with the gains `stiffness` and `damping`, and the
    file's range and effort limit. The base is the child of the file's floating joint, if it has
    one, and otherwise its root. A mesh collides as its convex hull.
    """
    if not (0 < stiffness < np.inf and 0 < damping < np.inf):
        raise InputError(f"stiffness and damping must be positive, not {stiffness} and {damping}.")
    path = Path(path).expanduser().absolute()
    try:
        tree = _select_robot(parse_tree(read_xml(path, xacro_args or {}), path))
        return _convert_tree(tree, stiffness, damping)
    except InputError as error:
        raise InputError(f"Cannot use the robot {path}: {error}") from None


def _select_robot(tree: source.KinematicTree) -> source.KinematicTree:
    """Return the subtree under the first floating joint, or all of `tree` if it has none."""
    bases = (joint.child for joint in tree.joints.values() if joint.kind == "floating")
    base = next(bases, tree.root)
    names = {base, *(joint.child for joint in tree.get_descendant_joints(base))}
    joints = [joint for joint in tree.parent_joint.values() if joint.parent in names]
    notes = tree.notes
    if ignored := [
        x.name for x in tree.parent_joint.values() if x.is_movable and x.child not in names
    ]:
        notes = [*notes, f"Joints outside {base} are ignored: {', '.join(ignored)}."]
    links = [link for name, link in tree.links.items() if name in names]
    return source.KinematicTree(links, joints, notes)


def _find_moving_joints(tree: source.KinematicTree) -> list[source.Joint]:
    joints = []
    for joint in tree.joints.values():
        if not joint.is_movable:
            continue
        if joint.kind not in source.SCALAR_JOINT_KINDS:
            raise InputError(f"joint {joint.name!r} is {joint.kind}, and not a hinge or a slider.")
        if joint.is_coupled_nonlinearly:
            raise InputError(f"joint {joint.name!r} is coupled to others by no constant ratio.")
        driver, ratio, _ = tree.resolve_mimic(joint)
        if driver.is_movable and ratio:
            joints.append(joint)
    if not joints:
        raise InputError("it has no joint that moves.")
    return joints


def _convert_tree(tree: source.KinematicTree, stiffness: float, damping: float) -> SceneRobot:
    moving_joints = _find_moving_joints(tree)
    couplings = {joint.name: tree.resolve_mimic(joint) for joint in moving_joints}
    poses = tree.compute_link_poses({name: offset for name, (_, _, offset) in couplings.items()})
    link_names = [tree.root, *(joint.child for joint in moving_joints)]
    link_indices = {name: index for index, name in enumerate(link_names)}
    for joint in tree.joints.values():
        link_indices.setdefault(joint.child, link_indices[joint.parent])
    servos = [
        Servo(
            name=joint.name,
            low=joint.low,
            high=joint.high,
            stiffness=stiffness,
            damping=damping,
            max_effort=joint.max_effort or _UNLIMITED_EFFORT,
            armature=joint.armature,
        )
        for joint in tree.parent_joint.values()
        if joint.name in couplings and not joint.mimicked_joint
    ]
    servo_names = [servo.name for servo in servos]
    joints = [
        Joint(
            parent=link_indices[joint.parent],
            axis=poses[joint.child][:3, :3] @ joint.axis,
            pivot=poses[joint.child][:3, 3],
            is_prismatic=joint.kind == "prismatic",
            servo_index=servo_names.index(driver.name),
            ratio=ratio,
        )
        for joint, (driver, ratio, _) in zip(moving_joints, couplings.values(), strict=True)
    ]
    notes = list(tree.notes)
    groups = [
        [link for link in tree.links.values() if link_indices[link.name] == index]
        for index in range(len(link_names))
    ]
    pieces = [_load_pieces(group, poses, notes) for group in groups]
    pivots = np.array([poses[name][:3, 3] for name in link_names])
    estimator = InertiaEstimator(
        [link for link in tree.links.values() if link.mass],
        max(float(np.linalg.norm(np.ptp(pivots, axis=0))), _MIN_ROBOT_SIZE),
        has_missing_shapes=len(notes) > len(tree.notes),
        trust_inertias=False,
    )
    bodies = stack_bodies(
        [
            estimator.compute_body(group, poses, group_pieces, pivot)
            for group, group_pieces, pivot in zip(groups, pieces, pivots, strict=True)
        ]
    )
    notes += [
        f"The {quantity} of {', '.join(names)} is estimated from the shapes."
        for quantity, names in estimator.estimated_links.items()
        if names
    ]
    inertials = map(
        Inertial, bodies.masses.tolist(), bodies.centers_of_mass, bodies.inertias, strict=True
    )
    links = list(map(Link, link_names, inertials, pieces, [None, *joints], strict=True))
    visuals = [
        serialize_visual(link_indices[name], visual, poses[name])
        for name, link in tree.links.items()
        for visual in link.visuals
    ]
    return SceneRobot(links, servos, visuals, link_indices, notes)


def _load_pieces(
    links: list[source.Link], poses: Mapping[str, Array], notes: list[str]
) -> list[ConvexPiece]:
    """Return the collision shapes of `links`, and append each missing one to `notes`."""
    pieces = []
    for link in links:
        for geometry in link.shapes:
            if geometry.kind == "mesh":
                try:
                    hull = ConvexPiece(compute_hull_points(load_triangles(link, geometry)))
                except MissingMeshError as error:
                    notes.append(f"A shape does not collide: {error}.")
                    continue
                piece = simplify_pieces([hull], _DIRECTION_COUNT)
            elif max(geometry.size) > 0:
                piece = make_primitive(geometry.kind, geometry.size)
            else:
                continue
            pieces.append(piece.apply_transform(poses[link.name] @ geometry.pose))
    return pieces
