"""Reduce a kinematic tree to an arm: one rigid body for each joint of the chain, at the zero pose.

An off-chain joint also has a body if it mimics the chain. Other joints, such as a gripper's, are
frozen, and the mass of their links is lumped into the parent body.
"""

import hashlib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from simyard.sims.arm.bodies import Bodies
from simyard.sims.arm.geometry.decomposition import decompose_mesh, merge_convex_pieces
from simyard.sims.arm.geometry.meshes import ConvexPiece, make_primitive
from simyard.sims.arm.importer.arm_joints import (
    find_mimic_joints,
    get_arm_joints,
    select_tool_link,
)
from simyard.sims.arm.importer.inertia import InertiaEstimator, stack_bodies
from simyard.sims.arm.importer.shapes import (
    MissingMeshError,
    compute_hull_points,
    load_parts,
    load_vertices,
    serialize_visual,
)
from simyard.sims.arm.importer.tree import Geometry, Joint, KinematicTree, Link
from simyard.sims.arm.robot import JointDrives, KinematicChain
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError

_FALLBACK_CAPSULE_RADIUS = 0.035  # Fraction of the arm's length
_MAX_ARM_LENGTH_METERS = 30


@dataclass
class _Body:
    links: list[Link] = field(default_factory=list)
    convex_pieces: list[ConvexPiece] = field(default_factory=list)


class ArmAssembly:
    """The kinematic chain, inertias and geometry of the arm in a robot file."""

    def __init__(
        self,
        tree: KinematicTree,
        tool: str | None,
        *,
        wrist: str | None = None,
        trust_inertias: bool = False,
    ) -> None:
        """With `trust_inertias`, only placeholder inertias are replaced, not impossible ones."""
        self._trust_inertias = trust_inertias
        self.tree = tree
        self.notes = list(tree.notes)
        self.missing_shapes: list[str] = []
        """The reason for each shape that is replaced by a capsule."""
        self.visuals: list[dict[str, Any]] = []
        self.mesh_digests: list[str] = []
        """SHA-256 digests of the collision meshes."""
        load_link_vertices = cache(lambda name: load_vertices(tree.links[name]))
        self.tool, has_tool_frame = select_tool_link(tree, tool, load_link_vertices, wrist)
        self.joints = get_arm_joints(tree, self.tool)
        self._mimic_joints = find_mimic_joints(tree, self.joints)
        self._moving_joints = self.joints + self._mimic_joints
        self._resolve_mimic_groups()
        self._group_links_into_bodies()
        skeleton = self._get_skeleton()
        self._arm_length = float(np.linalg.norm(np.diff(skeleton, axis=0), axis=1).sum()) + sum(
            joint.high - joint.low for joint in self.actuated_joints if joint.kind == "prismatic"
        )
        if self._arm_length > _MAX_ARM_LENGTH_METERS:
            raise InputError(
                f"link {self.tool!r} is {self._arm_length:.0f} m along the arm. Lengths are "
                f"in metres, and the limit is {_MAX_ARM_LENGTH_METERS}."
            )
        incomplete_bodies = [i for i in range(len(self._bodies)) if not self._collect_geometry(i)]
        tool_pose = self.link_poses[self.tool].copy()
        if not has_tool_frame:
            tool_pose[:3, 3] = self._find_distal_point()
            if (tool_offset := float(np.linalg.norm(tool_pose[:3, 3] - skeleton[-1]))) > 0:
                self.notes.append(
                    f"The file names no tool frame, so the tool is the tip of {self.tool}, "
                    f"{tool_offset:.3f} m from its origin."
                )
                self._arm_length += tool_offset
            skeleton[-1] = tool_pose[:3, 3]
        for index in incomplete_bodies:
            radius = _FALLBACK_CAPSULE_RADIUS * self._arm_length
            self._bodies[index].convex_pieces.append(
                ConvexPiece(self._get_segment(index, skeleton), radius)
            )
        if self.missing_shapes:
            reasons = _format_list(self.missing_shapes, 1)
            self.notes.append(f"Capsules replace missing shapes: {reasons}.")
        self.convex_pieces = [body.convex_pieces for body in self._bodies]
        self.chain = self._build_chain(tool_pose)
        self.is_mass_estimated = np.array(
            [not any(link.mass for link in body.links) for body in self._bodies[1:]]
        )
        self.bodies = self._compute_body_inertias()
        self.drives = JointDrives(
            max_effort=np.array([joint.max_effort for joint in self.actuated_joints], float),
            max_speed=np.array([joint.max_speed for joint in self.actuated_joints], float),
            damping=np.array([joint.damping for joint in self.actuated_joints], float),
            friction=np.array([joint.friction for joint in self.actuated_joints], float),
            armature=np.bincount(
                self._dof_indices,
                np.square(self._gear_ratios) * [joint.armature for joint in self._moving_joints],
            ),
        )

    def make_inertia_estimator(self) -> InertiaEstimator:
        return InertiaEstimator(
            [link for body in self._bodies[1:] for link in body.links if link.mass],
            self._arm_length,
            has_missing_shapes=bool(self.missing_shapes),
            trust_inertias=self._trust_inertias,
        )

    def _resolve_mimic_groups(self) -> None:
        """Assign one degree of freedom to each group of joints that mimic one another."""
        couplings = [self.tree.resolve_mimic(joint) for joint in self.joints]
        groups: dict[str, tuple[Joint, float, float]] = {}
        for joint, (mimicked_joint, ratio, offset) in zip(self.joints, couplings, strict=True):
            if not ratio:
                raise InputError(f"joint {joint.name!r} mimics another with a multiplier of 0.")
            if joint is mimicked_joint or mimicked_joint.name not in groups:
                groups[mimicked_joint.name] = joint, ratio, offset
        self.actuated_joints = [joint for joint, _, _ in groups.values()]
        couplings += [self.tree.resolve_mimic(joint) for joint in self._mimic_joints]
        self._dof_indices = [
            list(groups).index(mimicked_joint.name) for mimicked_joint, _, _ in couplings
        ]
        self._gear_ratios: list[float] = []
        self._joint_offsets: dict[str, float] = {}
        for joint, (mimicked_joint, ratio, offset) in zip(
            self._moving_joints, couplings, strict=True
        ):
            actuated_joint, actuated_ratio, actuated_offset = groups[mimicked_joint.name]
            self._gear_ratios.append(ratio / actuated_ratio)
            self._joint_offsets[joint.name] = offset - ratio / actuated_ratio * actuated_offset
            if joint is not actuated_joint:
                self.notes.append(f"{joint.name} follows {actuated_joint.name}.")
        frozen_joints = [
            joint.name
            for joint in self.tree.joints.values()
            if joint.is_movable and joint.name not in self._joint_offsets
        ]
        if locked_joints := [
            joint.name
            for joint in self.tree.get_joints_to(self.tool)
            if joint.kind != "fixed" and not joint.is_movable
        ]:
            self.notes.append(f"Locked by equal limits: {', '.join(locked_joints)}.")
        if frozen_joints:
            self.notes.append(f"Frozen joints: {_format_list(frozen_joints, 4)}.")

    def _group_links_into_bodies(self) -> None:
        tree = self.tree
        self.link_poses = tree.compute_link_poses(self._joint_offsets)
        link_to_body = {tree.root: 0}
        joint_to_body = {
            joint.name: body_index for body_index, joint in enumerate(self._moving_joints, 1)
        }
        for joint in tree.joints.values():
            link_to_body[joint.child] = joint_to_body.get(joint.name, link_to_body[joint.parent])
        self._bodies = [_Body() for _ in range(len(self._moving_joints) + 1)]
        self._parents = np.array([link_to_body[joint.parent] for joint in self._moving_joints])
        for name, body_index in link_to_body.items():
            self._bodies[body_index].links.append(tree.links[name])

    def _get_skeleton(self) -> Array:
        """Return the positions [joints + 2, 3] of the base, each joint and the tool link."""
        links = [self.joints[0].parent, *(joint.child for joint in self.joints), self.tool]
        return np.array([self.link_poses[link][:3, 3] for link in links])

    def _get_segment(self, index: int, skeleton: Array) -> Array:
        """Return the endpoints [2, 3] of body `index`: about the center of mass, if off-chain."""
        if index <= len(self.joints):
            return skeleton[index : index + 2]
        link = self._bodies[index].links[0]
        pose = self.link_poses[link.name]
        return np.array([pose[:3, 3], pose[:3, 3] + 2 * pose[:3, :3] @ link.inertial_pose[:3, 3]])

    def _collect_geometry(self, index: int) -> bool:
        """Collect the visuals and collision shapes of a body. Return whether none is missing."""
        body = self._bodies[index]
        is_complete = True
        for link in body.links:
            pose = self.link_poses[link.name]
            self.visuals += [serialize_visual(index, visual, pose) for visual in link.visuals]
            for geometry in link.shapes:
                if (pieces := self._load_convex_pieces(link, geometry)) is None:
                    is_complete = False
                else:
                    body.convex_pieces += [
                        piece.apply_transform(pose @ geometry.pose) for piece in pieces
                    ]
        body.convex_pieces = merge_convex_pieces(body.convex_pieces, self._arm_length)
        if is_complete and not body.convex_pieces:
            # A body between two coincident joints needs no shape.
            is_point = np.allclose(*self._get_segment(index, self._get_skeleton()))
            if is_point and index not in (0, len(self.joints)):
                return True
            if not body.links[0].is_compiled:
                self.missing_shapes.append(f"link {body.links[0].name!r} has no geometry")
        return is_complete and bool(body.convex_pieces)

    def _load_convex_pieces(self, link: Link, geometry: Geometry) -> list[ConvexPiece] | None:
        if geometry.kind != "mesh":
            if max(geometry.size) <= 0:
                return []
            return [make_primitive(geometry.kind, geometry.size)]
        try:
            parts = [] if geometry.triangles is not None else load_parts(link, geometry)
        except MissingMeshError as error:
            self.missing_shapes.append(str(error))
            return None
        triangles = geometry.triangles
        if triangles is None:
            triangles = np.vstack([part.triangles for part in parts])
        if (width := np.ptp(triangles, axis=(0, 1)).max()) > max(10 * self._arm_length, 3):
            raise InputError(
                f"the mesh {Path(geometry.mesh).name} of link {link.name!r} is {width:.0f} m "
                'wide. If it is in millimetres, add scale="0.001 0.001 0.001".'
            )
        micrometers = np.rint(1e6 * triangles).astype("<i8")
        self.mesh_digests.append(hashlib.sha256(micrometers.tobytes()).hexdigest())
        if not parts:
            return [ConvexPiece(compute_hull_points(triangles))]
        return decompose_mesh(parts, self._arm_length)

    def _find_distal_point(self) -> Array:
        """Return the last body's end point, on the axis from its joint towards its center."""
        body = self._bodies[len(self.joints)]
        pose = self.link_poses[self.tool]
        if not body.convex_pieces:
            return np.asarray(
                (pose @ [*2 * self.tree.links[self.tool].inertial_pose[:3, 3], 1])[:3]
            )
        bounds = np.vstack(
            [
                piece.apply_transform(np.linalg.inv(pose)).get_bounds()
                for piece in body.convex_pieces
            ]
        )
        center = (bounds.min(axis=0) + bounds.max(axis=0)) / 2
        axis = int(np.argmax(np.abs(center)))
        end = bounds[:, axis].max() if center[axis] >= 0 else bounds[:, axis].min()
        return np.asarray(pose[:3, 3] + pose[:3, axis] * round(end, 3))

    def _build_chain(self, tool_pose: Array) -> KinematicChain:
        low = np.array([joint.low for joint in self.actuated_joints], float)
        high = np.array([joint.high for joint in self.actuated_joints], float)
        joints = self._moving_joints
        mimic_names = {joint.name for joint in self._mimic_joints}
        for joint, index, ratio in zip(joints, self._dof_indices, self._gear_ratios, strict=True):
            if joint.low < joint.high:
                limits = (
                    np.array([joint.low, joint.high]) - self._joint_offsets[joint.name]
                ) / ratio
                is_disjoint = limits.min() >= high[index] or limits.max() <= low[index]
                if is_disjoint and joint.name in mimic_names:
                    continue  # A passive joint's limits are often placeholders.
                low[index] = max(low[index], limits.min())
                high[index] = min(high[index], limits.max())
            if low[index] >= high[index]:
                raise InputError(f"the limits of joint {joint.name!r} give it an empty range.")
        if unlimited_joints := [
            joint.name
            for joint in self.actuated_joints
            if joint.kind == "revolute" and np.isinf(joint.high)
        ]:
            self.notes.append(
                f"No range is given for {', '.join(unlimited_joints)}, so none is enforced."
            )
        return KinematicChain(
            axes=np.array([self.link_poses[joint.child][:3, :3] @ joint.axis for joint in joints]),
            pivots=np.array([self.link_poses[joint.child][:3, 3] for joint in joints]),
            is_prismatic=np.array([joint.kind == "prismatic" for joint in joints]),
            dof_indices=np.array(self._dof_indices),
            gear_ratios=np.array(self._gear_ratios),
            tool_pose=tool_pose[:3].copy(),
            low=low,
            high=high,
            parents=self._parents,
            tool_frame=len(self.joints),
        )

    def _compute_body_inertias(self) -> Bodies:
        estimator = self.make_inertia_estimator()
        rows = [
            estimator.compute_body(body.links, self.link_poses, body.convex_pieces, pivot)
            for body, pivot in zip(self._bodies[1:], self.chain.pivots, strict=True)
        ]
        for quantity, names in estimator.estimated_links.items():
            if names:
                reason = "missing" if quantity == "mass" else "impossible or a placeholder"
                self.notes.append(
                    f"The {quantity} of {_format_list(names, 3)} is "
                    f"{reason}, so it is estimated from the shapes."
                )
        return stack_bodies(rows)


def _format_list(items: list[str], max_count: int) -> str:
    text = ", ".join(items[:max_count])
    return f"{text} and {len(items) - max_count} more" if len(items) > max_count else text
