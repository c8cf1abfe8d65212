"""A pinhole camera."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simyard.sims.common.arrays import Array

LIGHT_DIRECTION = np.array([2, -1, 3])


@dataclass(frozen=True)
class PinholeCamera:
    size: tuple[int, int]
    eye: Sequence[float]
    target: Sequence[float]
    fov_degrees: float
    """The vertical field of view."""
    up: Sequence[float] = (0, 0, 1)

    @cached_property
    def world_to_image(self) -> Array:
        """The [3, 4] matrix that maps a homogeneous world point to depth * (column, row, 1)."""
        forward = np.subtract(self.target, self.eye, dtype=float)
        right = np.cross(forward, self.up)
        rotation = np.array([right, np.cross(forward, right), forward])
        rotation /= np.linalg.norm(rotation, axis=1, keepdims=True)
        width, height = self.size
        focal_length = height / 2 / math.tan(math.radians(self.fov_degrees) / 2)
        intrinsics = [[focal_length, 0, width / 2], [0, focal_length, height / 2], [0, 0, 1]]
        return np.asarray(intrinsics @ np.column_stack([rotation, -rotation @ self.eye]))

    def project_points(self, points: Array, scale: float = 1) -> list[tuple[float, float]]:
        projected = points @ self.world_to_image[:, :3].T + self.world_to_image[:, 3]
        return [(x, y) for x, y in (scale * projected[:, :2] / projected[:, 2:]).tolist()]

    def get_ray_matrix(self) -> Array:
        """Return the matrix that maps (column, row, 1) to a ray direction from the eye."""
        return np.asarray(np.linalg.inv(self.world_to_image[:, :3]))
