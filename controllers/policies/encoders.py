"""The first stage of a network: the interface of `algo.network`, and the convolutional default."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from simyard.controllers.policies.image_spec import ConvLayer, ImageSpec
from simyard.controllers.policies.network import Weights, make_orthogonal_matrix

EMBEDDING_SIZE = 128


class Network(ABC):
    """Maps observations to the inputs of the `algo.hidden` layers. Subclass it for `algo.network`.

    `xp` is NumPy to act, `jax.numpy` to learn, and a tracer to export.
    """

    def __init__(self, feature_count: int, images: Sequence[ImageSpec]) -> None:
        self.feature_count = feature_count
        self.images = tuple(images)

    @abstractmethod
    def init_weights(self, rng: np.random.Generator) -> Weights:
        """Return the initial arrays by name. Muon trains the matrices named `...weight`."""

    @abstractmethod
    def apply(
        self, xp: Any, weights: Mapping[str, Any], features: Any, images: Sequence[Any]
    ) -> Any:
        """Return [batch, any width], in which each row depends only on that row of the inputs.

        `features` are normalized, [batch, feature_count]. Each of `images` is scaled float32,
        [batch, height, width, channels].
        """

    def convert_pixels(self, xp: Any, image: ImageSpec, pixels: Any) -> Any:
        """Return an entry of `apply`'s `images`, from `pixels` as the environment gave them."""
        return image.convert_pixels(xp, pixels)


class ConvNetwork(Network):
    """Returns the features, followed by an embedding of each image."""

    def init_weights(self, rng: np.random.Generator) -> Weights:
        shapes = {}
        for index, image in enumerate(self.images):
            height, width, channels = image.shape
            for depth, layer in enumerate(image.layers):
                shapes[f"{index}/conv{depth}"] = layer.kernel**2 * channels, layer.channels
                height, width = map(layer.get_output_side, (height, width))
                channels = layer.channels
            mean_patch_size = shapes[f"{index}/conv0"][0] if _is_centered(image) else 0
            shapes[f"{index}/dense"] = height * width * channels + mean_patch_size, EMBEDDING_SIZE
        weights = {}
        for name, shape in shapes.items():
            weights[f"{name}/weight"] = make_orthogonal_matrix(shape, math.sqrt(2), rng)
            weights[f"{name}/bias"] = np.zeros(shape[1], np.float32)
        return weights

    def apply(
        self, xp: Any, weights: Mapping[str, Any], features: Any, images: Sequence[Any]
    ) -> Any:
        embeddings = [self._embed_image(xp, weights, index, x) for index, x in enumerate(images)]
        return xp.concatenate([features, *embeddings] if self.feature_count else embeddings, axis=1)

    def _embed_image(self, xp: Any, weights: Mapping[str, Any], index: int, x: Any) -> Any:
        image = self.images[index]
        parts = []
        for depth, layer in enumerate(image.layers):
            patches = extract_patches(xp, x, layer)
            _, rows, columns, patch_size = patches.shape
            if depth == 0 and _is_centered(image):
                # Otherwise the background would outweigh a small object.
                patches = xp.reshape(patches, (-1, rows * columns, patch_size))
                mean_patch = xp.mean(patches, axis=1, keepdims=True)
                patches = patches - mean_patch
                parts.append(xp.reshape(mean_patch, (-1, patch_size)))
            name = f"{index}/conv{depth}"
            x = _apply_linear(xp, weights, name, xp.reshape(patches, (-1, patch_size)))
            x = xp.reshape(xp.maximum(x, 0), (-1, rows, columns, layer.channels))
        # Flattening keeps positions, which pooling would discard.
        parts.append(xp.reshape(x, (-1, math.prod(x.shape[1:]))))
        x = _apply_linear(xp, weights, f"{index}/dense", xp.concatenate(parts, axis=1))
        # The embedding gets the scale of the normalized features, however sparse the image is.
        return xp.maximum(x / xp.sqrt(xp.mean(x * x, axis=1, keepdims=True) + 1e-5), 0)


def extract_patches(xp: Any, x: Any, layer: ConvLayer) -> Any:
    """Return [batch, rows, columns, kernel * kernel * channels] of `x` [batch, H, W, channels].

    A matrix product with these is a convolution, and on a CPU is faster than XLA's own.
    """
    _, height, width, channels = x.shape
    kernel = layer.kernel
    rows, columns = map(layer.get_output_side, (height, width))
    if layer.stride == 1:
        windows = [
            x[:, row : row + rows, column : column + columns]
            for row, column in np.ndindex(kernel, kernel)
        ]
        return xp.concatenate(windows, axis=3)
    if padding := rows * kernel - height:
        x = xp.concatenate([x, *[x[:, :1] * 0] * padding], axis=1)
    if padding := columns * kernel - width:
        x = xp.concatenate([x, *[x[:, :, :1] * 0] * padding], axis=2)
    x = xp.transpose(xp.reshape(x, (-1, kernel, columns, kernel * channels)), (0, 2, 1, 3))
    return xp.reshape(x, (-1, rows, columns, kernel * kernel * channels))


def _is_centered(image: ImageSpec) -> bool:
    return image.layers[0].stride > 1


def _apply_linear(xp: Any, weights: Mapping[str, Any], name: str, x: Any) -> Any:
    return xp.matmul(x, weights[f"{name}/weight"]) + weights[f"{name}/bias"]
