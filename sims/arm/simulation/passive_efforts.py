"""The joint efforts that PyBullet lacks: armature, damping, Coulomb friction and limits.

PyBullet has no armature, ignores a URDF's friction and overshoots limits under torque control. It
also integrates damping explicitly, which makes a light wrist diverge. So these efforts are solved
here, implicitly over a step, and given to PyBullet as applied torques.
"""

import math

import numpy as np

from simyard.sims.arm.robot import JointDrives, Robot
from simyard.sims.arm.simulation.active_set import allocate_problem, solve_velocities
from simyard.sims.arm.simulation.backend import Arms, compute_speed_bounds
from simyard.sims.arm.simulation.dynamics import compute_dynamics
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached


def compute_passive_efforts(
    robot: Robot,
    arms: Arms,
    seconds: float,
    torques: Array | float = 0.0,
    setpoints: Array | None = None,
) -> tuple[Array, Array]:
    """Return the mean passive efforts during a step, and the final speeds that they assume.

    Arrays are [n, joints]. The joints are driven by `torques`, and by motors if `setpoints` is set.
    """
    drives = robot.drives
    angles, speeds, mass_scales, friction = arms
    mass_matrices, bias = compute_dynamics(robot.chain, robot.bodies, angles, speeds, mass_scales)
    min_speeds, max_speeds = compute_speed_bounds(robot, angles, seconds)
    return _solve_passive_efforts(
        drives=drives,
        mass_matrices=mass_matrices,
        net_efforts=torques - bias,
        speeds=speeds,
        targets=speeds if setpoints is None else setpoints,
        motor_limits=0 * drives.max_effort if setpoints is None else drives.max_effort,
        friction=np.tile(drives.friction, (len(speeds), 1)) if friction is None else friction,
        min_speeds=min_speeds,
        max_speeds=max_speeds,
        seconds=seconds,
    )


@jit_cached
def _solve_passive_efforts(
    drives: JointDrives,
    mass_matrices: Array,
    net_efforts: Array,
    speeds: Array,
    targets: Array,
    motor_limits: Array,
    friction: Array,
    min_speeds: Array,
    max_speeds: Array,
    seconds: float,
) -> tuple[Array, Array]:
    arm_count, joint_count = speeds.shape
    efforts = np.empty((arm_count, joint_count))
    final_speeds = np.empty((arm_count, joint_count))
    problem = allocate_problem(joint_count)
    for i in range(arm_count):
        for j in range(joint_count):
            problem.momentum[j] = net_efforts[i, j] * seconds + drives.armature[j] * speeds[i, j]
            for k in range(joint_count):
                problem.matrix[j, k] = mass_matrices[i, j, k]
                problem.momentum[j] += mass_matrices[i, j, k] * speeds[i, k]
            problem.matrix[j, j] += drives.armature[j]
            # Damping acts on the speed at this fraction of the step, which is exact for one joint.
            damping = drives.damping[j] * seconds
            decay = damping / problem.matrix[j, j]
            fraction = 0.5 if decay < 1e-4 else -1 / math.expm1(-decay) - 1 / decay
            problem.matrix[j, j] += fraction * damping
            problem.momentum[j] -= (1 - fraction) * damping * speeds[i, j]
            problem.target[j] = targets[i, j]
            problem.motor[j] = motor_limits[j] * seconds
            problem.friction[j] = friction[i, j] * seconds
            problem.lower[j] = min_speeds[i, j]
            problem.upper[j] = max_speeds[i, j]
        solve_velocities(problem)
        for j in range(joint_count):
            velocity = problem.velocity[j]
            rigid_impulse = -net_efforts[i, j] * seconds
            # The motor supplies this impulse, as far as it can, and PyBullet solves for it again.
            motor_impulse = problem.friction[j] * np.sign(velocity) - problem.momentum[j]
            for k in range(joint_count):
                rigid_impulse += mass_matrices[i, j, k] * (problem.velocity[k] - speeds[i, k])
                motor_impulse += problem.matrix[j, k] * problem.velocity[k]
            if velocity != targets[i, j]:
                motor_impulse = math.copysign(math.inf, targets[i, j] - velocity)
            motor_impulse = min(max(motor_impulse, -problem.motor[j]), problem.motor[j])
            efforts[i, j] = (rigid_impulse - motor_impulse) / seconds
            final_speeds[i, j] = velocity
    return efforts, final_speeds
