"""The goalkeeper's physics and camera, and the task's difficulty."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest

from simyard.services import compare
from simyard.sims.goalkeeper import camera, pitch
from simyard.sims.physics.bullet import create_visual_body
from simyard.sims.rendering.scene import SceneRenderer


@pytest.fixture
def make_envs():
    opened_envs = []

    def make_and_reset(num_envs=16, **settings):
        opened_envs.append(gymnasium.make_vec("simyard/Goalkeeper-v0", num_envs, **settings))
        opened_envs[-1].reset(seed=0)
        return opened_envs[-1]

    yield make_and_reset
    for envs in opened_envs:
        envs.close()


def test_baseline_save_rates():
    agents = compare("goalkeeper", ["still", "follow", "intercept"], episodes=400, workers=0)[
        "agents"
    ]
    save_rates = {name: result["metrics"]["success"] for name, result in agents.items()}
    assert save_rates["still"]["high"] < 0.25
    assert save_rates["follow"]["high"] < 0.7
    assert save_rates["intercept"]["low"] > 0.92


def test_motor_step_response_and_end_stop(make_envs):
    plant = make_envs(1, controller="volts").world.plant
    plant.reset_state(np.array([0]), 0.0)
    for frame in range(1, 30):
        plant.apply(np.array([[5.0]]))
        step_response = 1 - np.exp(-frame / 30 / 0.08)
        unbounded_position = frame / 30 - 0.08 * step_response
        assert plant.positions[0] == pytest.approx(
            min(unbounded_position, pitch.MAX_POSITION), abs=0.003
        )
        assert plant.speeds[0] == pytest.approx(
            step_response * (unbounded_position < pitch.MAX_POSITION), abs=0.003
        )


def test_keeper_and_wall_rebounds(make_envs):
    envs = make_envs(300, sensing="state")
    world = envs.world
    is_active = np.ones(300, bool)
    episodes = []
    initial_velocities = world.physics.ball_states[:, 1].copy()
    hit_wall = np.zeros(300, bool)
    max_velocity_x = np.full(300, -9.0)
    while is_active.any():
        ball_states = world.physics.ball_states
        hit_wall |= (
            is_active
            & (ball_states[:, 1, 1] * initial_velocities[:, 1] < 0)
            & (np.abs(ball_states[:, 0, 1]) > 0.33)
        )
        max_velocity_x = np.where(
            is_active, np.maximum(max_velocity_x, ball_states[:, 1, 0]), max_velocity_x
        )
        _, _, terminated, _, info = envs.step(np.zeros((300, 1)))
        for k in np.flatnonzero(terminated & is_active):
            episodes.append(
                (info["final_info"]["success"][k], info["final_info"]["miss"][k], max_velocity_x[k])
            )
        is_active &= ~terminated
    saved, miss, rebound_velocity_x = np.array(episodes).T
    half_width = pitch.KEEPER_HALF_EXTENTS[1]
    assert saved[miss < half_width - 0.005].all()
    # A few balls are deflected by the keeper's side.
    assert saved[miss > half_width + 2 * pitch.BALL_RADIUS].mean() < 0.02
    assert (rebound_velocity_x[saved == 1] > 0).mean() > 0.9
    assert 0.3 < hit_wall.mean() < 0.95


@pytest.mark.parametrize("delay", [0, 2, 10])
def test_prior_matches_mean_shot_before_first_frame(make_envs, delay):
    envs = make_envs(200, delay=delay)
    world = envs.world
    for _ in range(max(min(delay, 4), 1)):
        estimated_x = world.fields.read_field(world.observe(), "ball")[:, 0]
        assert estimated_x.mean() == pytest.approx(
            world.physics.ball_states[:, 0, 0].mean(), abs=0.06
        )
        envs.step(np.zeros((200, 1)))


def test_ray_cast_frames_match_pybullet():
    ball_xy = np.random.default_rng(0).uniform((0.15, -0.36), (1.3, 0.36), (12, 2))
    balls = np.column_stack([ball_xy, np.full(12, pitch.BALL_RADIUS)])
    indices = np.arange(12)
    sensor = camera.CameraSensor(12, noise_std=0)
    sensor.capture_frames(indices, balls, ball_xy[:, 1], np.zeros(12))
    np.testing.assert_allclose(sensor.locate_ball(indices), ball_xy, atol=0.004)
    ray_cast_frames = sensor.frames.copy()
    with closing(SceneRenderer(camera.OVERHEAD_CAMERA, window=False)) as renderer:
        pitch.create_pitch_visuals(renderer.client)
        ball = create_visual_body(
            renderer.client, pitch.BALL_COLOR, (0, 0, 0), radius=pitch.BALL_RADIUS
        )
        keeper_body = create_visual_body(
            renderer.client, pitch.KEEPER_COLOR, (0, 0, 0), halfExtents=pitch.KEEPER_HALF_EXTENTS
        )
        for k in indices:
            renderer.set_pose(ball, balls[k])
            renderer.set_pose(
                keeper_body, (pitch.KEEPER_X, ball_xy[k, 1], pitch.KEEPER_HALF_EXTENTS[2])
            )
            pybullet_frame = np.asarray(renderer.render_image(supersampling=3)).transpose(2, 0, 1)
            sensor.frames[k] = np.where(
                pybullet_frame[3] == 255, pybullet_frame[:3], ray_cast_frames[k]
            )
    assert (np.abs(sensor.frames.astype(int) - ray_cast_frames).max(axis=1) > 60).sum() < 12 * 15
    np.testing.assert_allclose(sensor.locate_ball(indices), ball_xy, atol=0.005)


def test_no_detection_in_pure_noise():
    sensor = camera.CameraSensor(200, noise_std=0.06)
    indices = np.arange(200)
    sensor.capture_frames(indices, np.tile([9.0, 0, 0], (200, 1)), np.zeros(200), indices / 200)
    assert np.isnan(sensor.locate_ball(indices)).all()


def test_dropped_frames_leak_no_ball_state(make_envs):
    envs = make_envs(dropped=1)
    for _ in range(8):
        observation = envs.step(np.zeros((16, 1)))[0]
    assert np.ptp(envs.world.physics.ball_states[:, 0, 1]) > 0.3
    for name in ("ball", "ball_velocity", "arrival", "heading", "doubt", "missed"):
        assert np.ptp(envs.world.fields.read_field(observation, name), axis=0).max() == 0


def test_tracker_converges_after_camera_delay(make_envs):
    envs = make_envs(64, delay=3, dropped=0)
    errors = []
    for _ in range(9):
        estimates = envs.world.fields.read_field(envs.step(np.zeros((64, 1)))[0], "ball")
        errors.append(np.median(np.abs(estimates - envs.world.physics.ball_states[:, 0, :2])[:, 1]))
    assert errors[1] > 0.1
    assert errors[-1] < 0.02


def test_contacts_do_not_leak_between_envs(make_envs):
    envs = make_envs(40)
    reversed_envs = make_envs(40)
    seeds = list(range(40))
    envs.reset(seed=seeds)
    reversed_envs.reset(seed=seeds[::-1])
    for _ in range(60):
        envs.step(np.zeros((40, 1)))
        reversed_envs.step(np.zeros((40, 1)))
        np.testing.assert_equal(
            envs.world.physics.ball_states, reversed_envs.world.physics.ball_states[::-1]
        )


def test_rolling_and_sliding_friction(make_envs):
    world = make_envs(2, sensing="state").world
    world.physics.ball_states[:] = (1.3, 0, pitch.BALL_RADIUS), (-3, 0, 0), (0, 0, 0)
    world.physics.ball_states[0, 2, 1] = -3 / pitch.BALL_RADIUS
    world.plant.apply_volts(np.zeros(2), 0.3)
    np.testing.assert_allclose(
        world.physics.ball_states[:, 1, 0], [-3, -3 + 0.06 * 9.81 * 0.3], atol=0.005
    )
    assert world.physics.ball_states[0, 2, 1] == pytest.approx(-3 / pitch.BALL_RADIUS, rel=0.01)
