"""The contract that every built-in task must satisfy."""

import warnings
from functools import partial
from operator import itemgetter

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from small_tasks import ROBOT_TASKS, SMALL_SETTINGS, make_small_env, supports_rendering

from simyard.services import InputError, evaluate, play, train
from simyard.services.tasks.registry import TASKS
from simyard.sims.common.arrays import tree_map

pytestmark = pytest.mark.parametrize("name", TASKS)


select_second_env = partial(tree_map, itemgetter(1))


def run_episode(env, seed):
    env.action_space.seed(seed)
    steps = [(env.reset(seed=seed)[0], 0.0, False, False)]
    while not any(steps[-1][2:]):
        steps.append(env.step(env.action_space.sample())[:4])
    return steps


def test_gymnasium_env_checker(name):
    with make_small_env(name) as env, warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(env.unwrapped)


def test_episode_depends_only_on_seed_and_actions(name):
    with make_small_env(name) as env:
        first_episode = run_episode(env, 5)
        other_seed_episode = run_episode(env, 6)
        repeated_episode = run_episode(env, 5)
        np.testing.assert_equal(first_episode, repeated_episode)
        with pytest.raises(AssertionError):
            # Other than the robot tasks, a task may have a fixed initial state.
            np.testing.assert_equal(
                *(
                    episode if name not in ROBOT_TASKS else episode[0]
                    for episode in (first_episode, other_seed_episode)
                )
            )
        assert all(
            env.observation_space.contains(step[0]) for step in first_episode + other_seed_episode
        )


def test_vector_env_matches_single_env(name):
    with make_small_env(name) as env:
        single_episode = run_episode(env, 5)
        action_space = env.action_space
    envs = make_small_env(name, 3)
    np.testing.assert_equal(select_second_env(envs.reset(seed=[1, 5, 2])[0]), single_episode[0][0])
    action_space.seed(5)
    for expected in single_episode[1:]:
        actions = envs.action_space.sample()
        actions[1] = action_space.sample()
        observation, reward, terminated, truncated, info = envs.step(actions)
        next_observation = (
            info["final_obs"][1]
            if terminated[1] or truncated[1]
            else select_second_env(observation)
        )
        np.testing.assert_equal(
            (next_observation, reward[1], terminated[1], truncated[1]), expected
        )
    assert set(envs.metadata["metrics"]) <= set(info["final_info"])
    envs.close()


def test_gymnasium_vector_wrappers(name):
    envs = RecordEpisodeStatistics(make_small_env(name, 2))
    envs.reset(seed=0)
    returns = np.zeros(2)
    info = {}
    while "episode" not in info:
        _, reward, _, _, info = envs.step(envs.action_space.sample())
        returns += reward
    np.testing.assert_allclose(info["episode"]["r"][info["_episode"]], returns[info["_episode"]])
    envs.close()


@pytest.mark.long
def test_vector_env_trains_through_factory(name, tmp_path):
    factory = partial(gymnasium.make_vec, TASKS[name].gym_id, 4, **SMALL_SETTINGS.get(name, {}))
    settings = {"eval_episodes": 4, "algo": {"hidden": [8], "horizon": 32, "epochs": 1}}
    result = train(factory, steps=1, envs=8, workers=0, out=tmp_path, settings=settings)
    assert result["steps"] == 8 * 32


@pytest.mark.long
def test_gif_has_distinct_frames(name, tmp_path, monkeypatch):
    monkeypatch.setattr("simyard.sims.rendering.chart_world._MAX_FRAMES", 7)
    if not supports_rendering(name):
        with pytest.raises(InputError, match="renders no frames"):
            play(name, "random", out=tmp_path / "a.gif")
        return
    short_episodes = {"task.episode_steps": 8} if TASKS[name].is_schematic else {}
    episodes = 3 if short_episodes or name in ("switches", "tic-tac-toe") else 1
    settings = short_episodes | {"task": SMALL_SETTINGS.get(name, {})}
    video_path = play(name, "random", out=tmp_path / "a.gif", episodes=episodes, settings=settings)
    frames = list(imageio_ffmpeg.read_frames(video_path))
    assert len(set(frames[1:])) > 5


def test_factory_and_name_evaluate_identically(name):
    arguments = {"episodes": 1, "settings": {"task": SMALL_SETTINGS.get(name, {})}}
    expected = evaluate(name, "random", **arguments)["metrics"]["return"]
    assert (
        evaluate(partial(make_small_env, name), "random", episodes=1)["metrics"]["return"]
        == expected
    )
