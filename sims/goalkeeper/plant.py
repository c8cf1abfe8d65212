"""The keeper's motor and the ball, in PyBullet."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from simyard.sims.common.arrays import Array, validate_float_array
from simyard.sims.common.fields import Signal
from simyard.sims.goalkeeper import pitch
from simyard.sims.physics.bullet import (
    create_static_box,
    disconnect_client,
    pybullet,
    set_time_step,
)

CONTROL_PERIOD = pitch.FRAME_SECONDS / 2
_PHYSICS_HZ = 480
_IDENTITY_QUATERNION = (0, 0, 0, 1)


def compute_step_response(seconds: float) -> float:
    """Return the fraction of a speed change that the motor completes in `seconds`."""
    return -math.expm1(-seconds / pitch.MOTOR_TIME_CONSTANT)


class KeeperPlant:
    """The controller's interface to a batch of keepers: an encoder and a motor, but no ball."""

    def __init__(self, num_envs: int, model: Any, physics: KeeperPhysics) -> None:
        self.count = num_envs
        self.model = model
        self._physics = physics
        self.action_space = Box(-1, 1, (1,), np.float32)
        self.positions, self.speeds, self.clock = np.zeros((3, num_envs))
        """In m from the center, in m/s, and in seconds since the start of each episode."""
        self.seconds_into_frame = 0.0

    def reset_state(self, indices: Array, positions: Array | float) -> None:
        self.positions[indices] = positions
        self.speeds[indices] = 0
        self.clock[indices] = 0

    def signals(self) -> list[Signal]:
        return [Signal("motor voltage", "V", pitch.MAX_VOLTAGE)]

    def apply(self, actions: Array) -> None:
        """Apply raw actions, which are fractions of the maximum voltage, for one frame."""
        self.apply_volts(actions[:, 0] * pitch.MAX_VOLTAGE, pitch.FRAME_SECONDS)

    def apply_volts(self, volts: Array, seconds: float) -> None:
        """Hold `volts` [n] for `seconds`. A command must total an integer number of frames."""
        volts = validate_float_array(volts, (self.count,), "volts")
        while seconds > 1e-9:
            step_seconds = min(seconds, pitch.FRAME_SECONDS - self.seconds_into_frame)
            self._step_motor(volts, step_seconds)
            seconds = seconds - step_seconds
            self.seconds_into_frame += step_seconds
            if self.seconds_into_frame > pitch.FRAME_SECONDS - 1e-9:
                self.seconds_into_frame = 0.0
                self._physics.frame_states.append(
                    (self._physics.ball_states[:, 0].copy(), self.positions.copy())
                )

    def _step_motor(self, volts: Array, seconds: float) -> None:
        """Step a DC motor, whose force falls with its speed. End stops limit the position."""
        steady_speeds = pitch.MAX_SPEED * np.clip(volts / pitch.MAX_VOLTAGE, -1, 1)
        forces = (
            pitch.KEEPER_MASS
            * (steady_speeds - self.speeds)
            * compute_step_response(seconds)
            / seconds
        )
        positions, speeds = self._physics.step(self.positions, self.speeds, forces, seconds)
        at_limit = (np.abs(positions) >= pitch.MAX_POSITION - 1e-6) & (positions * speeds > 0)
        self.positions = positions.clip(-pitch.MAX_POSITION, pitch.MAX_POSITION)
        self.speeds = np.where(at_limit, 0, speeds.clip(-pitch.MAX_SPEED, pitch.MAX_SPEED))
        self.clock = self.clock + seconds


class KeeperPhysics:
    """One PyBullet scene that simulates each environment of a batch in turn."""

    def __init__(self, num_envs: int) -> None:
        self.client = client = pybullet.connect(pybullet.DIRECT)
        client_kwargs = {"physicsClientId": client}
        self.ball_states = np.zeros((num_envs, 3, 3))
        """Position, linear and angular velocity. Until a shot, the ball rests at the far end."""
        self.ball_states[:, 0] = pitch.LENGTH, 0, pitch.BALL_RADIUS
        self.frame_states: list[tuple[Array, Array]] = []
        """(ball positions, keeper positions) at the end of each frame. The world clears it."""
        # Bullet multiplies the two bodies' coefficients, and the ball's are 1.
        create_static_box(
            client, (0.5, 0, -0.5), (3, 3, 0.5), lateralFriction=0.06, restitution=0.1
        )
        for side in (-1, 1):
            center = 0.5, side * (pitch.HALF_WIDTH + 0.5), 0.5
            create_static_box(client, center, (3, 0.5, 0.5), lateralFriction=0.1, restitution=0.9)
        box_shape = pybullet.createCollisionShape(
            pybullet.GEOM_BOX, halfExtents=pitch.KEEPER_HALF_EXTENTS, **client_kwargs
        )
        self._keeper = pybullet.createMultiBody(
            basePosition=(pitch.KEEPER_X, 0, pitch.KEEPER_HALF_EXTENTS[2] + 0.003),
            linkMasses=[pitch.KEEPER_MASS],
            linkCollisionShapeIndices=[box_shape],
            linkVisualShapeIndices=[-1],
            linkPositions=[(0, 0, 0)],
            linkOrientations=[_IDENTITY_QUATERNION],
            linkInertialFramePositions=[(0, 0, 0)],
            linkInertialFrameOrientations=[_IDENTITY_QUATERNION],
            linkParentIndices=[0],
            linkJointTypes=[pybullet.JOINT_PRISMATIC],
            linkJointAxis=[(0, 1, 0)],
            **client_kwargs,
        )
        sphere_shape = pybullet.createCollisionShape(
            pybullet.GEOM_SPHERE, radius=pitch.BALL_RADIUS, **client_kwargs
        )
        # A multibody: a plain rigid body's inertia has rounding from its previous orientation.
        self._ball = pybullet.createMultiBody(pitch.BALL_MASS, sphere_shape, **client_kwargs)
        no_damping = {"linearDamping": 0, "angularDamping": 0, **client_kwargs}
        pybullet.changeDynamics(self._ball, -1, lateralFriction=1, restitution=1, **no_damping)
        # Bullet would otherwise clamp its angular velocity to 100 rad/s.
        pybullet.changeDynamics(self._ball, -1, maxJointVelocity=1e4, **client_kwargs)
        pybullet.changeDynamics(self._keeper, 0, lateralFriction=0.1, restitution=0.8, **no_damping)
        # The keeper collides only with the ball.
        pybullet.setCollisionFilterGroupMask(self._keeper, 0, 2, 1, **client_kwargs)
        pybullet.setJointMotorControl2(
            self._keeper, 0, pybullet.VELOCITY_CONTROL, force=0, **client_kwargs
        )
        pybullet.setPhysicsEngineParameter(deterministicOverlappingPairs=1, **client_kwargs)
        pybullet.setGravity(0, 0, -9.81, **client_kwargs)
        self._time_step = 0.0

    def step(
        self, positions: Array, speeds: Array, forces: Array, seconds: float
    ) -> tuple[Array, Array]:
        """Advance `ball_states`, and return the keepers' new positions and speeds."""
        client = self.client
        ball = self._ball
        keeper = self._keeper
        if seconds != self._time_step:
            self._time_step = seconds
            set_time_step(client, seconds, math.ceil(seconds * _PHYSICS_HZ - 1e-9))
        # One flat list: thousands of small ones would trigger Python's garbage collector.
        flat_states: list[float] = []
        rows = zip(
            self.ball_states, positions.tolist(), speeds.tolist(), forces.tolist(), strict=True
        )
        for ball_state, position, speed, force in rows:
            ball_position, velocity, angular_velocity = ball_state.tolist()
            # Bullet caches contacts, which would leak from one environment into the next.
            # Setting a collision filter clears that cache.
            pybullet.resetBasePositionAndOrientation(
                ball, ball_position, _IDENTITY_QUATERNION, client
            )
            pybullet.setCollisionFilterGroupMask(ball, -1, 1, -1, client)
            pybullet.resetBaseVelocity(ball, velocity, angular_velocity, client)
            pybullet.resetJointState(keeper, 0, position, speed, client)
            pybullet.setJointMotorControl2(
                keeper, 0, pybullet.TORQUE_CONTROL, force=force, physicsClientId=client
            )
            pybullet.stepSimulation(client)
            ball_position = pybullet.getBasePositionAndOrientation(ball, client)[0]
            velocity, angular_velocity = pybullet.getBaseVelocity(ball, client)
            flat_states += (
                ball_position
                + velocity
                + angular_velocity
                + pybullet.getJointState(keeper, 0, client)[:2]
            )
        states = np.reshape(flat_states, (len(forces), -1))
        self.ball_states = states[:, :9].reshape(-1, 3, 3)
        return states[:, 9], states[:, 10]

    def close(self) -> None:
        self.client = disconnect_client(self.client)
