"""The PyBullet scene: one robot, the obstacles and one switch, shared by a whole batch."""

import math
from collections.abc import Sequence

import numpy as np

from simyard.sims.household.floor_plan import FloorPlan
from simyard.sims.household.simulation import geometry
from simyard.sims.physics.bullet import (
    create_static_box,
    disconnect_client,
    pybullet,
    set_time_step,
)

CONTROL_PERIOD = 0.05
_SUBSTEPS = 6
_JOINTS = range(4)
_LEFT_WHEEL, _RIGHT_WHEEL, _REAR_CASTER, _FRONT_CASTER = 0, 1, 4, 5
# The arm is weak, so that pressing on the wall after missing a switch does not tip the base.
_MOTOR_TORQUES = 0.6, 0.6, 1.0, 0.3
_SPRING_TORQUE = 0.03
_SPRING_SPEED = 4.0
# PyBullet allows a motor the impulse of the whole control period in each substep.
_MOTOR_FORCES = [torque / _SUBSTEPS for torque in _MOTOR_TORQUES]
_SPRING_FORCE = _SPRING_TORQUE / _SUBSTEPS
_ROBOT_GROUP, _OBSTACLE_GROUP, _ROCKER_GROUP, _GROUND_GROUP = 1, 2, 4, 8
_CONTACT_DISTANCE = 0.002

RobotState = tuple[
    Sequence[float],
    Sequence[float],
    Sequence[float],
    Sequence[float],
    list[list[float]],
    list[list[float]],
]
"""Base position, orientation, linear and angular velocity, then joint angles and speeds."""


def make_rest_state(x: float, y: float, heading: float) -> RobotState:
    orientation = pybullet.getQuaternionFromEuler((0, 0, heading))
    angles = [[float(angle)] for angle in (0, 0, *geometry.STOWED_ARM_ANGLES)]
    return (
        (x, y, geometry.WHEEL_RADIUS),
        orientation,
        (0, 0, 0),
        (0, 0, 0),
        angles,
        [[0.0]] * len(angles),
    )


class PhysicsScene:
    """Each step loads one environment's robot state, and only the switch in the robot's cell."""

    def __init__(self, floor_plan: FloorPlan | None) -> None:
        self.client = client = pybullet.connect(pybullet.DIRECT)
        self._client_kwargs = client_kwargs = {"physicsClientId": client}
        self._floor = create_static_box(client, (30, -30, -1), (50, 50, 1), lateralFriction=1)
        pybullet.setCollisionFilterGroupMask(
            self._floor, -1, _GROUND_GROUP, _ROBOT_GROUP, **client_kwargs
        )
        for symbol, center, half_extents in (
            geometry.compute_obstacles(floor_plan) if floor_plan else ()
        ):
            half_height = geometry.OBSTACLE_HEIGHTS[symbol] / 2
            box = create_static_box(
                client, (*center, half_height), (*half_extents, half_height), lateralFriction=0.2
            )
            pybullet.setCollisionFilterGroupMask(
                box, -1, _OBSTACLE_GROUP, _ROBOT_GROUP, **client_kwargs
            )
        urdf_options = {
            "flags": pybullet.URDF_USE_INERTIA_FROM_FILE | pybullet.URDF_USE_IMPLICIT_CYLINDER
        }
        self._robot = pybullet.loadURDF(geometry.ROBOT_URDF, **urdf_options, **client_kwargs)
        self._switch = pybullet.loadURDF(
            geometry.SWITCH_URDF, useFixedBase=True, **urdf_options, **client_kwargs
        )
        pybullet.setCollisionFilterGroupMask(
            self._switch, 0, _ROCKER_GROUP, _ROBOT_GROUP, **client_kwargs
        )
        pybullet.changeDynamics(self._robot, -1, linearDamping=0, angularDamping=0, **client_kwargs)
        for link, friction in (
            (_LEFT_WHEEL, 0.9),
            (_RIGHT_WHEEL, 0.9),
            (_REAR_CASTER, 0),
            (_FRONT_CASTER, 0),
        ):
            pybullet.changeDynamics(self._robot, link, lateralFriction=friction, **client_kwargs)
        set_time_step(client, CONTROL_PERIOD, _SUBSTEPS)
        pybullet.setPhysicsEngineParameter(
            numSolverIterations=20,
            deterministicOverlappingPairs=1,
            **client_kwargs,
        )
        pybullet.setGravity(0, 0, -9.81, **client_kwargs)
        self._switch_poses = [
            ((x, y, geometry.SWITCH_HEIGHT), pybullet.getQuaternionFromEuler((0, 0, heading)))
            for x, y, heading in (
                geometry.compute_switch_poses(floor_plan) if floor_plan else np.zeros((0, 3))
            )
        ]
        self._switch_poses.append(((0, 0, 10), (0, 0, 0, 1)))

    def step(
        self,
        robot_state: RobotState,
        motor_speeds: Sequence[float],
        switch: int,
        rocker_state: Sequence[float],
    ) -> tuple[RobotState, Sequence[float], bool]:
        """Simulate one control period with targets `motor_speeds`. `switch` is -1 for no switch.

        Return the robot state, the rocker's angle and speed, and whether the base is in contact.
        """
        client = self.client
        robot = self._robot
        client_kwargs = self._client_kwargs
        position, orientation, linear_velocity, angular_velocity, angles, joint_speeds = robot_state
        pybullet.resetBasePositionAndOrientation(robot, position, orientation, client)
        pybullet.resetBaseVelocity(robot, linear_velocity, angular_velocity, client)
        pybullet.resetJointStatesMultiDof(robot, _JOINTS, angles, joint_speeds, client)
        pybullet.resetBasePositionAndOrientation(self._switch, *self._switch_poses[switch], client)
        pybullet.resetJointState(self._switch, 0, *rocker_state, client)
        # Bullet's contact cache would leak from one environment into the next.
        # Setting a collision filter clears it.
        for link in range(-1, _FRONT_CASTER + 1):
            collision_mask = (
                _GROUND_GROUP
                if link in (_LEFT_WHEEL, _RIGHT_WHEEL, _REAR_CASTER, _FRONT_CASTER)
                else _OBSTACLE_GROUP | _ROCKER_GROUP
            )
            pybullet.setCollisionFilterGroupMask(robot, link, _ROBOT_GROUP, collision_mask, client)
        control_mode = pybullet.VELOCITY_CONTROL
        pybullet.setJointMotorControlArray(
            robot,
            _JOINTS,
            control_mode,
            targetVelocities=motor_speeds,
            forces=_MOTOR_FORCES,
            **client_kwargs,
        )
        # An over-center spring drives the rocker to the nearer joint limit.
        spring_speed = math.copysign(_SPRING_SPEED, rocker_state[0])
        pybullet.setJointMotorControl2(
            self._switch,
            0,
            control_mode,
            targetVelocity=spring_speed,
            force=_SPRING_FORCE,
            **client_kwargs,
        )
        pybullet.stepSimulation(client)
        joint_states = pybullet.getJointStates(robot, _JOINTS, client)
        position, orientation = pybullet.getBasePositionAndOrientation(robot, client)
        linear_velocity, angular_velocity = pybullet.getBaseVelocity(robot, client)
        angles = [[joint_state[0]] for joint_state in joint_states]
        joint_speeds = [[joint_state[1]] for joint_state in joint_states]
        robot_state = position, orientation, linear_velocity, angular_velocity, angles, joint_speeds
        contacts = pybullet.getContactPoints(robot, linkIndexA=-1, **client_kwargs)
        in_contact = any(contact[8] < _CONTACT_DISTANCE for contact in contacts)
        return robot_state, pybullet.getJointState(self._switch, 0, client)[:2], in_contact

    def close(self) -> None:
        self.client = disconnect_client(self.client)
