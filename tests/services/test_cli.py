"""End-to-end tests of the installed `simyard` command."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from simyard.services.presentation.listing import build_listing, print_details
from simyard.services.runs.directory import RunDirectory

CUSTOM_ENV_SOURCE = """
import gymnasium
from tiny_envs import ContextualBanditEnv

class VerboseEnv(ContextualBanditEnv):
    def __init__(self):
        print("hello from the environment")
        super().__init__()

gymnasium.register("Verbose-v0", entry_point=VerboseEnv)
"""


@pytest.mark.parametrize("module", ["cli", "presentation.listing"])
def test_cli_imports_no_heavy_libraries(module):
    heavy_modules = {"ray", "jax", "numba", "pybullet"}
    script = f"import sys, simyard.services.{module}; print({heavy_modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.long
def test_no_warnings_without_bytecode_cache(cli, tmp_path):
    empty_cache_env = {"PYTHONPYCACHEPREFIX": str(tmp_path / "bytecode")}
    process = cli(
        "eval", "arm-reach", "--agent=rrt", "--episodes=1", "--workers=0", env=empty_cache_env
    )
    assert process.returncode == 0, process.stderr
    assert "Warning" not in process.stderr


def test_list_documents_every_setting(cli):
    listing = json.loads(cli("list", "--json").stdout)
    groups = [listing, *listing["tasks"].values(), *listing["algorithms"].values()]
    groups += listing["planners"].values()
    assert {"aems2", "kanban", "lookahead", "optimistic"} <= set(listing["planners"])
    assert all(field["help"] for group in groups for field in group["settings"].values())


@pytest.mark.long
def test_custom_env_trains_on_ray_with_clean_json(cli, tmp_path):
    (tmp_path / "custom_env.py").write_text(CUSTOM_ENV_SOURCE)
    (tmp_path / "services").mkdir()
    (tmp_path / "services/__init__.py").write_text("raise SystemExit('shadowed')")
    process = cli("train", "custom_env:Verbose-v0", "--steps", "2e4", "--workers", 1, "--json")
    result = json.loads(process.stdout)
    bottleneck = result.pop("bottleneck")
    assert f"Bottleneck: {bottleneck['name']}. {bottleneck['advice']}" in process.stderr
    assert set(result) == {"run", "steps", "seconds", "steps_per_second", "restarts", "eval"}
    assert result["eval"]["metrics"]["success"]["mean"] == 1
    assert "Ray dashboard: http://127.0.0.1:" in process.stderr
    assert "hello from the environment" in process.stderr
    eval_process = cli("eval", "custom_env:VerboseEnv", "--agent", result["run"], "--json")
    assert json.loads(eval_process.stdout) == result["eval"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "nope"],
        ["train", "CartPole-v1", "--set", "algo.epochs"],
        ["train", "CartPole-v1", "--steps", "many"],
        ["eval", "CartPole-v1", "--agent", "nobody"],
        ["play", "CartPole-v1", "--agent", "random"],
    ],
)
def test_invalid_input_exit_code(cli, arguments):
    process = cli(*arguments)
    assert process.returncode == 2
    assert process.stdout == ""
    assert process.stderr
    assert "Traceback" not in process.stderr


def test_failed_run_exit_code(cli):
    process = cli("train", "tiny_envs:FaultyEnv", "--set", "task.fault=exception", "--workers", 0)
    assert process.returncode == 1
    assert "the gearbox broke" in process.stderr


@pytest.mark.long
def test_sigterm_saves_checkpoint(start_cli, tmp_path):
    process = start_cli("train", "CartPole-v1", "--steps", "1e9", "--workers", 0, "--out", "run")
    assert any("steps/s" in line for line in process.stderr)
    os.killpg(process.pid, signal.SIGTERM)
    assert "Traceback" not in process.stderr.read()
    assert process.wait() == 130
    last_row = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert (
        RunDirectory(tmp_path / "run").load_latest_checkpoint().counters.steps
        == last_row["steps"]
        > 0
    )


def test_run_survives_closed_output_pipes(start_cli, tmp_path):
    process = start_cli("train", "cliff", "--steps", 1000, "--out", "run")
    process.stdout.close()
    process.stderr.close()
    assert process.wait(60) == 0
    assert RunDirectory(tmp_path / "run").load_result()["steps"] == 1000


def test_list_shows_every_name_on_one_screen(cli):
    text = cli("list", env={"COLUMNS": "80"}).stdout
    listing = build_listing()
    assert len(text.splitlines()) <= 30
    assert {*listing["tasks"], *listing["algorithms"], *listing["predictions"]} <= set(text.split())


@pytest.mark.parametrize(
    ("name", "included", "excluded"),
    [
        ("arm-reach", 'task.robot = "iiwa"', "task.traffic"),
        ("arm-reach", "--algo ppo, task.obstacles set", "algo.epochs ="),
        ("ppo", "algo.epochs =", "algo.replay"),
        ("monte-carlo", "Prediction method monte-carlo", "algo.epochs"),
        ("aems2", "algo.caution =", "task.plan"),
        ("run", "seed = 0", "cluster.patience"),
        ("cluster", "cluster.patience =", "seed ="),
    ],
)
def test_list_details_show_only_the_named_entry(name, included, excluded):
    console = Console(width=120, markup=False, color_system=None)
    with console.capture() as captured:
        print_details(build_listing(name), console)
    assert included in captured.get()
    assert excluded not in captured.get()


def test_list_rejects_unknown_name(cli):
    process = cli("list", "arm-reech")
    assert process.returncode == 2
    assert "Did you mean 'arm-reach'?" in process.stderr
    assert "ppo" in process.stderr


def test_list_fits_narrow_terminal(cli):
    text = cli("list", "cliff", env={"COLUMNS": "40"}).stdout
    assert "task.controller = " in text
    assert max(map(len, text.splitlines())) <= 40


def test_unwritable_cache_uses_temporary_directory():
    script = (
        "import os; os.access = lambda *_: False; from simyard.sims import get_cache_directory;"
        "print(directory := get_cache_directory('').parent, directory.is_dir())"
    )
    directory, existed = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert existed == "True"
    assert not Path(directory).exists()
