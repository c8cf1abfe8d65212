"""An encoder that reduces each frame to the positions and shapes of a few learned colors.

It is a spatial soft-argmax (Levine et al. 2016) of per-pixel filters. The weights of the pixels are
a power of the filter's response, not its exponential, so that a position resolves between pixels.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from simyard.controllers.policies.encoders import Network
from simyard.controllers.policies.image_spec import ImageSpec
from simyard.controllers.policies.network import Weights
from simyard.sims.common.errors import InputError

# The filters start as detectors of blue, red, green, yellow, magenta and cyan.
_PRIMARY_FILTERS = 1.5 * np.eye(3)[[2, 0, 1]] - 0.5
_INITIAL_FILTERS = np.vstack([_PRIMARY_FILTERS, -_PRIMARY_FILTERS[[0, 2, 1]]])
MAX_KEYPOINTS = len(_INITIAL_FILTERS)
_INITIAL_THRESHOLD = 0.1
_PARAMETER_SCALE = 10.0  # The stored filters are this much larger, so that they learn more slowly.
_RESPONSE_GAIN = 4.0
_MIN_MASS = 0.01  # A keypoint with less than this total weight fades to the origin.
_POSITION_GAIN = 2.0
_SHAPE_GAIN = 5.0
_MOTION_GAIN = 2.0
_MAX_GROUP_SIZE = 8  # Pixels in one row of a matrix product, which is slow with only 3 columns
_MOMENT_COUNT = 6


class KeypointNetwork(Network):
    """Returns the features, followed by six values for each keypoint of each frame.

    They are its two coordinates, its presence, its size, and two components of its elongation.
    The later frames of a stack are given as their differences from the first.
    """

    def __init__(self, feature_count: int, images: Sequence[ImageSpec], count: int) -> None:
        super().__init__(feature_count, images)
        if any(image.frame_channels % 3 or not image.scale for image in images):
            raise InputError(
                "algo.encoder=keypoints needs RGB images with bounded values. Valid choices: "
                "conv, none."
            )
        self._count = count
        self._moment_matrices = [_make_moment_matrix(image, count) for image in images]

    def init_weights(self, rng: np.random.Generator) -> Weights:
        weights = {}
        for index in range(len(self.images)):
            weights[f"{index}/filters"] = _INITIAL_FILTERS[: self._count].T
            weights[f"{index}/thresholds"] = np.full(self._count, _INITIAL_THRESHOLD)
        return {key: np.ascontiguousarray(_PARAMETER_SCALE * x) for key, x in weights.items()}

    def convert_pixels(self, xp: Any, image: ImageSpec, pixels: Any) -> Any:
        """Return unscaled float32 [batch * frames, pixels, 3]. Each 3 channels are a frame."""
        pixel_count = image.height * image.width
        if image.channels_first:
            pixels = xp.transpose(xp.reshape(pixels, (-1, 3, pixel_count)), (0, 2, 1))
        elif (group_count := image.frame_channels // 3) > 1:
            groups = xp.reshape(pixels, (-1, pixel_count, group_count, 3))
            pixels = xp.transpose(groups, (0, 2, 1, 3))
        return xp.astype(xp.reshape(pixels, (-1, pixel_count, 3)), np.float32)

    def apply(
        self, xp: Any, weights: Mapping[str, Any], features: Any, images: Sequence[Any]
    ) -> Any:
        parts = [features] if self.feature_count else []
        for index, (image, pixels) in enumerate(zip(self.images, images, strict=True)):
            moments = self._compute_moments(xp, weights, index, pixels)
            frame_count = image.shape[2] // 3
            frames = xp.reshape(
                _describe_moments(xp, moments), (-1, frame_count, _MOMENT_COUNT * self._count)
            )
            parts.append(frames[:, 0])
            parts += [_MOTION_GAIN * (frames[:, k] - frames[:, 0]) for k in range(1, frame_count)]
        return xp.concatenate(parts, axis=1)

    def _compute_moments(self, xp: Any, weights: Mapping[str, Any], index: int, pixels: Any) -> Any:
        """Return [frames, 6, keypoints]: the weighted sums of 1, x, y, xx, yy and xy."""
        image = self.images[index]
        assert image.scale
        group_size = math.gcd(image.height * image.width, _MAX_GROUP_SIZE)
        gain = _RESPONSE_GAIN / _PARAMETER_SCALE
        identity = np.eye(group_size, dtype=np.float32)[:, None, :, None]
        filters = xp.reshape(weights[f"{index}/filters"], (1, 3, 1, -1)) * (gain * image.scale)
        block_filters = xp.reshape(filters * identity, (3 * group_size, -1))
        thresholds = xp.concatenate([weights[f"{index}/thresholds"] * gain] * group_size, axis=0)
        responses = xp.matmul(xp.reshape(pixels, (-1, 3 * group_size)), block_filters) - thresholds
        responses = xp.maximum(responses, 0)
        squares = responses * responses
        matrix = self._moment_matrices[index]
        moments = xp.matmul(xp.reshape(squares * squares, (-1, len(matrix))), matrix)
        return xp.reshape(moments, (-1, _MOMENT_COUNT, self._count))


def _make_moment_matrix(image: ImageSpec, count: int) -> Any:
    """x points right and y down, from the center, in halves of the image's longer side."""
    center = (np.array([image.height, image.width])[:, None] - 1) / 2
    y, x = (np.indices((image.height, image.width)).reshape(2, -1) - center) / center.max()
    monomials = np.column_stack([np.ones_like(x), x, y, x * x, y * y, x * y])
    return np.kron(monomials, np.eye(count)).astype(np.float32)


def _describe_moments(xp: Any, moments: Any) -> Any:
    means = moments / (moments[:, :1] + _MIN_MASS)
    presence, x, y, xx, yy, xy = (means[:, k] for k in range(_MOMENT_COUNT))
    variance_x = xx - x * x
    variance_y = yy - y * y
    size = xp.sqrt(variance_x + variance_y + 1e-3)
    shape = size, (variance_x - variance_y) / size, 2 * (xy - x * y) / size
    values = _POSITION_GAIN * x, _POSITION_GAIN * y, presence, *(_SHAPE_GAIN * v for v in shape)
    return xp.concatenate(values, axis=1)
