"""Each PyBullet world simulates the requested time with the stated motor torques."""

import numpy as np
import pytest

from simyard.sims.arm.library import load_robot
from simyard.sims.arm.simulation.backend import Arms, make_backend
from simyard.sims.goalkeeper import pitch
from simyard.sims.goalkeeper.plant import KeeperPhysics
from simyard.sims.household.floor_plan import NO_INDEX
from simyard.sims.household.simulation import geometry
from simyard.sims.household.simulation.scene import CONTROL_PERIOD, PhysicsScene, make_rest_state

PERIODS = np.arange(2, 251) / 1000
ROCKER_AT_REST = (geometry.ROCKER_LIMIT_ANGLE, 0)


@pytest.mark.parametrize("engine", ["mujoco", "pybullet"])
def test_arm_step_duration(engine):
    """A straight, horizontal arm turns at a constant speed if its torque cancels its damping."""
    robot = load_robot("two-link", None, {})
    backend = make_backend(engine, robot, 1)
    arms = Arms(np.zeros((1, 2)), np.array([[1.0, 0.0]]))
    for seconds in PERIODS:
        angles, _ = backend.step_torques(arms, arms.speeds * robot.drives.damping, seconds)
        assert angles[0, 0] == pytest.approx(seconds, rel=1e-6)
    backend.close()


def test_keeper_step_impulse():
    simulation = KeeperPhysics(1)
    for seconds in PERIODS[:60]:
        _, speeds = simulation.step(np.zeros(1), np.zeros(1), np.array([2.0]), seconds)
        assert speeds[0] == pytest.approx(2.0 * seconds / pitch.KEEPER_MASS, rel=1e-6)
    simulation.close()


@pytest.fixture
def scene():
    scene = PhysicsScene(None)
    yield scene
    scene.close()


def test_wheel_motor_torque(scene):
    """Two wheels of 0.6 N m move 12.25 kg, and spin up 0.001 kg m^2 each."""
    robot_state = make_rest_state(0, 0, 0)
    speeds = []
    for _ in range(6):
        robot_state, _, _ = scene.step(robot_state, [50, 50, 0, 0], NO_INDEX, ROCKER_AT_REST)
        speeds.append(robot_state[2][0])
    radius = geometry.WHEEL_RADIUS
    expected = 2 * 0.6 / radius / (12.25 + 2 * 0.001 / radius**2)
    assert (speeds[5] - speeds[1]) / (4 * CONTROL_PERIOD) == pytest.approx(expected, rel=0.03)


def test_elbow_motor_torque(scene):
    """The forearm hangs down, so only the motor's 0.3 N m acts on its inertia about the elbow."""
    robot_state = (
        *make_rest_state(0, 0, 0)[:4],
        [[0.0], [0.0], [np.pi / 2], [-np.pi]],
        [[0.0]] * 4,
    )
    robot_state, _, _ = scene.step(robot_state, [0, 0, 0, 50], NO_INDEX, ROCKER_AT_REST)
    expected = 0.3 * CONTROL_PERIOD / (0.0007 + 0.15 * 0.11**2)
    assert robot_state[5][3][0] == pytest.approx(expected, rel=0.05)


def test_rocker_spring_torque(scene):
    """The torque of 0.03 N m on 0.0002 kg m^2 adds 7.5 rad/s in a tick."""
    _, (angle, speed), _ = scene.step(make_rest_state(0, 0, 0), [0] * 4, NO_INDEX, (0.1, -3.6))
    assert speed == pytest.approx(-3.6 + 0.03 * CONTROL_PERIOD / 0.0002, rel=0.02)
    assert angle > 0

    """A torque of 0.03 N m on 0.0002 kg m^2 adds 7.5 rad/s in one control period."""
