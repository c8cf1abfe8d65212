"""Unit quaternions (w, x, y, z), as the scene's poses hold them."""

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached


def to_rotation_matrices(quaternions: Array) -> Array:
    """Return the matrices [..., 3, 3] of `quaternions` [..., 4]."""
    rows = np.ascontiguousarray(quaternions, float).reshape(-1, 4)
    return _convert_rows(rows).reshape(*quaternions.shape[:-1], 3, 3)


def rotate_vectors(quaternions: Array, vectors: Array) -> Array:
    """Return `vectors` [..., 3], which are in the bodies' axes, in the world's axes."""
    return np.asarray((to_rotation_matrices(quaternions) * vectors[..., None, :]).sum(axis=-1))


def make_yaw_quaternions(yaws: Array) -> Array:
    zeros = np.zeros_like(yaws)
    return np.stack([np.cos(yaws / 2), zeros, zeros, np.sin(yaws / 2)], axis=-1)


@jit_cached
def _convert_rows(quaternions: Array) -> Array:
    matrices = np.empty((len(quaternions), 3, 3))
    for i in range(len(quaternions)):
        w, x, y, z = quaternions[i, 0], quaternions[i, 1], quaternions[i, 2], quaternions[i, 3]
        entries = (
            (1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
            (2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
            (2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
        )
        for row in range(3):
            for column in range(3):
                matrices[i, row, column] = entries[row][column]
    return matrices
