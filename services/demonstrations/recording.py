"""Recording an agent's episodes as demonstrations."""

import logging
import shlex
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np
from gymnasium import Space, spaces

from simyard.cluster.execution.executor import open_executor
from simyard.services.agents.resolution import AgentLike, bind_agent
from simyard.services.config.loader import PathLike, load_config, parse_run_settings
from simyard.services.demonstrations.minari_format import check_minari_output, write_minari_dataset
from simyard.services.evaluation.evaluator import (
    EvaluationResult,
    derive_episode_seeds,
    prepare_trajectory_path,
    resolve_evaluation_placement,
    run_evaluation_episodes,
    save_trajectories,
    summarize_scores,
)
from simyard.services.presentation.console import log_to_console
from simyard.services.presentation.output_paths import prepare_output_path
from simyard.services.runs.object_store import to_local_path
from simyard.services.tasks.instance import TaskInstance, TaskLike
from simyard.sims.common.arrays import Array
from simyard.sims.common.seeding import SeedStream
from simyard.sims.vector.env_batch import EnvBatch

_logger = logging.getLogger(__name__)


class RecordResult(TypedDict):
    demos: str
    steps: int
    eval: EvaluationResult
    """The agent's scores in the recorded episodes."""


@log_to_console
def record(
    task: TaskLike,
    agent: AgentLike,
    *,
    out: PathLike,
    episodes: int | None = None,
    seed: int | None = None,
    workers: int | None = None,
    address: str | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> RecordResult:
    """Save an agent's episodes as demonstrations, on seeds that no evaluation uses.

    `out` is an .npz file, or a new directory NAME-vN for a Minari dataset.
    """
    config_values = load_config(
        config, settings, eval_episodes=episodes, seed=seed, workers=workers, address=address
    )
    run_settings = parse_run_settings(config_values)
    placement = resolve_evaluation_placement(config_values)
    bound_agent = bind_agent(task, agent, config_values, settings)
    instance = bound_agent.task_instance
    if is_minari := to_local_path(out).suffix.lower() != ".npz":
        check_minari_output(to_local_path(out))
        path = prepare_output_path(out, "dataset", [""])
    else:
        path = prepare_trajectory_path(out, [task, agent, config, instance.settings])
    for note in bound_agent.get_notes():
        _logger.info(note)
    with open_executor(placement, instance.name, instance.upload_spec) as executor:
        (results,) = run_evaluation_episodes(
            executor,
            [(instance, bound_agent.agent)],
            run_settings,
            record_trajectories=True,
            seed_stream=SeedStream.TRAINING_ENVS,
        )
    seeds = derive_episode_seeds(
        run_settings.get_eval_seed(), run_settings.eval_episodes, SeedStream.TRAINING_ENVS
    )
    source = replace(instance.source, validate=None)
    with closing(EnvBatch(source, source.shard_size or 1)) as envs:
        envs.reset([0] * envs.num_envs)  # Reveals whether the masks come in `info`.
    for trajectory in results.trajectories:
        trajectory["action"] = _convert_actions(trajectory["action"], envs.action_space)
    if is_minari:
        write_minari_dataset(
            path,
            results.trajectories,
            seeds,
            observation_space=envs.observation_space,
            action_space=envs.action_space,
            metadata={"description": f"Episodes of {instance.name}, recorded by simyard"},
        )
    else:
        save_trajectories(path, results, bound_agent.context.fields, seeds)
    if flags := _format_agent_flags(instance):
        _logger.info(f"To clone these episodes, train with {flags}")
    return {
        "demos": str(path),
        "steps": int(results.metrics["length"].sum()),
        "eval": summarize_scores(results.metrics, instance),
    }


def _format_agent_flags(instance: TaskInstance) -> str:
    """Return the flags for the settings that an agent may have changed, such as its controller."""
    if not instance.model:
        return ""
    settings_class = type(instance.model.settings)
    return shlex.join(
        argument
        for key in settings_class.agent_keys
        if instance.settings[key] != settings_class.model_fields[key].default
        for argument in ("--set", f"task.{key}={instance.settings[key]}")
    )


def _convert_actions(actions: Array, space: Space[Any]) -> Array:
    """Return `actions` in the dtype and the bounds of `space`, which a planner need not keep to."""
    if isinstance(space, spaces.Box):
        actions = actions.clip(space.low, space.high)
    return np.asarray(actions, space.dtype)
