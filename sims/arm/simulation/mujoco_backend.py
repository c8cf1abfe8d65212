"""Simulation of a batch of arms in MuJoCo.

MuJoCo has neither velocity motors nor speed limits, and a stiff actuator chatters when its force is
clamped. Both are built here from constraints. A separate, massive body slides at 1 m/s, so that a
fixed tendon of length `angle - speed * slide` is at rest when its joint moves at `speed`:

- Dry friction on the tendon is a velocity motor, whose effort limit is the friction force.
- A limit on the tendon, always active and without stiffness, bounds the joint's speed on one side.
  The bounds of `compute_speed_bounds` also enforce position limits, without any penetration.
"""

from itertools import product

import mujoco
import numpy as np

from simyard.sims.arm.robot import Robot
from simyard.sims.arm.simulation.backend import (
    Arms,
    compute_speed_bounds,
    count_substeps,
    get_actuated_bodies,
    limit_speeds,
    make_gear_matrix,
)
from simyard.sims.arm.simulation.mujoco_spec import RIGID_IMPEDANCE, make_robot_spec
from simyard.sims.common.arrays import Array, clip_array
from simyard.sims.physics.mujoco_batch import make_batch, step_batch

_TORQUE_HZ = 80
_MOTOR_HZ = 20
_WEAK_MOTOR_HZ = 60  # For motors that take longer than a substep at `_MOTOR_HZ` to reach cruise
_SLIDER_MASS = 1e10  # kg
_VELOCITY_SOLREF = (0, -1e14)  # No stiffness, and damping that stops any slip within a substep
_COMPLIANCE = 1e-6  # A constraint's acceleration error under its joint's maximum effort, in rad/s^2
_SPEED_TOLERANCE = 1e-5  # rad/s
_UNUSED_STAGES = "CONTACT", "ACTUATION", "SENSOR", "SPRING", "ISLAND", "REFSAFE"


class MuJoCoBackend:
    """A `PhysicsBackend` with a model for each kind of input, compiled on first use."""

    def __init__(self, robot: Robot, count: int, time_scale: float) -> None:
        self._robot = robot
        self._count = count
        self._batches: dict[tuple[bool, bool], _ArmBatch] = {}
        ramp_seconds = (robot.tuning.inertia * robot.tuning.cruise / robot.drives.max_effort).max()
        is_weak = ramp_seconds > time_scale / _MOTOR_HZ
        self._motor_hz = (_WEAK_MOTOR_HZ if is_weak else _MOTOR_HZ) / time_scale

    def step_torques(self, arms: Arms, torques: Array, seconds: float) -> tuple[Array, Array]:
        chain = self._robot.chain
        batch = self._get_batch(has_motors=False, has_bounds=True)
        substep_count = count_substeps(seconds, _TORQUE_HZ)
        time_step = seconds / substep_count
        # With angles half a substep ahead of speeds, semi-implicit Euler is the leapfrog method,
        # whose error is of second order.
        angles = clip_array(arms.angles + time_step / 2 * arms.speeds, chain.low, chain.high)
        batch.load(arms._replace(angles=angles), self._compute_bounds(angles, seconds), time_step)
        batch.set_torques(torques)
        batch.step(substep_count)
        angles, speeds = batch.get_joint_state()
        return angles - time_step / 2 * speeds, speeds

    def step_motors(self, arms: Arms, setpoints: Array, seconds: float) -> tuple[Array, Array]:
        # Bounds cost time, and matter only if a motor is overpowered. Those arms are redone.
        angles, speeds = self._track_setpoints(arms, setpoints, seconds, has_bounds=False)
        excess = np.abs(speeds - limit_speeds(self._robot, speeds, arms.angles, seconds))
        if np.count_nonzero(is_excessive := excess > _SPEED_TOLERANCE):
            rows = is_excessive.any(axis=1)
            angles[rows], speeds[rows] = self._track_setpoints(
                arms.select(rows), setpoints[rows], seconds, has_bounds=True
            )
        return angles, speeds

    def close(self) -> None:
        self._batches.clear()

    def _track_setpoints(
        self, arms: Arms, setpoints: Array, seconds: float, has_bounds: bool
    ) -> tuple[Array, Array]:
        batch = self._get_batch(has_motors=True, has_bounds=has_bounds)
        coefficients = -setpoints
        if has_bounds:
            coefficients = np.hstack([coefficients, self._compute_bounds(arms.angles, seconds)])
        substep_count = count_substeps(seconds, self._motor_hz)
        batch.load(arms, coefficients, seconds / substep_count)
        for _ in range(substep_count):
            batch.set_warm_start(setpoints)
            batch.step(1)
        return batch.get_joint_state()

    def _compute_bounds(self, angles: Array, seconds: float) -> Array:
        """Return the slider's coefficients [n, 2 * joints] in the tendons that bound speeds."""
        lower, upper = compute_speed_bounds(self._robot, angles, seconds)
        return np.hstack([-lower, upper])

    def _get_batch(self, has_motors: bool, has_bounds: bool) -> _ArmBatch:
        key = has_motors, has_bounds
        if key not in self._batches:
            model = _compile_model(self._robot, has_motors, has_bounds)
            self._batches[key] = _ArmBatch(self._robot, model, self._count)
        return self._batches[key]


class _ArmBatch:
    """MuJoCo's simulations, in terms of actuated joints. n arms are loaded into the first n."""

    def __init__(self, robot: Robot, model: mujoco.MjModel, count: int) -> None:
        self._batch = batch = make_batch(model, count)
        self._gear_matrix = make_gear_matrix(robot)
        self._dofs = get_actuated_bodies(robot)
        # The slider is the last body and the last degree of freedom.
        batch.qvel[:, -1] = 1
        self._initial_state = batch.state[0].copy()
        self._angles = batch.qpos[:, :-1]
        self._speeds = batch.qvel[:, :-1]
        self._efforts = batch.qfrc_applied
        self._warm_start = batch.qacc_warmstart[:, :-1]
        self._slider_coefficients = batch.expand("wrap_prm")[:, 1::2]
        self._time_steps = batch.expand("opt.timestep")
        self._rows = slice(0)

    def load(self, arms: Arms, slider_coefficients: Array, time_step: float) -> None:
        """Overwrite the whole state, warm start included, so that no earlier step matters."""
        batch = self._batch
        self._rows = rows = slice(len(arms.angles))
        batch.state[:] = self._initial_state
        self._angles[rows] = arms.angles.dot(self._gear_matrix)
        self._speeds[rows] = arms.speeds.dot(self._gear_matrix)
        self._slider_coefficients[rows] = slider_coefficients
        self._time_steps[:] = time_step
        if arms.friction is not None:
            batch.expand("dof_frictionloss")[rows, self._dofs] = arms.friction
        # Without `set_const`: the constants that it derives from masses only soften constraints.
        if (scales := arms.mass_scales) is not None:
            model = batch.model
            batch.expand("body_mass")[rows, 1:-1] = model.body_mass[1:-1] * scales
            batch.expand("body_inertia")[rows, 1:-1] = model.body_inertia[1:-1] * scales[..., None]

    def set_torques(self, torques: Array) -> None:
        self._efforts[self._rows, self._dofs] = torques

    def set_warm_start(self, final_speeds: Array) -> None:
        """Start the solver from the accelerations that reach `final_speeds` in one substep."""
        changes = final_speeds.dot(self._gear_matrix) - self._speeds[self._rows]
        self._warm_start[self._rows] = changes / self._time_steps[0]

    def step(self, substep_count: int) -> None:
        count = self._rows.stop
        ids = None if count == len(self._angles) else np.arange(count)
        step_batch(self._batch, ids, substep_count)

    def get_joint_state(self) -> tuple[Array, Array]:
        rows = self._rows
        return self._angles[rows].take(self._dofs, 1), self._speeds[rows].take(self._dofs, 1)


def _compile_model(robot: Robot, has_motors: bool, has_bounds: bool) -> mujoco.MjModel:
    """Return a model whose tendons are each joint's motor, then lower bound, then upper bound."""
    spec = make_robot_spec(robot)
    option = spec.option
    # This integrator solves constraints together with implicit damping, and is stable at any step.
    option.integrator = mujoco.mjtIntegrator.mjINT_DISCRETE
    option.tolerance = 1e-10 / _SLIDER_MASS  # MuJoCo multiplies it by the mass matrix's trace.
    for stage in _UNUSED_STAGES:
        option.disableflags |= getattr(mujoco.mjtDisableBit, f"mjDSBL_{stage}")
    for equality in spec.equalities:
        equality.solref = _VELOCITY_SOLREF
    for joint in spec.joints:
        joint.limited = mujoco.mjtLimited.mjLIMITED_FALSE
        joint.solref_friction = _VELOCITY_SOLREF
        joint.solimp_friction = RIGID_IMPEDANCE
    for body in spec.bodies[1:]:
        body.simple = False  # A simple body's mass matrix is a constant, which ignores scaling.
    slider = spec.worldbody.add_body(explicitinertial=True, mass=1, inertia=(1, 1, 1))
    slider.add_joint(
        name="slider", type=mujoco.mjtJoint.mjJNT_SLIDE, axis=(1, 0, 0), armature=_SLIDER_MASS
    )
    max_efforts = robot.drives.max_effort
    dofs = get_actuated_bodies(robot)
    if has_motors:
        for dof, max_effort in zip(dofs, max_efforts, strict=True):
            _add_tendon(spec, dof, 1).frictionloss = max_effort
    if has_bounds:
        for sign, dof in product((1, -1), dofs):
            _add_tendon(spec, dof, sign).range = 1e6, np.inf  # Too short, so it may only lengthen.
    model = spec.compile()
    # A constraint's compliance is its inverse weight times `1 - impedance`.
    inverse_weights = _COMPLIANCE / max_efforts / (1 - mujoco.mjMAXIMP)
    model.tendon_invweight0 = np.resize(inverse_weights, model.ntendon)
    model.dof_invweight0[:-1] = inverse_weights[robot.chain.dof_indices]
    return model


def _add_tendon(spec: mujoco.MjSpec, dof: int, sign: int) -> mujoco.MjsTendon:
    """Add a tendon on a joint and the slider, whose coefficient `_ArmBatch.load` sets."""
    tendon = spec.add_tendon()
    tendon.wrap_joint(f"joint{dof}", sign)
    tendon.wrap_joint("slider", 1)
    tendon.solref_friction = tendon.solref_limit = _VELOCITY_SOLREF
    tendon.solimp_friction = tendon.solimp_limit = RIGID_IMPEDANCE
    return tendon
