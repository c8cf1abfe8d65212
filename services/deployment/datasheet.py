"""A policy's datasheet: its inputs, its outputs and the components that it does not include."""

from collections import Counter
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

from simyard.controllers.controlled_env import ControlledVectorEnv
from simyard.controllers.controller import PassthroughController
from simyard.controllers.policies.distributions import Categorical, DiagonalGaussian
from simyard.controllers.policies.observation_history import find_history_spec
from simyard.controllers.policies.observation_spec import LeafSpec
from simyard.controllers.policies.policy import StandalonePolicy
from simyard.services.agents.resolution import TaskUnavailableError, bind_to_trained_task
from simyard.services.runs.directory import RunDirectory
from simyard.services.tasks.instance import TaskLike
from simyard.sims.common.keys import ACTION_MASK_KEY
from simyard.sims.vector.env_batch import EnvBatch

_UNKNOWN_UNIT = "as the environment gives it"


def build_datasheet(path: Path, policy: StandalonePolicy, task: TaskLike | None) -> dict[str, Any]:
    """Describe the policy at `path`, a run or a file. Its task, if available, gives the units."""
    datasheet = _describe_policy(path, policy, task)
    if size := policy.policy_spec.state_size:
        signal = {"shape": [size], "type": "float32"}
        unit = "zeros at the start of an episode, and then the previous next_state"
        datasheet["inputs"].append({"name": "state", **signal, "unit": unit})
        datasheet["outputs"].append({"name": "next_state", **signal, "unit": "the next `state`"})
    return datasheet


def _describe_policy(path: Path, policy: StandalonePolicy, task: TaskLike | None) -> dict[str, Any]:
    observation_spec = policy.policy_spec.observations
    distribution = policy.policy_spec.actions.base_distribution
    inputs = [_describe_input(leaf, policy) for leaf in observation_spec.actor_leaves]
    name_counts = Counter(signal["name"] for signal in inputs)
    for signal, leaf in zip(inputs, observation_spec.actor_leaves, strict=True):
        if name_counts[signal["name"]] > 1:  # Subscripts distinguish ["arm.x"] from ["arm"]["x"].
            keys = leaf.path[1:] if observation_spec.mask_in_info else leaf.path
            signal["name"] = "observation" + "".join(f"[{key!r}]" for key in keys)
    if observation_spec.has_mask and isinstance(distribution, Categorical):
        mask_description = "true for each choice that is allowed"
        inputs.append(
            {
                "name": ACTION_MASK_KEY,
                "shape": [sum(distribution.counts)],
                "type": "bool",
                "unit": mask_description,
            }
        )
    output: dict[str, Any] = {
        "name": "action",
        "shape": list(distribution.shape),
        "unit": _UNKNOWN_UNIT,
    }
    if isinstance(distribution, DiagonalGaussian):
        dtype = "int64" if distribution.is_integer else "float32"
        output |= {"type": dtype, "low": list(distribution.low), "high": list(distribution.high)}
    else:
        upper_bounds = [
            start + count - 1
            for start, count in zip(distribution.starts, distribution.counts, strict=True)
        ]
        output |= {"type": "int64", "low": list(distribution.starts), "high": upper_bounds}
    datasheet: dict[str, Any] = {
        "simyard": version("simyard"),
        "task": None,
        "inputs": inputs,
        "outputs": [output],
        "control_period_seconds": None,
        "outside": ["Whatever the environment does to make its observation and apply the action."],
    }
    run_directory = RunDirectory(path.parent if path.is_file() else path)
    if not (task or run_directory.record_file.exists()):
        return datasheet
    try:
        task_instance = bind_to_trained_task(run_directory, path, task).task_instance
    except TaskUnavailableError as error:
        datasheet["outside"].append(f"Units and the period are not known. {error}")
        return datasheet | {"task": run_directory.load_record()["task"]}
    datasheet["task"] = task_instance.name
    with closing(EnvBatch(task_instance.source, task_instance.source.shard_size or 1)) as envs:
        env: Any = envs.first_env
        if isinstance(env, ControlledVectorEnv):
            return datasheet | _describe_built_in_env(env, inputs, output, task_instance.controller)
        if history := find_history_spec(envs):
            datasheet["outside"].append(history.describe_layout())
        # Gymnasium has no API for the period, but its physics environments use these attributes.
        base_env = getattr(env, "envs", [env])[0].unwrapped
        periods = (getattr(base_env, name, None) for name in ("dt", "tau"))
        period = next((value for value in periods if isinstance(value, float)), None)
    return datasheet | {"control_period_seconds": period}


def _describe_input(leaf: LeafSpec, policy: StandalonePolicy) -> dict[str, Any]:
    # The prefix is needed because ONNX inputs and outputs share one namespace.
    path = "observation", *leaf.path[policy.policy_spec.observations.mask_in_info :]
    name = ".".join(map(str, path))
    dtype = policy.get_input_dtype(leaf)
    return {"name": name, "shape": list(leaf.shape), "type": dtype, "unit": _UNKNOWN_UNIT}


def _describe_built_in_env(
    env: ControlledVectorEnv,
    inputs: list[dict[str, Any]],
    output: dict[str, Any],
    controller_name: str | None,
) -> dict[str, Any]:
    """Add units to `inputs` and `output` in place, and return the other datasheet entries."""
    world = env.world
    external_components = [*world.upstream()]
    for signal in inputs:
        key = signal["name"].rpartition(".")[2]
        signal["unit"] = world.units.get(key, signal["unit"])
        if world.fields and key == "observation":
            signal["unit"] = "see fields"
            signal["fields"] = [
                {
                    "name": name,
                    "start": field_slice.start,
                    "stop": field_slice.stop,
                    "unit": world.units.get(name),
                }
                for name, field_slice in world.fields.slices.items()
            ]
    if env.history:
        external_components.append(env.history.spec.describe_layout())
    if signals := env.controller.signals():
        output["unit"] = "see entries"
        output["entries"] = [
            {"name": signal.name, "unit": signal.unit, "scale": signal.scale} for signal in signals
        ]
    if not isinstance(env.controller, PassthroughController):
        external_components.append(
            f"The low-level controller ({controller_name}), which turns "
            f"{env.controller.command} into the machine's own inputs."
        )
    if world.allows_zero_duration:
        external_components.append(
            "The timing: the policy is asked at events, and has no fixed period."
        )
    period = None if world.allows_zero_duration else world.period
    return {"control_period_seconds": period, "outside": external_components}
