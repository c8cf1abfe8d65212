"""The reaching task's episode sampling, termination, rewards and domain randomization."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest

import simyard.services  # noqa: F401
from simyard.sims.arm.geometry.path_collision import compute_motion_bounds
from simyard.sims.arm.kinematics import compute_forward_kinematics
from simyard.sims.common.errors import InputError


@pytest.fixture
def make_envs():
    created_envs = []

    def create_envs(num_envs=16, **settings):
        created_envs.append(gymnasium.make_vec("simyard/ArmReach-v0", num_envs, **settings))
        created_envs[-1].initial_observations = created_envs[-1].reset(seed=0)[0]
        return created_envs[-1]

    yield create_envs
    for envs in created_envs:
        envs.close()


def test_goal_and_start_distributions(make_envs):
    world = make_envs(2000).world
    goals, starts = world.goals[..., 3], world.plant.joints.angles
    assert (np.ptp(goals, axis=0) >= [0.6, 1.0, 0.7]).all()
    assert np.histogramdd(goals, bins=3)[0].min() > 2000 / 27 / 3
    assert np.ptp(starts, axis=0).min() > 2
    assert (world.model.clearance(starts) > 0).all()


@pytest.mark.parametrize(
    ("offset", "last_command", "expected"), [(0.015, 0, True), (0.025, 0, False), (0, 0.1, False)]
)
def test_success_requires_position_and_speed_tolerance(offset, last_command, expected, make_envs):
    envs = make_envs(1, start_spread=0)
    envs.world.goals[..., 3] = envs.world.fields.read_field(
        envs.initial_observations, "tool"
    ) + np.array([0, 0, offset])
    for _ in range(59):
        assert not envs.step(np.zeros((1, 7)))[4]["success"][0]
    *_, truncated, info = envs.step(np.array([[last_command, 0, 0, 0, 0, 0, 0]]))
    assert truncated[0]
    assert info["final_info"]["success"][0] == expected
    assert info["final_info"]["distance"][0] == pytest.approx(offset, abs=0.006)


@pytest.mark.parametrize(("angle_error", "expected"), [(0.08, True), (0.12, False)])
def test_success_requires_orientation_tolerance(angle_error, expected, make_envs):
    envs = make_envs(1, orientation=True, episode_seconds=0.1)
    rotated_angles = envs.world.plant.joints.angles + angle_error * np.eye(7)[6]
    envs.world.goals[:] = envs.world.model.kinematics(rotated_angles)[0]
    info = [envs.step(np.zeros((1, 7)))[4] for _ in range(2)][-1]["final_info"]
    assert info["angle"][0] == pytest.approx(angle_error, abs=1e-3)
    assert info["success"][0] == expected


def test_floor_collision_terminates_episode(make_envs):
    envs = make_envs()
    terminations = []
    for _ in range(59):
        _, reward, terminated, _, info = envs.step(np.tile([0, 1, 0, 0, 0, 0, 0], (16, 1)))
        terminations += [(reward[i], info["final_info"], i) for i in np.flatnonzero(terminated)]
    assert len(terminations) >= 8
    for reward, info, index in terminations:
        assert reward < 0
        assert info["collision"][index]
        assert not info["success"][index]


def test_collision_between_commands_is_detected(make_envs):
    envs = make_envs(1, obstacles=1, start_spread=0, control_period=0.25)
    world = envs.world
    start = world.plant.joints.angles.copy()
    displacement = 0.25 * world.robot.tuning.cruise * np.eye(7)[0]
    world.spheres[0, 0] = *world.model.kinematics(start + displacement / 2)[0][0, :, 3], 0.005
    for pose in (start, start + displacement):
        assert world.model.clearance(pose, world.spheres)[0, -1] > 0
    assert envs.step(np.eye(7)[:1])[4]["final_info"]["collision"][0]


@pytest.mark.parametrize("robot_name", ["iiwa", "panda", "two-link"])
def test_motion_bounds_exceed_every_displacement(robot_name, make_envs):
    robot = make_envs(1, robot=robot_name).world.robot
    shapes = robot.shapes
    bounds = compute_motion_bounds(robot.chain, shapes)
    point_frames = shapes.body_indices.repeat(np.diff(shapes.point_offsets))
    homogeneous = np.column_stack([shapes.points, np.ones(len(shapes.points))])
    frames = np.empty((len(robot.chain.axes) + 1, 3, 4))

    def compute_points(angles):
        compute_forward_kinematics(robot.chain, angles, frames)
        return np.einsum("pij,pj->pi", frames[point_frames], homogeneous)

    rng = np.random.default_rng(0)
    ratios = []
    for angles in rng.uniform(robot.workspace.low, robot.workspace.high, (200, len(bounds))):
        joint = rng.integers(len(bounds))
        moved = compute_points(angles + 0.01 * np.eye(len(bounds))[joint]) - compute_points(angles)
        ratios.append(np.linalg.norm(moved, axis=1).max() / (0.01 * bounds[joint]))
    assert 0.9 < max(ratios) <= 1


def test_reset_options_set_start_and_goal():
    """The two-link arm has 0.4 m links, and moves in a horizontal plane."""
    with gymnasium.make("simyard/ArmReach-v0", robot="two-link") as env:
        fields = env.unwrapped.batch.world.fields
        height = fields.read_field(env.reset(seed=0)[0], "tool")[2]
        observation, _ = env.reset(options={"start": [0, np.pi / 2], "goal": [0.1, 0.5, height]})
    np.testing.assert_allclose(fields.read_field(observation, "tool")[:2], [0.4, 0.4], atol=1e-6)
    np.testing.assert_allclose(fields.read_field(observation, "error"), [-0.3, 0.1, 0], atol=1e-6)


def test_reset_options_apply_to_masked_environments(make_envs):
    envs = make_envs(3, obstacles=1, orientation=True)
    poses = envs.world.goals.copy()
    goal = poses[0].T[[3, 0, 1]].ravel()
    envs.reset(options={"goal": goal, "reset_mask": np.array([False, True, False])})
    np.testing.assert_allclose(envs.world.goals, poses[[0, 0, 2]], atol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": [0, 0, 1]}, "reset option"),
        ({"start": [0, 0]}, "7 finite numbers"),
        ({"goal": [0, np.nan, 1]}, "3 finite numbers"),
        ({"start": [0, 3, 0, 0, 0, 0, 0]}, "joint_2 at 3, outside"),
        ({"start": [0, 2, 0, -1, 0, 0, 0]}, "in collision"),
        ({"goal": [5, 0, 0]}, "No feasible pose for the reset's goal"),
    ],
)
def test_invalid_reset_options_are_rejected(options, message, make_envs):
    with pytest.raises(InputError, match=message):
        make_envs(1).reset(options=options)


def test_raw_features_omit_inverse_kinematics(make_envs):
    raw_envs = make_envs(features="raw")
    kinematic_envs = make_envs()
    assert set(kinematic_envs.world.fields) - set(raw_envs.world.fields) == {"fine", "pull"}
    np.testing.assert_equal(raw_envs.world.goals, kinematic_envs.world.goals)


def test_obstacle_placement(make_envs):
    world = make_envs(200, obstacles=3).world
    starts = world.plant.joints.angles
    assert (world.model.clearance(starts, world.spheres)[:, -1] >= 1).all()
    goal_angles = world.model.inverse_kinematics(
        world.goals, np.tile(world.robot.workspace.home_position, (200, 1))
    )[0]
    path_clearances = [
        world.model.clearance(pose, world.spheres)[:, -1]
        for pose in np.linspace(starts, goal_angles, 30)
    ]
    assert (np.min(path_clearances, axis=0) <= 0).mean() > 0.6


def test_domain_randomization_preserves_starts_and_goals(make_envs):
    baseline = make_envs().world
    randomized = make_envs(mass_spread=0.3, friction=0.1, latency=0.1, noise=0.01).world
    np.testing.assert_equal(baseline.goals, randomized.goals)
    np.testing.assert_equal(baseline.plant.joints, randomized.plant.joints)


def test_sensor_latency_distribution(make_envs):
    envs = make_envs(200, latency=0.12, start_spread=0)
    for _ in range(8):
        observation = envs.step(np.tile(0.5 * np.eye(7)[0], (200, 1)))[0]
    angles, speeds = envs.world.plant.joints
    ages = (angles - envs.world.fields.read_field(observation, "angles"))[:, 0] / speeds[:, 0]
    np.testing.assert_allclose(np.quantile(ages, [0, 0.5, 1]), [0, 0.06, 0.12], atol=0.012)


def test_sensor_noise_propagates_to_derived_fields(make_envs):
    envs = make_envs(300, noise=0.01)
    world = envs.world
    observed_angles = world.fields.read_field(envs.initial_observations, "angles")
    assert np.std(observed_angles - world.plant.joints.angles) == pytest.approx(0.01, rel=0.05)
    assert np.std(world.fields.read_field(envs.initial_observations, "speeds")) == pytest.approx(
        0.1, rel=0.05
    )
    tool = world.model.kinematics(observed_angles)[0][..., 3]
    np.testing.assert_allclose(
        world.fields.read_field(envs.initial_observations, "tool"), tool, atol=1e-5
    )


def test_history_stacking_and_reset(make_envs):
    baseline, envs = (
        make_envs(2, history=history_length, episode_seconds=0.15) for history_length in (0, 2)
    )
    commands = np.random.default_rng(0).uniform(-1, 1, (3, 2, 7)).astype(np.float32)
    observations = [
        baseline.initial_observations,
        *(baseline.step(command)[0] for command in commands),
    ]
    stacked = [envs.step(command)[0] for command in commands]
    np.testing.assert_equal(
        stacked[1],
        np.hstack([observations[2], observations[1], commands[1], observations[0], commands[0]]),
    )
    np.testing.assert_equal(
        stacked[2], np.hstack([observations[3], *[observations[3], 0 * commands[0]] * 2])
    )


def test_sparse_reward_and_goal_independent_observation(make_envs):
    envs, shifted_envs = (
        make_envs(sparse=True, tolerance=0.5),
        make_envs(sparse=True, tolerance=0.5),
    )
    shifted_envs.world.goals[..., 3] += 1
    observation, reward, *_ = envs.step(np.zeros((16, 7)))
    goals = observation["achieved_goal"], observation["desired_goal"]
    np.testing.assert_allclose(reward, envs.world.compute_reward(*goals, None), atol=0.01)
    assert 0.5 < reward.sum() < 15
    np.testing.assert_equal(
        shifted_envs.step(np.zeros((16, 7)))[0]["observation"], observation["observation"]
    )


def test_shaped_reward_matches_formula(make_envs):
    envs = make_envs(2, robot="two-link", start_spread=0)
    world = envs.world
    world.goals[..., 3] = world.fields.read_field(envs.initial_observations, "tool") + np.outer(
        [0, 0.1], [1, 0, 0]
    )
    goal_error = 0.1 / world.robot.reach
    settling_error = 0.1 / world.model.tolerance
    expected = (
        0.45 * (1 - goal_error / 1.6)
        + 0.35 * np.exp(-10 * goal_error)
        + 0.2 / (1 + settling_error / 2)
    )
    np.testing.assert_allclose(envs.step(np.zeros((2, 2)))[1], [1, expected], atol=1e-4)


def test_observations_and_rewards_match_recording(make_envs):
    stored = np.load(Path(__file__).parents[1] / "data" / "arm-steps.npz")
    envs = make_envs(
        4, robot="panda", engine="pybullet", obstacles=2, orientation=True, avoidance=False
    )
    for action, *expected in zip(*stored.values(), strict=True):
        for actual, expected_value in zip(envs.step(action)[:2], expected, strict=True):
            np.testing.assert_allclose(actual, expected_value, atol=1e-3)
