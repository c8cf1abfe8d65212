"""Hindsight terminations and SAC's n-step target, compared with analytic values."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces
from scipy import integrate, stats

from simyard.controllers.learning.common.communicator import Communicator
from simyard.controllers.learning.common.experience import Experience
from simyard.controllers.learning.common.rollout_spec import RolloutSpec
from simyard.controllers.learning.off_policy.replay import ReplayBuffer
from simyard.controllers.learning.off_policy.sac import SACLearner
from simyard.controllers.learning.off_policy.settings import SACSettings
from simyard.controllers.policies.distributions import make_distribution
from simyard.controllers.policies.observation_spec import ObservationSpec
from simyard.controllers.policies.policy import PolicySpec

POSITION_SPACE = spaces.Box(-99, 99, (1,))
POLICY_SPEC = PolicySpec(
    ObservationSpec.from_space(
        spaces.Dict(achieved_goal=POSITION_SPACE, desired_goal=POSITION_SPACE)
    ),
    make_distribution(spaces.Box(-1, 1, (1,))),
)
ROLLOUT_SPEC = RolloutSpec(
    policy_spec=POLICY_SPEC, num_envs=1, rollout_length=4, seed=0, model_provider=None
)


def compute_sparse_reward(achieved, desired):
    return np.where(achieved == desired, 0.0, -1.0)[:, 0]


def compute_dense_reward(achieved, desired):
    return -np.abs(achieved - desired)[:, 0]


def make_episode(goal, compute_reward, terminates):
    """Return an episode that moves from position 0 to 4, one unit a step."""
    positions = np.arange(5, dtype=np.float32)
    achieved = positions[:, None, None]
    desired = np.full((4, 1, 1), goal, np.float32)
    is_last = (np.arange(4) == 3)[:, None]
    return Experience(
        observations={"achieved_goal": achieved[:-1], "desired_goal": desired},
        next_observations={"achieved_goal": achieved[1:], "desired_goal": desired},
        action=np.zeros((4, 1, 1), np.float32),
        reward=np.float32(compute_reward(positions[1:, None], goal))[:, None],
        duration=np.ones((4, 1), np.float32),
        terminated=is_last & terminates,
        truncated=is_last & (not terminates),
        valid=np.ones((4, 1), bool),
        discontinuity=np.zeros((4, 1), bool),
        extras={},
    )


def sample_relabeled(episode, compute_reward):
    """Return (reward, discount, next position) by (position, goal), for n = 3 and gamma = 0.5."""
    settings = SACSettings(hindsight=1, n_step=3, gamma=0.5)
    replay = ReplayBuffer(settings, replace(ROLLOUT_SPEC, compute_goal_reward=compute_reward))
    replay.add(episode)
    batch = replay.sample(300, np.random.default_rng(0))
    batch = batch.map_observations(
        lambda x: np.concatenate([x["achieved_goal"], x["desired_goal"]], axis=-1)
    )
    assert (batch.intermediate_x[:, :, 1] == batch.x[:, 1:]).all()
    rows = zip(batch.x.tolist(), batch.reward, batch.discount, batch.next_x[:, 0], strict=True)
    return {tuple(x): tuple(target) for x, *target in rows}


def test_sparse_reward_terminates_at_relabeled_goal():
    episode = make_episode(4, compute_sparse_reward, terminates=True)
    samples = sample_relabeled(episode, compute_sparse_reward)
    assert samples[0, 1] == (0, 0, 1)
    assert samples[0, 2] == (-1, 0, 2)
    assert samples[0, 4] == (-1 - 0.5 - 0.25, 0.125, 3)
    assert samples[2, 3] == (0, 0, 3)
    assert samples[2, 4] == (-1, 0, 4)


def test_dense_reward_terminates_at_relabeled_goal():
    episode = make_episode(3.75, compute_dense_reward, terminates=True)
    samples = sample_relabeled(episode, compute_dense_reward)
    assert samples[0, 1] == (0, 0, 1)
    assert samples[0, 4] == (-3 - 0.5 * 2 - 0.25 * 1, 0.125, 3)


def test_nonterminal_goal_does_not_terminate():
    episode = make_episode(2, compute_sparse_reward, terminates=False)
    samples = sample_relabeled(episode, compute_sparse_reward)
    assert samples[0, 1] == (0 - 0.5 - 0.25, 0.125, 3)
    assert samples[3, 4] == (0, 0.5, 4)


def test_goal_independent_termination_is_preserved():
    episode = make_episode(9, compute_sparse_reward, terminates=True)
    samples = sample_relabeled(episode, compute_sparse_reward)
    assert samples[0, 1] == (0 - 0.5 - 0.25, 0.125, 3)
    assert samples[2, 3] == (0 - 0.5, 0, 4)


def test_sac_n_step_target_includes_intermediate_entropy():
    """With zero rewards and weights, the target is temperature * entropy * sum of discounts.

    From positions 0 to 3 of an episode that terminates at 4, with n = 3 and gamma = 0.5, the
    discounts of the later states sum to 0.875, 0.75, 0.5 and 0.
    """
    settings = SACSettings(n_step=3, gamma=0.5, warmup=0, minibatch=40_000, hidden=())
    rollout_spec = replace(ROLLOUT_SPEC, policy_spec=settings.adapt_policy_spec(POLICY_SPEC))
    learner = SACLearner(settings, rollout_spec, Communicator())
    state = learner.get_state()
    learner.restore_state(
        state | {key: 0 * state[key] for key in state if key.endswith("weight")}, False
    )
    episode = make_episode(9, lambda achieved, _: np.zeros(len(achieved)), terminates=True)
    metrics = learner.update(episode, 0, 0).metrics
    # The action is tanh(z) for a standard normal z, and tanh has the slope 1 / cosh^2.
    log_slope, _ = integrate.quad(lambda z: -2 * np.log(np.cosh(z)) * stats.norm.pdf(z), -9, 9)
    entropy = stats.norm.entropy() + log_slope
    expected = metrics["temperature"] * entropy * np.mean([0.875, 0.75, 0.5, 0])
    assert metrics["value"] == pytest.approx(expected, rel=0.02)
