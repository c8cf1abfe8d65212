"""Export of a policy to ONNX, verified against the original policy."""

import json
import os
from contextlib import closing
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from simyard.controllers.policies.distributions import DiagonalGaussian
from simyard.controllers.policies.neural import STATE_KEY
from simyard.controllers.policies.policy import StandalonePolicy, require_standalone
from simyard.services.agents.resolution import bind_to_trained_task, load_policy
from simyard.services.config.loader import PathLike
from simyard.services.config.plugins import require_extra
from simyard.services.deployment.datasheet import build_datasheet
from simyard.services.presentation.output_paths import prepare_output_path
from simyard.services.runs.directory import RunDirectory
from simyard.services.runs.object_store import fetch_policy_path
from simyard.services.tasks.instance import TaskLike
from simyard.services.tasks.registry import TASKS
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError, RunError
from simyard.sims.common.storage import write_atomically

if TYPE_CHECKING:
    from onnx import ModelProto

_SAMPLE_COUNT = 500
_MAX_SAMPLED_PIXELS = 10_000_000
_SENSOR_ENV_COUNT = 25
_ACTION_TOLERANCE = 1e-3  # Far above rounding error
_MAX_MISMATCH_FRACTION = 0.01  # Rounding may flip the argmax of nearly tied actions.


class ExportResult(TypedDict):
    file: str
    largest_difference: float
    """The maximum absolute action error under onnxruntime, on sampled inputs."""
    datasheet: dict[str, Any]


def export(
    run: PathLike, out: PathLike, *, task: TaskLike | None = None, sensors: bool = False
) -> ExportResult:
    """Export a policy to ONNX. `task` is needed only for a custom task's units and period.

    With `sensors`, the graph maps a robot's joint sensors and a goal to its motor targets.
    """
    require_extra("export", "onnx", "onnxruntime")
    from onnx import checker, helper

    source = fetch_policy_path(run)
    policy = require_standalone(load_policy(source), "exported")
    path = prepare_output_path(out, "export", [".onnx"], inputs=[source, task])
    metadata = build_datasheet(source, policy, task)
    if sensors:
        model, errors, scale = _convert_with_sensors(source, policy, task, metadata)
    else:
        model, errors, scale = _convert_policy(policy, metadata)
    if np.mean(~(errors <= _ACTION_TOLERANCE * scale)) > _MAX_MISMATCH_FRACTION:
        raise RunError(f"The ONNX actions differ from the policy's by up to {errors.max():g}.")
    model.doc_string = " ".join(["Not in this graph:", *metadata["outside"]])
    helper.set_model_props(model, {name: json.dumps(value) for name, value in metadata.items()})
    checker.check_model(model, full_check=True)
    write_atomically(path, model.SerializeToString())
    return {"file": str(path), "largest_difference": float(errors.max()), "datasheet": metadata}


def _convert_policy(
    policy: StandalonePolicy, metadata: dict[str, Any]
) -> tuple[ModelProto, Array, Any]:
    """Return the model, its absolute errors [samples, outputs] and the scale of each output."""
    from simyard.controllers.policies.onnx.conversion import convert_to_onnx

    model = convert_to_onnx(policy, metadata["inputs"], metadata["outputs"])
    input_names = [signal["name"] for signal in metadata["inputs"]]
    errors = _compute_action_errors(model.SerializeToString(), policy, input_names)
    distribution = policy.policy_spec.actions.base_distribution
    if isinstance(distribution, DiagonalGaussian):
        state_scale = np.ones(policy.policy_spec.state_size)
        return model, errors, np.append(np.maximum(distribution.scaling[3], 1), state_scale)
    return model, errors, 1


def _convert_with_sensors(
    source: Path, policy: StandalonePolicy, task: TaskLike | None, metadata: dict[str, Any]
) -> tuple[ModelProto, Array, Any]:
    """Like `_convert_policy`, for the task's `SensorGraph`, whose entries update `metadata`."""
    from simyard.controllers.policies.onnx.sensor_graph import SensorGraph, convert_sensor_graph

    if policy.policy_spec.state_size:
        raise InputError("--sensors needs algo.memory=none: the graph has no state.")
    run_directory = RunDirectory(source.parent if source.is_file() else source)
    if not (task or run_directory.record_file.exists()):
        raise InputError(f"--sensors needs the policy's task, but {source} is not in a run.")
    task_instance = bind_to_trained_task(run_directory, source, task).task_instance
    if not (task_instance.spec and task_instance.spec.sensor_graph):
        supported = ", ".join(name for name, spec in TASKS.items() if spec.sensor_graph)
        raise InputError(f"--sensors does not support {task_instance.name}, only {supported}.")
    with closing(task_instance.source.make_envs(_SENSOR_ENV_COUNT)) as env:
        sensor_graph: SensorGraph = resolve_name(task_instance.spec.sensor_graph)(env, policy)
        metadata |= sensor_graph.get_datasheet()
        model = convert_sensor_graph(sensor_graph, policy, metadata["inputs"], metadata["outputs"])
        inputs, outputs = sensor_graph.sample_signals()
    feed = {signal["name"]: x for signal, x in zip(metadata["inputs"], inputs, strict=True)}
    actual = np.hstack(_create_session(model.SerializeToString()).run(None, feed))
    expected = np.hstack(outputs)
    return model, np.abs(actual - expected), np.maximum(np.abs(expected).max(axis=0), 1)


def _create_session(content: bytes) -> Any:
    """Load the model in onnxruntime, whose telemetry is on by default."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it once, when it is imported.
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # The caller may have imported it earlier.
    return onnxruntime.InferenceSession(content)


def _compute_action_errors(
    content: bytes, policy: StandalonePolicy, input_names: list[str]
) -> Array:
    """Return absolute errors of the action and any next state, on inputs like those of training."""
    observation_spec = policy.policy_spec.observations
    distribution = policy.policy_spec.actions
    rng = np.random.default_rng(0)
    sample_count = min(_SAMPLE_COUNT, _MAX_SAMPLED_PIXELS // (observation_spec.pixel_count or 1))
    arrays: list[Array] = []
    for leaf in observation_spec.actor_leaves:
        if leaf.counts:
            categories = rng.integers(leaf.counts, size=(sample_count, len(leaf.counts)))
            samples = categories + leaf.starts
        else:
            samples = policy.sample_leaf(leaf, sample_count, rng)
        arrays.append(samples.astype(policy.get_input_dtype(leaf)).reshape(-1, *leaf.shape))
    if observation_spec.has_mask and not isinstance(distribution, DiagonalGaussian):
        arrays.append(rng.random((sample_count, sum(distribution.counts))) < 0.7)
    state = policy.get_initial_state(sample_count)
    if state:
        state[STATE_KEY][:] = rng.uniform(-1, 1, state[STATE_KEY].shape)
    feed = dict(zip(input_names, [*arrays, *state.values()], strict=True))
    actions, state = policy.compute_actions(observation_spec.build_observations(arrays), state)
    pairs = zip(_create_session(content).run(None, feed), [actions, *state.values()], strict=True)
    return np.hstack([np.abs(x - y.astype(float)).reshape(sample_count, -1) for x, y in pairs])
