import numpy as np
import pytest
from scipy import stats

from simyard.sims.jit.rng import (
    create_streams,
    sample_normal_batch,
    sample_uniform_batch,
    seed_streams,
)


def make_seeded_streams(*seeds):
    streams = create_streams(len(seeds))
    seed_streams(streams, np.arange(len(seeds)), [np.random.default_rng(seed) for seed in seeds])
    return streams


@pytest.mark.parametrize(
    ("sample", "distribution"), [(sample_uniform_batch, "uniform"), (sample_normal_batch, "norm")]
)
def test_sample_distribution_and_stream_independence(sample, distribution):
    streams = make_seeded_streams(5, 6, 7)
    first_index = np.array([0])
    sample_uniform_batch(streams, first_index)
    samples = sample(streams, np.arange(3), 5000)
    np.testing.assert_equal(samples[2:], sample(make_seeded_streams(7), first_index, 5000))
    assert stats.kstest(samples.ravel(), distribution).pvalue > 0.01
    assert np.abs(np.corrcoef(samples) - np.eye(3)).max() < 0.05


def test_first_sample_matches_splitmix64_from_seed_zero():
    sample = sample_uniform_batch(create_streams(1), np.array([0]))
    assert sample.item() == (0xE220A8397B1DCDAF >> 11) / 2**53
