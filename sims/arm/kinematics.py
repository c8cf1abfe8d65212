"""Forward and inverse kinematics of a serial arm, compiled with Numba. A pose is a [3, 4] frame."""

import math

import numpy as np

from simyard.sims.arm.robot import KinematicChain
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached
from simyard.sims.jit.vec3 import (
    ZERO,
    Vec3,
    add_scaled,
    cross,
    dot,
    get_row,
    rotate,
    set_row,
    transform_point,
)

_MAX_ITERATIONS = 40
_TOLERANCE = 5e-4  # Fraction of the arm's reach, as is the damping
_DAMPING = 0.03
_MAX_STEP_RADIANS = 0.5


@jit_cached
def compute_forward_kinematics(chain: KinematicChain, angles: Array, frames: Array) -> None:
    """Fill `frames` [bodies + 1, 3, 4], the base first, by the product of exponentials.

    A body's frame transforms its points from the zero pose to the configuration `angles`.
    """
    for r in range(3):
        for c in range(4):
            frames[0, r, c] = r == c
    for body in range(len(chain.axes)):
        axis, pivot = get_row(chain.axes, body), get_row(chain.pivots, body)
        angle = chain.gear_ratios[body] * angles[chain.dof_indices[body]]
        cos, sin = math.cos(angle), math.sin(angle)
        parent = chain.parents[body]
        for r in range(3):
            parent_row = child_row = get_row(frames[parent], r)
            translation = angle * dot(parent_row, axis)
            if not chain.is_prismatic[body]:
                child_row = add_scaled(
                    add_scaled(ZERO, parent_row, cos), cross(parent_row, axis), sin
                )
                child_row = add_scaled(child_row, axis, dot(parent_row, axis) * (1 - cos))
                translation = dot(add_scaled(parent_row, child_row, -1.0), pivot)
            set_row(frames[body + 1], r, child_row)
            frames[body + 1, r, 3] = frames[parent, r, 3] + translation


@jit_cached
def get_joint_twist(chain: KinematicChain, frames: Array, body: int) -> tuple[Vec3, Vec3]:
    """Return the body's (angular, linear) twist at the world origin, per unit joint velocity."""
    parent_frame = frames[chain.parents[body]]
    axis = add_scaled(
        ZERO, rotate(parent_frame, get_row(chain.axes, body)), chain.gear_ratios[body]
    )
    if chain.is_prismatic[body]:
        return ZERO, axis
    return axis, cross(transform_point(parent_frame, get_row(chain.pivots, body)), axis)


@jit_cached
def compute_tool_kinematics(chain: KinematicChain, angles: Array) -> tuple[Array, Array]:
    """Return tool poses [n, 3, 4] and Jacobians [n, 6, joints], linear rows before angular."""
    arm_count, joint_count = angles.shape
    tool_frame = chain.tool_frame
    poses = np.empty((arm_count, 3, 4))
    jacobians = np.zeros((arm_count, 6, joint_count))
    frames = np.empty((len(chain.axes) + 1, 3, 4))
    for i in range(arm_count):
        compute_forward_kinematics(chain, angles[i], frames)
        tool = ZERO
        for c in range(4):
            column = chain.tool_pose[0, c], chain.tool_pose[1, c], chain.tool_pose[2, c]
            tool = (
                transform_point(frames[tool_frame], column)
                if c == 3
                else rotate(frames[tool_frame], column)
            )
            poses[i, 0, c], poses[i, 1, c], poses[i, 2, c] = tool
        for body in range(tool_frame):
            angular_velocity, origin_velocity = get_joint_twist(chain, frames, body)
            velocity = add_scaled(origin_velocity, cross(angular_velocity, tool), 1.0)
            for r in range(3):
                jacobians[i, r, chain.dof_indices[body]] += velocity[r]
                jacobians[i, 3 + r, chain.dof_indices[body]] += angular_velocity[r]
    return poses, jacobians


@jit_cached
def compute_pose_errors(goals: Array, poses: Array) -> Array:
    """Return the translation and rotation vector [n, 6] from each pose to its goal."""
    errors = np.empty((len(poses), 6))
    for i in range(len(poses)):
        sine = ZERO
        cosine = -0.5
        for c in range(3):
            current_axis = poses[i, 0, c], poses[i, 1, c], poses[i, 2, c]
            goal_axis = goals[i, 0, c], goals[i, 1, c], goals[i, 2, c]
            sine = add_scaled(sine, cross(current_axis, goal_axis), 0.5)
            cosine += dot(current_axis, goal_axis) / 2
        length = math.sqrt(dot(sine, sine))
        for r in range(3):
            errors[i, r] = goals[i, r, 3] - poses[i, r, 3]
            errors[i, 3 + r] = sine[r] * math.atan2(length, cosine) / max(length, 1e-300)
    return errors


@jit_cached
def solve_damped_least_squares(
    jacobians: Array, errors: Array, orientation_weight: float, scales: Array, damping: float
) -> Array:
    """Return the joint steps [n, joints] that minimize `errors`, damped near singularities.

    `orientation_weight` is in m/rad, and 0 ignores orientation. `scales` weights the joints.
    """
    arm_count, _, joint_count = jacobians.shape
    task_dim = 6 if orientation_weight else 3
    joint_steps = np.zeros((arm_count, joint_count))
    system = np.empty((task_dim, task_dim + 1))
    for i in range(arm_count):
        for r in range(task_dim):
            for c in range(task_dim):
                total = 0.0 if r != c else (damping if r < 3 else damping / orientation_weight) ** 2
                for j in range(joint_count):
                    total += jacobians[i, r, j] * jacobians[i, c, j] * scales[i, j] ** 2
                system[r, c] = total
            system[r, task_dim] = errors[i, r]
        # Gauss-Jordan needs no pivoting here, since the matrix is positive definite.
        for pivot in range(task_dim):
            for r in range(task_dim):
                factor = 0.0 if r == pivot else system[r, pivot] / system[pivot, pivot]
                for c in range(pivot, task_dim + 1):
                    system[r, c] -= factor * system[pivot, c]
        for r in range(task_dim):
            for j in range(joint_count):
                multiplier = system[r, task_dim] / system[r, r]
                joint_steps[i, j] += jacobians[i, r, j] * scales[i, j] ** 2 * multiplier
    return joint_steps


def compute_joint_scales(chain: KinematicChain, reach: float) -> Array:
    """Return each joint's displacement that is equivalent to 1 rad: `reach` if prismatic."""
    joint_scales = np.ones(len(chain.low))
    is_prismatic = chain.is_prismatic[: chain.tool_frame]
    joint_scales[chain.dof_indices[: chain.tool_frame][is_prismatic]] = reach
    return joint_scales


def solve_inverse_kinematics(
    chain: KinematicChain,
    goals: Array,
    initial_angles: Array,
    reach: float,
    orientation_weight: float = 0.0,
) -> tuple[Array, Array]:
    """Run damped least squares within the joint limits, from `initial_angles` [n, joints].

    Return the angles and a convergence mask. With `orientation_weight` 0, only position is solved.
    """
    angles = np.array(initial_angles, float, order="C")
    goals = np.ascontiguousarray(goals)
    return angles, _iterate_inverse_kinematics(
        chain, goals, angles, reach, orientation_weight, compute_joint_scales(chain, reach)
    )


@jit_cached
def _iterate_inverse_kinematics(
    chain: KinematicChain,
    goals: Array,
    angles: Array,
    reach: float,
    orientation_weight: float,
    joint_scales: Array,
) -> Array:
    solved = np.zeros(len(angles), np.bool_)
    for i in range(len(angles)):
        for _ in range(_MAX_ITERATIONS):
            poses, jacobians = compute_tool_kinematics(chain, angles[i : i + 1])
            errors = compute_pose_errors(goals[i : i + 1], poses)
            squared_error = 0.0
            for r in range(6):
                squared_error += (errors[0, r] * (1.0 if r < 3 else orientation_weight)) ** 2
            if squared_error < (_TOLERANCE * reach) ** 2:
                solved[i] = True
                break
            joint_steps = solve_damped_least_squares(
                jacobians, errors, orientation_weight, joint_scales.reshape(1, -1), _DAMPING * reach
            )
            for j in range(len(joint_scales)):
                joint_step = min(
                    max(joint_steps[0, j], -_MAX_STEP_RADIANS * joint_scales[j]),
                    _MAX_STEP_RADIANS * joint_scales[j],
                )
                angles[i, j] = min(max(angles[i, j] + joint_step, chain.low[j]), chain.high[j])
    return solved


def make_poses(points: Array) -> Array:
    """Return poses [n, 3, 4] at `points` [n, 3] with identity rotation, for position-only goals."""
    poses = np.tile(np.eye(3, 4), (len(points), 1, 1))
    poses[..., 3] = points
    return poses
