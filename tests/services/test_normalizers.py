import sys
from functools import partial

import cloudpickle
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from simyard.services import InputError, evaluate, load_policy, train
from simyard.services.tasks.resolution import resolve_task
from simyard.sims.vector.env_batch import EnvBatch

# The subprocesses of an AsyncVectorEnv cannot import a test module.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


class GaugeEnv(gymnasium.Env):
    """Four steps that each observe 700.1 or 900.1, with a reward of 40 for the matching action."""

    observation_space = spaces.Box(0, 1000, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def step(self, action):
        reward = 40.0 if action == self.level else 0.0
        self.step_count += 1
        return self.sample_observation(), reward, False, self.step_count == 4, {}

    def sample_observation(self):
        self.level = int(self.np_random.integers(2))
        return np.array([700.1 + 200 * self.level])


class GaugeAgent:
    def reset(self, seeds):
        pass

    def act(self, observations):
        assert set(observations.ravel()) <= {700.1, 900.1}
        return (observations[:, 0] > 800).astype(int)


class TanhObservation(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return np.tanh(observation)


def clip_values(values):
    return np.clip(values, -10, 10)


def make_clipped():
    env = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(GaugeEnv()))
    env = wrappers.TransformObservation(env, clip_values, env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), clip_values)


def make_squashed():
    env = wrappers.ClipReward(wrappers.NormalizeReward(GaugeEnv()), -1, 1)
    return wrappers.TimeLimit(TanhObservation(wrappers.NormalizeObservation(env)), 9)


def clip_vector_env(env):
    return wrappers.vector.ClipReward(
        wrappers.vector.TransformObservation(env, clip_values), -10, 10
    )


def make_normalized_vector():
    env = wrappers.vector.NormalizeObservation(SyncVectorEnv([GaugeEnv] * 2))
    return clip_vector_env(wrappers.vector.NormalizeReward(env))


gymnasium.register(
    "NormalizedGauge-v0",
    GaugeEnv,
    additional_wrappers=(
        wrappers.NormalizeObservation.wrapper_spec(),
        wrappers.NormalizeReward.wrapper_spec(),
        wrappers.ClipReward.wrapper_spec(min_reward=-10, max_reward=10),
    ),
)


@pytest.mark.parametrize(
    "task",
    [
        make_clipped,
        make_squashed,
        make_normalized_vector,
        "NormalizedGauge-v0",
        lambda: clip_vector_env(SyncVectorEnv([make_squashed] * 2)),
        pytest.param(lambda: AsyncVectorEnv([make_clipped] * 2), marks=pytest.mark.long),
    ],
)
def test_observations_and_returns_are_raw(task):
    assert evaluate(task, GaugeAgent(), episodes=4)["metrics"]["return"]["mean"] == 160


def test_saved_policy_acts_on_raw_observations(tmp_path):
    settings = {"algo.horizon": 32, "eval_episodes": 4}
    result = train(make_clipped, steps=5000, workers=0, out=tmp_path, settings=settings)
    assert result["eval"]["metrics"]["return"]["mean"] == 160
    assert load_policy(tmp_path)([[700.1], [900.1]]).tolist() == [0, 1]


def get_first_observation(task):
    return EnvBatch(resolve_task(task)[1]({}).source, 1).reset([3])[0]


def test_wrappers_that_define_the_task_are_kept():
    def make_env():
        env = wrappers.TransformObservation(GaugeEnv(), partial(np.minimum, 500), None)
        env = wrappers.FrameStackObservation(wrappers.NormalizeObservation(env), 2)
        env = wrappers.TransformObservation(env, lambda x: x * [[0], [1]], None)
        return wrappers.FlattenObservation(wrappers.TransformObservation(env, clip_values, None))

    assert get_first_observation(make_env).tolist() == [0, 500]


def test_frozen_observation_statistics_are_kept():
    def make_env():
        env = wrappers.NormalizeObservation(GaugeEnv())
        env.obs_rms.mean[:] = 800.1
        env.obs_rms.var[:] = 100**2
        env.update_running_mean = False
        return env

    assert abs(get_first_observation(make_env)[0]) == pytest.approx(1)


def test_wrapper_that_clips_and_reshapes_is_rejected():
    def make_env():
        env = wrappers.NormalizeObservation(GaugeEnv())
        space = spaces.Box(-10, 10, (2,))
        return wrappers.TransformObservation(env, lambda x: clip_values(x).repeat(2), space)

    with pytest.raises(InputError, match="TransformObservation both bounds and rearranges"):
        evaluate(make_env, "random")
