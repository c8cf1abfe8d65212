"""The arm's equation of motion, M(q) a + bias(q, v) = efforts, compiled with Numba."""

import numpy as np

from simyard.sims.arm.bodies import Bodies
from simyard.sims.arm.kinematics import compute_forward_kinematics, get_joint_twist
from simyard.sims.arm.robot import GRAVITY, JointDrives, KinematicChain
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached
from simyard.sims.jit.vec3 import (
    Vec3,
    add_scaled,
    cross,
    dot,
    get_row,
    rotate,
    rotate_inverse,
    set_row,
    transform_point,
)

MAX_HOLDING_FRACTION = 0.85  # Of the effort limit


def compute_dynamics(
    chain: KinematicChain,
    bodies: Bodies,
    angles: Array,
    speeds: Array,
    mass_scales: Array | None = None,
) -> tuple[Array, Array]:
    """Return mass matrices [n, joints, joints] and bias (gravity, Coriolis) efforts [n, joints].

    `mass_scales` [n, bodies] multiplies each body's mass and inertia.
    """
    mass_scales = np.ones((len(angles), len(bodies.masses))) if mass_scales is None else mass_scales
    return compute_dynamics_kernel(chain, bodies, angles, speeds, mass_scales)


def compute_gravity_efforts(chain: KinematicChain, bodies: Bodies, angles: Array) -> Array:
    return compute_dynamics(chain, bodies, angles, np.zeros_like(angles))[1]


def can_hold_pose(
    chain: KinematicChain, bodies: Bodies, drives: JointDrives, angles: Array
) -> Array:
    """Return a mask [n, joints] of the joints that can hold the pose under gravity, with margin."""
    return np.asarray(
        np.abs(compute_gravity_efforts(chain, bodies, angles))
        <= MAX_HOLDING_FRACTION * drives.max_effort
    )


@jit_cached
def compute_dynamics_kernel(
    chain: KinematicChain, bodies: Bodies, angles: Array, speeds: Array, mass_scales: Array
) -> tuple[Array, Array]:
    """Project each body's Newton-Euler equations onto its ancestor joints."""
    arm_count, joint_count = angles.shape
    body_count = len(chain.axes)
    mass_matrices = np.zeros((arm_count, joint_count, joint_count))
    biases = np.zeros((arm_count, joint_count))
    frames = np.empty((body_count + 1, 3, 4))
    angular_jacobian = np.empty((body_count, 3))
    origin_jacobian = np.empty((body_count, 3))
    center_jacobian = np.empty((body_count, 3))
    # Each frame's angular velocity, the linear velocity of its point at the origin, and their
    # derivatives. Gravity is the base accelerating upwards.
    motions = np.zeros((body_count + 1, 4, 3))
    motions[0, 3, 2] = GRAVITY
    paths, depths = _list_paths(chain.parents)
    for i in range(arm_count):
        compute_forward_kinematics(chain, angles[i], frames)
        for body in range(body_count):
            motion = motions[chain.parents[body]]
            angular_velocity = get_row(motion, 0)
            linear_velocity = get_row(motion, 1)
            angular_acceleration = get_row(motion, 2)
            linear_acceleration = get_row(motion, 3)
            twist_angular, twist_linear = get_joint_twist(chain, frames, body)
            set_row(angular_jacobian, body, twist_angular)
            set_row(origin_jacobian, body, twist_linear)
            speed = speeds[i, chain.dof_indices[body]]
            angular_velocity = add_scaled(angular_velocity, twist_angular, speed)
            linear_velocity = add_scaled(linear_velocity, twist_linear, speed)
            angular_acceleration = add_scaled(
                angular_acceleration, cross(angular_velocity, twist_angular), speed
            )
            velocity_product = add_scaled(
                cross(angular_velocity, twist_linear), cross(linear_velocity, twist_angular), 1.0
            )
            linear_acceleration = add_scaled(linear_acceleration, velocity_product, speed)
            motion = motions[body + 1]
            set_row(motion, 0, angular_velocity)
            set_row(motion, 1, linear_velocity)
            set_row(motion, 2, angular_acceleration)
            set_row(motion, 3, linear_acceleration)

            frame = frames[body + 1]
            inertia = bodies.inertias[body]
            mass_scale = mass_scales[i, body]
            mass = bodies.masses[body]
            center = transform_point(frame, get_row(bodies.centers_of_mass, body))
            velocity = add_scaled(linear_velocity, cross(angular_velocity, center), 1.0)
            acceleration = add_scaled(linear_acceleration, cross(angular_acceleration, center), 1.0)
            acceleration = add_scaled(acceleration, cross(angular_velocity, velocity), 1.0)
            gyroscopic = cross(angular_velocity, _apply_inertia(frame, inertia, angular_velocity))
            moment = add_scaled(
                _apply_inertia(frame, inertia, angular_acceleration), gyroscopic, 1.0
            )
            for depth in range(depths[body + 1]):
                a = paths[body + 1, depth]
                tangential = cross(get_row(angular_jacobian, a), center)
                center_column = add_scaled(get_row(origin_jacobian, a), tangential, 1.0)
                set_row(center_jacobian, a, center_column)
                effort = mass * dot(get_row(center_jacobian, a), acceleration) + dot(
                    get_row(angular_jacobian, a), moment
                )
                biases[i, chain.dof_indices[a]] += mass_scale * effort
                momentum = _apply_inertia(frame, inertia, get_row(angular_jacobian, a))
                for inner_depth in range(depth + 1):
                    b = paths[body + 1, inner_depth]
                    entry = mass * dot(get_row(center_jacobian, a), get_row(center_jacobian, b))
                    entry = mass_scale * (entry + dot(momentum, get_row(angular_jacobian, b)))
                    mass_matrices[i, chain.dof_indices[a], chain.dof_indices[b]] += entry
                    if a != b:
                        mass_matrices[i, chain.dof_indices[b], chain.dof_indices[a]] += entry
    return mass_matrices, biases


@jit_cached
def _list_paths(parents: Array) -> tuple[Array, Array]:
    """Return the bodies from the base to each frame, as `paths[frame, :depths[frame]]`."""
    paths = np.zeros((len(parents) + 1, len(parents)), np.int64)
    depths = np.zeros(len(parents) + 1, np.int64)
    for body, parent in enumerate(parents):
        for depth in range(depths[parent]):
            paths[body + 1, depth] = paths[parent, depth]
        paths[body + 1, depths[parent]] = body
        depths[body + 1] = depths[parent] + 1
    return paths, depths


@jit_cached
def _apply_inertia(frame: Array, inertia: Array, angular_velocity: Vec3) -> Vec3:
    """Return the body's inertia tensor in the world frame, times `angular_velocity`."""
    return rotate(frame, rotate(inertia, rotate_inverse(frame, angular_velocity)))
