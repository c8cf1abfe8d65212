"""Per-environment random streams, for kernels and for steps cheaper than a NumPy generator call.

A stream is the uint64 field `seed` of a structured array's record: one from `create_streams`, or a
task's own state record. `seed_streams` seeds it from `World.generators` as an episode begins.
Kernels then draw with `sample_uniform`, and Python with `sample_uniform_batch` and
`sample_normal_batch`. The generator is SplitMix64 (Steele, Lea and Flood 2014).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_inline, jit_kernel

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIER_1 = np.uint64(0xBF58476D1CE4E5B9)
_MULTIPLIER_2 = np.uint64(0x94D049BB133111EB)


def create_streams(num_envs: int) -> Array:
    # With only `seed`, Numba would treat every task's state record as a subtype, and warn.
    return np.zeros(num_envs, [("seed", np.uint64), ("unused", np.uint64)])


def seed_streams(streams: Array, indices: Array, generators: Sequence[np.random.Generator]) -> None:
    seeds = [generators[index].bit_generator.random_raw() for index in indices.tolist()]
    streams["seed"][indices] = seeds


@jit_inline
def sample_uniform(stream: Any) -> Any:
    """Advance `stream.seed` and return a uniform sample in [0, 1)."""
    stream.seed = x = stream.seed + _INCREMENT
    x = (x ^ (x >> np.uint64(30))) * _MULTIPLIER_1
    x = (x ^ (x >> np.uint64(27))) * _MULTIPLIER_2
    return np.int64((x ^ (x >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


def sample_uniform_batch(streams: Array, indices: Array, sample_count: int = 1) -> Array:
    """Return uniform samples in [0, 1), [len(indices), sample_count]."""
    samples = np.empty((len(indices), sample_count))
    _fill_uniform(streams, indices, samples)
    return samples


def sample_normal_batch(streams: Array, indices: Array, sample_count: int = 1) -> Array:
    """Return standard normal samples [len(indices), sample_count], by the Box-Muller transform."""
    radii = np.sqrt(-2 * np.log1p(-sample_uniform_batch(streams, indices, sample_count)))
    angles = 2 * np.pi * sample_uniform_batch(streams, indices, sample_count)
    return np.asarray(radii * np.cos(angles))


@jit_kernel
def _fill_uniform(streams: Array, indices: Array, samples: Array) -> None:
    for row, env_index in enumerate(indices):
        for column in range(samples.shape[1]):
            samples[row, column] = sample_uniform(streams[env_index])
