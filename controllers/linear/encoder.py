"""Sparse feature encoders. The activations of a point sum to 1, except for polynomials."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from simyard.controllers.policies.network import Weights
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_inline, jit_internal, jit_kernel

RBF_CUTOFF = 9.0  # An RBF activation below exp(-9) times the largest is dropped.


class EncoderKind(IntEnum):
    """The type of an encoder. Stored policies contain these values."""

    TILES = 0
    FUZZY = 1
    TREE = 2
    COARSE = 3
    KANERVA = 4
    RBF = 5
    POLYNOMIAL = 6


class FeatureEncoder(NamedTuple):
    """Encodes (point - low) * scale. docs/run-directory.md defines each kind's arrays."""

    kind: int
    feature_count: int
    max_active: int
    """The maximum number of nonzero features of a point."""
    width: float
    low: Array
    scale: Array
    counts: Array
    strides: Array
    anchors: Array
    links: Array

    def to_arrays(self) -> Weights:
        """Serialize the encoder. The keys are part of the policy and checkpoint formats."""
        values = {
            "coder/kind": self.kind,
            "coder/size": self.feature_count,
            "coder/active": self.max_active,
            "coder/width": self.width,
            "coder/low": self.low,
            "coder/scale": self.scale,
            "coder/counts": self.counts,
            "coder/strides": self.strides,
            "coder/anchors": self.anchors,
            "coder/links": self.links,
        }
        return {key: np.array(value) for key, value in values.items()}

    @classmethod
    def from_arrays(cls, arrays: Weights) -> FeatureEncoder:
        """Deserialize the result of `to_arrays`, copying each array."""
        return cls(
            kind=int(arrays["coder/kind"]),
            feature_count=int(arrays["coder/size"]),
            max_active=int(arrays["coder/active"]),
            width=float(arrays["coder/width"]),
            low=np.array(arrays["coder/low"]),
            scale=np.array(arrays["coder/scale"]),
            counts=np.array(arrays["coder/counts"]),
            strides=np.array(arrays["coder/strides"]),
            anchors=np.array(arrays["coder/anchors"]),
            links=np.array(arrays["coder/links"]),
        )

    def get_bounds(self) -> tuple[Array, Array]:
        """Return the approximate lower and upper bounds of the encoded region."""
        return self.low, self.low + (
            self.counts if self.kind == EncoderKind.TILES else 1
        ) / self.scale

    def allocate_buffers(self) -> tuple[Array, Array]:
        """Return the index and activation buffers that `encode_point` writes into."""
        buffer_size = (
            self.feature_count
            if self.kind in (EncoderKind.COARSE, EncoderKind.KANERVA, EncoderKind.RBF)
            else self.max_active
        )
        return np.zeros(buffer_size, np.int64), np.zeros(buffer_size)

    def compute_features(self, points: Array) -> Any:
        """Return the activations as a sparse matrix, [n, feature_count]."""
        from scipy import sparse

        points = np.ascontiguousarray(points, float)
        row_offsets = np.zeros(len(points) + 1, np.int64)
        _encode_batch(
            self, points, *self.allocate_buffers(), row_offsets, row_offsets[:0], np.zeros(0)
        )
        indices = np.empty(row_offsets[-1], np.int64)
        activations = np.empty(row_offsets[-1])
        _encode_batch(self, points, *self.allocate_buffers(), row_offsets, indices, activations)
        return sparse.csr_array(
            (activations, indices, row_offsets), (len(points), self.feature_count)
        )

    def compute_outputs(self, weights: Array, points: Array) -> Array:
        """Return the outputs [n, output_dim] for `weights` [feature_count, output_dim]."""
        outputs = np.empty((len(points), weights.shape[1]))
        _compute_batch_outputs(
            self, np.ascontiguousarray(points, float), *self.allocate_buffers(), weights, outputs
        )
        return outputs


@jit_inline
def encode_point(encoder: FeatureEncoder, point: Array, indices: Array, activations: Array) -> int:
    """Write the nonzero features of `point` to `indices` and `activations`. Return their count."""
    if encoder.kind != EncoderKind.TILES:
        return _encode_non_tiles(encoder, point, indices, activations)
    for tiling in range(encoder.max_active):
        index = tiling * encoder.strides[len(point)]
        for axis in range(len(point)):
            coordinate = _scale_coordinate(encoder, point, axis) + encoder.anchors[tiling, axis]
            index += (
                int(min(max(coordinate, 0.0), encoder.counts[axis] - 1.0)) * encoder.strides[axis]
            )
        indices[tiling] = index if index < encoder.feature_count else index % encoder.feature_count
        activations[tiling] = encoder.width
    return encoder.max_active


@jit_inline
def compute_weighted_sum(
    weights: Array, indices: Array, activations: Array, count: int, out: Array
) -> None:
    row = weights[indices[0]]
    activation = activations[0]
    for column in range(len(out)):
        out[column] = activation * row[column]
    for feature in range(1, count):
        row = weights[indices[feature]]
        activation = activations[feature]
        for column in range(len(out)):
            out[column] += activation * row[column]


@jit_inline
def _scale_coordinate(encoder: FeatureEncoder, point: Array, axis: int) -> Any:
    return (point[axis] - encoder.low[axis]) * encoder.scale[axis]


@jit_inline
def _clip_coordinate(encoder: FeatureEncoder, point: Array, axis: int) -> Any:
    return min(max(_scale_coordinate(encoder, point, axis), 0.0), 1.0)


@jit_internal
def _encode_non_tiles(
    encoder: FeatureEncoder, point: Array, indices: Array, activations: Array
) -> int:
    if encoder.kind == EncoderKind.FUZZY:
        return _encode_fuzzy(encoder, point, indices, activations)
    if encoder.kind == EncoderKind.TREE:
        indices[0] = _find_leaf_feature(encoder, point)
        activations[0] = 1.0
        return 1
    if encoder.kind == EncoderKind.POLYNOMIAL:
        return _encode_chebyshev(encoder, point, indices, activations)
    return _encode_prototypes(encoder, point, indices, activations)


@jit_inline
def _encode_fuzzy(encoder: FeatureEncoder, point: Array, indices: Array, activations: Array) -> int:
    """Compute triangular memberships. Each axis splits every feature between two adjacent cores."""
    count = 1
    indices[0] = 0
    activations[0] = 1.0
    for axis in range(len(point)):
        cores = encoder.anchors[axis]
        coordinate = point[axis]
        below = 0
        above = encoder.counts[axis] - 1
        while above - below > 1:
            middle = (below + above) // 2
            below, above = (middle, above) if cores[middle] <= coordinate else (below, middle)
        fraction = min(max((coordinate - cores[below]) / (cores[above] - cores[below]), 0.0), 1.0)
        for feature in range(count):
            indices[feature] += below * encoder.strides[axis]
            indices[count + feature] = indices[feature] + encoder.strides[axis]
            activations[count + feature] = activations[feature] * fraction
            activations[feature] -= activations[count + feature]
        count *= 2
    return count


@jit_inline
def _find_leaf_feature(encoder: FeatureEncoder, point: Array) -> Any:
    """Descend the tree to the leaf that contains `point`, and return its feature index.

    `strides` holds a node's split axis, or -1 for a leaf. `links` holds its first child, or a
    leaf's feature index.
    """
    node = 0
    while encoder.strides[node] >= 0:
        axis = encoder.strides[node]
        upper_child = encoder.links[node] + 1
        node = upper_child - (
            _scale_coordinate(encoder, point, axis) < encoder.anchors[upper_child, axis]
        )
    return encoder.links[node]


@jit_inline
def _encode_chebyshev(
    encoder: FeatureEncoder, point: Array, indices: Array, activations: Array
) -> int:
    for term in range(encoder.feature_count):
        indices[term] = term
        activations[term] = 1.0
        for axis in range(len(point)):
            x = 2 * _clip_coordinate(encoder, point, axis) - 1
            current = 1.0
            previous = x
            for _ in range(int(encoder.anchors[term, axis])):
                current, previous = 2 * x * current - previous, current
            activations[term] *= current
    return encoder.feature_count


@jit_inline
def _encode_prototypes(
    encoder: FeatureEncoder, point: Array, indices: Array, activations: Array
) -> int:
    """Activate prototypes by their squared distance to `point`. The nearest is always active."""
    activations[: encoder.feature_count] = 0
    for axis in range(len(point)):
        coordinate = _clip_coordinate(encoder, point, axis)
        anchors = encoder.anchors[axis]
        for feature in range(encoder.feature_count):
            activations[feature] += (anchors[feature] - coordinate) ** 2
    count = 0
    min_squared_distance = np.inf
    total = 0.0
    for feature in range(encoder.feature_count):
        min_squared_distance = min(min_squared_distance, activations[feature])
    for feature in range(encoder.feature_count):
        squared_distance = activations[feature]
        if encoder.kind == EncoderKind.KANERVA:
            if count < encoder.max_active or squared_distance < activations[count - 1]:
                rank = min(count, encoder.max_active - 1)
                while rank and activations[rank - 1] > squared_distance:
                    indices[rank] = indices[rank - 1]
                    activations[rank] = activations[rank - 1]
                    rank -= 1
                indices[rank] = feature
                activations[rank] = squared_distance
                count = min(count + 1, encoder.max_active)
        elif encoder.kind == EncoderKind.COARSE:
            if squared_distance <= max(encoder.width**2, min_squared_distance):
                indices[count] = feature
                count += 1
        elif squared_distance - min_squared_distance < 2 * encoder.width**2 * RBF_CUTOFF:
            exponent = (squared_distance - min_squared_distance) / (2 * encoder.width**2)
            indices[count] = feature
            activations[count] = np.exp(-exponent)
            count += 1
    for feature in range(count):
        activations[feature] = activations[feature] if encoder.kind == EncoderKind.RBF else 1.0
        total += activations[feature]
    for feature in range(count):
        activations[feature] /= total
    return count


@jit_kernel
def _encode_batch(
    encoder: FeatureEncoder,
    points: Array,
    indices: Array,
    activations: Array,
    row_offsets: Array,
    all_indices: Array,
    all_activations: Array,
) -> None:
    """Fill the CSR arrays of `points`. If `all_indices` is empty, fill only `row_offsets`."""
    for row in range(len(points)):
        count = encode_point(encoder, points[row], indices, activations)
        row_offsets[row + 1] = row_offsets[row] + count
        for feature in range(count if len(all_indices) else 0):
            all_indices[row_offsets[row] + feature] = indices[feature]
            all_activations[row_offsets[row] + feature] = activations[feature]


@jit_kernel
def _compute_batch_outputs(
    encoder: FeatureEncoder,
    points: Array,
    indices: Array,
    activations: Array,
    weights: Array,
    out: Array,
) -> None:
    for row in range(len(points)):
        compute_weighted_sum(
            weights,
            indices,
            activations,
            encode_point(encoder, points[row], indices, activations),
            out[row],
        )
