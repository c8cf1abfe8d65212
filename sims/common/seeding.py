"""Independent random streams from one seed."""

from enum import IntEnum

import numpy as np


class SeedStream(IntEnum):
    """The purpose of a random stream. The values enter every derived seed, so never change them."""

    TRAINING_ENVS = 0
    EXPLORATION = 1
    INITIAL_WEIGHTS = 2
    MINIBATCHES = 3
    EVALUATION_ENVS = 4


def derive_seed(seed: int, stream: SeedStream, *indices: int) -> int:
    """Return a 32-bit seed, the widest that older simulators accept."""
    return int(np.random.SeedSequence(seed, spawn_key=(stream, *indices)).generate_state(1)[0])


def derive_generator(seed: int, stream: SeedStream, *indices: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *indices)))
