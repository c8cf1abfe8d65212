"""A `Robot` and its gripper as the links and servos of a scene."""

from itertools import product

import numpy as np

from simyard.sims.arm.bodies import Bodies
from simyard.sims.arm.geometry.meshes import ConvexPiece
from simyard.sims.arm.gripper import Gripper
from simyard.sims.arm.robot import Robot
from simyard.sims.common.arrays import Array
from simyard.sims.scene.shapes import find_primitive, get_hull_vertices, simplify_pieces
from simyard.sims.scene.spec import Inertial, Joint, Link, Servo

SERVO_LAG_PERIODS = 2
"""A servo's damping over its stiffness, which is its time constant, in command periods."""
_VELOCITY_BANDWIDTH = 70  # 1/s
# A rotor inertia that bounds the acceleration to this keeps a saturated servo from chattering.
_MAX_ACCELERATION = 150  # rad/s^2
_DIRECTION_COUNT = 26  # A hull has about this many vertices.
_TIP_FRACTION = 0.4  # Of a finger's length
_RECESS_FRACTION = 0.1  # Of a finger's thickness


def make_links(robot: Robot) -> list[Link]:
    """Return the base, the arm's bodies and then the fingers. An arm link is one convex hull."""
    chain = robot.chain
    shapes = robot.shapes
    gripper = robot.gripper
    bodies = gripper.arm_bodies if gripper else robot.bodies

    def get_pieces(body: int) -> list[ConvexPiece]:
        if gripper and body == chain.tool_frame:
            return _get_gripper_pieces(gripper, 0)
        pieces = [
            ConvexPiece(shapes.points[slice(*shapes.point_offsets[k : k + 2])], shapes.paddings[k])
            for k in np.flatnonzero(shapes.body_indices == body)
        ]
        if body == chain.tool_frame or not pieces:
            return [simplify_pieces([piece], _DIRECTION_COUNT) for piece in pieces]
        return [simplify_pieces(pieces, _DIRECTION_COUNT)]

    links = [Link("base", Inertial(1.0, np.zeros(3), np.eye(3)), get_pieces(0))]
    for k, parent in enumerate(chain.parents.tolist()):
        joint = Joint(
            parent=parent,
            axis=chain.axes[k],
            pivot=chain.pivots[k],
            is_prismatic=bool(chain.is_prismatic[k]),
            servo_index=int(chain.dof_indices[k]),
            ratio=float(chain.gear_ratios[k]),
        )
        links.append(Link(f"arm{k}", _get_inertial(bodies, k), get_pieces(k + 1), joint))
    if not gripper:
        return links
    fingers = gripper.joints
    for k, name in enumerate(gripper.joint_names):
        joint = Joint(
            parent=get_gripper_link(robot, fingers.parents[k]),
            axis=fingers.axes[k],
            pivot=fingers.pivots[k],
            is_prismatic=bool(fingers.is_prismatic[k]),
            servo_index=len(robot.joints),
            ratio=float(fingers.travels[k]),
        )
        pieces = _get_gripper_pieces(gripper, k + 1)
        links.append(Link(name, _get_inertial(gripper.finger_bodies, k), pieces, joint))
    return links


def get_gripper_link(robot: Robot, gripper_body: int) -> int:
    """Return the index in `make_links` of the palm (0) or of a finger body."""
    return int(len(robot.chain.axes) + gripper_body if gripper_body else robot.chain.tool_frame)


def make_arm_servos(robot: Robot, period: float) -> list[Servo]:
    """Return position servos whose gains follow from each joint's inertia."""
    drives = robot.drives
    armatures = np.maximum(drives.armature, drives.max_effort / _MAX_ACCELERATION)
    dampings = _VELOCITY_BANDWIDTH * (robot.tuning.inertia + armatures)
    return [
        Servo(
            name=name,
            low=float(robot.chain.low[k]),
            high=float(robot.chain.high[k]),
            stiffness=float(dampings[k] / (SERVO_LAG_PERIODS * period)),
            damping=float(dampings[k]),
            max_effort=float(drives.max_effort[k]),
            armature=float(armatures[k]),
        )
        for k, name in enumerate(robot.joints)
    ]


def make_gripper_servo(gripper: Gripper, force: float, speed: float, period: float) -> Servo:
    """Return a servo on the opening that stalls at `force` on each pad, and runs at `speed`."""
    effort = gripper.max_effort * force / gripper.max_force
    damping = effort / speed
    return Servo(
        name="gripper",
        low=0.0,
        high=1.0,
        stiffness=damping / (SERVO_LAG_PERIODS * period),
        damping=damping,
        max_effort=effort,
        armature=damping / _VELOCITY_BANDWIDTH,
    )


def _get_gripper_pieces(gripper: Gripper, body: int) -> list[ConvexPiece]:
    pieces = []
    for points, padding, body_index, side in gripper.pieces:
        piece = ConvexPiece(points, padding)
        if body_index != body:
            continue
        if side and not find_primitive(piece):
            axes = gripper.grasps.poses[0, :, :3] * (1, side, 1)
            pieces += _fit_pad_boxes(get_hull_vertices(piece), axes)
        else:
            pieces.append(simplify_pieces([piece], _DIRECTION_COUNT))
    return pieces


def _fit_pad_boxes(points: Array, axes: Array) -> list[ConvexPiece]:
    """Return a box around a finger's tip, and a slightly recessed one around the rest of it.

    A hull's inner face is rarely flat, so an object would rock on it. The columns of `axes` point
    across the finger, out of the gap and towards the tip.
    """
    points = points @ axes
    depths = points[:, 2]
    split = depths.max() - _TIP_FRACTION * np.ptp(depths)
    # The hull's section at `split` is spanned by where the segments between its points cross it.
    base = points[depths < split, None]
    tip = points[depths >= split]
    section = base + (tip - base) * ((split - base[..., 2]) / (tip[:, 2] - base[..., 2]))[..., None]
    boxes = []
    for part, recess in ((tip, 0.0), (base[:, 0], _RECESS_FRACTION * np.ptp(points[:, 1]))):
        part_points = np.vstack([part, section.reshape(-1, 3)])
        low = part_points.min(axis=0)
        high = part_points.max(axis=0)
        low[1] = min(low[1] + recess, (low[1] + high[1]) / 2)
        boxes.append(ConvexPiece(np.array([*product(*zip(low, high, strict=True))]) @ axes.T))
    return boxes


def _get_inertial(bodies: Bodies, index: int) -> Inertial:
    mass = float(bodies.masses[index])
    return Inertial(mass, bodies.centers_of_mass[index], bodies.inertias[index])
