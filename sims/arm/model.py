"""The arm's read-only model: the robot, and the parameters derived from it."""

from typing import Any

import numpy as np

from simyard.sims.arm.geometry.collision import compute_distances
from simyard.sims.arm.kinematics import (
    compute_joint_scales,
    compute_tool_kinematics,
    solve_inverse_kinematics,
)
from simyard.sims.arm.library import get_built_in_name, load_robot
from simyard.sims.arm.settings import ArmSettings, ReachSettings
from simyard.sims.arm.simulation.dynamics import compute_dynamics
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.world import Model

# Defaults for an arm of nominal size and speed
_EPISODE_SECONDS = 3.0
_CONTROL_PERIOD = 0.05  # s
_TOLERANCE = 0.02  # m
_STILL_SPEED = 0.05  # m/s
_NOMINAL_REACH = 0.7  # m


class ArmModel[SettingsT: ArmSettings = Any](Model[SettingsT]):
    """Batched kinematics and dynamics: `angles` is [n, joints], and a pose is a [3, 4] frame."""

    period = 0.01
    orientation_weight = 0.0
    """The weight of the tool's orientation error, in m/rad. It is 0 for position-only goals."""

    def __init__(self, settings: SettingsT) -> None:
        super().__init__(settings)
        self.robot = robot = load_robot(settings.robot, settings.tool, settings.xacro_args)
        if not get_built_in_name(settings.robot):
            self.files["robot"] = robot
        workspace = robot.workspace
        tuning = robot.tuning
        self.joint_scales = compute_joint_scales(robot.chain, robot.reach)
        travel = np.maximum(
            workspace.high - workspace.home_position, workspace.home_position - workspace.low
        )
        # Moving from a distant start to a distant goal should take at most 80% of an episode.
        travel = travel / 2 + (
            np.minimum(travel / 2, self.joint_scales) if workspace.has_goal_box else travel / 2
        )
        traversal_seconds = (
            travel / tuning.cruise + 2 * tuning.cruise / tuning.acceleration
        ).max() / 0.8
        self.time_scale = float(np.clip(round(2 * traversal_seconds / _EPISODE_SECONDS) / 2, 1, 5))
        """The factor by which this arm is slower than the nominal one."""

    def kinematics(self, angles: Array) -> tuple[Array, Array]:
        """Return tool poses [n, 3, 4] and Jacobians [n, 6, joints], linear rows before angular."""
        return compute_tool_kinematics(self.robot.chain, np.ascontiguousarray(angles, float))

    def inverse_kinematics(
        self, goals: Array, starts: Array, position_only: bool = False
    ) -> tuple[Array, Array]:
        """Return joint angles near `starts`, and whether each reaches its pose in `goals`."""
        orientation_weight = 0.0 if position_only else self.orientation_weight
        return solve_inverse_kinematics(
            self.robot.chain, goals, starts, self.robot.reach, orientation_weight
        )

    def dynamics(self, angles: Array, speeds: Array) -> tuple[Array, Array]:
        """Return M and bias in `M accelerations + bias = torques`, for the nominal masses."""
        state = (np.ascontiguousarray(array, float) for array in (angles, speeds))
        mass_matrices, bias = compute_dynamics(self.robot.chain, self.robot.bodies, *state)
        mass_matrices += np.diag(self.robot.drives.armature)
        return mass_matrices, bias

    def get_bounds_around_home(self, spread: float) -> tuple[Array, Array]:
        """Return (low, high) bounds that span the fraction `spread` of each joint's range."""
        workspace = self.robot.workspace
        low, high = (
            workspace.home_position + spread * (limit - workspace.home_position)
            for limit in (workspace.low, workspace.high)
        )
        return low, high

    def clearance(self, angles: Array, spheres: Array | None = None, within: float = 1.0) -> Array:
        """Return distances [n, pairs + 1] in safety margins. A value of 0 or less is a collision.

        The last column is for the nearest obstacle in `spheres`. Values are exact up to `within`.
        """
        robot = self.robot
        safety_margins = robot.workspace.safety_margins
        return (
            compute_distances(robot.chain, robot.shapes, angles, within * safety_margins, spheres)
            / safety_margins
        )

    def estimate_obstacle_distances(self, angles: Array, spheres: Array) -> Array:
        """Return a fast lower bound in m on the obstacle distance, from the bounding capsules."""
        shapes = self.robot.shapes._replace(pairs=self.robot.shapes.pairs[:0])
        return compute_distances(self.robot.chain, shapes, angles, -np.inf, spheres)[:, 0]

    def get_notes(self) -> list[str]:
        robot = self.robot
        return [
            f"Robot {robot.name}: {len(robot.joints)} joints from {robot.joints[0]} to "
            f"{robot.joints[-1]}, tool {robot.tool}, reach {robot.reach:.2f} m.",
            *robot.notes,
            f"Command scales: speeds {_format_values(robot.tuning.cruise)}, "
            f"torques {_format_values(robot.tuning.torque)}.",
            f"Gains are derived from the joint inertias, {_format_values(robot.tuning.inertia)}.",
        ]

    def get_plant_identity(self) -> tuple[str, str]:
        return self.robot.name, self.robot.digest

    def matches_plant(self, digest: str) -> bool:
        return digest in (self.robot.digest, self.robot.urdf_digest)


class ReachModel(ArmModel[ReachSettings]):
    def __init__(self, settings: ReachSettings) -> None:
        super().__init__(settings)
        robot = self.robot
        if settings.obstacles and robot.missing_shapes and not settings.stand_ins:
            raise InputError(
                f"Obstacles need the shapes of {robot.name}, but {robot.missing_shapes[0]}. Put "
                "the meshes' package beside the file, or accept capsules with "
                "task.stand_ins=true."
            )
        if settings.sparse and (settings.orientation or settings.history):
            raise InputError("task.sparse is incompatible with task.orientation and task.history.")
        size_scale = min(robot.reach / _NOMINAL_REACH, 1)
        default_seconds = _EPISODE_SECONDS * self.time_scale * (2 if settings.obstacles else 1)
        self.period = settings.control_period or _CONTROL_PERIOD * self.time_scale
        self.episode_seconds = settings.episode_seconds or default_seconds
        self.tolerance = settings.tolerance or round(_TOLERANCE * size_scale, 3)
        self.still_speed = settings.still_speed or round(_STILL_SPEED * size_scale, 3)
        self.orientation_weight = (
            self.tolerance / settings.angle_tolerance if settings.orientation else 0.0
        )

    def get_notes(self) -> list[str]:
        workspace = self.robot.workspace
        goals = (
            f"from {_format_values(workspace.goal_low)} to {_format_values(workspace.goal_high)} m"
        )
        return [
            *super().get_notes(),
            f"Starts: {self.settings.start_spread:.0%} of each range "
            f"about {_format_values(workspace.home_position)}.",
            f"Goals: {goals if workspace.has_goal_box else 'at the tool positions of such poses'}, "
            f"to be held within {100 * self.tolerance:g} cm after {self.episode_seconds:g} s, with "
            f"a command every {self.period:g} s.",
        ]


def _format_values(values: Array) -> str:
    return f"[{', '.join(f'{x:.3g}' if abs(x) < 100 else f'{x:.0f}' for x in values.round(5) + 0)}]"
