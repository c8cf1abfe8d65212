"""Simulation of a batch of arms in PyBullet."""

from collections.abc import Callable

import numpy as np

from simyard.sims.arm.robot import GRAVITY, Robot
from simyard.sims.arm.simulation.backend import (
    Arms,
    count_substeps,
    get_actuated_bodies,
    limit_speeds,
    make_gear_matrix,
)
from simyard.sims.arm.simulation.passive_efforts import compute_passive_efforts
from simyard.sims.common.arrays import Array
from simyard.sims.physics.bullet import (
    disconnect_client,
    pybullet,
    require_pybullet,
    set_time_step,
    use_direct_solver,
)
from simyard.sims.physics.divergence import DivergenceError

_TORQUE_HZ = 240
_MOTOR_HZ = 120


class PyBulletBackend:
    """A `PhysicsBackend` with one body for the batch: each arm's state is set, stepped and read.

    A PyBullet client takes 35 MB, so this keeps memory constant, and it leaves no hidden state.
    PyBullet integrates the rigid bodies and solves the motors. What it lacks is added as torques
    by `compute_passive_efforts`. Those are constant during a call, so an arm on which they change
    quickly is stepped one substep at a time.
    """

    def __init__(self, robot: Robot, count: int, time_scale: float) -> None:
        require_pybullet("task.engine=pybullet")
        self.client = pybullet.connect(pybullet.DIRECT)
        self._client_kwargs = {"physicsClientId": self.client}
        self._robot = robot
        self._motor_hz = _MOTOR_HZ / time_scale
        chain = robot.chain
        bodies = robot.bodies
        self._gear_matrix = make_gear_matrix(robot)
        self._links = links = list(range(len(chain.axes)))
        self._actuated_links = get_actuated_bodies(robot).tolist()
        parent_pivots = np.vstack([np.zeros(3), chain.pivots])[chain.parents]
        joint_types = np.where(
            chain.is_prismatic, pybullet.JOINT_PRISMATIC, pybullet.JOINT_REVOLUTE
        )
        # The default solver stops unconverged, so an arm that its motors should hold would sag.
        pybullet.setPhysicsEngineParameter(
            numSolverIterations=20_000, solverResidualThreshold=1e-14, **self._client_kwargs
        )
        mimic_links = set(links) - set(self._actuated_links)
        if not mimic_links:  # The direct solver is faster, but wrong for gear constraints.
            use_direct_solver(self.client)
        self._body_id = pybullet.createMultiBody(
            linkMasses=bodies.masses.tolist(),
            linkCollisionShapeIndices=[-1] * len(links),
            linkVisualShapeIndices=[-1] * len(links),
            linkPositions=(chain.pivots - parent_pivots).tolist(),
            linkOrientations=[(0, 0, 0, 1)] * len(links),
            linkInertialFramePositions=(bodies.centers_of_mass - chain.pivots).tolist(),
            linkInertialFrameOrientations=bodies.principal_quaternions.tolist(),
            linkParentIndices=chain.parents.tolist(),
            linkJointTypes=joint_types.tolist(),
            linkJointAxis=chain.axes.tolist(),
            **self._client_kwargs,
        )
        self._scale_masses([1.0] * len(links))
        for link in mimic_links:
            self._add_gear_constraint(
                self._actuated_links[chain.dof_indices[link]], link, chain.gear_ratios[link]
            )
        pybullet.setGravity(0, 0, -GRAVITY, **self._client_kwargs)
        # Bullet's default damping is an air drag that a real arm does not have. Its speed limit
        # would clip a light joint's intermediate speed, before the motor has acted.
        pybullet.changeDynamics(
            self._body_id,
            -1,
            linearDamping=0,
            angularDamping=0,
            maxJointVelocity=1e9,
            **self._client_kwargs,
        )
        self._disable_motors()

    def step_torques(self, arms: Arms, torques: Array, seconds: float) -> tuple[Array, Array]:
        robot = self._robot
        substep_count = count_substeps(seconds, _TORQUE_HZ)
        time_step = seconds / substep_count

        def is_steady(arms: Arms, torques: Array, remaining_count: int) -> Array:
            """Return which arms have no armature, and will reach no speed or position limit."""
            drives = robot.drives
            seconds = time_step * remaining_count
            _, speeds = compute_passive_efforts(robot, arms, seconds, torques)
            distances = np.minimum(robot.chain.high - arms.angles, arms.angles - robot.chain.low)
            is_free = (np.abs(speeds) < drives.max_speed) & (distances > drives.max_speed * seconds)
            return np.asarray((is_free & (drives.armature == 0)).all(axis=1))

        def advance(arms: Arms, torques: Array, count: int) -> tuple[Array, Array]:
            passive_efforts, _ = compute_passive_efforts(robot, arms, time_step * count, torques)
            set_time_step(self.client, time_step * count, count)
            return self._simulate(arms, torques + passive_efforts)

        self._disable_motors()
        return _step_adaptively(arms, torques, substep_count, is_steady, advance)

    def step_motors(self, arms: Arms, setpoints: Array, seconds: float) -> tuple[Array, Array]:
        robot = self._robot
        substep_count = count_substeps(seconds, self._motor_hz)
        time_step = seconds / substep_count

        def is_steady(arms: Arms, setpoints: Array, remaining_count: int) -> Array:
            """Return which arms reach their setpoints within a substep, and then hold them."""
            _, speeds = compute_passive_efforts(robot, arms, time_step, setpoints=setpoints)
            return np.asarray((speeds == setpoints).all(axis=1))

        def advance(arms: Arms, setpoints: Array, count: int) -> tuple[Array, Array]:
            setpoints = limit_speeds(robot, setpoints, arms.angles, time_step * count)
            # At constant speeds, one long step is the same as several short ones.
            efforts, _ = compute_passive_efforts(
                robot, arms, time_step * count, setpoints=setpoints
            )
            set_time_step(self.client, time_step * count, 1)
            return self._simulate(arms, efforts, setpoints)

        return _step_adaptively(arms, setpoints, substep_count, is_steady, advance)

    def close(self) -> None:
        self.client = disconnect_client(self.client)

    def _simulate(
        self, arms: Arms, efforts: Array, setpoints: Array | None = None
    ) -> tuple[Array, Array]:
        """Call `stepSimulation` once for each arm."""
        body_id = self._body_id
        links = self._links
        actuated_links = self._actuated_links
        client = self.client
        set_motor_control = pybullet.setJointMotorControlArray
        max_efforts = self._robot.drives.max_effort.tolist()
        angles = arms.angles.dot(self._gear_matrix)[..., None]
        speeds = arms.speeds.dot(self._gear_matrix)[..., None]
        # Convert one row at a time: thousands of live lists would trigger garbage collection.
        readings: list[float] = []
        for i in range(len(efforts)):
            if arms.mass_scales is not None:
                self._scale_masses(arms.mass_scales[i].tolist())
            joint_state = angles[i].tolist(), speeds[i].tolist()
            pybullet.resetJointStatesMultiDof(body_id, links, *joint_state, client)
            set_motor_control(
                body_id,
                actuated_links,
                pybullet.TORQUE_CONTROL,
                forces=efforts[i].tolist(),
                physicsClientId=client,
            )
            if setpoints is not None:
                set_motor_control(
                    body_id,
                    actuated_links,
                    pybullet.VELOCITY_CONTROL,
                    targetVelocities=setpoints[i].tolist(),
                    forces=max_efforts,
                    physicsClientId=client,
                )
            pybullet.stepSimulation(client)
            for joint in pybullet.getJointStates(body_id, actuated_links, client):
                readings += joint[:2]
        joint_states = np.array(readings).reshape(*efforts.shape, 2)
        return joint_states[..., 0], joint_states[..., 1]

    def _disable_motors(self) -> None:
        """Disable PyBullet's default velocity motors, which would resist any applied torque."""
        zero_forces = [0] * len(self._links)
        pybullet.setJointMotorControlArray(
            self._body_id,
            self._links,
            pybullet.VELOCITY_CONTROL,
            forces=zero_forces,
            **self._client_kwargs,
        )

    def _scale_masses(self, mass_scales: list[float]) -> None:
        rows = zip(
            mass_scales,
            self._robot.bodies.masses.tolist(),
            self._robot.bodies.principal_moments.tolist(),
            strict=True,
        )
        for link, (mass_scale, mass, (x, y, z)) in enumerate(rows):
            moments = mass_scale * x, mass_scale * y, mass_scale * z
            pybullet.changeDynamics(
                self._body_id,
                link,
                mass_scale * mass,
                localInertiaDiagonal=moments,
                **self._client_kwargs,
            )

    def _add_gear_constraint(self, actuated_link: int, mimic_link: int, ratio: float) -> None:
        """Enforce a mimic joint, since PyBullet ignores a URDF's <mimic> tags."""
        link_pair = self._body_id, actuated_link, self._body_id, mimic_link
        origin = 0, 0, 0
        constraint_id = pybullet.createConstraint(
            *link_pair, pybullet.JOINT_GEAR, (1, 0, 0), origin, origin, **self._client_kwargs
        )
        pybullet.changeConstraint(
            constraint_id, gearRatio=-1 / ratio, maxForce=1e9, **self._client_kwargs
        )


def _step_adaptively(
    arms: Arms,
    inputs: Array,
    substep_count: int,
    is_steady: Callable[[Arms, Array, int], Array],
    advance: Callable[[Arms, Array, int], tuple[Array, Array]],
) -> tuple[Array, Array]:
    """Advance each arm by single substeps until it is steady, and then by all that remain."""
    arms = arms._replace(angles=arms.angles.copy(), speeds=arms.speeds.copy())
    pending = np.arange(len(inputs))
    for remaining_count in range(substep_count, 0, -1):
        can_finish = np.ones(len(pending), bool)
        if remaining_count > 1:
            can_finish = is_steady(arms.select(pending), inputs[pending], remaining_count)
        for rows, count in ((pending[can_finish], remaining_count), (pending[~can_finish], 1)):
            if len(rows):
                state = advance(arms.select(rows), inputs[rows], count)
                arms.angles[rows], arms.speeds[rows] = state
                if not (is_finite := np.isfinite(np.hstack(state)).all(axis=1)).all():
                    index = int(rows[np.argmin(is_finite)])
                    raise DivergenceError(index, "Its state has a NaN or an infinite value.")
        pending = pending[~can_finish]
        if not len(pending):
            break
    return arms.angles, arms.speeds
