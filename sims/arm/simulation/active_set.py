"""The joint velocities at the end of a step, under motors, dry friction and velocity bounds.

They minimize, over `lower <= v <= upper`,

    v' A v / 2 - b' v + sum(motor * |v - target|) + sum(friction * |v|)

where A is the mass matrix, b the momentum without these constraints, and `motor` and `friction` the
largest impulses. A primal active-set method (Nocedal and Wright 2006, section 16.5) ends at the
exact minimum. Projected Gauss-Seidel takes thousands of sweeps when a light link carries a load.
"""

import math
from typing import NamedTuple

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached, jit_kernel

_VELOCITY_TOLERANCE = 1e-10
_MAX_ITERATIONS_PER_JOINT = 100


class VelocityProblem(NamedTuple):
    """Reusable buffers, of shape [joints] except for the two matrices."""

    matrix: Array
    momentum: Array
    motor: Array
    target: Array
    friction: Array
    lower: Array
    upper: Array
    velocity: Array
    """The solution."""
    # Scratch space. A free joint stays in [left, right], where its penalty has a constant slope.
    left: Array
    right: Array
    slope: Array
    step: Array
    free_indices: Array
    factor: Array


@jit_cached
def allocate_problem(joint_count: int) -> VelocityProblem:
    return VelocityProblem(
        matrix=np.zeros((joint_count, joint_count)),
        momentum=np.zeros(joint_count),
        motor=np.zeros(joint_count),
        target=np.zeros(joint_count),
        friction=np.zeros(joint_count),
        lower=np.zeros(joint_count),
        upper=np.zeros(joint_count),
        velocity=np.zeros(joint_count),
        left=np.zeros(joint_count),
        right=np.zeros(joint_count),
        slope=np.zeros(joint_count),
        step=np.zeros(joint_count),
        free_indices=np.zeros(joint_count, np.int64),
        factor=np.zeros((joint_count, joint_count)),
    )


@jit_kernel
def solve_velocities(problem: VelocityProblem) -> None:
    """Write the minimizer to `problem.velocity`. The search starts at `problem.target`."""
    joint_count = len(problem.velocity)
    for j in range(joint_count):
        velocity = min(max(problem.target[j], problem.lower[j]), problem.upper[j])
        problem.velocity[j] = velocity
        problem.left[j] = velocity
        problem.right[j] = velocity
        is_at_kink = problem.motor[j] > 0 or (problem.friction[j] > 0 and velocity == 0)
        if not is_at_kink and problem.lower[j] < velocity < problem.upper[j]:
            _release_joint(problem, j, 1.0)
    for _ in range(_MAX_ITERATIONS_PER_JOINT * joint_count):
        if not _advance_free_joints(problem):
            continue
        # Release the fixed joint whose move would lower the objective the most.
        best_joint = -1
        best_direction = 0.0
        best_decrease = 0.0
        for j in range(joint_count):
            if problem.left[j] < problem.right[j]:
                continue
            gradient = _compute_gradient(problem, j)
            diagonal = problem.matrix[j, j]
            for direction, bound in ((1.0, problem.upper[j]), (-1.0, problem.lower[j])):
                change = -direction * (gradient + _compute_slope(problem, j, direction)) / diagonal
                can_move = change > _VELOCITY_TOLERANCE and problem.velocity[j] != bound
                if can_move and change * change * diagonal > best_decrease:
                    best_joint = j
                    best_direction = direction
                    best_decrease = change * change * diagonal
        if best_joint < 0:
            return
        _release_joint(problem, best_joint, best_direction)
    raise ArithmeticError("The joint velocity solver did not converge.")


@jit_kernel
def _compute_gradient(problem: VelocityProblem, j: int) -> float:
    gradient: float = -problem.momentum[j]
    for k in range(len(problem.velocity)):
        gradient += problem.matrix[j, k] * problem.velocity[k]
    return gradient


@jit_kernel
def _compute_slope(problem: VelocityProblem, j: int, direction: float) -> float:
    """Return the one-sided derivative of joint `j`'s penalty, on the side of `direction`."""
    velocity = problem.velocity[j]
    error = velocity - problem.target[j]
    motor = math.copysign(problem.motor[j], error if error else direction)
    return motor + math.copysign(problem.friction[j], velocity if velocity else direction)


@jit_kernel
def _release_joint(problem: VelocityProblem, j: int, direction: float) -> None:
    """Free joint `j` on the linear segment of its penalty that lies towards `direction`."""
    velocity = problem.velocity[j]
    problem.slope[j] = _compute_slope(problem, j, direction)
    problem.left[j] = problem.lower[j]
    problem.right[j] = problem.upper[j]
    for kink, weight in ((problem.target[j], problem.motor[j]), (0.0, problem.friction[j])):
        if weight == 0:
            continue
        if kink < velocity or (kink == velocity and direction > 0):
            problem.left[j] = max(problem.left[j], kink)
        else:
            problem.right[j] = min(problem.right[j], kink)


@jit_kernel
def _advance_free_joints(problem: VelocityProblem) -> bool:
    """Take a Newton step. Return False if a joint's segment ended first, which fixes that joint."""
    indices = problem.free_indices
    step = problem.step
    free_count = 0
    for j in range(len(indices)):
        if problem.left[j] < problem.right[j]:
            indices[free_count] = j
            step[free_count] = -_compute_gradient(problem, j) - problem.slope[j]
            free_count += 1
    for r in range(free_count):
        for c in range(free_count):
            problem.factor[r, c] = problem.matrix[indices[r], indices[c]]
    _solve_in_place(problem.factor, step, free_count)

    fraction = 1.0
    blocked_joint = -1
    blocked_velocity = 0.0
    for r in range(free_count):
        j = indices[r]
        end = problem.right[j] if step[r] > 0 else problem.left[j]
        if abs(end - problem.velocity[j]) < fraction * abs(step[r]):
            fraction = abs((end - problem.velocity[j]) / step[r])
            blocked_joint = j
            blocked_velocity = end
    for r in range(free_count):
        j = indices[r]
        velocity = problem.velocity[j] + fraction * step[r]
        problem.velocity[j] = min(max(velocity, problem.left[j]), problem.right[j])
    if blocked_joint < 0:
        return True
    problem.velocity[blocked_joint] = blocked_velocity
    problem.left[blocked_joint] = blocked_velocity
    problem.right[blocked_joint] = blocked_velocity
    return False


@jit_kernel
def _solve_in_place(matrix: Array, vector: Array, size: int) -> None:
    """Solve a positive definite leading block by Gaussian elimination (too small for LAPACK)."""
    for pivot in range(size):
        for r in range(pivot + 1, size):
            multiplier = matrix[pivot, r] / matrix[pivot, pivot]
            vector[r] -= multiplier * vector[pivot]
            for c in range(r, size):
                matrix[r, c] -= multiplier * matrix[pivot, c]
    for r in range(size - 1, -1, -1):
        for c in range(r + 1, size):
            vector[r] -= matrix[r, c] * vector[c]
        vector[r] /= matrix[r, r]
