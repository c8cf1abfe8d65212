"""The engine-independent description of a gripper with one degree of freedom.

That coordinate is the `opening`: 0 when closed and 1 when fully open. Geometry is in world
coordinates, with the arm at its zero pose and the gripper closed. Body 0 is the palm, which is the
arm's body `chain.tool_frame`, and body k + 1 is the finger body that joint k moves.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from simyard.sims.arm.bodies import Bodies
from simyard.sims.common.arrays import Array
from simyard.sims.common.storage import SerializedFile

_BODY_KEYS = ("masses", "centres", "inertias", "moments", "turns")


class FingerJoints(NamedTuple):
    """One row for each finger body, parents first."""

    parents: Array
    axes: Array
    pivots: Array
    is_prismatic: Array
    travels: Array
    """Each joint's displacement from the closed pose is `travels * opening`."""
    closed_positions: Array
    """Each joint's position when closed, in the file's own coordinates."""


class GripperPiece(NamedTuple):
    """The convex hull of `points` [n, 3], inflated by `padding` meters."""

    points: Array
    padding: float
    body_index: int
    side: int
    """For a pad, which grips the object: -1 or 1 along the closing axis. Otherwise 0."""


class GraspTable(NamedTuple):
    """The grasp of an object between the pads, sampled at increasing `openings` from 0 to 1."""

    openings: Array
    widths: Array
    """The distance between the pads, in meters. It increases strictly."""
    poses: Array
    """[n, 3, 4]. The origin is the object's center, y the closing axis and z the approach axis."""
    tip_depths: Array
    """How far the fingers extend beyond the origin along z, in meters."""
    palm_depths: Array
    """How far an object may extend from the origin along -z, in meters."""


@dataclass(frozen=True)
class Gripper:
    joint_names: list[str]
    joints: FingerJoints
    finger_bodies: Bodies
    arm_bodies: Bodies
    """Replaces `Robot.bodies` when the fingers are simulated: it has the palm and no fingers."""
    lumped_bodies: Bodies
    """`arm_bodies` with the fingers fixed to the palm, for the dynamics of the arm's controller."""
    pieces: list[GripperPiece]
    """These replace the pieces of the palm in `Robot.shapes`."""
    visuals: list[dict[str, Any]]
    """These replace the entries of the palm in `Robot.visuals`. `body` is a gripper body."""
    grasps: GraspTable
    max_force: float
    """The normal force of each pad, in N."""
    max_speed: float
    """The rate of change of `opening`, per second."""
    notes: list[str]

    @property
    def max_width(self) -> float:
        return float(self.grasps.widths[-1])

    @property
    def max_effort(self) -> float:
        """The generalized force on `opening` that gives `max_force`, by virtual work."""
        return self.max_force * float(np.ptp(self.grasps.widths))

    def get_opening(self, width: Array | float) -> Array:
        return np.asarray(np.interp(width, self.grasps.widths, self.grasps.openings))

    def get_grasp_pose(self, width: float) -> Array:
        """Return the grasp frame [3, 4] for an object that is `width` meters wide."""
        rows = self.grasps.poses.reshape(-1, 12).T
        pose = np.reshape([np.interp(width, self.grasps.widths, row) for row in rows], (3, 4))
        left, _, right = np.linalg.svd(pose[:, :3])
        return np.column_stack([left @ right, pose[:, 3]])

    def serialize(self) -> SerializedFile:
        """Return this gripper's part of `robot.safetensors`. The keys are the stored format's."""
        arrays = {
            "joints/parents": self.joints.parents,
            "joints/axes": self.joints.axes,
            "joints/pivots": self.joints.pivots,
            "joints/prismatic": self.joints.is_prismatic,
            "joints/travels": self.joints.travels,
            "joints/closed": self.joints.closed_positions,
            "grasps/openings": self.grasps.openings,
            "grasps/widths": self.grasps.widths,
            "grasps/poses": self.grasps.poses,
            "grasps/tip_depths": self.grasps.tip_depths,
            "grasps/palm_depths": self.grasps.palm_depths,
        }
        for group, bodies in (
            ("fingers", self.finger_bodies),
            ("arm", self.arm_bodies),
            ("lumped", self.lumped_bodies),
        ):
            arrays |= {f"{group}/{key}": x for key, x in zip(_BODY_KEYS, bodies, strict=True)}
        arrays |= {f"pieces/{index}": piece.points for index, piece in enumerate(self.pieces)}
        header = {
            "joints": self.joint_names,
            "pieces": [[piece.padding, piece.body_index, piece.side] for piece in self.pieces],
            "visuals": self.visuals,
            "force": self.max_force,
            "speed": self.max_speed,
            "notes": self.notes,
        }
        return SerializedFile({f"gripper/{key}": x for key, x in arrays.items()}, header)

    @classmethod
    def deserialize(cls, arrays: dict[str, Array], header: dict[str, Any]) -> Gripper:
        def read_group(group: str, *keys: str) -> list[Array]:
            return [arrays[f"gripper/{group}/{key}"] for key in keys]

        return cls(
            joint_names=header["joints"],
            joints=FingerJoints(
                *read_group("joints", "parents", "axes", "pivots", "prismatic", "travels", "closed")
            ),
            finger_bodies=Bodies(*read_group("fingers", *_BODY_KEYS)),
            arm_bodies=Bodies(*read_group("arm", *_BODY_KEYS)),
            lumped_bodies=Bodies(*read_group("lumped", *_BODY_KEYS)),
            pieces=[
                GripperPiece(arrays[f"gripper/pieces/{index}"], *fields)
                for index, fields in enumerate(header["pieces"])
            ],
            visuals=header["visuals"],
            grasps=GraspTable(
                *read_group("grasps", "openings", "widths", "poses", "tip_depths", "palm_depths")
            ),
            max_force=header["force"],
            max_speed=header["speed"],
            notes=header["notes"],
        )
