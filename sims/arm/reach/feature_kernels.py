"""The compiled computation of `ReachFeatures`, in one call for a batch."""

import math

import numpy as np

from simyard.sims.arm.geometry.collision import compute_distances_kernel
from simyard.sims.arm.kinematics import (
    compute_pose_errors,
    compute_tool_kinematics,
    solve_damped_least_squares,
)
from simyard.sims.arm.robot import FLOOR, CollisionShapes, KinematicChain
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached
from simyard.sims.jit.vec3 import ZERO, add_scaled, dot, get_row

MAX_CLEARANCE = 4.0  # Observed clearances are clipped to this many safety margins.
COARSE_SATURATION = 6.0  # The ratio of the saturation distances of the fields `pull` and `fine`

# The first column of each feature. Three blocks of one column per joint follow JOINT_STEPS.
POSITION = 0
VELOCITY = 3
POSE_ERROR = 6
CLEARANCES = 12
MIN_CLEARANCE = 15
FREE_DISTANCE = 16
DISTANCE = 17
ANGLE = 18
SPEED = 19
JOINT_STEPS = 20


@jit_cached
def compute_feature_rows(
    chain: KinematicChain,
    shapes: CollisionShapes,
    safety_margins: Array,
    joint_parameters: Array,
    reach: float,
    orientation_weight: float,
    angles: Array,
    speeds: Array,
    goals: Array,
    spheres: Array,
) -> Array:
    """Return one row of features for each arm.

    The rows of `joint_parameters` are the home position, the joint scales, and the displacement of
    a full command.
    """
    arm_count, joint_count = angles.shape
    pair_count = len(shapes.pairs)
    poses, jacobians = compute_tool_kinematics(chain, angles)
    errors = compute_pose_errors(goals, poses)
    max_distances = safety_margins.copy()
    for pair in range(pair_count + 1):
        max_distances[pair] *= MAX_CLEARANCE
    distances = compute_distances_kernel(chain, shapes, angles, max_distances, spheres)
    joint_steps = _compute_joint_steps(
        chain, jacobians, errors, angles, joint_parameters, reach, orientation_weight
    )
    rows = np.empty((arm_count, JOINT_STEPS + 3 * joint_count))
    for i in range(arm_count):
        velocity = ZERO
        largest_command = 0.0
        for j in range(joint_count):
            column = jacobians[i, 0, j], jacobians[i, 1, j], jacobians[i, 2, j]
            velocity = add_scaled(velocity, column, speeds[i, j])
            largest_command = max(largest_command, abs(joint_steps[i, j] / joint_parameters[2, j]))
        # Both saturations are smooth, and keep the command's direction.
        fine_divisor = math.sqrt(1 + largest_command**2)
        coarse_divisor = math.sqrt(COARSE_SATURATION**2 + largest_command**2)
        for j in range(joint_count):
            command = joint_steps[i, j] / joint_parameters[2, j]
            rows[i, JOINT_STEPS + j] = joint_steps[i, j]
            rows[i, JOINT_STEPS + joint_count + j] = command / fine_divisor
            rows[i, JOINT_STEPS + 2 * joint_count + j] = command / coarse_divisor
        for r in range(3):
            rows[i, POSITION + r] = poses[i, r, 3]
            rows[i, VELOCITY + r] = velocity[r]
            rows[i, POSE_ERROR + r] = errors[i, r]
            rows[i, POSE_ERROR + 3 + r] = errors[i, 3 + r]
            rows[i, CLEARANCES + r] = MAX_CLEARANCE
        min_clearance = MAX_CLEARANCE
        free_distance = math.inf
        for pair in range(pair_count + 1):
            kind = 2 if pair == pair_count else int(shapes.pairs[pair, 1] != FLOOR)
            clearance = distances[i, pair] / safety_margins[pair]
            rows[i, CLEARANCES + kind] = min(rows[i, CLEARANCES + kind], clearance)
            min_clearance = min(min_clearance, clearance)
            free_distance = min(free_distance, distances[i, pair])
        translation = get_row(errors, i)
        rotation = errors[i, 3], errors[i, 4], errors[i, 5]
        rows[i, MIN_CLEARANCE] = min_clearance
        rows[i, FREE_DISTANCE] = free_distance
        rows[i, DISTANCE] = math.sqrt(dot(translation, translation))
        rows[i, ANGLE] = math.sqrt(dot(rotation, rotation))
        rows[i, SPEED] = math.sqrt(dot(velocity, velocity))
    return rows


@jit_cached
def _compute_joint_steps(
    chain: KinematicChain,
    jacobians: Array,
    error: Array,
    angles: Array,
    joint_parameters: Array,
    reach: float,
    orientation_weight: float,
) -> Array:
    """Return the joint displacements that move the tool straight to the goal, to first order."""
    home_position = joint_parameters[0]
    joint_scales = joint_parameters[1]
    arm_count, joint_count = angles.shape
    scales = np.empty((arm_count, joint_count))
    posture_steps = np.empty((arm_count, joint_count))
    residual = np.empty((arm_count, 6))
    for i in range(arm_count):
        # Far from the goal, bias towards the home position, or a flipped elbow would stay flipped.
        posture_weight = math.tanh(dot(get_row(error, i), get_row(error, i)) / (0.3 * reach) ** 2)
        for j in range(joint_count):
            scales[i, j] = joint_scales[j]
            posture_steps[i, j] = posture_weight * (home_position[j] - angles[i, j])
        for r in range(6):
            residual[i, r] = error[i, r]
            for j in range(joint_count):
                residual[i, r] -= jacobians[i, r, j] * posture_steps[i, j]
    joint_steps = solve_damped_least_squares(
        jacobians, error, orientation_weight, scales, 0.1 * reach
    )
    # Solve again, down-weighting the joints that the first solution moves towards a near limit.
    for i in range(arm_count):
        for j in range(joint_count):
            limit = chain.high[j] if joint_steps[i, j] > 0 else chain.low[j]
            distance_to_limit = (limit - angles[i, j]) * (1 if joint_steps[i, j] > 0 else -1)
            scales[i, j] *= math.sqrt(min(max(distance_to_limit / joint_scales[j] / 0.4, 0.0), 1.0))
    joint_steps = solve_damped_least_squares(
        jacobians, residual, orientation_weight, scales, 0.1 * reach
    )
    for i in range(arm_count):
        for j in range(joint_count):
            joint_steps[i, j] += posture_steps[i, j]
    return joint_steps
