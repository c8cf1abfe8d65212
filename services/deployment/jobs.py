"""Submission of training jobs to a cluster, and download of their runs."""

import logging
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from simyard.cluster.execution.placement import PERSISTENT_OUTPUT_HINT
from simyard.cluster.jobs.client import JobState, open_job_client
from simyard.cluster.runtime.upload import STAGING_DIRECTORY
from simyard.services.config.loader import (
    PathLike,
    load_config,
    parse_cluster_settings,
    parse_run_settings,
)
from simyard.services.runs.directory import SWEEP_FILE, RunDirectory, save_task_files
from simyard.services.runs.object_store import ObjectStore, is_url, split_url, to_local_path
from simyard.services.training.imitation import list_imitation_files
from simyard.services.training.resolution import validate_remote_run
from simyard.sims.common.errors import InputError
from simyard.sims.common.redaction import REDACTED

_logger = logging.getLogger(__name__)


def submit_training_job(
    arguments: Sequence[str],
    task: str,
    out: str | None,
    init: str | None,
    config: PathLike | None,
    settings: Mapping[str, Any],
    address: str | None,
) -> JobState:
    """Submit `simyard train` with `arguments`. The other parameters are their parsed values.

    The settings are validated locally first. Files that they name are uploaded in the form that a
    run stores, so a robot's meshes may be anywhere on this machine.
    """
    if not out or not (is_url(out) or out.removeprefix("file://").startswith("/")):
        raise InputError(
            f"A job's working directory is deleted when it ends. {PERSISTENT_OUTPUT_HINT}"
        )
    if is_url(out):
        split_url(out)
    elif out.startswith(("/tmp/", "/var/tmp/")):
        _logger.warning("%s is in the head's temporary directory; fetch the run soon.", out)
    config_values = load_config(config, settings)
    parse_run_settings(config_values)
    # An `init` path that does not exist locally may exist on the head node.
    init_run = RunDirectory.open_read_only(init) if init and to_local_path(init).exists() else None
    task_instance = validate_remote_run(task, config_values, init_run).task_instance
    with open_job_client(address) as client, tempfile.TemporaryDirectory() as temporary_directory:
        copies = save_task_files(task_instance.files, Path(temporary_directory))
        extra_files = {STAGING_DIRECTORY / path.name: path for path in copies.values()}
        extra_arguments = [
            f"--set=task.{key}={STAGING_DIRECTORY / path.name}" for key, path in copies.items()
        ]
        if config:
            extra_files[STAGING_DIRECTORY / "config.toml"] = Path(config)
            extra_arguments.append(f"--config={STAGING_DIRECTORY / 'config.toml'}")
        if init_run:
            init_files = init_run.record_file, init_run.policy_file, init_run.list_checkpoints()[-1]
            extra_files |= {
                STAGING_DIRECTORY / "init" / path.relative_to(init_run.path): path
                for path in init_files
                if path.exists()
            }
            extra_arguments.append(f"--init={STAGING_DIRECTORY / 'init'}")
        for key, path, files in list_imitation_files(config_values):
            extra_files |= {
                STAGING_DIRECTORY / key / file.relative_to(path.parent): file for file in files
            }
            extra_arguments.append(f"--{key}={STAGING_DIRECTORY / key / path.name}")
        upload_spec = replace(task_instance.upload_spec, extra_files=extra_files)
        command = ["train", *arguments, *extra_arguments]
        return client.get_job_state(
            client.submit_job(
                command, task, out, upload_spec, parse_cluster_settings(config_values)
            )
        )


def download_run(job_or_url: str, out: PathLike | None, address: str | None) -> Path:
    """Download a job's run. Given the run's URL, it needs no cluster."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        staging_path = Path(temporary_directory, "run")
        if is_url(run_location := job_or_url):
            target = _get_download_path(run_location, out)
        else:
            with open_job_client(address) as client:
                state = client.get_job_state(job_or_url)
                target = _get_download_path(run_location := state["run"], out)
                if state["status"] in ("PENDING", "RUNNING"):
                    raise InputError(
                        f"{job_or_url} has not ended. Wait for it, or use `simyard job stop`."
                    )
                if REDACTED in run_location:
                    raise InputError(
                        f"The cluster does not keep the credentials in {run_location}. Pass the "
                        "run's full URL to `simyard job fetch`."
                    )
                if not is_url(run_location):
                    client.copy_from_head(run_location.removeprefix("file://"), staging_path)
        if is_url(run_location):
            ObjectStore(run_location, staging_path).download_directory()
        if not (staging_path / SWEEP_FILE).exists():
            RunDirectory(staging_path, run_location).load_record()
        shutil.copytree(staging_path, target, dirs_exist_ok=True)
    return target


def _get_download_path(run_location: str, out: PathLike | None) -> Path:
    path = to_local_path(out or Path("runs", run_location.rstrip("/").rpartition("/")[2]))
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} exists. Choose another --out.")
    return path
