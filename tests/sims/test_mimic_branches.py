"""Kinematics, dynamics and collisions of off-chain mimic joints, against PyBullet's URDF loader."""

import numpy as np
import pytest
from robot_loading import load_urdf
from urdf_builders import make_arm_urdf, make_joint, make_link

from simyard.services import evaluate
from simyard.sims.arm.geometry.collision import is_in_collision
from simyard.sims.arm.kinematics import compute_forward_kinematics
from simyard.sims.arm.simulation.backend import Arms, make_backend
from simyard.sims.arm.simulation.dynamics import compute_dynamics
from simyard.sims.physics.bullet import pybullet

ANGLES = np.array([0.4, 0.7, -0.5, 0.9])
SPEEDS = np.array([0.8, -0.6, 1.1, 0.5])
# For each joint: the index of its actuator, its multiplier and its offset.
COUPLINGS = {
    "pan": (0, 1, 0),
    "shoulder": (1, 1, 0),
    "elbow": (2, 1, 0),
    "wrist": (3, 1, 0),
    "rod_joint": (1, 1, 0),
    "rocker_joint": (1, -0.5, 0.2),
    "crank_joint": (2, 1, 0),
}


def make_mimic_link(name, parent, xyz, mimic):
    limit = '<limit lower="-3" upper="3" effort="1" velocity="9"/>'
    return make_link(name, 0.2, 1.5) + make_joint(
        f"{name}_joint", parent, name, xyz, extra_xml=limit + mimic
    )


LINKAGE = make_arm_urdf(
    extra=[
        make_mimic_link("rod", "turret", "0 0.1 0.2", '<mimic joint="shoulder"/>'),
        make_mimic_link(
            "rocker", "rod", "0 0 0.2", '<mimic joint="rod_joint" multiplier="-0.5" offset="0.2"/>'
        ),
        make_mimic_link("crank", "upper", "0 -0.1 0.3", '<mimic joint="elbow"/>'),
    ]
)


@pytest.fixture
def robot(tmp_path):
    return load_urdf(tmp_path, LINKAGE)


@pytest.fixture
def reference(robot, tmp_path):
    """The centers of mass, mass matrix and bias at ANGLES and SPEEDS."""
    client = pybullet.connect(pybullet.DIRECT)
    options = {"physicsClientId": client}
    path = str(tmp_path / "arm.urdf")
    flags = pybullet.URDF_USE_INERTIA_FROM_FILE
    body = pybullet.loadURDF(path, useFixedBase=True, flags=flags, **options)
    pybullet.setGravity(0, 0, -9.81, **options)
    indices = range(len(COUPLINGS))
    names = [pybullet.getJointInfo(body, index, **options)[1].decode() for index in indices]
    actuators, multipliers, offsets = np.array([COUPLINGS[name] for name in names]).T
    gearing = np.eye(4)[actuators.astype(int)] * multipliers[:, None]
    angles = (gearing @ ANGLES + offsets).tolist()
    for index in indices:
        pybullet.resetJointState(body, index, angles[index], **options)
    centers = [pybullet.getLinkState(body, index, **options)[0] for index in indices]
    matrix = np.array(pybullet.calculateMassMatrix(body, angles, **options))
    speeds = (gearing @ SPEEDS).tolist()
    bias = pybullet.calculateInverseDynamics(body, angles, speeds, [0.0] * len(names), **options)
    pybullet.disconnect(client)
    return np.array(centers), gearing.T @ matrix @ gearing, gearing.T @ bias


def test_mimic_link_poses_match_pybullet(robot, reference):
    frames = np.empty((len(COUPLINGS) + 1, 3, 4))
    compute_forward_kinematics(robot.chain, ANGLES, frames)
    centers = (
        np.einsum("nij,nj->ni", frames[1:, :, :3], robot.bodies.centers_of_mass) + frames[1:, :, 3]
    )
    np.testing.assert_allclose(np.sort(centers, axis=0), np.sort(reference[0], axis=0), atol=1e-6)


def test_mimic_link_dynamics_match_pybullet(robot, reference):
    matrices, biases = compute_dynamics(robot.chain, robot.bodies, ANGLES[None], SPEEDS[None])
    np.testing.assert_allclose(matrices[0], reference[1], atol=1e-5)
    np.testing.assert_allclose(biases[0], reference[2], atol=1e-4)


@pytest.mark.parametrize("engine", ["mujoco", "pybullet"])
def test_torque_step_accelerates_mimic_links(engine, robot, reference):
    _, matrix, bias = reference
    accelerations = np.array([2.0, -3, 1, 4])
    torques = matrix @ accelerations + bias
    backend = make_backend(engine, robot, 1)
    _, speeds = backend.step_torques(Arms(ANGLES[None], SPEEDS[None]), torques[None], 1e-3)
    backend.close()
    np.testing.assert_allclose((speeds[0] - SPEEDS) / 1e-3, accelerations, atol=0.1)


def test_mimic_link_collision(tmp_path):
    rod = make_mimic_link("rod", "turret", "-0.1 0 0.2", '<mimic joint="shoulder"/>')
    robot = load_urdf(tmp_path, make_arm_urdf(extra=[rod]))
    # The rod is parallel to the upper arm, 0.1 cos(shoulder) away. They collide below 0.0375.
    poses = np.array([[0, -0.9, 0, 0], [0, -1.4, 0, 0]], float)
    assert is_in_collision(robot.chain, robot.shapes, poses).tolist() == [False, True]


@pytest.mark.parametrize("controller", ["servo", "computed-torque"])
def test_ik_solves_arm_with_mimic_links(controller, robot, tmp_path):
    settings = {"task": {"robot": str(tmp_path / "arm.urdf"), "controller": controller}}
    result = evaluate("arm-reach", "ik", episodes=16, settings=settings)
    assert result["metrics"]["success"]["mean"] > 0.9
