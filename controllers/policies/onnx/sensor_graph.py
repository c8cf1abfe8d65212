"""The optional protocol with which a task exports a policy from its sensors to its motors."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from onnx import ModelProto

from simyard.controllers.policies.onnx.conversion import Signals, build_policy, make_model
from simyard.controllers.policies.onnx.graph_builder import GraphBuilder, SymbolicTensor
from simyard.controllers.policies.policy import StandalonePolicy
from simyard.sims.common.arrays import Array


class SensorGraph(Protocol):
    """The parts of a graph before and after the policy. `TaskSpec.sensor_graph` names the class.

    Its constructor takes the `ControlledVectorEnv` and the policy, and raises an InputError if
    sensors cannot drive them.
    """

    def get_datasheet(self) -> dict[str, Any]:
        """Return `inputs`, `outputs`, `outside` and any other entries of the metadata."""

    def build_observation(
        self, inputs: Sequence[SymbolicTensor]
    ) -> Mapping[tuple[str | int, ...], SymbolicTensor]:
        """Return the observation's leaves by path."""

    def build_outputs(
        self, inputs: Sequence[SymbolicTensor], action: SymbolicTensor
    ) -> list[SymbolicTensor]: ...

    def sample_signals(self) -> tuple[list[Array], list[Array]]:
        """Return inputs from simulated episodes, and the outputs that the simulator computes."""


def convert_sensor_graph(
    sensor_graph: SensorGraph, policy: StandalonePolicy, inputs: Signals, outputs: Signals
) -> ModelProto:
    graph = GraphBuilder()
    input_tensors = [SymbolicTensor(graph, signal["name"]) for signal in inputs]
    observation = sensor_graph.build_observation(input_tensors)
    leaves = [observation[leaf.path] for leaf in policy.policy_spec.observations.actor_leaves]
    (action,) = build_policy(policy, leaves, None, None)
    output_tensors = sensor_graph.build_outputs(input_tensors, action)
    return make_model(inputs, outputs, output_tensors)
