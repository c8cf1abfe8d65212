"""The projection of a step towards the goal onto the motions that avoid the obstacles."""

import math

import numpy as np

from simyard.sims.arm.geometry.gjk import compute_hull_distance, get_nearest_on_segment
from simyard.sims.arm.kinematics import compute_forward_kinematics, get_joint_twist
from simyard.sims.arm.robot import CollisionShapes, KinematicChain
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached
from simyard.sims.jit.vec3 import add_scaled, cross, dot, get_row, transform_point

# Fractions of the arm's reach
_INFLUENCE_DISTANCE = 0.12
_SAFE_DISTANCE = 0.025
_MAX_STEP = 0.4  # In joint scales
_APPROACH_GAIN = 2.0  # How far a step may approach an obstacle, per unit of distance
_SOLVER_SWEEPS = 8


@jit_cached
def compute_avoidance_steps(
    chain: KinematicChain,
    shapes: CollisionShapes,
    joint_scales: Array,
    reach: float,
    angles: Array,
    joint_steps: Array,
    spheres: Array,
) -> Array:
    """Return the joint steps nearest to `joint_steps` that approach no obstacle too fast.

    Each piece near a sphere adds a velocity damper (Faverjon and Tournassoud 1987), a linear
    inequality. Projected Gauss-Seidel solves for their multipliers.
    """
    arm_count, joint_count = angles.shape
    steps = np.empty((arm_count, joint_count))
    capacity = len(shapes.body_indices) * spheres.shape[1]
    distances = np.empty(capacity)
    gradients = np.empty((capacity, joint_count))
    multipliers = np.empty(capacity)
    frames = np.empty((len(chain.axes) + 1, 3, 4))
    for i in range(arm_count):
        length = _MAX_STEP
        for j in range(joint_count):
            length = max(length, abs(joint_steps[i, j] / joint_scales[j]))
        for j in range(joint_count):
            steps[i, j] = joint_steps[i, j] * _MAX_STEP / length
        compute_forward_kinematics(chain, angles[i], frames)
        pair_count = _find_near_pairs(
            chain, shapes, frames, spheres[i], _INFLUENCE_DISTANCE * reach, distances, gradients
        )
        for pair in range(pair_count):
            multipliers[pair] = 0.0
        for _ in range(_SOLVER_SWEEPS):
            for pair in range(pair_count):
                slack = _APPROACH_GAIN * (distances[pair] - _SAFE_DISTANCE * reach)
                squared_norm = 1e-3 * reach * reach
                for j in range(joint_count):
                    slack += gradients[pair, j] * steps[i, j]
                    squared_norm += (gradients[pair, j] * joint_scales[j]) ** 2
                change = max(-slack / squared_norm, -multipliers[pair])
                multipliers[pair] += change
                for j in range(joint_count):
                    steps[i, j] += change * gradients[pair, j] * joint_scales[j] ** 2
    return steps


@jit_cached
def _find_near_pairs(
    chain: KinematicChain,
    shapes: CollisionShapes,
    frames: Array,
    spheres: Array,
    max_distance: float,
    distances: Array,
    gradients: Array,
) -> int:
    """Fill `distances` and their joint `gradients` for each piece near a sphere; return the count.

    The distances are exact. A gradient is that of the piece's bounding capsule.
    """
    count = 0
    for piece, frame_index in enumerate(shapes.body_indices):
        if not frame_index:
            continue
        frame = frames[frame_index]
        first_end = transform_point(frame, get_row(shapes.capsule_endpoints[piece], 0))
        second_end = transform_point(frame, get_row(shapes.capsule_endpoints[piece], 1))
        for sphere in range(len(spheres)):
            center = get_row(spheres, sphere)
            offset = get_nearest_on_segment(
                add_scaled(first_end, center, -1.0), add_scaled(second_end, center, -1.0)
            )
            length = math.sqrt(dot(offset, offset)) + 1e-12
            distance = length - shapes.capsule_radii[piece] - spheres[sphere, 3]
            if distance < max_distance:
                hull = shapes.points[shapes.point_offsets[piece] : shapes.point_offsets[piece + 1]]
                padding = shapes.paddings[piece] + spheres[sphere, 3]
                point = spheres[sphere : sphere + 1]
                cutoff = max_distance + padding
                distance = (
                    compute_hull_distance(hull, frame, point, frames[0], offset, cutoff) - padding
                )
            if distance >= max_distance:
                continue
            distances[count] = distance
            for j in range(gradients.shape[1]):
                gradients[count, j] = 0.0
            body = frame_index - 1
            while body >= 0:
                angular, linear = get_joint_twist(chain, frames, body)
                velocity = add_scaled(linear, cross(angular, center), 1.0)
                gradients[count, chain.dof_indices[body]] += dot(velocity, offset) / length
                body = chain.parents[body] - 1
            count += 1
    return count
