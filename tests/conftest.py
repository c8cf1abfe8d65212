import os
import re
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Tests import onnxruntime themselves.
# Tests start hundreds of interpreters, and each would spend a second compiling simyard's source.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

TESTS_DIRECTORY = Path(__file__).parent


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """If EXPECTED_SKIPS is set, fail a skip whose reason does not match that pattern."""
    report = yield
    pattern = os.environ.get("EXPECTED_SKIPS")
    if pattern and report.skipped and not re.search(pattern, str(report.longrepr)):
        report.outcome = "failed"
        report.longrepr = f"Unexpected skip: {report.longrepr}"
    return report


@pytest.fixture(scope="module")
def ray_session():
    """Start one guarded Ray session that all of a module's tests share."""
    import ray

    from simyard.cluster.runtime.session import open_session

    with ExitStack() as stack:
        # The dashboard's processes take most of Ray's startup time.
        with patch.object(ray, "init", partial(ray.init, include_dashboard=False)):
            stack.enter_context(open_session())
        yield


@pytest.fixture
def start_cli(tmp_path):
    """Return a function that starts `simyard` in `tmp_path`, with `tiny_envs` importable."""
    processes = []

    def start_process(*arguments, env=None, pipe_stdin=False):
        process = subprocess.Popen(
            [Path(sys.executable).with_name("simyard"), *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(TESTS_DIRECTORY), **(env or {})},
            stdin=subprocess.PIPE if pipe_stdin else None,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def cli(start_cli):
    """Return a function that runs `simyard` to completion."""

    def run_cli(*arguments, env=None):
        process = start_cli(*arguments, env=env)
        stdout, stderr = process.communicate(timeout=180)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    return run_cli


@pytest.fixture(scope="session")
def cartpole_run(tmp_path_factory):
    """A short, finished run. Tests that modify it must copy it first."""
    from simyard.services import train

    out = tmp_path_factory.mktemp("runs") / "cartpole"
    train("CartPole-v1", steps=40_000, workers=0, seed=3, out=out, settings={"eval_episodes": 10})
    return out


@pytest.fixture
def train_with_callback():
    """Return a function that trains, and calls `callback` with each row of metrics."""
    from simyard.services.config.loader import load_config
    from simyard.services.presentation.console import open_console_log
    from simyard.services.runs.remote_run import open_run_for_writing
    from simyard.services.training.callbacks import TrainingCallback
    from simyard.services.training.driver import run_training

    def train_task(task, out, callback, **settings):
        class RowCallback(TrainingCallback):
            def on_metrics(self, row):
                callback(row)

        overrides = load_config(None, settings)
        with open_console_log(progress=True):
            return run_training(
                task, overrides, open_run_for_writing(out), callbacks=[RowCallback()]
            )

    return train_task
