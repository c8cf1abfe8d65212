"""Building a task's world, model and low-level controller from its settings."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gymnasium.vector import AutoresetMode

from simyard.controllers.controlled_env import ControlledVectorEnv
from simyard.controllers.controller import Controller
from simyard.controllers.low_level.frozen_policy import FrozenPolicy
from simyard.controllers.next_step_autoreset import NextStepAutoreset
from simyard.services.config.plugins import get_import_path, load_class
from simyard.services.runs.directory import RunDirectory, find_policy_file
from simyard.services.runs.object_store import fetch_policy_path
from simyard.services.runs.stored_network import load_policy_with_network
from simyard.services.tasks.registry import TASKS
from simyard.sims.capabilities import SupportsPlantIdentity
from simyard.sims.common.errors import InputError, make_unknown_name_error
from simyard.sims.common.settings import normalize_key
from simyard.sims.common.storage import SerializedFile, compute_short_digest, load_arrays
from simyard.sims.task_spec import TaskSpec
from simyard.sims.vector.single_env import SingleEnv
from simyard.sims.world import Model, World


@dataclass(frozen=True)
class AssembledTask:
    make_envs: Callable[..., ControlledVectorEnv]
    """Takes `num_envs`. Pickling it ships the model and any learned controller to workers."""
    model: Model
    settings: dict[str, Any]
    files: Mapping[str, SerializedFile]


def assemble_task(task: TaskSpec, values: Mapping[str, Any]) -> AssembledTask:
    world: type[World] = load_class(task.world, World)
    values = {
        normalize_key(k): os.fspath(v) if isinstance(v, os.PathLike) else v
        for k, v in values.items()
    }
    requested_controller = values.get("controller")
    if isinstance(requested_controller, type):
        values["controller"] = get_import_path(requested_controller)
    settings = world.settings_class.parse(values, "task.")
    name = settings.controller
    normalized_name = name.lower().replace("_", "-")
    model = (task.model_factory or world.model_class)(settings)
    files = {key: content.serialize() for key, content in model.files.items()}
    controller: Callable[[Any], Controller]
    if isinstance(requested_controller, type):
        controller = load_class(requested_controller, Controller)
    elif normalized_name in task.controllers:
        name = normalized_name
        controller = load_class(task.controllers[normalized_name], Controller)
    elif task.learned_controller and (run := fetch_policy_path(name)).exists():
        frozen, files["controller"] = _load_frozen_controller(
            run, task.learned_controller[0], model
        )
        controller = partial(load_class(task.learned_controller[1], Controller), frozen)
    elif ":" in name:
        controller = load_class(name, Controller)
    else:
        run_hint = f", or a run of {task.learned_controller[0]}" if task.learned_controller else ""
        raise make_unknown_name_error(
            "task.controller", name, task.controllers, f"Also module:Class{run_hint}."
        )
    resolved_settings = settings.model_dump() | {"controller": name}
    return AssembledTask(
        partial(ControlledVectorEnv, world, model, controller),
        model,
        resolved_settings,
        files,
    )


def make_vector_env(
    task: str,
    num_envs: int = 1,
    render_mode: str | None = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.SAME_STEP,
    **settings: Any,
) -> ControlledVectorEnv | NextStepAutoreset:
    """The Gymnasium `vector_entry_point` of every built-in task."""
    mode_names = [mode.value for mode in AutoresetMode]
    if not isinstance(autoreset_mode, AutoresetMode) and autoreset_mode not in mode_names:
        raise make_unknown_name_error("autoreset_mode", str(autoreset_mode), mode_names)
    mode = AutoresetMode(autoreset_mode)
    make_envs = assemble_task(TASKS[task], settings).make_envs
    env = make_envs(
        num_envs,
        render_mode=render_mode,
        autoreset=mode is AutoresetMode.SAME_STEP,
        omits_critic_only=True,
    )
    return NextStepAutoreset(env) if mode is AutoresetMode.NEXT_STEP else env


def make_env(task: str, render_mode: str | None = None, **settings: Any) -> SingleEnv:
    """The Gymnasium `entry_point` of every built-in task."""
    make_envs = assemble_task(TASKS[task], settings).make_envs
    return SingleEnv(make_envs(1, render_mode=render_mode, autoreset=False, omits_critic_only=True))


def _load_frozen_controller(
    path: Path, tracking_task: str, model: Model
) -> tuple[FrozenPolicy, SerializedFile]:
    """Load a learned controller, and return it with the copy that a run stores.

    `path` is a run, a policy file in a run, or the copy in a planner's run.
    """
    policy_file = find_policy_file(path)
    policy = load_policy_with_network(policy_file)
    origin = load_arrays(policy_file)[1].get("origin")
    if origin is None:
        record = RunDirectory(policy_file.parent).load_record()
        history = record["config"]["task"].get("history", 0)
        origin = {"task": record["task"], "plant": record.get("plant"), "history": history}
    if origin["task"] != tracking_task:
        raise InputError(
            f"{path} is a run of {origin['task']}. A controller must not observe the task's goal, "
            f"so it is trained on a tracking task: simyard train {tracking_task}."
        )
    trained_plant, digest = origin["plant"]
    if isinstance(model, SupportsPlantIdentity) and not model.matches_plant(digest):
        current_plant = model.get_plant_identity()[0]
        mismatch = (
            f"not {current_plant}"
            if trained_plant != current_plant
            else "whose file, meshes or tool differ now"
        )
        raise InputError(f"The controller {path} was trained for {trained_plant}, {mismatch}.")
    weight_bytes = b"".join(array.tobytes() for _, array in sorted(policy.weights.items()))
    header = {
        **policy.policy_spec.to_json(),
        "origin": origin,
        "digest": compute_short_digest(weight_bytes),
    }
    return FrozenPolicy(policy, origin["history"]), SerializedFile(policy.weights, header)
