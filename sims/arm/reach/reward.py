"""The reaching task's shaped reward."""

import math

import numpy as np

from simyard.sims.arm.model import ReachModel
from simyard.sims.arm.reach.features import ReachFeatures
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_kernel

COLLISION_PENALTY = 5.0
_TERM_NAMES = "goal", "proximity", "motion", "posture"


class ShapedReward:
    def __init__(self, num_envs: int, model: ReachModel) -> None:
        robot = model.robot
        workspace = robot.workspace
        half_ranges = (workspace.high - workspace.low) / 2
        # The lower `still_speed` is relative to the reach, the more acceleration is penalized.
        acceleration_weight = float(min((robot.reach / model.still_speed / 35) ** 2, 4))
        self._constants = (
            np.stack([robot.tuning.cruise, workspace.home_position, half_ranges]),
            acceleration_weight,
            model.orientation_weight,
            robot.reach,
            model.tolerance,
            model.still_speed,
        )
        self._previous_speeds = np.zeros((num_envs, len(robot.joints)))

    def reset_state(self, indices: Array) -> None:
        self._previous_speeds[indices] = 0

    def compute_terms(self, features: ReachFeatures) -> dict[str, Array]:
        terms = np.empty((len(_TERM_NAMES), len(self._previous_speeds)))
        _compute_terms(
            *self._constants,
            *features.joints,
            # A column view's layout depends on the batch size, and each layout is compiled anew.
            np.array([features.distance, features.angle, features.speed, features.min_clearance]),
            self._previous_speeds,
            terms,
        )
        return {name: terms[index] for index, name in enumerate(_TERM_NAMES)}


@jit_kernel
def _compute_terms(
    joint_parameters: Array,
    acceleration_weight: float,
    orientation_weight: float,
    reach: float,
    tolerance: float,
    still_speed: float,
    angles: Array,
    speeds: Array,
    metrics: Array,
    previous_speeds: Array,
    terms: Array,
) -> None:
    """Fill `terms` [terms, n], and update `previous_speeds`, in fractions of the cruise speeds.

    The goal term is up to 1: linear and exponential in the error, plus a bonus for settling. The
    proximity penalty gives a signal before a collision. The motion cost suppresses chatter. The
    posture cost keeps redundant joints from drifting into their limits.
    """
    cruise = joint_parameters[0]
    home_position = joint_parameters[1]
    half_ranges = joint_parameters[2]
    arm_count, joint_count = angles.shape
    for i in range(arm_count):
        distance = metrics[0, i]
        angle = metrics[1, i]
        tool_speed = metrics[2, i]
        min_clearance = metrics[3, i]
        error = math.hypot(distance, orientation_weight * angle)
        settling_error = error / tolerance + tool_speed / (3 * still_speed)
        terms[0, i] = (
            0.45 * max(1 - error / reach / 1.6, 0.0)
            + 0.35 * math.exp(-error / reach / 0.1)
            + 0.2 / (1 + settling_error / 2)
        )
        terms[1, i] = -min(max(1 - min_clearance, 0.0), 1.0)
        motion_cost = posture_cost = 0.0
        for j in range(joint_count):
            speed = speeds[i, j] / cruise[j]
            motion_cost += speed * speed + acceleration_weight * abs(speed - previous_speeds[i, j])
            posture_cost += ((angles[i, j] - home_position[j]) / half_ranges[j]) ** 2
            previous_speeds[i, j] = speed
        terms[2, i] = -0.1 * motion_cost / joint_count
        terms[3, i] = -0.5 * posture_cost / joint_count
