from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tiny_envs import FaultyEnv, MaskedEnv, make_corridor_vector

from simyard.sims.common.errors import RunError
from simyard.sims.vector.env_batch import EnvBatch, EnvSource
from simyard.sims.vector.env_list import EnvList


@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1", "Pendulum-v1"])
def test_env_list_matches_sync_vector_env(name):
    make_env = partial(gymnasium.make, name, max_episode_steps=15)
    env_list = EnvList(make_env, 3)
    reference = SyncVectorEnv([make_env] * 3, autoreset_mode=AutoresetMode.SAME_STEP)
    np.testing.assert_equal(env_list.reset(seed=[4, 9, 2])[0], reference.reset(seed=[4, 9, 2])[0])
    reference.action_space.seed(0)
    for _ in range(50):
        actions = reference.action_space.sample()
        actual = env_list.step(actions)
        expected = reference.step(actions)
        np.testing.assert_equal(actual[:4], expected[:4])
        np.testing.assert_equal(
            *(list(step[4].get("final_obs", [])) for step in (actual, expected))
        )


@pytest.mark.parametrize("mode", AutoresetMode)
def test_valid_transitions_match_across_autoreset_modes(mode):
    envs = EnvBatch(EnvSource(partial(make_corridor_vector, mode, duration=2.5), shard_size=2), 4)
    observation = envs.reset([0] * 4)
    transitions = []
    while len(transitions) < 6:
        step = envs.step(np.zeros(4, int))
        if step.valid[3]:
            transitions.append(
                (observation[3], step.next_observation[3], step.truncated[3], step.duration[3])
            )
        observation = step.observation
    assert transitions == [(0, 1, False, 2.5), (1, 2, False, 2.5), (2, 1, True, 2.5)] * 2


@pytest.mark.parametrize("mode", AutoresetMode)
def test_info_mask_tracks_observation_across_resets(mode):
    def make_envs(num_envs):
        return SyncVectorEnv([partial(MaskedEnv, "info")] * num_envs, autoreset_mode=mode)

    envs = EnvBatch(EnvSource(make_envs, shard_size=3), 3)
    observation = envs.reset([0] * 3)
    for _ in range(20):
        step = envs.step(observation["action_mask"].argmax(axis=1))
        observation = step.observation
        assert (observation["action_mask"].sum(axis=1) == 2).all()


def test_final_observation_survives_buffer_reuse():
    class BufferReusingEnv(FaultyEnv):
        array = np.zeros(2, np.float32)

        def reset(self, *, seed=None, options=None):
            self.array[:] = 0
            return self.array, {}

        def step(self, action):
            self.array[:] = 0.5
            return self.array, 0, False, True, {}

    envs = EnvBatch(EnvSource(partial(EnvList, BufferReusingEnv)), 1)
    envs.reset([0])
    step = envs.step(np.zeros((1, 1)))
    assert step.next_observation[0, 0] == 0.5
    assert step.observation[0, 0] == 0


@pytest.mark.parametrize(
    ("fault", "fault_step"), [("observation", 7), ("observation", 10), ("reward", 7)]
)
def test_nan_error_names_env_and_step(fault, fault_step):
    faults = iter(["none", "none", fault])
    source = EnvSource(partial(EnvList, lambda: FaultyEnv(next(faults), fault_step)))
    envs = EnvBatch(source, 3, first_index=20)
    envs.reset([0, 1, 2])
    for _ in range(fault_step - 1):
        envs.step(np.zeros((3, 1)))
    with pytest.raises(
        RunError, match=rf"Environment 22 .*NaN.* {fault} at its step {fault_step}\."
    ):
        envs.step(np.zeros((3, 1)))
