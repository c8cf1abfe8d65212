"""The feature encoders as ONNX graphs, vectorized because the graph has no per-feature loops."""

from functools import reduce

import numpy as np
from onnx import TensorProto

from simyard.controllers.linear.encoder import RBF_CUTOFF, EncoderKind, FeatureEncoder
from simyard.controllers.policies.onnx.graph_builder import SymbolicTensor
from simyard.sims.common.arrays import Array

_ZERO = np.zeros(1)
_ONE = np.ones(1)
_SECOND_AXIS = np.array([1])


def build_linear_outputs(
    encoder: FeatureEncoder, weights: Array, points: SymbolicTensor
) -> SymbolicTensor:
    """Build the graph of `FeatureEncoder.compute_outputs` for float64 `points` [batch, dim]."""
    scaled = (points - encoder.low) * encoder.scale
    dimension = len(encoder.low)
    clipped = _clip_values(scaled)
    if encoder.kind == EncoderKind.TILES:
        cells = _clip_values(
            scaled.reshape_batch(1, dimension) + encoder.anchors, encoder.counts - 1.0
        )
        index_terms = cells.apply_op("Cast", to=TensorProto.INT64) * encoder.strides[:-1]
        indices = index_terms.apply_op("ReduceSum", np.array([2]), keepdims=0)
        indices = indices + np.arange(encoder.max_active) * encoder.strides[-1]
        return _average_weight_rows(
            weights, indices.apply_op("Mod", np.array([encoder.feature_count])), encoder.width
        )
    if encoder.kind == EncoderKind.FUZZY:
        return _build_fuzzy_memberships(encoder, points).apply_op("MatMul", weights)
    if encoder.kind == EncoderKind.TREE:
        return _build_tree_outputs(encoder, scaled, weights)
    if encoder.kind == EncoderKind.POLYNOMIAL:
        return _build_chebyshev_features(encoder, clipped + clipped - _ONE).apply_op(
            "MatMul", weights
        )
    offsets = clipped.reshape_batch(dimension, 1) - encoder.anchors
    squared_distances = (offsets * offsets).apply_op("ReduceSum", _SECOND_AXIS, keepdims=0)
    if encoder.kind == EncoderKind.KANERVA:
        indices = squared_distances.apply_op(
            "TopK", np.array([encoder.max_active]), axis=1, largest=0, output_index=1
        )
        return _average_weight_rows(weights, indices, 1 / encoder.max_active)
    min_squared_distance = squared_distances.apply_op("ReduceMin", axes=[1])
    if encoder.kind == EncoderKind.COARSE:
        activations = _cast_to_double(
            squared_distances.apply_op(
                "LessOrEqual", min_squared_distance.apply_op("Max", _ONE * encoder.width**2)
            )
        )
    else:
        exponents = (min_squared_distance - squared_distances) * (_ONE / (2 * encoder.width**2))
        activations = exponents.apply_op("Exp") * _cast_to_double(
            exponents.apply_op("Greater", -RBF_CUTOFF * _ONE)
        )
    return activations.apply_op("Div", activations.apply_op("ReduceSum", _SECOND_AXIS)).apply_op(
        "MatMul", weights
    )


def _clip_values(values: SymbolicTensor, upper_bound: Array = _ONE) -> SymbolicTensor:
    return values.apply_op("Max", _ZERO).apply_op("Min", upper_bound)


def _cast_to_double(flags: SymbolicTensor) -> SymbolicTensor:
    return flags.apply_op("Cast", to=TensorProto.DOUBLE)


def _average_weight_rows(
    weights: Array, indices: SymbolicTensor, activation: float
) -> SymbolicTensor:
    rows = indices.graph.add_node("Gather", weights, indices)
    return rows.apply_op("ReduceSum", _SECOND_AXIS, keepdims=0) * (activation * _ONE)


def _build_fuzzy_memberships(encoder: FeatureEncoder, points: SymbolicTensor) -> SymbolicTensor:
    """Build each triangular membership as the ramp up to its core minus the ramp to the next."""
    joint_memberships: SymbolicTensor | None = None
    size = 1
    for axis, count in enumerate(encoder.counts.tolist()):
        cores = encoder.anchors[axis, :count]
        ramps = _clip_values(
            (points.gather_columns([axis]) - cores[:-1]).apply_op("Div", np.diff(cores))
        )
        difference_matrix = np.eye(count - 1, count, 1) - np.eye(count - 1, count)
        axis_memberships = ramps.apply_op("MatMul", difference_matrix) + np.eye(count)[0]
        joint_memberships = (
            (joint_memberships.reshape_batch(size, 1) * axis_memberships.reshape_batch(1, count))
            if joint_memberships
            else axis_memberships
        )
        size *= count
    assert joint_memberships
    return joint_memberships.reshape_batch(size)


def _build_tree_outputs(
    encoder: FeatureEncoder, scaled: SymbolicTensor, weights: Array
) -> SymbolicTensor:
    dimension = len(encoder.low)
    node_count = 2 * int((encoder.strides >= 0).sum()) + 1
    leaves = np.flatnonzero(encoder.strides[:node_count] < 0)
    low, high = np.split(encoder.anchors[leaves], 2, axis=1)
    coordinates = scaled.reshape_batch(1, dimension)
    inside = coordinates.apply_op("GreaterOrEqual", np.where(low > 0, low, -np.inf)).apply_op(
        "And", coordinates.apply_op("Less", np.where(high < 1, high, np.inf))
    )
    memberships = _cast_to_double(inside).apply_op("ReduceMin", axes=[2], keepdims=0)
    return memberships.apply_op("MatMul", weights[encoder.links[leaves]])


def _build_chebyshev_features(encoder: FeatureEncoder, x: SymbolicTensor) -> SymbolicTensor:
    dimension = len(encoder.low)
    powers = encoder.anchors.astype(int)
    orders = [x * _ZERO + _ONE, x]
    while len(orders) <= powers.max():
        orders.append((x + x) * orders[-1] - orders[-2])
    all_orders = x.graph.add_node("Concat", *orders, axis=1)
    return reduce(
        SymbolicTensor.__mul__,
        (
            all_orders.gather_columns(powers[:, axis] * dimension + axis)
            for axis in range(dimension)
        ),
    )
