"""Position servos that yield to loads. PyBullet's motors are constraints, which do not."""

import numpy as np

from simyard.sims.physics.bullet import pybullet, set_time_step
from simyard.sims.scene.pybullet_body import BulletBody
from simyard.sims.scene.spec import SceneSpec


class CompliantServos:
    """In each substep, a velocity motor has the PD law's effort as its limit.

    Its setpoint is the velocity at which that effort vanishes. The motor never overshoots it, so
    that high gains stay stable, as in an implicit integrator.
    """

    def __init__(self, client: int, robot: BulletBody, spec: SceneSpec) -> None:
        self._client = client
        self._robot_id = robot.id
        self._joint_ids = robot.link_ids[1:]
        self._substep_count = spec.substep_count
        timestep = spec.period / spec.substep_count
        set_time_step(client, timestep, 1)
        servos = [spec.servos[joint.servo_index] for joint in spec.joints]
        servo_indices = [joint.servo_index for joint in spec.joints]
        ratios = np.array([joint.ratio for joint in spec.joints])
        # Coupled joints each have a motor, with equal efforts that add up to the servo's.
        travels = np.bincount(servo_indices, np.abs(ratios))[servo_indices]
        stiffnesses, dampings, max_efforts = np.transpose(
            [(servo.stiffness, servo.damping, servo.max_effort) for servo in servos]
        )
        self._rates = stiffnesses / np.maximum(dampings, timestep * stiffnesses)
        self._stiffnesses = stiffnesses / (travels * np.abs(ratios))
        self._dampings = dampings / (travels * np.abs(ratios))
        self._max_efforts = max_efforts / travels
        for joint_id, servo, ratio in zip(self._joint_ids, servos, ratios, strict=True):
            if np.isfinite([servo.low, servo.high]).all():
                low, high = sorted([ratio * servo.low, ratio * servo.high])
                pybullet.changeDynamics(
                    robot.id,
                    joint_id,
                    jointLowerLimit=low,
                    jointUpperLimit=high,
                    physicsClientId=client,
                )

    def step(self, joint_targets: list[float]) -> None:
        """Advance the world by one period."""
        for _ in range(self._substep_count):
            readings = pybullet.getJointStates(self._robot_id, self._joint_ids, self._client)
            positions, velocities = np.array([reading[:2] for reading in readings]).T
            errors = joint_targets - positions
            efforts = self._stiffnesses * errors - self._dampings * velocities
            pybullet.setJointMotorControlArray(
                self._robot_id,
                self._joint_ids,
                pybullet.VELOCITY_CONTROL,
                targetVelocities=(self._rates * errors).tolist(),
                forces=np.minimum(np.abs(efforts), self._max_efforts).tolist(),
                physicsClientId=self._client,
            )
            pybullet.stepSimulation(self._client)
