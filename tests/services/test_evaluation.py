"""Evaluation scores, confidence intervals and video recording."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from scipy import stats
from tiny_envs import CorridorEnv, EndlessEnv, make_corridor_vector

from simyard.services import InputError, evaluate, load_policy, play, train
from simyard.services.evaluation.confidence_intervals import (
    compute_t_interval,
    compute_wilson_interval,
)
from simyard.services.evaluation.evaluator import derive_episode_seeds


def test_scores_match_gymnasium_loop(cartpole_run):
    policy = load_policy(cartpole_run)
    returns = []
    env = gymnasium.make("CartPole-v1")
    for seed in derive_episode_seeds(7, 11):
        observation, _ = env.reset(seed=seed)
        done = False
        episode_return = 0.0
        while not done:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            episode_return += reward
            done = terminated or truncated
        returns.append(episode_return)
    result = evaluate("CartPole-v1", cartpole_run, episodes=11, seed=7)
    assert result["metrics"]["return"] == pytest.approx(compute_t_interval(np.array(returns)))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_env_scores_complete_episodes(mode):
    result = evaluate(partial(make_corridor_vector, mode, rewards=(5, 1, 2)), "random", episodes=13)
    assert result["episodes"] == 13
    assert result["metrics"]["return"]["mean"] == 8


def test_truncated_episodes_are_counted():
    result = evaluate(EndlessEnv, "random", episodes=3, settings={"eval_max_steps": 50})
    assert result["cut_short"] == 3
    assert result["metrics"]["length"]["mean"] == 50


def test_run_task_settings_are_defaults(tmp_path):
    train(CorridorEnv, steps=1, workers=0, out=tmp_path, settings={"task.rewards": [2, 2, 2]})
    assert evaluate(CorridorEnv, tmp_path)["metrics"]["return"]["mean"] == 6
    overridden = evaluate(CorridorEnv, tmp_path, settings={"task.rewards": [0, 0, 1]})
    assert overridden["metrics"]["return"]["mean"] == 1


def test_intervals_match_scipy():
    values = np.random.default_rng(0).normal(size=12)
    result = compute_t_interval(values)
    assert (result["low"], result["high"]) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )
    for success_count in (0, 7, 20):
        result = compute_wilson_interval(np.arange(20) < success_count)
        expected = stats.binomtest(success_count, 20).proportion_ci(method="wilson")
        assert (result["low"], result["high"]) == pytest.approx(expected)


def test_play_records_third_party_env(cartpole_run, tmp_path):
    path = play("CartPole-v1", cartpole_run, out=tmp_path / "-a b.MP4", episodes=1)
    assert path.read_bytes()[4:8] == b"ftyp"
    with pytest.raises(InputError, match="no frames"):
        play(CorridorEnv, "random", out=tmp_path / "b.mp4")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("observation", [[0, 0, 0], [0, 0, np.nan, 0], 1.0, {"x": 1}])
def test_policy_rejects_invalid_observation(cartpole_run, observation):
    with pytest.raises(InputError, match="observation"):
        load_policy(cartpole_run)(observation)


def test_factory_with_unresolved_annotations():
    def make_cartpole(limit: OnlyForTypeCheckers = 9):  # noqa: F821
        return gymnasium.make("CartPole-v1", max_episode_steps=limit)

    result = evaluate(make_cartpole, "random", episodes=2, settings={"task.limit": 3})
    assert result["metrics"]["length"]["mean"] == 3
