"""A `Robot` as a MuJoCo model specification, to which callers add shapes and actuators."""

import mujoco
import numpy as np

from simyard.sims.arm.robot import GRAVITY, Robot
from simyard.sims.arm.simulation.backend import get_actuated_bodies

RIGID_IMPEDANCE = (mujoco.mjMAXIMP, mujoco.mjMAXIMP, 0.001, 0.5, 2)
"""The `solimp` of a constraint that should yield as little as MuJoCo allows."""


def make_robot_spec(robot: Robot) -> mujoco.MjSpec:
    """Return the robot's moving bodies under gravity, with its joints' limits and passive efforts.

    Moving body k is named `link{k}`, and its joint `joint{k}`. At the zero pose its frame is at
    `chain.pivots[k]`, unrotated. A mimic joint is tied to its actuated joint by an equality.
    """
    chain = robot.chain
    bodies = robot.bodies
    drives = robot.drives
    spec = mujoco.MjSpec()
    spec.compiler.degree = False
    spec.compiler.balanceinertia = True
    spec.option.gravity = 0, 0, -GRAVITY
    actuated_bodies = get_actuated_bodies(robot)
    frames = [spec.worldbody]
    origins = np.vstack([np.zeros(3), chain.pivots])
    for index, parent in enumerate(chain.parents):
        body = frames[parent].add_body(
            name=f"link{index}",
            pos=chain.pivots[index] - origins[parent],
            explicitinertial=True,
            mass=bodies.masses[index],
            ipos=bodies.centers_of_mass[index] - chain.pivots[index],
            iquat=np.roll(bodies.principal_quaternions[index], 1),  # MuJoCo's scalar is first.
            inertia=bodies.principal_moments[index],
        )
        frames.append(body)
        joint_types = mujoco.mjtJoint
        joint = body.add_joint(
            name=f"joint{index}",
            type=joint_types.mjJNT_SLIDE if chain.is_prismatic[index] else joint_types.mjJNT_HINGE,
            axis=chain.axes[index],
        )
        dof = chain.dof_indices[index]
        if index == actuated_bodies[dof]:
            joint.armature = drives.armature[dof]
            joint.damping[0] = drives.damping[dof]
            joint.frictionloss = drives.friction[dof]
            if np.isfinite([chain.low[dof], chain.high[dof]]).any():
                joint.range = chain.low[dof], chain.high[dof]
        else:
            equality = spec.add_equality(
                type=mujoco.mjtEq.mjEQ_JOINT,
                name1=joint.name,
                name2=f"joint{actuated_bodies[dof]}",
                solimp=RIGID_IMPEDANCE,
            )
            equality.data[:5] = 0, chain.gear_ratios[index], 0, 0, 0
    return spec
