"""Each engine's joint motors, and the passive efforts' solver, against independent answers."""

import numpy as np
import pybullet
import pytest
from urdf_builders import ARM_URDFS, LIMIT_TEMPLATE, make_arm_urdf, make_joint, make_link

from simyard.sims.arm.library import BUILT_IN_ROBOTS
from simyard.sims.arm.model import ReachModel
from simyard.sims.arm.plant import ArmPlant
from simyard.sims.arm.settings import ReachSettings
from simyard.sims.arm.simulation.active_set import allocate_problem, solve_velocities

ROLL_LIMIT = '<limit lower="-3" upper="3" effort="1.5" velocity="3"/>'
ROLL_DYNAMICS = '<dynamics damping="2" friction="1"/>'
CUSTOM_ARMS = {
    "mimic": ARM_URDFS["mimic"],
    "scara": ARM_URDFS["scara"],
    "payload": make_arm_urdf(
        extra=(
            make_link("payload", 0.1, 5),
            make_joint(
                "roll",
                "hand",
                "payload",
                "0 0 0.15",
                "1 0 0",
                extra_xml=LIMIT_TEMPLATE.format(effort=100),
            ),
        )
    ),
    "weak wrist": make_arm_urdf(
        extra=(
            make_link("flange", 0.05, 0.2),
            make_joint(
                "roll", "hand", "flange", "0 0 0.15", "0 0 1", extra_xml=ROLL_LIMIT + ROLL_DYNAMICS
            ),
            make_link("tcp"),
            make_joint("to_tcp", "flange", "tcp", "0 0 0.05", kind="fixed"),
        )
    ),
}


@pytest.fixture(params=["mujoco", "pybullet"])
def make_plant(request, tmp_path):
    plants = []

    def create_plant(name, arm_count=1):
        if name in CUSTOM_ARMS:
            (tmp_path / "arm.urdf").write_text(CUSTOM_ARMS[name])
            name = str(tmp_path / "arm.urdf")
        model = ReachModel(ReachSettings(robot=name, engine=request.param))
        plants.append(ArmPlant(arm_count, model))
        starts = np.random.default_rng(0).uniform(
            *model.get_bounds_around_home(0.3), (arm_count, len(model.joint_scales))
        )
        plants[-1].reset_state(np.arange(arm_count), starts, None)
        return plants[-1]

    yield create_plant
    for plant in plants:
        plant.close()


@pytest.mark.parametrize("name", [*BUILT_IN_ROBOTS, *CUSTOM_ARMS])
def test_zero_command_holds_the_arm(name, make_plant):
    plant = make_plant(name, arm_count=8)
    start = plant.joints.angles.copy()
    for _ in range(60):
        plant.drive_speeds(np.zeros_like(start), plant.model.period)
    np.testing.assert_allclose(plant.joints.angles, start, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("setpoint", "expected"), [(0.2, 0.2), (3.0, 0.25), (-3.0, -0.25)])
def test_weak_wrist_terminal_velocity(setpoint, expected, make_plant):
    """The top speed is (1.5 N m of effort - 1 N m of friction) / 2 N m s of damping."""
    plant = make_plant("weak wrist")
    plant.drive_speeds(np.array([[0, 0, 0, 0, setpoint]]), 0.25)
    assert plant.joints.speeds[0, 4] == pytest.approx(expected, rel=1e-4)


def test_weak_wrist_stops_from_above_its_top_speed(make_plant):
    plant = make_plant("weak wrist")
    plant.joints.speeds[0, 4] = 1.0
    plant.drive_speeds(np.zeros((1, 5)), 0.05)
    assert plant.joints.speeds[0, 4] == pytest.approx(0, abs=1e-7)


def test_saturated_motors_match_converged_pybullet(make_plant, tmp_path):
    plant = make_plant("payload")
    joint_indices = range(5)
    client = pybullet.connect(pybullet.DIRECT)
    options = {"physicsClientId": client}
    flags = pybullet.URDF_USE_INERTIA_FROM_FILE
    body = pybullet.loadURDF(str(tmp_path / "arm.urdf"), useFixedBase=True, flags=flags, **options)
    pybullet.setGravity(0, 0, -9.81, **options)
    pybullet.changeDynamics(body, -1, linearDamping=0, angularDamping=0, **options)
    pybullet.setPhysicsEngineParameter(
        fixedTimeStep=1 / 120, numSolverIterations=20_000, solverResidualThreshold=1e-20, **options
    )
    for index in joint_indices:
        pybullet.resetJointState(body, index, plant.joints.angles[0, index], **options)
    saturated_step_count = 0
    for setpoints in np.random.default_rng(1).uniform(-1.2, 1.2, (6, 5)).repeat(3, axis=0):
        pybullet.setJointMotorControlArray(
            body,
            joint_indices,
            pybullet.VELOCITY_CONTROL,
            targetVelocities=setpoints,
            forces=plant.robot.drives.max_effort,
            **options,
        )
        pybullet.stepSimulation(client)
        plant.drive_speeds(setpoints[None], 1 / 120)
        states = pybullet.getJointStates(body, joint_indices, client)
        expected_angles, expected_speeds = np.array([state[:2] for state in states]).T
        np.testing.assert_allclose(plant.joints.speeds[0], expected_speeds, atol=1e-4)
        np.testing.assert_allclose(plant.joints.angles[0], expected_angles, atol=1e-5)
        saturated_step_count += np.abs(expected_speeds - setpoints).max() > 0.01
    pybullet.disconnect(client)
    assert saturated_step_count >= 3


@pytest.mark.parametrize("joint_count", [1, 2, 7, 32])
def test_solver_meets_the_optimality_conditions(joint_count):
    """No joint can lower the convex objective in either direction, on ill-conditioned problems."""
    rng = np.random.default_rng(joint_count)
    problem = allocate_problem(joint_count)
    for _ in range(300):
        basis = np.linalg.qr(rng.normal(size=(joint_count, joint_count)))[0]
        problem.matrix[:] = basis * 10 ** rng.uniform(-6, 2, joint_count) @ basis.T
        problem.momentum[:] = rng.normal(size=joint_count)
        problem.motor[:] = rng.choice([0, 0.1, 2], joint_count)
        problem.friction[:] = rng.choice([0, 0.1, 2], joint_count)
        problem.target[:] = rng.choice([-3, -1, 0, 0.5], joint_count)
        problem.lower[:] = rng.choice([-2, -1, 0], joint_count)
        problem.upper[:] = rng.choice([0, 2], joint_count)
        solve_velocities(problem)
        velocity = problem.velocity
        np.testing.assert_array_equal(velocity.clip(problem.lower, problem.upper), velocity)
        gradient = problem.matrix @ velocity - problem.momentum
        for direction, bound in ((1, problem.upper), (-1, problem.lower)):
            perturbed = velocity + 1e-12 * direction
            slope = gradient + problem.motor * np.sign(perturbed - problem.target)
            slope += problem.friction * np.sign(perturbed)
            assert (direction * slope[velocity != bound] > -1e-7).all()
