"""Packing asynchronous rollout fragments into batches, and the V-trace targets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simyard.controllers.learning.common.advantages import compute_gae
from simyard.controllers.learning.common.experience import Experience
from simyard.controllers.learning.rollout.batching import FragmentQueue
from simyard.controllers.learning.rollout.collector import Fragment


def make_fragment(steps, num_envs, first_id):
    """Each step's feature and reward are a unique id, and its next feature is that id plus 1."""
    ids = (first_id + np.arange(steps)[:, None] + 1000 * np.arange(num_envs)).astype(float)
    all_false = np.zeros((steps, num_envs), bool)
    all_nan = np.full((steps, num_envs), np.nan)
    x = ids[..., None]
    experience = Experience(
        observations=x,
        next_observations=x + 1,
        action=x,
        reward=ids,
        duration=ids,
        terminated=all_false,
        truncated=all_false,
        valid=~all_false,
        discontinuity=all_false,
        extras={"id": ids},
    )
    return Fragment(experience, all_nan, all_nan, {"simulate_seconds": 1, "act_seconds": 1})


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 5)), min_size=12, max_size=30))
def test_packing_preserves_steps_and_truncates_at_boundaries(shapes):
    queue = FragmentQueue(4, 3, max_lag=1000)
    added_ids = []
    popped_ids = []
    for index, shape in enumerate(shapes):
        new_fragment = make_fragment(*shape, 10_000 * index)
        queue.add_fragment(new_fragment, queue.version)
        added_ids += new_fragment.experience.reward.T.ravel().tolist()
        while queue.has_batch:
            experience = queue.pop_batch().experience.to_dense()
            is_contiguous = (
                experience.next_observations[:-1, :, 0] == experience.observations[1:, :, 0]
            )
            assert (is_contiguous != experience.truncated[:-1]).all()
            np.testing.assert_equal(experience.extras["id"], experience.reward)
            popped_ids += experience.reward.T.ravel().tolist()
    assert popped_ids == added_ids[: len(added_ids) // 12 * 12]


def test_stale_steps_are_dropped_and_counted():
    queue = FragmentQueue(2, 1, max_lag=1)
    queue.add_fragment(make_fragment(8, 1, 0), version=0)
    assert [queue.pop_batch().timings["lag"] for _ in range(2)] == [0, 1]
    assert not queue.has_batch
    queue.add_fragment(make_fragment(2, 1, 50), version=0)
    queue.add_fragment(make_fragment(2, 1, 70), version=2)
    batch = queue.pop_batch()
    assert batch.experience.reward.ravel().tolist() == [70, 71]
    assert batch.timings["dropped"] == 6


@pytest.mark.parametrize("trace", [1.0, 0.7])
def test_targets_match_vtrace_definition(trace):
    """v_s = V_s + sum_t gamma^(t-s) (prod_(s <= i < t) lambda c_i) rho_t delta_t"""
    rng = np.random.default_rng(0)
    steps = 7
    gamma = 0.9
    reward = rng.normal(size=(steps, 1))
    value = rng.normal(size=(steps + 1, 1))
    weight = np.minimum(rng.lognormal(size=(steps, 1)), 1)
    delta = reward + gamma * value[1:] - value[:-1]
    all_false = np.zeros((steps, 1), bool)
    expected = [
        sum(
            (gamma * trace) ** (t - s) * weight[s : t + 1].prod() * delta[t]
            for t in range(s, steps)
        )
        for s in range(steps)
    ]
    result = compute_gae(
        reward, value[:-1], value[1:], gamma + 0 * reward, all_false, all_false, trace, weight
    )
    np.testing.assert_allclose(weight * result, expected, atol=1e-5)
