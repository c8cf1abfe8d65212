"""Converting a policy to ONNX. The normalizer and the network are traced from their NumPy code."""

import math
from collections.abc import Mapping, Sequence
from functools import singledispatch
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from simyard.controllers.policies.distributions import (
    ActionDistribution,
    Categorical,
    DiagonalGaussian,
    DiscretizedBox,
    TanhGaussian,
)
from simyard.controllers.policies.linear import LinearPolicy
from simyard.controllers.policies.network import normalize
from simyard.controllers.policies.neural import NeuralPolicy
from simyard.controllers.policies.observation_spec import LeafSpec
from simyard.controllers.policies.onnx.graph_builder import GraphBuilder, SymbolicTensor
from simyard.controllers.policies.onnx.tracing import TRACER, TracedArray
from simyard.controllers.policies.policy import StandalonePolicy

# Old enough for the runtimes that are deployed on robots.
_OPSET = 17
_IR_VERSION = 8
Signals = Sequence[Mapping[str, Any]]


def convert_to_onnx(policy: StandalonePolicy, inputs: Signals, outputs: Signals) -> ModelProto:
    """`inputs` has the `name`, `shape` and `type` of each actor leaf, any mask and any state."""
    graph = GraphBuilder()
    observation_spec = policy.policy_spec.observations
    values = [SymbolicTensor(graph, signal["name"]) for signal in inputs]
    state = values.pop() if policy.policy_spec.state_size else None
    mask = values.pop() if observation_spec.has_mask else None
    return make_model(inputs, outputs, build_policy(policy, values, mask, state))


def make_model(inputs: Signals, outputs: Signals, values: Sequence[SymbolicTensor]) -> ModelProto:
    """Return the graph of `values`, which take the names and shapes of `outputs`."""
    graph = values[0].graph
    for output, value in zip(outputs, values, strict=True):
        value.reshape_batch(*output["shape"])
        graph.nodes[-1].output[0] = output["name"]
    input_infos = list(map(_make_value_info, inputs))
    output_infos = list(map(_make_value_info, outputs))
    return helper.make_model(
        helper.make_graph(graph.nodes, "policy", input_infos, output_infos, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="simyard",
    )


@singledispatch
def build_policy(
    policy: StandalonePolicy,
    values: Sequence[SymbolicTensor],
    mask: SymbolicTensor | None,
    state: SymbolicTensor | None,
) -> list[SymbolicTensor]:
    """Build the action and any next state. `values` has one tensor for each actor leaf."""
    raise TypeError(f"no ONNX graph is registered for {type(policy).__name__}")


@build_policy.register
def _build_neural_policy(
    policy: NeuralPolicy,
    values: Sequence[SymbolicTensor],
    mask: SymbolicTensor | None,
    state: SymbolicTensor | None,
) -> list[SymbolicTensor]:
    spec = policy.policy_spec
    architecture = spec.architecture
    encoded = architecture.encoder.apply(TRACER, policy.weights, *_build_inputs(policy, values))
    if state:
        traced_state = TracedArray.from_tensor(state, [spec.state_size])
        outputs, hidden = architecture.step_memory(TRACER, policy.weights, encoded, traced_state)
    else:
        outputs = architecture.apply_head(TRACER, policy.weights, encoded)
    raw_actions = _build_mode(spec.actions, outputs, mask)
    action = _build_action(spec.actions, raw_actions.tensor)
    if not state:
        return [action]
    encoding = spec.actions.encode_action(TRACER, raw_actions)
    return [action, TRACER.concatenate([hidden, encoding], axis=1).tensor]


def _build_inputs(
    policy: NeuralPolicy, values: Sequence[SymbolicTensor]
) -> tuple[Any, list[TracedArray]]:
    """Return the normalized features, and the images."""
    graph = values[0].graph
    weights = policy.weights
    spec = policy.policy_spec.observations
    parts, images = [], []
    for leaf, value in zip(spec.actor_leaves, values, strict=True):
        if leaf in spec.image_leaves:
            images.append(TracedArray.from_tensor(value, leaf.shape, policy.get_input_dtype(leaf)))
        else:
            parts.append(_build_features(leaf, value))
    if not parts:
        return images[0].reshape(len(images[0]), -1)[:, :0].astype(np.float32), images
    if "offset" in weights:
        doubles = (part.apply_op("Cast", to=TensorProto.DOUBLE) for part in parts)
        x = graph.add_node("Concat", *doubles, axis=1) - weights["offset"]
        x = x.apply_op("Cast", to=TensorProto.FLOAT)
    else:
        x = graph.add_node("Concat", *parts, axis=1)
    features = TracedArray.from_tensor(x, [spec.actor_size])
    return normalize(TRACER, features, weights["mean"], weights["scale"]), images


def _make_value_info(signal: Mapping[str, Any]) -> Any:
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(signal["type"]))
    return helper.make_tensor_value_info(
        signal["name"], element_type, ["batch", *signal["shape"]], signal["unit"]
    )


def _build_features(leaf: LeafSpec, value: SymbolicTensor) -> SymbolicTensor:
    if not leaf.counts:
        return value.reshape_batch(leaf.size)
    element_indices = np.repeat(range(len(leaf.counts)), leaf.counts)
    choices = [
        start + np.arange(count) for start, count in zip(leaf.starts, leaf.counts, strict=True)
    ]
    one_hot = (
        value.reshape_batch(len(leaf.counts))
        .gather_columns(element_indices)
        .apply_op("Equal", np.concatenate(choices))
    )
    return one_hot.apply_op("Cast", to=TensorProto.FLOAT)


def _build_mode(
    distribution: ActionDistribution, outputs: TracedArray, mask: SymbolicTensor | None
) -> Any:
    if isinstance(distribution, TanhGaussian):
        return TRACER.tanh(outputs[:, : distribution.action_dim])
    if isinstance(distribution, DiagonalGaussian):
        return outputs
    best_indices = _build_masked_argmax(distribution, outputs.tensor, mask)
    return TracedArray.from_tensor(best_indices, [distribution.action_dim], np.int64)


def _build_action(distribution: ActionDistribution, raw_actions: SymbolicTensor) -> SymbolicTensor:
    if isinstance(distribution, DiagonalGaussian):
        return _build_scaled_action(distribution, raw_actions)
    if isinstance(distribution, DiscretizedBox) and distribution.base_distribution.is_integer:
        level_count = max(distribution.counts)
        table = distribution.decode(np.arange(level_count)[:, None]).astype(np.int64).ravel()
        indices = raw_actions * np.array([distribution.action_dim]) + np.arange(
            distribution.action_dim
        )
        return raw_actions.graph.add_node("Gather", table, indices)
    if isinstance(distribution, DiscretizedBox):
        doubled_fraction = raw_actions.apply_op("Cast", to=TensorProto.FLOAT) * (
            2 / (distribution.counts[0] - 1)
        )
        return _build_scaled_action(distribution.base_distribution, doubled_fraction - 1)
    return raw_actions + np.array(distribution.starts, np.int64)


@build_policy.register
def _build_linear_policy(
    policy: LinearPolicy,
    values: Sequence[SymbolicTensor],
    mask: SymbolicTensor | None,
    state: SymbolicTensor | None,
) -> list[SymbolicTensor]:
    """Uses float64, which preserves a solver's tie-breaking between nearly equal values."""
    from simyard.controllers.linear.onnx_encoder import build_linear_outputs

    distribution = policy.policy_spec.actions
    leaves = policy.policy_spec.observations.actor_leaves
    flat_inputs = (
        value.reshape_batch(math.prod(leaf.shape)).apply_op("Cast", to=TensorProto.DOUBLE)
        for leaf, value in zip(leaves, values, strict=True)
    )
    points = values[0].graph.add_node("Concat", *flat_inputs, axis=1)
    outputs = build_linear_outputs(policy.encoder, policy.matrix, points)
    if isinstance(distribution, DiagonalGaussian):
        return [_build_scaled_action(distribution, outputs.apply_op("Cast", to=TensorProto.FLOAT))]
    mask_indices = distribution.joint_actions + np.cumsum(distribution.counts) - distribution.counts
    for column in mask_indices.T if mask else ():
        assert mask
        outputs = mask.gather_columns(column).apply_op("Where", outputs, np.array([-np.inf]))
    decoded = distribution.decode(distribution.joint_actions)
    decoded = decoded.astype(np.float32 if decoded.dtype.kind == "f" else np.int64)
    best_index = outputs.apply_op("ArgMax", axis=1, keepdims=0)
    return [outputs.graph.add_node("Gather", decoded, best_index)]


def _build_scaled_action(box: DiagonalGaussian, raw_actions: SymbolicTensor) -> SymbolicTensor:
    if box.is_integer:
        low, high, center, half_range = box.scaling
        action = raw_actions.apply_op("Cast", to=TensorProto.DOUBLE) * half_range + center
        rounded = action.apply_op("Max", low).apply_op("Min", high).apply_op("Round")
        return rounded.apply_op("Cast", to=TensorProto.INT64)
    low, high, center, half_range = (array.astype(np.float32) for array in box.scaling)
    return (raw_actions * half_range + center).apply_op("Max", low).apply_op("Min", high)


def _build_masked_argmax(
    distribution: Categorical, outputs: SymbolicTensor, mask: SymbolicTensor | None
) -> SymbolicTensor:
    valid_cells = distribution.valid_cells
    zeros = np.zeros((1, distribution.output_dim), np.float32)
    # The logits of masked actions and of padding, as the policy itself ranks them.
    masked_logits = distribution.get_masked_logits(np, zeros, np.zeros(valid_cells.shape, bool))
    masked_logits = masked_logits.astype(np.float32)
    # Each cell's index in the mask, which has no padding.
    mask_indices = (valid_cells.cumsum() - 1).reshape(valid_cells.shape)
    is_allowed = (
        mask.gather_columns(mask_indices).apply_op("And", valid_cells) if mask else valid_cells
    )
    logits = outputs.graph.add_node(
        "Where", is_allowed, outputs.reshape_batch(*valid_cells.shape), masked_logits
    )
    return logits.apply_op("ArgMax", axis=2, keepdims=0)
