"""Features of an arm's joint state, for the reaching task's observation, reward and success."""

from typing import NamedTuple

import numpy as np

from simyard.sims.arm.model import ReachModel
from simyard.sims.arm.plant import JointState
from simyard.sims.arm.reach import feature_kernels as kernels
from simyard.sims.common.arrays import Array


class ReachFeatures(NamedTuple):
    """Task-space features of a batch of arms, from true or sensed joint states, in SI units."""

    joints: JointState
    tool_position: Array
    velocity: Array
    pose_error: Array
    """[n, 6]: the translation and the rotation vector from the tool to the goal."""
    clearances: Array
    """[n, 3]: to the floor, to the arm itself and to obstacles, in safety margins."""
    min_clearance: Array
    """The minimum of `clearances`. A value of 0 or less is a collision."""
    free_distance: Array
    """A lower bound on the distance to any collision."""
    distance: Array
    angle: Array
    speed: Array
    joint_steps: Array
    """The joint displacements that move the tool straight to the goal, ignoring obstacles."""
    fine_command: Array
    coarse_command: Array
    """`joint_steps` as commands, saturated at two distances: the fields `fine` and `pull`."""

    def is_at_goal(self, model: ReachModel) -> Array:
        is_near = np.maximum(self.distance, model.orientation_weight * self.angle) < model.tolerance
        return np.asarray(is_near & (self.speed < model.still_speed))


class FeatureExtractor:
    def __init__(self, model: ReachModel) -> None:
        robot = model.robot
        full_command = robot.tuning.cruise * model.period
        self._constants = (
            robot.chain,
            robot.shapes,
            robot.workspace.safety_margins,
            np.stack([robot.workspace.home_position, model.joint_scales, full_command]),
            robot.reach,
            model.orientation_weight,
        )
        joint_count = len(robot.joints)
        joint_starts = range(
            kernels.JOINT_STEPS, kernels.JOINT_STEPS + 3 * joint_count, joint_count
        )
        columns = (
            slice(kernels.POSITION, kernels.VELOCITY),
            slice(kernels.VELOCITY, kernels.POSE_ERROR),
            slice(kernels.POSE_ERROR, kernels.CLEARANCES),
            slice(kernels.CLEARANCES, kernels.MIN_CLEARANCE),
            *range(kernels.MIN_CLEARANCE, kernels.JOINT_STEPS),
            *(slice(start, start + joint_count) for start in joint_starts),
        )
        self._keys = [np.s_[:, column] for column in columns]

    def compute_features(self, joints: JointState, goals: Array, spheres: Array) -> ReachFeatures:
        rows = kernels.compute_feature_rows(*self._constants, *joints, goals, spheres)
        return ReachFeatures(joints, *map(rows.__getitem__, self._keys))
