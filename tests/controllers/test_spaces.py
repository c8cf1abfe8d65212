"""Observation specs and action distributions, compared with Gymnasium and SciPy."""

import itertools
import json

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from simyard.controllers.policies.distributions import distribution_from_json, make_distribution
from simyard.controllers.policies.observation_spec import ObservationSpec
from simyard.sims.common.arrays import tree_map
from simyard.sims.common.errors import InputError

COUNT_STRATEGY = st.lists(st.integers(1, 4), min_size=1, max_size=3)
START_STRATEGY = st.integers(-3, 3)
SHAPE_STRATEGY = st.lists(st.integers(1, 3), max_size=2).map(tuple)
LEAF_SPACE_STRATEGY = st.one_of(
    st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 5), START_STRATEGY),
    st.builds(
        lambda n, start: spaces.MultiDiscrete(n, start=[start] * len(n)),
        COUNT_STRATEGY,
        START_STRATEGY,
    ),
    st.builds(spaces.MultiBinary, st.integers(1, 3)),
    st.builds(
        spaces.Box,
        st.sampled_from([-np.inf, -0.3, 2]),
        st.sampled_from([2, 7.1, np.inf]),
        SHAPE_STRATEGY,
        st.sampled_from([np.float32, np.float64]),
    ),
)
NESTED_SPACE_STRATEGY = st.recursive(
    LEAF_SPACE_STRATEGY,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=4,
)


@given(NESTED_SPACE_STRATEGY)
def test_features_match_gymnasium_flatten(space):
    space.seed(0)
    sample = space.sample()
    header = json.dumps(ObservationSpec.from_space(space).to_json())
    observation_spec = ObservationSpec.from_json(json.loads(header))
    assert observation_spec == ObservationSpec.from_space(space)
    row = observation_spec.encode(tree_map(lambda leaf: np.asarray(leaf)[None], sample))[0]
    np.testing.assert_allclose(row, spaces.flatten(space, sample), rtol=1e-6)


@given(LEAF_SPACE_STRATEGY, st.sampled_from([0.1, 1, 1e6]))
def test_decoded_actions_are_in_space(space, size):
    header = json.dumps(make_distribution(space).to_json(), allow_nan=False)
    distribution = distribution_from_json(json.loads(header))
    assert distribution == make_distribution(space)
    outputs = size * np.random.default_rng(0).standard_normal(
        (5, distribution.output_dim), np.float32
    )
    for action in distribution.decode(distribution.get_mode(outputs, None)):
        assert space.contains(np.asarray(action))


def test_unit_raw_actions_map_to_box_bounds():
    distribution = make_distribution(spaces.Box(np.float32([0, -4]), np.float32([10, 2])))
    assert distribution.decode(np.float32([[-1, 1], [0, 0]])).tolist() == [[0, 2], [5, -1]]


@pytest.mark.parametrize("xp", [np, jnp])
def test_gaussian_matches_scipy(xp):
    distribution = make_distribution(spaces.Box(-1, 1, (3,)))
    mean, log_std, raw_actions = np.random.default_rng(0).standard_normal((3, 3))
    reference = stats.multivariate_normal(mean, np.exp(2 * log_std))
    assert distribution.log_prob(xp, mean, log_std, raw_actions, None) == pytest.approx(
        reference.logpdf(raw_actions), 1e-5
    )
    assert distribution.entropy(xp, mean, log_std, None) == pytest.approx(reference.entropy(), 1e-5)


@pytest.mark.parametrize("xp", [np, jnp])
def test_masked_multidiscrete_matches_enumeration(xp):
    distribution = make_distribution(spaces.MultiDiscrete([2, 3]))
    outputs = np.float32([[0.3, -0.5, 9.0, 1.0, 2.0, -0.2]])
    mask = distribution.pad_mask(np.array([[1, 1, 1, 0, 1]]))
    first = special.softmax([0.3, -0.5])
    second = special.softmax([1.0, -np.inf, -0.2])
    joint = np.outer(first, second)
    noise = distribution.sample_noise(np.random.default_rng(0), (40_000,))
    samples = distribution.get_mode(outputs + noise, mask)
    for pair in itertools.product(range(2), range(3)):
        log_prob = distribution.log_prob(xp, outputs, None, np.array([pair]), mask)[0]
        assert np.exp(log_prob) == pytest.approx(joint[pair], abs=1e-6)
        assert (samples == pair).all(axis=1).mean() == pytest.approx(joint[pair], abs=0.01)
    entropy = distribution.entropy(xp, outputs, None, mask)[0]
    assert entropy == pytest.approx(stats.entropy(joint.ravel()), 1e-5)


def test_out_of_range_discrete_observation_is_rejected():
    with pytest.raises(InputError, match="outside its space"):
        ObservationSpec.from_space(spaces.Discrete(3)).encode(np.array([-1]))
