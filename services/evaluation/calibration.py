"""Calibration of a task's abstract model from its skills, measured in physics."""

import json
import logging
import os
import re
import stat
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypedDict

from simyard.cluster.execution.executor import open_executor
from simyard.services.agents.resolution import bind_agent
from simyard.services.config.editor import set_task_settings
from simyard.services.config.loader import (
    PathLike,
    load_config,
    merge_configs,
    parse_run_settings,
)
from simyard.services.evaluation.confidence_intervals import (
    Estimate,
    compute_t_interval,
    compute_wilson_interval,
)
from simyard.services.evaluation.evaluator import (
    resolve_evaluation_placement,
    run_evaluation_episodes,
)
from simyard.services.presentation.console import log_to_console
from simyard.services.presentation.output_paths import is_same_file, prepare_output_path
from simyard.services.tasks.registry import TASKS
from simyard.services.tasks.resolution import get_task_spec, resolve_task
from simyard.sims.capabilities import SupportsCalibration
from simyard.sims.common.errors import InputError, RunError, make_unknown_name_error
from simyard.sims.common.settings import normalize_key
from simyard.sims.common.storage import write_atomically

_logger = logging.getLogger(__name__)
_DEFAULT_EPISODES = 50
_MIN_SAMPLES = 30
_HEADER_PATTERN = re.compile(
    r"(?<![^\n\ufeff])# Measured in \d+ episodes of the ['\"].*['\"] skills(?=\r?\n)"
)


class CalibrationResult(TypedDict):
    controller: str | None
    episodes: int
    settings: dict[str, Estimate]
    samples: dict[str, int]


@log_to_console
def calibrate(
    task: str,
    *,
    out: PathLike | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    workers: int | None = None,
    address: str | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> CalibrationResult:
    """Estimate the abstract model's settings from episodes in physics.

    `out` is a config file to write, with the estimates, the task settings and all of `config`.
    """
    task_name, build_task = resolve_task(task)
    task_spec = get_task_spec(build_task)
    if not (task_spec and (calibration_spec := task_spec.calibration)):
        valid_names = [name for name, spec in TASKS.items() if spec.calibration]
        raise make_unknown_name_error("task to calibrate", task_name, valid_names)
    overrides = load_config(
        config, settings, eval_episodes=episodes, seed=seed, workers=workers, address=address
    )
    task_overrides = {normalize_key(key): value for key, value in overrides["task"].items()}
    defaults = {
        "eval_episodes": _DEFAULT_EPISODES,
        "task": {"controller": calibration_spec.controller},
    }
    config_values = merge_configs(defaults, overrides | {"task": task_overrides})
    run_settings = parse_run_settings(config_values)
    bound_agent = bind_agent(task, calibration_spec.agent, config_values, settings)
    task_instance = bound_agent.task_instance
    assert isinstance(task_instance.model, SupportsCalibration)
    settings_class = type(task_instance.model.settings)
    if task_instance.controller == settings_class().controller:
        raise InputError(
            f"task.controller={task_instance.controller} is the model itself. Valid choices: "
            f"{calibration_spec.controller}, or a custom skill controller."
        )
    # `config` is not among the inputs: it may be updated in place.
    path = (
        None
        if out is None
        else prepare_output_path(out, "config", [".toml"], inputs=[task_instance.settings])
    )
    placement = resolve_evaluation_placement(config_values)
    for note in task_instance.get_notes():
        _logger.info(note)
    _logger.info(f"Measuring the {task_instance.controller} skills under {calibration_spec.agent}")
    with open_executor(placement, task_name, task_instance.upload_spec) as executor:
        (episode_results,) = run_evaluation_episodes(
            executor, [(task_instance, bound_agent.agent)], run_settings, record_trajectories=True
        )
    samples = task_instance.model.compute_calibration_samples(episode_results.trajectories)
    for key, key_samples in samples.items():
        if len(key_samples) < _MIN_SAMPLES:
            _logger.info(f"task.{key} has only {len(key_samples)} samples. Increase --episodes.")
    estimates = {
        key: compute_wilson_interval(key_samples)
        if key_samples.dtype == bool
        else compute_t_interval(key_samples)
        for key, key_samples in samples.items()
        if len(key_samples)
    }
    measured_settings = {key: round(estimate["mean"], 5) for key, estimate in estimates.items()}
    try:
        settings_class.parse(measured_settings, "task.")
    except InputError as error:
        raise RunError(f"These skills fail too often to be modelled. {error}") from None
    if path:
        shared_settings = {
            key: value
            for key, value in task_overrides.items()
            if key not in settings_class.agent_keys
        }
        header = (
            f"# Measured in {run_settings.eval_episodes} episodes of the "
            f"{task_instance.controller!r} skills"
        )
        _write_config(
            path, config, shared_settings | measured_settings, task_instance.files.keys(), header
        )
    return {
        "controller": task_instance.controller,
        "episodes": run_settings.eval_episodes,
        "settings": estimates,
        "samples": {key: len(key_samples) for key, key_samples in samples.items()},
    }


def _write_config(
    path: Path,
    config: PathLike | None,
    task_settings: Mapping[str, Any],
    file_keys: Collection[str],
    header: str,
) -> None:
    """Write the text of `config` to `path`, changing only the `task_settings` that differ."""
    text = "" if config is None else Path(config).read_bytes().decode()
    stored = {normalize_key(key): value for key, value in load_config(config, None)["task"].items()}
    in_place = config is not None and is_same_file(config, path)
    changes = {}
    for key, value in task_settings.items():
        if key in file_keys and not (in_place and stored.get(key) == value):
            value = Path(value).expanduser().absolute()
        value = json.loads(json.dumps(value, default=os.fspath))  # Tuples and paths, as TOML types
        if value is not None and value != stored.get(key):
            changes[key] = value
    text, header_count = _HEADER_PATTERN.subn(lambda _: header, text, count=1)
    if not header_count:
        text = re.sub("^\ufeff?", lambda match: f"{match[0]}{header}\n", text)
    content = set_task_settings(text, changes).encode()
    if in_place:  # Keep a symbolic link, and the file's permissions.
        mode = stat.S_IMODE(path.stat().st_mode)
        write_atomically(path.resolve(), content)
        path.chmod(mode)
    else:
        write_atomically(path, content)
