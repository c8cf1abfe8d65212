"""Find the fingers beyond an arm's last joint, and couple their joints to one coordinate."""

from typing import NamedTuple

import numpy as np

from simyard.sims.arm.importer.chain_selection import FINGER_LINK
from simyard.sims.arm.importer.shapes import load_triangles, load_vertices, transform_points
from simyard.sims.arm.importer.tree import SCALAR_JOINT_KINDS, Joint, KinematicTree, Link
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError

_MAX_FINGER_COUNT = 3
_SAMPLE_COUNT = 9
_TIP_METERS = 0.004  # The length of the end of a finger whose centroid is its tip
_MIN_TRAVEL_METERS = 0.002
_MIN_ROLL_COSINE = 0.85
_MIN_FIXED_JAW_FRACTION = 0.6  # Of the moving jaw's length


class Finger(NamedTuple):
    body_index: int
    """The body that has the fingertip. It is 0 for a fixed jaw."""
    side: int
    """-1 or 1, along the closing axis."""


class FingerMechanism:
    """Body 0 is the palm, and `joints[k]` moves body k + 1.

    The `stroke` is 0 at the closed end of the file's joint ranges, and 1 at the open end.
    """

    def __init__(
        self, tree: KinematicTree, last_joint: Joint, link_poses: dict[str, Array]
    ) -> None:
        """`link_poses` has the poses of the arm's links, at its zero pose."""
        self._tree = tree
        self._last_joint = last_joint
        self._wrist_pose = link_poses[last_joint.child]
        self._subtree = tree.get_descendant_joints(last_joint.child)
        self._ranges = self._select_drivers()
        self.joints = [
            joint
            for joint in self._subtree
            if joint.kind in SCALAR_JOINT_KINDS and self.get_driver(joint).name in self._ranges
        ]
        link_to_body = {last_joint.child: 0}
        joint_to_body = {joint.name: index for index, joint in enumerate(self.joints, 1)}
        for joint in self._subtree:
            link_to_body[joint.child] = joint_to_body.get(joint.name, link_to_body[joint.parent])
        self.parents = [link_to_body[joint.parent] for joint in self.joints]
        self.body_links: list[list[Link]] = [[] for _ in range(len(self.joints) + 1)]
        for name, body_index in link_to_body.items():
            self.body_links[body_index].append(tree.links[name])
        self._vertices = {name: load_vertices(tree.links[name]) for name in link_to_body}
        self._check_finger_meshes()
        self.frame = np.eye(4)
        """The gripper's frame at the wrist: y is the closing axis, and z the approach axis."""
        self.fingers: list[Finger] = []
        self._find_fingers()

    def get_driver(self, joint: Joint) -> Joint:
        return self._tree.get_coupling(joint)[0]

    def get_joint_positions(self, stroke: float) -> Array:
        couplings = map(self._tree.get_coupling, self.joints)
        return np.array(
            [
                ratio * (self._ranges[driver.name] @ [1 - stroke, stroke]) + offset
                for driver, ratio, offset in couplings
            ]
        )

    def compute_link_poses(self, stroke: float) -> dict[str, Array]:
        """Return the world pose of each of the gripper's links."""
        names = [joint.name for joint in self.joints]
        angles = dict(zip(names, self.get_joint_positions(stroke), strict=True))
        poses = self._tree.compute_link_poses(angles)
        correction = self._wrist_pose @ np.linalg.inv(poses[self._last_joint.child])
        return {name: correction @ poses[name] for name in self._vertices}

    def _select_drivers(self) -> dict[str, Array]:
        """Return the range of each independent joint that moves a finger. Others stay frozen."""
        movable = [x for x in self._subtree if x.is_movable and x.kind in SCALAR_JOINT_KINDS]
        groups: dict[str, list[Joint]] = {}
        for joint in movable:
            if self.get_driver(joint).name in {other.name for other in movable}:
                groups.setdefault(self.get_driver(joint).name, []).append(joint)
        if not groups:
            raise InputError(f"it has no moving fingers beyond joint {self._last_joint.name!r}")
        ranges: dict[str, Array] = {}
        for name, members in groups.items():
            for joint in sorted(members, key=lambda joint: joint.name != name):
                _, ratio, offset = self._tree.get_coupling(joint)
                if ratio and 0 < joint.high - joint.low < np.inf:
                    ranges.setdefault(name, (np.array([joint.low, joint.high]) - offset) / ratio)
        if not ranges:
            raise InputError(f"the finger joint {next(iter(groups))!r} has no range")

        def is_on_palm(joint: Joint) -> bool:
            ancestors = {ancestor.name for ancestor in self._tree.get_joints_to(joint.parent)}
            return not any(x.name in ancestors for name in ranges for x in groups[name])

        names = [name for name in ranges if any(map(is_on_palm, groups[name]))]
        named = [x for x in names if any(FINGER_LINK.search(joint.child) for joint in groups[x])]
        names = named or names
        if len(names) > _MAX_FINGER_COUNT:
            raise InputError(
                f"its hand has {len(names)} independent fingers, and a gripper has at most "
                f"{_MAX_FINGER_COUNT}"
            )
        return {name: ranges[name] for name in names}

    def _check_finger_meshes(self) -> None:
        """Raise MissingMeshError: no fallback capsule could have a finger's contact surface."""
        for link in (link for links in self.body_links[1:] for link in links):
            for geometry in link.shapes:
                if geometry.kind == "mesh" and not len(self._vertices[link.name]):
                    load_triangles(link, geometry)

    def _get_body_vertices(self, body_index: int, poses: dict[str, Array]) -> Array:
        """Return the body's vertices, relative to the wrist along the world's axes."""
        links = self.body_links[body_index]
        points = [transform_points(poses[link.name], self._vertices[link.name]) for link in links]
        return np.asarray(np.vstack(points) - self._wrist_pose[:3, 3])

    def _find_fingers(self) -> None:
        """Set `fingers` and `frame`, and orient each driver's range from closed to open."""
        samples = [self.compute_link_poses(x) for x in np.linspace(0, 1, _SAMPLE_COUNT)]
        vertices = {
            index: np.array([self._get_body_vertices(index, poses) for poses in samples])
            for index in range(1, len(self.body_links))
        }
        vertices = {index: points for index, points in vertices.items() if points.size}
        if not vertices:
            raise InputError("its fingers have no collision shapes")
        approach = self._find_approach_axis(np.hstack(list(vertices.values())), samples[0])
        tips = _trace_fingertips(vertices, approach)
        if not tips:
            raise InputError(f"the joint {self.joints[0].name!r} closes no finger sideways")
        lateral = np.eye(3) - np.outer(approach, approach)
        center = np.mean([path.mean(axis=0) for path in tips.values()], axis=0)
        has_fixed_jaw = len(tips) == 1
        if has_fixed_jaw:
            center = self._find_fixed_jaw(*next(iter(tips.items())), approach, samples[0])
        motions = {}
        is_reversed: dict[str, bool] = {}
        for index, path in tips.items():
            distances = np.linalg.norm((path[[0, -1]] - center) @ lateral, axis=1)
            driver = self.get_driver(self.joints[index - 1]).name
            direction = -1 if is_reversed.setdefault(driver, distances[0] > distances[1]) else 1
            motions[index] = direction * (path[-1] - path[0]) @ lateral
        for driver in (driver for driver, value in is_reversed.items() if value):
            self._ranges[driver] = self._ranges[driver][::-1]
        reference = next(iter(motions.values()))
        self.fingers = [Finger(k, 1 if x @ reference > 0 else -1) for k, x in motions.items()]
        closing = np.sum([side * motions[index] for index, side in self.fingers], axis=0)
        if has_fixed_jaw:
            self.fingers.append(Finger(0, -1))
        if len({finger.side for finger in self.fingers}) < 2:
            raise InputError("its fingers move in the same direction, so they oppose nothing")
        closing /= np.linalg.norm(closing)
        self.frame[:3] = np.column_stack(
            [np.cross(closing, approach), closing, approach, self._wrist_pose[:3, 3]]
        )

    def _find_approach_axis(self, vertices: Array, poses: dict[str, Array]) -> Array:
        """Return the wrist's roll axis, or else the palm's axis that points to the fingers."""
        centers = (vertices.min(axis=1) + vertices.max(axis=1)) / 2
        directions = centers / (np.linalg.norm(centers, axis=1, keepdims=True) + 1e-12)
        roll_axis = self._wrist_pose[:3, :3] @ self._last_joint.axis
        cosine = max(directions @ roll_axis, key=abs)
        if abs(cosine) > _MIN_ROLL_COSINE:
            return np.asarray(np.sign(cosine) * roll_axis)
        axes = poses[self.joints[0].parent][:3, :3].T
        farthest = max(centers, key=lambda center: float(center @ center))
        return np.asarray(max([*axes, *-axes], key=lambda axis: float(axis @ farthest)))

    def _find_fixed_jaw(
        self, body_index: int, path: Array, approach: Array, poses: dict[str, Array]
    ) -> Array:
        """Return the palm's tip, opposite the single moving finger whose tip follows `path`."""
        palm = self._get_body_vertices(0, poses)
        heights = palm @ approach
        joint = self.joints[body_index - 1]
        base = (poses[joint.child][:3, 3] - self._wrist_pose[:3, 3]) @ approach
        min_height = base + _MIN_FIXED_JAW_FRACTION * ((path @ approach).max() - base)
        if heights.max(initial=-np.inf) < min_height:
            raise InputError(f"its only finger, {joint.child!r}, has no fixed jaw opposite it")
        return np.asarray(palm[heights > heights.max() - _TIP_METERS].mean(axis=0))


def _trace_fingertips(vertices: dict[int, Array], approach: Array) -> dict[int, Array]:
    """Return the path [samples, 3] of the tip of each body that extends farthest and closes.

    `vertices` has each body's points, [samples, n, 3].
    """
    paths = {}
    extents = {}
    for index, points in vertices.items():
        heights = points @ approach
        heights = heights[heights.max(axis=1).argmax()]
        tip = points[:, heights > heights.max() - _TIP_METERS]
        path = (tip.min(axis=1) + tip.max(axis=1)) / 2
        if np.linalg.norm(np.cross(path[-1] - path[0], approach)) > _MIN_TRAVEL_METERS:
            paths[index] = path
            extents[index] = heights.max()
    min_extent = max(extents.values(), default=0) - 2 * _TIP_METERS
    return {index: path for index, path in paths.items() if extents[index] > min_extent}
