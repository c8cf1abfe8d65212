"""The arm's kinematics, dynamics and collisions, against PyBullet's own and closed forms."""

import numpy as np
import pybullet
import pybullet_data
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.optimize import nnls
from scipy.spatial.transform import Rotation
from urdf_builders import ARM_URDFS

from simyard.sims.arm.geometry.collision import compute_distances
from simyard.sims.arm.geometry.gjk import compute_hull_distance
from simyard.sims.arm.kinematics import compute_pose_errors, make_poses
from simyard.sims.arm.library import BUILT_IN_ROBOTS
from simyard.sims.arm.model import ReachModel
from simyard.sims.arm.plant import ArmPlant
from simyard.sims.arm.robot import FLOOR
from simyard.sims.arm.settings import ReachSettings

FIRST_ROW = np.array([0])


def make_model(robot="iiwa", **settings):
    return ReachModel(ReachSettings(robot=str(robot), **settings))


def sample_configurations(model, count):
    workspace = model.robot.workspace
    return np.random.default_rng(1).uniform(
        workspace.low, workspace.high, (count, len(workspace.low))
    )


class PyBulletReference:
    """The same file, loaded by PyBullet's URDF loader."""

    def __init__(self, path, model):
        self.client = pybullet.connect(pybullet.DIRECT)
        self.client_kwargs = {"physicsClientId": self.client}
        flags = pybullet.URDF_USE_INERTIA_FROM_FILE
        self.body_id = pybullet.loadURDF(
            str(path), useFixedBase=True, flags=flags, **self.client_kwargs
        )
        count = pybullet.getNumJoints(self.body_id, **self.client_kwargs)
        infos = [pybullet.getJointInfo(self.body_id, k, **self.client_kwargs) for k in range(count)]
        self.joint_indices = [
            [info[1].decode() for info in infos].index(n) for n in model.robot.joints
        ]
        self.tool_index = [info[12].decode() for info in infos].index(model.robot.tool)

    def set_joint_angles(self, angles):
        for joint, angle in zip(self.joint_indices, angles, strict=True):
            pybullet.resetJointState(self.body_id, joint, angle, **self.client_kwargs)


@pytest.fixture
def make_reference():
    references = []
    yield lambda *arguments: references.append(PyBulletReference(*arguments)) or references[-1]
    for reference in references:
        pybullet.disconnect(reference.client)


@pytest.fixture(params=["mujoco", "pybullet"])
def make_plant(request):
    plants = []

    def create_plant(model, angles):
        model.settings = model.settings.model_copy(update={"engine": request.param})
        plants.append(ArmPlant(1, model))
        plants[-1].reset_state(
            FIRST_ROW, np.array([angles], float), lambda _, low, high, n: high * np.ones(n)
        )
        return plants[-1]

    yield create_plant
    for plant in plants:
        plant.close()


@pytest.fixture
def scara_path(tmp_path):
    (tmp_path / "scara.urdf").write_text(ARM_URDFS["scara"])
    return tmp_path / "scara.urdf"


@pytest.mark.parametrize(
    ("name", "tool"),
    [("iiwa", "lbr_iiwa_link_7"), ("panda", None), ("xarm6", "link6"), ("scara", "quill")],
)
def test_tool_pose_matches_pybullet(name, tool, make_reference, scara_path):
    path = BUILT_IN_ROBOTS.get(name, scara_path)
    model = make_model(path, tool=tool)
    reference = make_reference(path, model)
    angles = sample_configurations(model, 30)
    for configuration, pose in zip(angles, model.kinematics(angles)[0], strict=True):
        reference.set_joint_angles(configuration)
        position, quaternion = pybullet.getLinkState(
            reference.body_id, reference.tool_index, 0, 1, **reference.client_kwargs
        )[4:6]
        np.testing.assert_allclose(pose[:, 3], position, atol=1e-5)
        np.testing.assert_allclose(
            pose[:, :3], Rotation.from_quat(quaternion).as_matrix(), atol=1e-5
        )


@pytest.mark.parametrize("kind", ["gripper", "mimic", "scara"])
def test_jacobian_matches_finite_differences(kind, tmp_path):
    (tmp_path / "a.urdf").write_text(ARM_URDFS[kind])
    model = make_model(tmp_path / "a.urdf")
    angles = sample_configurations(model, 20)
    poses, jacobians = model.kinematics(angles)
    for joint, perturbation in enumerate(1e-6 * np.eye(angles.shape[1])):
        displacement = compute_pose_errors(model.kinematics(angles + perturbation)[0], poses)
        np.testing.assert_allclose(displacement / 1e-6, jacobians[..., joint], atol=1e-5)


@given(st.integers(0, 10**6))
def test_pose_errors_match_scipy(seed):
    rotations = Rotation.random(2, rng=seed)
    goal, pose = np.dstack([rotations.as_matrix(), [[1, 2, 3], [0, 1, 1]]])
    expected = [1, 1, 2, *(rotations[0] * rotations[1].inv()).as_rotvec()]
    np.testing.assert_allclose(compute_pose_errors(goal[None], pose[None])[0], expected, atol=1e-7)


def test_inverse_kinematics_reports_unreachable_goal():
    model = make_model()
    goals = make_poses(np.array([[0.5, 0.2, 0.4], [1.5, 0, 0.4]]))
    angles, solved = model.inverse_kinematics(
        goals, np.tile(model.robot.workspace.home_position, (2, 1))
    )
    assert solved.tolist() == [True, False]
    np.testing.assert_allclose(model.kinematics(angles)[0][0, :, 3], goals[0, :, 3], atol=1e-3)


@pytest.mark.parametrize("name", ["iiwa", "scara"])
def test_dynamics_match_pybullet(name, make_reference, scara_path):
    path = BUILT_IN_ROBOTS.get(name, scara_path)
    model = make_model(path)
    reference = make_reference(path, model)
    angles = sample_configurations(model, 10)
    pybullet.setGravity(0, 0, -9.81, **reference.client_kwargs)
    speeds, accelerations = np.random.default_rng(2).normal(size=(2, *angles.shape))
    mass_matrices, bias = model.dynamics(angles, speeds)
    for k, state in enumerate(np.stack([angles, speeds, accelerations], axis=1).tolist()):
        expected = pybullet.calculateInverseDynamics(
            reference.body_id, *state, **reference.client_kwargs
        )
        np.testing.assert_allclose(
            mass_matrices[k] @ accelerations[k] + bias[k], expected, atol=2e-3
        )


def compute_two_link_derivatives(_, x, torques):
    """The closed form of Busoniu's ApproxRL toolbox."""
    _, a2, w1, w2 = x
    m1, m2 = 1.25, 0.8
    length = 0.4
    center = 0.2
    p1 = m1 * center**2 + m2 * length**2 + m1 * length**2 / 3
    p2, p3 = m2 * center**2 + m2 * length**2 / 3, m2 * length * center
    cos, sin = np.cos(a2), np.sin(a2)
    mass = [[p1 + p2 + 2 * p3 * cos, p2 + p3 * cos], [p2 + p3 * cos, p2]]
    coriolis_damping = np.array(
        [[0.08 - p3 * w2 * sin, -p3 * (w1 + w2) * sin], [p3 * w1 * sin, 0.02]]
    )
    return [w1, w2, *np.linalg.solve(mass, torques - coriolis_damping @ [w1, w2])]


@pytest.mark.parametrize("seed", range(3))
def test_two_link_matches_closed_form(seed, make_plant):
    rng = np.random.default_rng(seed)
    start = rng.uniform(-3, 3, 2)
    plant = make_plant(make_model("two-link"), start)
    x = [*start, 0, 0]
    actual = []
    expected = []
    for torques in rng.uniform((-1, -0.3), (1, 0.3), (8, 2)).repeat(5, axis=0):
        plant.apply_torques(torques[None], 0.05)
        x = solve_ivp(
            compute_two_link_derivatives, (0, 0.05), x, args=(torques,), rtol=1e-9, atol=1e-9
        ).y[:, -1]
        actual.append(np.hstack(plant.joints)[0])
        expected.append(x)
    assert (
        np.abs(np.subtract(actual, expected)).max(axis=0) < 0.01 * np.ptp(expected, axis=0)
    ).all()


def test_mass_and_friction_randomization(make_plant):
    def get_initial_speeds(**settings):
        plant = make_plant(make_model("two-link", **settings), [0, 1])
        plant.apply_torques(np.array([[1.4, -0.5]]), 0.002)
        return plant.joints.speeds[0]

    np.testing.assert_allclose(
        get_initial_speeds(mass_spread=0.5), get_initial_speeds() / 1.5, rtol=0.01
    )
    speeds = get_initial_speeds(friction=0.1)
    friction = 0.1 * make_model("two-link").robot.tuning.torque
    accelerations = compute_two_link_derivatives(
        0, [0, 1, 0, 0], [1.4, -0.5] - friction * np.sign(speeds)
    )[2:]
    np.testing.assert_allclose(speeds, 0.002 * np.array(accelerations), rtol=0.01)


def test_damped_wrist_terminal_velocity(make_plant):
    """PyBullet's own damping diverges here."""
    model = make_model()
    plant = make_plant(model, np.zeros(7))
    for _ in range(5):
        plant.apply_torques(0.3 * np.eye(7)[6:], 0.05)
    assert plant.joints.speeds[0, 6] == pytest.approx(0.3 / model.robot.drives.damping[6], rel=0.02)


def test_mimic_joint_dynamics(make_plant, tmp_path):
    (tmp_path / "a.urdf").write_text(ARM_URDFS["mimic"])
    model = make_model(tmp_path / "a.urdf")
    torques = np.array([[0.5, -3.0, 2.0]])
    plant = make_plant(model, [0.2, 0.5, 0.9])
    mass_matrices, bias = model.dynamics(*plant.joints)
    plant.apply_torques(torques, 0.002)
    expected = 0.002 * np.linalg.solve(mass_matrices[0], (torques - bias)[0])
    np.testing.assert_allclose(plant.joints.speeds[0], expected, rtol=0.02)


def test_motor_saturates_at_effort_limit(make_plant):
    model = make_model()
    plant = make_plant(model, [0, 1.0, 0, -0.5, 0, 0.5, 0])
    mass_matrices, bias = model.dynamics(*plant.joints)
    plant.drive_speeds(np.array([[0, -1.4, 0, 0, 0, 0, 0]]), 1e-3)
    torques = mass_matrices[0] @ plant.joints.speeds[0] / 1e-3 + bias[0]
    assert torques[1] == pytest.approx(-300, rel=0.01)
    assert (np.abs(torques) <= model.robot.drives.max_effort * 1.01).all()


@given(st.integers(0, 10**6), st.floats(0, 3))
def test_hull_distance_matches_quadratic_program(seed, offset):
    first, second = np.random.default_rng(seed).uniform(-1, 1, (2, 12, 3))
    second[:, 0] += offset
    # The minimum-norm convex combination of the Minkowski difference's points.
    differences = (first[:, None] - second).reshape(-1, 3).T
    weights = nnls(np.vstack([differences, np.full(144, 1e4)]), [0, 0, 0, 1e4])[0]
    actual = compute_hull_distance(
        first, np.eye(3, 4), second, np.eye(3, 4), (0.3, 1.0, 0.0), np.inf
    )
    assert max(actual, 0) == pytest.approx(np.linalg.norm(differences @ weights), abs=1e-3)


def test_collision_distances_match_pybullet(make_reference):
    model = make_model()
    reference = make_reference(BUILT_IN_ROBOTS["iiwa"], model)
    shapes = model.robot.shapes
    angles = sample_configurations(model, 300)
    angles[:100, 3] = np.linspace(2.0, 2.6, 100)  # Past the joint limit, to cause self-collisions
    floor = pybullet.loadURDF(
        f"{pybullet_data.getDataPath()}/plane.urdf", **reference.client_kwargs
    )
    sphere = np.array([0.3, 0.1, 0.6, 0.1])
    sphere_shape = pybullet.createCollisionShape(
        pybullet.GEOM_SPHERE, sphere[3], **reference.client_kwargs
    )
    sphere_id = pybullet.createMultiBody(
        0, sphere_shape, basePosition=sphere[:3], **reference.client_kwargs
    )

    def get_reference_distance(body, *links):
        points = pybullet.getClosestPoints(
            reference.body_id, body, 0.1, *links, **reference.client_kwargs
        )
        return min((point[8] for point in points), default=0.1)

    distances = compute_distances(
        model.robot.chain, shapes, angles, 0.1, np.tile(sphere, (300, 1, 1))
    ).clip(0, 0.09)
    for pose, actual in zip(angles, distances, strict=True):
        reference.set_joint_angles(pose)
        expected = [
            get_reference_distance(floor, shapes.body_indices[a] - 1)
            if b == FLOOR
            else get_reference_distance(reference.body_id, *shapes.body_indices[[a, b]] - 1)
            for a, b in shapes.pairs
        ]
        # Bullet adds a collision margin of 1 mm to each hull.
        np.testing.assert_allclose(
            actual, np.clip([*expected, get_reference_distance(sphere_id)], 0, 0.09), atol=0.004
        )
    on_floor = shapes.pairs[:, 1] == FLOOR
    for group in (
        distances[:, :-1][:, on_floor],
        distances[:, :-1][:, ~on_floor],
        distances[:, -1:],
    ):
        assert 5 < (group == 0).any(axis=1).sum() < 250
