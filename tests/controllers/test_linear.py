"""The feature encoders, checked against NumPy and SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.polynomial.chebyshev import chebval
from scipy.interpolate import RegularGridInterpolator
from scipy.spatial.distance import cdist

from simyard.controllers.learning.batch.least_squares import LeastSquaresFitter
from simyard.controllers.linear.adaptation import move_prototypes, split_cells
from simyard.controllers.linear.approximators import ObservationBounds, build_encoder
from simyard.controllers.linear.settings import ApproximatorSettings
from simyard.services import InputError

UNIT_POINTS = np.random.default_rng(0).random((300, 2))
POINTS = [-1, 10] + UNIT_POINTS * [3, 5]


def make_encoder(kind, dimension=2, **settings):
    bounds = ObservationBounds(
        np.resize([-1.0, 10], dimension), np.resize([2.0, 15], dimension), np.zeros(dimension, int)
    )
    return build_encoder(ApproximatorSettings(approximator=kind, **settings), bounds, 1, 0)


@given(
    kind=st.sampled_from(["aggregation", "tiles", "adaptive", "coarse", "kanerva", "rbf", "fuzzy"]),
    point=st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=3),
)
def test_activations_sum_to_one(kind, point):
    encoder = make_encoder(kind, len(point))
    features = encoder.compute_features(np.array([point]))
    features.check_format()
    assert features.sum() == pytest.approx(1)
    assert features.data.min() >= 0


def test_aggregation_matches_histogram():
    counts = make_encoder("aggregation", cells=(3, 5)).compute_features(POINTS).sum(axis=0)
    np.testing.assert_equal(counts, np.histogram2d(*UNIT_POINTS.T, (3, 5), [(0, 1)] * 2)[0].ravel())


@pytest.mark.parametrize("dimension", [2, 12])
def test_tile_overlap_decreases_with_distance(dimension):
    encoder = make_encoder("tiles", dimension, cells=8)
    origin = np.resize([0.01, 12.01], dimension)
    offsets = np.outer([0, 0.25, 0.5, 1], np.eye(dimension)[0] * 3 / 8)
    features = encoder.compute_features(origin + offsets) * 8
    np.testing.assert_equal((features @ features[[0]].T).toarray().ravel(), [8, 6, 4, 0])


def test_fuzzy_partition_matches_linear_interpolation():
    cores = [(-1, 0, 0.3, 2), (10, 11, 15)]
    core_values = np.random.default_rng(1).normal(size=(4, 3))
    actual = make_encoder("fuzzy", cores=cores).compute_outputs(core_values.reshape(-1, 1), POINTS)[
        :, 0
    ]
    np.testing.assert_allclose(actual, RegularGridInterpolator(cores, core_values)(POINTS))


def test_polynomial_features_match_chebyshev():
    encoder = make_encoder("polynomial", degree=3)
    terms = [
        chebval(2 * UNIT_POINTS[:, k] - 1, np.eye(4))[encoder.anchors[:, k].astype(int)]
        for k in (0, 1)
    ]
    np.testing.assert_allclose(
        encoder.compute_features(POINTS).toarray(), (terms[0] * terms[1]).T, atol=1e-12
    )
    assert encoder.feature_count == 10


def test_prototype_activations():
    def get_activations_and_distances(kind, **settings):
        encoder = make_encoder(kind, **settings)
        return encoder.compute_features(POINTS).toarray(), cdist(UNIT_POINTS, encoder.anchors.T)

    features, distances = get_activations_and_distances("kanerva", active=5)
    np.testing.assert_equal(features > 0, distances.argsort().argsort() < 5)
    features, distances = get_activations_and_distances("coarse", radius=0.1)
    np.testing.assert_equal(features > 0, distances <= 0.1)
    features, distances = get_activations_and_distances("rbf", radius=0.2, cells=4)
    gaussians = np.exp(-(distances**2) / 0.08)
    np.testing.assert_allclose(
        features, gaussians / gaussians.sum(axis=1, keepdims=True), atol=3e-4
    )


def test_cell_splitting_refines_and_preserves_outputs():
    tree = make_encoder("adaptive", features=60)
    clustered_points = [-1, 10] + UNIT_POINTS * [0.3, 0.5]
    weights = np.zeros((60, 1))
    for seed in range(20):
        weights += np.random.default_rng(seed).random(weights.shape)
        expected = tree.compute_outputs(weights, POINTS)
        parent_features, new_features = split_cells(
            tree, tree.compute_features(clustered_points).sum(axis=0)
        )
        weights[new_features] = weights[parent_features]
        np.testing.assert_equal(tree.compute_outputs(weights, POINTS), expected)
    assert len(set(tree.compute_features(clustered_points).indices)) > 30
    assert len(set(tree.compute_features(POINTS).indices)) < 30


def test_idle_prototypes_move_to_visited_region():
    encoder = make_encoder("kanerva", features=200)
    clustered_points = [-1, 10] + UNIT_POINTS * [0.3, 0.5]
    initial_count = len(set(encoder.compute_features(clustered_points).indices))
    for seed in range(30):
        move_prototypes(
            encoder,
            encoder.compute_features(clustered_points).sum(axis=0),
            np.random.default_rng(seed),
        )
    assert len(set(encoder.compute_features(clustered_points).indices)) > 3 * initial_count


def test_feature_count_limit():
    with pytest.raises(InputError, match=r"10\^15.6 features"):
        make_encoder("aggregation", 12)


@pytest.mark.parametrize(
    "method",
    ["gradient-descent", "conjugate-gradient", "newton", "quasi-newton", "levenberg-marquardt"],
)
def test_fitter_recovers_curve_parameters(method):
    import jax.numpy as jnp

    def predict(weights, x):
        return weights[0] * jnp.tanh(weights[1] * x)

    x = np.linspace(-2, 2, 50)
    fitted = LeastSquaresFitter(method, 300, predict, x)(np.ones(2), 1.5 * np.tanh(0.7 * x))
    np.testing.assert_allclose(fitted, [1.5, 0.7], atol=1e-3)
