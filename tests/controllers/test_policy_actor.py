"""What a `PolicyActor` carries between steps and records in a fragment."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from simyard.controllers.learning.common.rollout_spec import RolloutSpec
from simyard.controllers.learning.rollout.collector import Collector
from simyard.controllers.learning.rollout.policy_actor import PolicyActor
from simyard.controllers.policies.distributions import make_distribution
from simyard.controllers.policies.observation_spec import ObservationSpec
from simyard.controllers.policies.policy import Policy, PolicySpec
from simyard.controllers.policies.registry import POLICY_CLASSES
from simyard.sims.vector.env_batch import EnvSource


class ClockEnv(gymnasium.Env):
    """Rewards the action that equals the step's index in the episode, which is not observed."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(8)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = float(action == self.step_count)
        self.step_count += 1
        is_last = self.step_count == self.length
        is_odd = self.length % 2 == 1
        return np.zeros(1, np.float32), reward, is_last and is_odd, is_last and not is_odd, {}


class CountingPolicy(Policy):
    """Selects the number of steps since its state was reset."""

    def get_initial_state(self, num_envs):
        return {"count": np.zeros(num_envs, int)}

    def compute_actions(self, observations, state):
        return state["count"], {"count": state["count"] + 1}

    def compute_step(self, observations, state, shard_size):
        actions, next_state = self.compute_actions(observations, state)
        return 1e3 * np.eye(8, dtype=np.float32)[actions % 8], next_state


def make_collector(env_factories, policy_spec, autoreset_mode=AutoresetMode.SAME_STEP):
    source = EnvSource(lambda _: SyncVectorEnv(env_factories, autoreset_mode=autoreset_mode))
    rollout_spec = RolloutSpec(
        policy_spec=policy_spec,
        num_envs=len(env_factories),
        rollout_length=3,
        seed=0,
        model_provider=None,
        actor_factory=partial(PolicyActor, None),
    )
    return Collector(source, rollout_spec, range(len(env_factories)))


@pytest.mark.parametrize("autoreset_mode", AutoresetMode)
def test_state_crosses_fragments_and_resets_with_each_episode(autoreset_mode, monkeypatch):
    monkeypatch.setitem(POLICY_CLASSES, "counting", CountingPolicy)
    policy_spec = PolicySpec(
        ObservationSpec.from_space(ClockEnv.observation_space),
        make_distribution(ClockEnv.action_space),
        "counting",
    )
    lengths = [1, 2, 3, 7]
    env_factories = [partial(ClockEnv, length) for length in lengths]
    collector = make_collector(env_factories, policy_spec, autoreset_mode)
    returns = np.concatenate([collector.collect_fragment({}).returns for _ in range(6)])
    assert np.nanmin(returns, axis=0).tolist() == lengths
