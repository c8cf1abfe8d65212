"""Fragments and replays store each observation once, and lose none."""

import numpy as np
import pytest
from gymnasium import spaces

from simyard.controllers.learning.common.experience import (
    concatenate_experience,
    make_dummy_experience,
)
from simyard.controllers.learning.common.rollout_spec import RolloutSpec
from simyard.controllers.learning.off_policy.replay import ReplayBuffer
from simyard.controllers.learning.off_policy.settings import OffPolicySettings
from simyard.controllers.policies.observation_spec import ObservationSpec
from simyard.controllers.policies.policy import PolicySpec

STEP_COUNT = 60
NUM_ENVS = 3


def make_experience(seed=0):
    """Observation 3t + env leads to 3t + env + 3, or to 255 minus itself at a truncation."""
    ids = np.arange(STEP_COUNT * NUM_ENVS, dtype=np.uint8).reshape(STEP_COUNT, NUM_ENVS, 1)
    truncated = np.random.default_rng(seed).random(ids.shape[:2]) < 0.15
    return make_dummy_experience(ids, ids, {})._replace(
        next_observations=np.where(truncated[..., None], 255 - ids, ids + NUM_ENVS),
        truncated=truncated,
        valid=np.ones_like(truncated),
    )


def make_replay(row_count):
    observation_spec = ObservationSpec.from_space(spaces.Box(0, 255, (1,), np.uint8))
    rollout_spec = RolloutSpec(PolicySpec(observation_spec, actions=None), NUM_ENVS, 1, 0, None)
    return ReplayBuffer(OffPolicySettings(n_step=1, replay=row_count * NUM_ENVS), rollout_spec)


def test_compact_form_keeps_only_episode_ends_and_last_step():
    experience = make_experience()
    row_count = len(experience.to_compact().next_observations)
    assert row_count == experience.truncated[:-1].sum() + NUM_ENVS


@pytest.mark.parametrize("axis", [0, 1])
def test_concatenation_keeps_next_observations(axis):
    parts = [make_experience(seed) for seed in range(3)]
    joined = concatenate_experience([part.to_compact() for part in parts], axis)
    expected = np.concatenate([part.next_observations for part in parts], axis)
    np.testing.assert_array_equal(joined.to_dense().next_observations, expected, strict=True)


@pytest.mark.parametrize("rollout_length", [1, 4])
def test_wrapped_and_restored_replay_stores_observations_once(rollout_length):
    experience = make_experience()
    replay = make_replay(row_count=14)
    for start in range(0, STEP_COUNT, rollout_length):
        replay.add(experience.slice_steps(slice(start, start + rollout_length)))
    arrays = replay.to_arrays()
    assert len(arrays["next_observations/0"]) == experience.truncated[-14:-1].sum() + NUM_ENVS
    restored = make_replay(row_count=14)
    restored.load_arrays(arrays)
    for buffer in replay, restored:
        batch = buffer.sample(500, np.random.default_rng(0))
        expected = experience.next_observations.reshape(-1, 1)[batch.x[:, 0]]
        np.testing.assert_array_equal(batch.next_x, expected, strict=True)
