"""The parsed robot model. Geometry is in world coordinates at the zero pose.

A joint's position is called its angle, although it is in meters for a prismatic joint.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from simyard.sims.arm.bodies import Bodies
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.common.redaction import redact_secrets
from simyard.sims.common.storage import SerializedFile, load_arrays, wrap_format_errors

if TYPE_CHECKING:
    # Never a top-level import, with which each change to it would invalidate the cached kernels.
    from simyard.sims.arm.gripper import Gripper

GRAVITY = 9.81
FLOOR = -1


class KinematicChain(NamedTuple):
    """The kinematic tree. `low` and `high` are per actuated joint, other arrays per moving body."""

    axes: Array
    pivots: Array
    is_prismatic: Array
    dof_indices: Array
    """The actuated joint that moves each body. A mimic joint has that of the joint it mimics."""
    gear_ratios: Array
    tool_pose: Array
    """The end effector's pose, [3, 4]."""
    low: Array
    high: Array
    parents: Array
    """Each body's parent frame: 0 is the base's, and k + 1 is body k's."""
    tool_frame: int
    """The bodies before this index lead to the tool. The rest are on off-chain mimic joints.

    All are in depth-first preorder.
    """


class JointDrives(NamedTuple):
    """The limits and passive coefficients of each actuated joint, in SI units."""

    max_effort: Array
    max_speed: Array
    damping: Array
    friction: Array
    armature: Array
    """The rotor's reflected inertia, which adds to the diagonal of the mass matrix."""


class CollisionShapes(NamedTuple):
    """Convex pieces. Each is the hull of its points, inflated by its padding."""

    points: Array
    point_offsets: Array
    """Piece k has `points[point_offsets[k]:point_offsets[k + 1]]`."""
    paddings: Array
    body_indices: Array
    """The body of each piece, where 0 is the base."""
    capsule_endpoints: Array
    capsule_radii: Array
    """The bounding capsule of each piece."""
    pairs: Array
    """The pairs of pieces that are checked for collision. The second index may be FLOOR."""
    floor_height: Array
    """[1], in meters. It is minus infinity if there is no floor."""


class Tuning(NamedTuple):
    """The scales of each actuated joint, from which command ranges and gains are derived."""

    cruise: Array
    """The joint speed at a command of 1."""
    acceleration: Array
    torque: Array
    """The effort at a command of 1."""
    inertia: Array
    """The median diagonal of the mass matrix: the inertia with the other joints locked."""


class Workspace(NamedTuple):
    reach: Array
    """The end effector's maximum reach, in meters."""
    home_position: Array
    low: Array
    high: Array
    """The joint ranges, limited to one revolution around the home position."""
    goal_low: Array
    goal_high: Array
    has_goal_box: Array
    """Whether goals fill the box. If not, the tool moves on a surface: goals come from poses."""
    safety_margins: Array
    """The safety margin in meters for each pair of shapes, and then for obstacles."""


@dataclass(frozen=True)
class Robot:
    """A fixed-base serial manipulator."""

    name: str
    digest: str
    source: dict[str, Any]
    """The `tool` and `xacro_args` settings with which the file was parsed."""
    joints: list[str]
    tool: str
    notes: list[str]
    missing_shapes: list[str]
    """The reason for each shape that is replaced by a capsule."""
    visuals: list[dict[str, Any]]
    chain: KinematicChain
    bodies: Bodies
    drives: JointDrives
    shapes: CollisionShapes
    tuning: Tuning
    workspace: Workspace
    urdf_digest: str
    """`digest` without the meshes, as format-1 runs recorded it."""
    gripper: Gripper | None
    gripper_error: str
    """Why `gripper` is None, as a clause. It is empty if there is a gripper."""
    gripper_file: str | None
    """The `gripper` setting with which the file was parsed."""

    @property
    def reach(self) -> float:
        return float(self.workspace.reach)

    def has_source(self, tool: str | None, xacro_args: Mapping[str, Any]) -> bool:
        """Return whether the file was read with these settings. Secrets are not stored."""
        source = {"tool": tool, "xacro_args": dict(xacro_args)}
        return bool(redact_secrets(self.source) == redact_secrets(source))

    def serialize(self) -> SerializedFile:
        """Return the contents of `robot.safetensors`. The keys are part of the stored format."""
        arrays = {
            "chain/axes": self.chain.axes,
            "chain/pivots": self.chain.pivots,
            "chain/slides": self.chain.is_prismatic,
            "chain/drivers": self.chain.dof_indices,
            "chain/ratios": self.chain.gear_ratios,
            "chain/tool": self.chain.tool_pose,
            "chain/low": self.chain.low,
            "chain/high": self.chain.high,
            "chain/parents": self.chain.parents,
            "chain/tool_frame": np.asarray(self.chain.tool_frame),
            "bodies/masses": self.bodies.masses,
            "bodies/centres": self.bodies.centers_of_mass,
            "bodies/inertias": self.bodies.inertias,
            "bodies/moments": self.bodies.principal_moments,
            "bodies/turns": self.bodies.principal_quaternions,
            "drives/effort": self.drives.max_effort,
            "drives/speed": self.drives.max_speed,
            "drives/damping": self.drives.damping,
            "drives/friction": self.drives.friction,
            "drives/armature": self.drives.armature,
            "shapes/points": self.shapes.points,
            "shapes/starts": self.shapes.point_offsets,
            "shapes/paddings": self.shapes.paddings,
            "shapes/owners": self.shapes.body_indices,
            "shapes/ends": self.shapes.capsule_endpoints,
            "shapes/radii": self.shapes.capsule_radii,
            "shapes/pairs": self.shapes.pairs,
            "shapes/floor": self.shapes.floor_height,
            "tuning/cruise": self.tuning.cruise,
            "tuning/acceleration": self.tuning.acceleration,
            "tuning/torque": self.tuning.torque,
            "tuning/inertia": self.tuning.inertia,
            "workspace/size": self.workspace.reach,
            "workspace/ready": self.workspace.home_position,
            "workspace/low": self.workspace.low,
            "workspace/high": self.workspace.high,
            "workspace/goal_low": self.workspace.goal_low,
            "workspace/goal_high": self.workspace.goal_high,
            "workspace/boxed": self.workspace.has_goal_box,
            "workspace/warning": self.workspace.safety_margins,
        }
        gripper = self.gripper.serialize() if self.gripper else None
        header = {
            "name": self.name,
            "digest": self.digest,
            "source": self.source,
            "joints": self.joints,
            "tool": self.tool,
            "notes": self.notes,
            "missing": self.missing_shapes,
            "visuals": self.visuals,
            "urdf_digest": self.urdf_digest,
            "gripper": gripper.header if gripper else None,
            "gripper_error": self.gripper_error,
            "gripper_file": self.gripper_file,
        }
        return SerializedFile(arrays | (gripper.arrays if gripper else {}), header)

    @classmethod
    def load(cls, path: Path) -> Robot:
        from simyard.sims.arm.gripper import Gripper

        arrays, header = load_arrays(path)
        if "joints" not in header:
            raise InputError(f"{path} is not a robot.")

        def read_group(group: str, keys: str) -> list[Array]:
            """Return the arrays of `group`. `keys` are in the order of its tuple's fields."""
            return [arrays[f"{group}/{key}"] for key in keys.split()]

        with wrap_format_errors(path):
            chain = read_group("chain", "axes pivots slides drivers ratios tool low high parents")
            return cls(
                name=header["name"],
                digest=header["digest"],
                source=header["source"],
                joints=header["joints"],
                tool=header["tool"],
                notes=header["notes"],
                missing_shapes=header["missing"],
                visuals=header["visuals"],
                chain=KinematicChain._make([*chain, int(arrays["chain/tool_frame"])]),
                bodies=Bodies(*read_group("bodies", "masses centres inertias moments turns")),
                drives=JointDrives(*read_group("drives", "effort speed damping friction armature")),
                shapes=CollisionShapes(
                    *read_group("shapes", "points starts paddings owners ends radii pairs floor")
                ),
                tuning=Tuning(*read_group("tuning", "cruise acceleration torque inertia")),
                workspace=Workspace(
                    *read_group("workspace", "size ready low high goal_low goal_high boxed warning")
                ),
                urdf_digest=header["urdf_digest"],
                gripper=header["gripper"] and Gripper.deserialize(arrays, header["gripper"]),
                gripper_error=header["gripper_error"],
                gripper_file=header["gripper_file"],
            )
