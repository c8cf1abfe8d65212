"""The batched cameras of `task.sensing=pixels`, against geometry and the other renderers."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest

from simyard.services.tasks.resolution import resolve_task
from simyard.sims.common.errors import InputError
from simyard.sims.goalkeeper import pitch
from simyard.sims.goalkeeper.settings import KeeperSettings
from simyard.sims.goalkeeper.video_feed import CAMERA, VideoFeed, make_rig_spec
from simyard.sims.physics.bullet import create_visual_body
from simyard.sims.rendering.camera import PinholeCamera
from simyard.sims.rendering.camera_rig import CameraRig, Part, RigCamera, RigSpec
from simyard.sims.rendering.meshes import make_box_mesh, make_pose
from simyard.sims.rendering.scene import SceneRenderer

RED = 255, 0, 0
BLUE = 0, 0, 255
FIRST_ENV = np.array([0])


def make_envs(task, num_envs, **settings):
    instance = resolve_task(task)[1]({"sensing": "pixels", **settings})
    return closing(instance.source.make_envs(num_envs))


def compute_centroid(weights):
    """Return (column, row), with a pixel's center at its index plus a half."""
    rows, columns = np.indices(weights.shape) + 0.5
    return np.array([(weights * columns).sum(), (weights * rows).sum()]) / weights.sum()


def get_excess(image, channel):
    """Return how far `channel` exceeds both others, beyond what noise and the background give."""
    others = np.delete(image, channel, axis=-1).max(axis=-1)
    return np.maximum(image[..., channel].astype(float) - others - 10, 0)


def render_plates(plate_positions, is_mounted=False, mount_frame=None):
    """Render a red and a blue plate of 0.2 m, from 1 m above with 20 pixels for each meter."""
    camera = PinholeCamera((40, 40), (0, 0, 1), (0, 0, 0), 90, up=(0, 1, 0))
    plate = make_box_mesh((0.1, 0.1, 1e-6))
    parts = [Part(plate, RED, 0), Part(plate, BLUE, 1)]
    rig = CameraRig(1, RigSpec({"top": RigCamera(camera, 0, is_mounted)}, parts, (0, 0, 0)), 0)
    rig.randomize_appearance(FIRST_ENV, [np.random.default_rng(0)])
    frames = np.array([[make_pose(position) for position in plate_positions]])
    return rig.render_images(FIRST_ENV, frames, mount_frame)["top"][0]


def test_plate_covers_projected_pixels_and_occludes():
    image = render_plates([(0.5, 0.25, 0), (0.6, 0.25, -1e-3)])
    expected = np.zeros((40, 40, 3))
    expected[13:17, 28:32] = RED
    expected[13:17, 32:34] = BLUE
    np.testing.assert_allclose(image, expected, atol=1)


def test_mounted_camera_moves_and_turns_with_its_frame():
    quarter_turn = np.array([[[0, -1, 0, 2], [1, 0, 0, 3], [0, 0, 1, 0]]], float)
    image = render_plates([(2, 3.5, 0), (9, 9, 0)], is_mounted=True, mount_frame=quarter_turn)
    assert compute_centroid(image[..., 0]) == pytest.approx([30, 20])


def test_ball_matches_pybullet_renderer():
    settings = KeeperSettings.parse({"delay": 0, "noise": 0, "appearance_spread": 0})
    feed = VideoFeed(1, make_rig_spec(), settings)
    feed.reset_envs(FIRST_ENV, [np.random.default_rng(0)])
    ball = np.array([[0.9, -0.23, pitch.BALL_RADIUS]])
    feed.capture_frames(FIRST_ENV, ball, np.zeros(1), np.array([[0, 0.99]]))
    with closing(SceneRenderer(CAMERA, window=False)) as renderer:
        create_visual_body(renderer.client, pitch.BALL_COLOR, ball[0], radius=pitch.BALL_RADIUS)
        coverage = np.asarray(renderer.render_image(supersampling=8))[..., 3]
    centroid = compute_centroid(get_excess(feed.get_frames()[0][0, 0], 0))
    assert centroid == pytest.approx(compute_centroid(coverage), abs=0.4)


def test_feed_delays_and_drops_frames():
    settings = KeeperSettings.parse({"delay": 2, "noise": 0, "appearance_spread": 0})
    feed = VideoFeed(1, make_rig_spec(), settings)
    feed.reset_envs(FIRST_ENV, [np.random.default_rng(0)])
    balls = np.array([(0.2 + 0.05 * number, 0, pitch.BALL_RADIUS) for number in range(20)])
    dropped_numbers = 0, 4, 12, 13
    for number, ball in enumerate(balls):
        sample = 0.0 if number in dropped_numbers else 0.99
        feed.capture_frames(FIRST_ENV, ball[None], np.zeros(1), np.array([[0, sample]]))
        (frames,), (ages,) = feed.get_frames()
        delivered = [k for k in range(number - 1) if k not in dropped_numbers]
        if not delivered:
            assert not frames.any()
            continue
        expected = [delivered[max(len(delivered) - 1 - offset, 0)] for offset in (0, 2, 5)]
        assert 30 * ages == pytest.approx(number - np.array(expected))
        centroids = [compute_centroid(get_excess(frame, 0)) for frame in frames]
        np.testing.assert_allclose(centroids, CAMERA.project_points(balls[expected]), atol=0.6)


@pytest.mark.parametrize("engine", ["mujoco", "pybullet"])
def test_cube_appears_at_its_projection(engine):
    with make_envs("arm-pick", 8, engine=engine, appearance_spread=0, image_size=64) as envs:
        observations, _ = envs.reset(seed=0)
        plant = envs.world.plant
        cameras = envs.world.model.rig_spec.cameras
        cubes = plant.object_positions[:, 0]
        tools = plant.tool_poses
        cubes_in_tool = np.einsum("nij,ni->nj", tools[..., :3], cubes - tools[..., 3])
        for key, points in (("camera", cubes), ("wrist_camera", cubes_in_tool)):
            centroids = [compute_centroid(get_excess(image, 2) > 0) for image in observations[key]]
            errors = np.abs(np.subtract(centroids, cameras[key].camera.project_points(points)))
            assert np.median(errors.max(axis=1)) < 0.7  # The arm hides a part of some cubes.


@pytest.mark.parametrize("task", ["goalkeeper", "arm-stack"])
def test_images_depend_on_seed_and_not_on_batch(task):
    def run_episodes(seeds):
        with make_envs(task, len(seeds)) as envs:
            envs.reset(seed=seeds)
            for _ in range(5):
                observations = envs.step(np.full(envs.action_space.shape, 0.3))[0]
            return observations

    batch = run_episodes([1, 2, 3])
    for key, rows in run_episodes([3]).items():
        np.testing.assert_array_equal(rows[0], batch[key][2])
    mean_colors = batch["camera"].reshape(3, -1, 3).mean(axis=1)
    assert np.ptp(mean_colors, axis=0).max() > 5


@pytest.mark.parametrize("task", ["goalkeeper", "arm-push"])
def test_seed_gives_same_episode_as_with_state(task):
    with make_envs(task, 2) as envs, make_envs(task, 2, sensing="state") as state_envs:
        np.testing.assert_array_equal(envs.reset(seed=0)[0]["state"], state_envs.reset(seed=0)[0])


def test_object_reaches_only_images_and_state():
    with make_envs("arm-pick", 1) as envs:
        before, _ = envs.reset(seed=0)
        envs.world.plant.object_positions[..., :2] = envs.world.model.layout.center[:2]
        envs.world.conclude()
        after = envs.world.observe()
    changed_keys = {key for key in before if not np.array_equal(before[key], after[key])}
    assert changed_keys == {"camera", "wrist_camera", "state"}


def test_gymnasium_id_omits_state():
    with closing(gymnasium.make("simyard/Goalkeeper-v0", sensing="pixels")) as env:
        observation, _ = env.reset(seed=0)
        assert set(observation) == {"camera", "frame_ages", "keeper", "keeper_speed"}
        assert observation in env.observation_space


def test_skills_task_rejects_pixels():
    with pytest.raises(InputError, match=r"needs task\.sensing=state"):
        make_envs("arm-skills", 1)
