"""Derive a `Gripper` from its fingers' geometry: the pads, the opening and the grasp frame."""

import numpy as np

from simyard.sims.arm.bodies import Bodies
from simyard.sims.arm.geometry.meshes import ConvexPiece, make_primitive
from simyard.sims.arm.gripper import FingerJoints, GraspTable, Gripper, GripperPiece
from simyard.sims.arm.importer.assembly import ArmAssembly
from simyard.sims.arm.importer.finger_mechanism import FingerMechanism
from simyard.sims.arm.importer.finger_shapes import ConvexSolid, clip_edges, slice_finger
from simyard.sims.arm.importer.inertia import (
    MassProperties,
    combine_masses,
    scale_bodies,
    stack_bodies,
)
from simyard.sims.arm.importer.shapes import (
    MissingMeshError,
    compute_hull_points,
    load_triangles,
    serialize_visual,
    transform_points,
)
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError

_SEARCH_SAMPLE_COUNT = 33
_TABLE_ROW_COUNT = 9
_MAX_PAD_ROTATION = np.radians(45)  # Beyond this a jaw pushes an object out instead of holding it.
_CONTACT_FRACTION = 0.12  # The length at the fingertips that grips, of the gripper's size
_MAX_CONTACT_METERS = 0.02
_PAD_LENGTH_FACTOR = 2  # A pad is within this many contact lengths of the tip.
_MIN_STROKE_METERS = 0.002
# Limits above these are placeholders, or a motor's before its transmission.
_MAX_FORCE = 100.0  # N
_MAX_SPEED = 5.0  # Strokes per second
_DEFAULT_FORCE = 20.0
_DEFAULT_SPEED = 2.0


class GripperAnalysis:
    """Shapes are in the frame of their body's first link. Measurements are in the gripper's."""

    def __init__(self, assembly: ArmAssembly) -> None:
        self._assembly = assembly
        self._mechanism = FingerMechanism(assembly.tree, assembly.joints[-1], assembly.link_poses)
        self._sides = dict(self._mechanism.fingers)
        self._notes: list[str] = []
        self._pieces = self._load_pieces()
        if not all(self._pieces[body_index] for body_index in self._sides):
            raise InputError("its fingers have no collision shapes")
        self._solids = [list(map(ConvexSolid, pieces)) for pieces in self._pieces]
        self._edges = [
            np.vstack([np.empty((0, 2, 3)), *(solid.edges for solid in solids)])
            for solids in self._solids
        ]
        poses = self._compute_body_poses(0)
        size = max(transform_points(poses[k], self._edges[k])[..., 2].max() for k in self._sides)
        self._contact_length = min(_CONTACT_FRACTION * abs(size), _MAX_CONTACT_METERS)
        self._closed_stroke, self._open_stroke = self._find_usable_strokes()

    def build_gripper(self, arm_bodies: Bodies) -> Gripper:
        """`arm_bodies` are the arm's, after any scaling of estimated masses."""
        mechanism = self._mechanism
        poses = mechanism.compute_link_poses(self._closed_stroke)
        closed_positions = mechanism.get_joint_positions(self._closed_stroke)
        joints = FingerJoints(
            parents=np.array(mechanism.parents),
            axes=np.array([poses[x.child][:3, :3] @ x.axis for x in mechanism.joints]),
            pivots=np.array([poses[x.child][:3, 3] for x in mechanism.joints]),
            is_prismatic=np.array([x.kind == "prismatic" for x in mechanism.joints]),
            travels=mechanism.get_joint_positions(self._open_stroke) - closed_positions,
            closed_positions=closed_positions,
        )
        body_pieces = [
            [piece.apply_transform(poses[links[0].name]) for piece in pieces]
            for links, pieces in zip(mechanism.body_links, self._pieces, strict=True)
        ]
        estimator = self._assembly.make_inertia_estimator()
        palm, *fingers = (
            estimator.compute_body(links, poses, pieces, poses[links[0].name][:3, 3])
            for links, pieces in zip(mechanism.body_links, body_pieces, strict=True)
        )
        row = self._assembly.chain.tool_frame - 1
        is_estimated = self._assembly.is_mass_estimated[row]
        scale = arm_bodies.masses[row] / self._assembly.bodies.masses[row] if is_estimated else 1.0

        def scale_rows(rows: list[MassProperties]) -> Bodies:
            return scale_bodies(stack_bodies(rows), np.full(len(rows), scale))

        def replace_palm(properties: MassProperties) -> Bodies:
            columns = zip(arm_bodies, scale_rows([properties]), strict=True)
            return Bodies(*(np.concatenate([x[:row], new, x[row + 1 :]]) for x, new in columns))

        grasps = self._tabulate_grasps()
        force = self._compute_force(joints.travels, float(np.ptp(grasps.widths)))
        speed = self._compute_speed(joints.travels)
        return Gripper(
            joint_names=[joint.name for joint in mechanism.joints],
            joints=joints,
            finger_bodies=scale_rows(fingers),
            arm_bodies=replace_palm(palm),
            lumped_bodies=replace_palm(combine_masses([palm, *fingers])),
            pieces=self._label_pads(body_pieces),
            visuals=[
                serialize_visual(body_index, visual, poses[link.name])
                for body_index, links in enumerate(mechanism.body_links)
                for link in links
                for visual in link.visuals
            ],
            grasps=grasps,
            max_force=force,
            max_speed=speed,
            notes=[*self._describe_gripper(joints, grasps, force, speed), *self._notes],
        )

    def _compute_body_poses(self, stroke: float) -> list[Array]:
        poses = self._mechanism.compute_link_poses(stroke)
        to_gripper = np.linalg.inv(self._mechanism.frame)
        return [to_gripper @ poses[links[0].name] for links in self._mechanism.body_links]

    def _load_pieces(self) -> list[list[ConvexPiece]]:
        mechanism = self._mechanism
        link_poses = mechanism.compute_link_poses(0)
        to_gripper = np.linalg.inv(mechanism.frame)
        body_pieces: list[list[ConvexPiece]] = [[] for _ in mechanism.body_links]
        is_palm_missing = False
        for body_index, pieces in enumerate(body_pieces):
            links = mechanism.body_links[body_index]
            for link, geometry in ((x, shape) for x in links for shape in x.shapes):
                pose = to_gripper @ link_poses[link.name] @ geometry.pose
                if geometry.kind != "mesh":
                    if max(geometry.size) > 0:
                        piece = make_primitive(geometry.kind, geometry.size)
                        pieces.append(piece.apply_transform(pose))
                    continue
                try:
                    triangles = transform_points(pose, load_triangles(link, geometry))
                except MissingMeshError:
                    if body_index in self._sides:
                        raise
                    is_palm_missing |= body_index == 0
                    continue
                if body_index in self._sides:
                    pieces += slice_finger(triangles, self._sides[body_index])
                else:
                    pieces.append(ConvexPiece(compute_hull_points(triangles)))
        if is_palm_missing:
            # The arm's fallback capsule ends at the tool point, which is between the fingers.
            fingers = np.vstack([piece.points for pieces in body_pieces[1:] for piece in pieces])
            corners = make_primitive("box", tuple(np.ptp(fingers, axis=0))).points
            corners[:, :2] += (fingers.min(axis=0) + fingers.max(axis=0))[:2] / 2
            corners[:, 2] = np.where(corners[:, 2] > 0, fingers[:, 2].min(), 0)
            body_pieces[0].append(ConvexPiece(corners))
            self._notes.append("A box replaces the palm's missing meshes.")
        return [
            [piece.apply_transform(np.linalg.inv(pose)) for piece in pieces]
            for pose, pieces in zip(self._compute_body_poses(0), body_pieces, strict=True)
        ]

    def _measure_gap(self, poses: list[Array]) -> tuple[float, Array]:
        """Return the signed distance between the fingertips, and the point midway between them."""
        side_edges = {
            side: np.vstack(
                [
                    transform_points(poses[k], self._edges[k])
                    for k, x in self._sides.items()
                    if x == side
                ]
            )
            for side in (-1, 1)
        }
        tip = min(edges[..., 2].max() for edges in side_edges.values())
        lower, upper = (clip_edges(x, tip - self._contact_length, tip) for x in side_edges.values())
        if not (len(lower) and len(upper)):
            return -np.inf, np.zeros(3)
        low = np.array([max(lower[:, 0].min(), upper[:, 0].min()), lower[:, 1].max(), tip])
        high = np.array([min(lower[:, 0].max(), upper[:, 0].max()), upper[:, 1].min(), tip])
        low[2] -= self._contact_length
        return float(high[1] - low[1]), (low + high) / 2

    def _find_usable_strokes(self) -> tuple[float, float]:
        """Return where the pads meet, and how far they open while they still face each other."""
        strokes = np.linspace(0, 1, _SEARCH_SAMPLE_COUNT)
        poses = list(map(self._compute_body_poses, strokes))
        widths = np.array([self._measure_gap(body_poses)[0] for body_poses in poses])
        first = int(np.argmax(widths > 0))
        closed_stroke = strokes[first]
        if first and np.isfinite(widths[first - 1]):
            closed_stroke = np.interp(
                0, widths[first - 1 : first + 1], strokes[first - 1 : first + 1]
            )
        closed_poses = self._compute_body_poses(float(closed_stroke))

        def is_facing(index: int) -> bool:
            traces = [
                np.vdot(poses[index][k][:3, :3], closed_poses[k][:3, :3]) for k in self._sides
            ]
            return bool((min(traces) - 1) / 2 >= np.cos(_MAX_PAD_ROTATION))

        last = first
        while last + 1 < len(strokes) and widths[last + 1] > widths[last] and is_facing(last + 1):
            last += 1
        if widths[last] <= 0 or widths[last] - widths[first] < _MIN_STROKE_METERS:
            raise InputError(
                f"its fingertips open by less than {1000 * _MIN_STROKE_METERS:g} mm, over the "
                f"range of joint {self._mechanism.joints[0].name!r}"
            )
        return float(closed_stroke), float(strokes[last])

    def _tabulate_grasps(self) -> GraspTable:
        frame = self._mechanism.frame
        rows = []
        for opening in np.linspace(0, 1, _TABLE_ROW_COUNT):
            stroke = self._closed_stroke + opening * (self._open_stroke - self._closed_stroke)
            poses = self._compute_body_poses(stroke)
            width, center = self._measure_gap(poses)
            tip = max(transform_points(poses[k], self._edges[k])[..., 2].max() for k in self._sides)
            # A linkage's knuckles converge, so they are nearest above an object's edges.
            origins = center + np.outer([-0.47, 0, 0.47], [0, width, 0])
            distances = [
                solid.cast_rays(transform_points(inverse, origins), -inverse[:3, 2])
                for inverse, solids in zip(np.linalg.inv(poses), self._solids, strict=True)
                for solid in solids
            ]
            pose = np.column_stack([frame[:3, :3], transform_points(frame, center)])
            rows.append((opening, max(width, 0), pose, tip - center[2], min(center[2], *distances)))
        return GraspTable(*map(np.array, zip(*rows, strict=True)))

    def _label_pads(self, body_pieces: list[list[ConvexPiece]]) -> list[GripperPiece]:
        frame = self._mechanism.frame
        center = self._measure_gap(self._compute_body_poses(self._closed_stroke))[1]
        min_height = center[2] - (_PAD_LENGTH_FACTOR - 0.5) * self._contact_length
        pieces = []
        for body_index, body in enumerate(body_pieces):
            for points, padding in body:
                height = ((points - frame[:3, 3]) @ frame[:3, 2]).max() + padding
                side = self._sides.get(body_index, 0) if height > min_height else 0
                pieces.append(GripperPiece(points, float(padding), body_index, side))
        return pieces

    def _compute_force(self, travels: Array, stroke_width: float) -> float:
        """Return the pads' force, from the work that the actuators do over the stroke."""
        mechanism = self._mechanism
        works = [
            joint.max_effort * abs(x) for joint, x in zip(mechanism.joints, travels, strict=True)
        ]
        # A URDF repeats the actuator's effort on each passive joint of a linkage.
        moving_side_count = len({side for index, side in self._sides.items() if index})
        force = min(sum(works), moving_side_count * max(works)) / stroke_width
        return self._complete_limit("force", force, _DEFAULT_FORCE, _MAX_FORCE)

    def _compute_speed(self, travels: Array) -> float:
        speeds = [
            joint.max_speed / abs(travel)
            for joint, travel in zip(self._mechanism.joints, travels, strict=True)
            if joint.max_speed and travel and not joint.mimicked_joint
        ]
        return self._complete_limit("speed", min(speeds, default=0), _DEFAULT_SPEED, _MAX_SPEED)

    def _complete_limit(self, quantity: str, value: float, default: float, maximum: float) -> float:
        if not value:
            self._notes.append(f"The gripper's {quantity} is assumed, since the file gives none.")
        elif value > 1.05 * maximum:
            self._notes.append(
                f"The gripper's {quantity} is capped: the file's is {value / maximum:.2g} times it."
            )
        return float(min(value or default, maximum))

    def _describe_gripper(
        self, joints: FingerJoints, grasps: GraspTable, force: float, speed: float
    ) -> list[str]:
        mechanism = self._mechanism
        # A body's first link may be only the frame of its joint.
        wrist, *names = (max(x, key=lambda link: link.mass > 0).name for x in mechanism.body_links)
        fingers = [
            names[index - 1] if index else f"a fixed jaw on {wrist}" for index in self._sides
        ]
        couplings = [
            f"{joint.name} {_format_number(start)} to {_format_number(start + travel)}"
            for joint, start, travel in zip(
                mechanism.joints, joints.closed_positions, joints.travels, strict=True
            )
        ]
        pose = np.linalg.inv(self._assembly.link_poses[wrist])[:3] @ np.vstack(
            [grasps.poses[_TABLE_ROW_COUNT // 2], [0, 0, 0, 1]]
        )
        _, closing, approach, center = (", ".join(map(_format_number, x)) for x in pose.T)
        return [
            f"Fingers: {', '.join(fingers)}.",
            f"Coupling, from closed to open: {', '.join(couplings)}.",
            f"Opening: {1000 * grasps.widths[0]:.0f} to {1000 * grasps.widths[-1]:.0f} mm, in "
            f"{1 / speed:.2g} s. Grip force: {force:.3g} N.",
            f"Grasp frame in {wrist}, half open: center ({center}) m, approach axis ({approach}), "
            f"closing axis ({closing}).",
        ]


def _format_number(value: float) -> str:
    return f"{round(value, 3) + 0:g}"
