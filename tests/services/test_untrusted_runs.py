"""Using a run executes nothing that came with it, and the user's controllers still work."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from simyard.cluster.runtime.import_guard import (
    add_working_directory_to_path,
    check_working_directory,
)
from simyard.services import InputError, compare, evaluate, export, play, report, solve, train
from simyard.services.runs.directory import RunDirectory
from simyard.services.runs.stored_settings import FINGERPRINT_KEY, compute_controller_fingerprint
from simyard.sims.afterstates import Afterstates

TRAIN_ARGUMENTS = {"algo": "q-learning", "steps": 50, "workers": 0, "progress": False}
SETTINGS = {"algo.gamma": 0.9, "eval_episodes": 1}
CONTROLLER = """
from pathlib import Path
from simyard.controllers.controller import PassthroughController

Path({marker!r}).touch()

class Relay(PassthroughController):
    pass
"""


@pytest.fixture(scope="module")
def template_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("template") / "run"
    train("gridworld", out=run, settings=SETTINGS, **TRAIN_ARGUMENTS)
    return run


@pytest.fixture
def marker(tmp_path, monkeypatch):
    """The file that importing a test module creates. The working directory is `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.setattr("simyard.cluster.runtime.import_guard._requested_packages", set())
    yield tmp_path / "executed"
    for name in list(sys.modules):
        if name.partition(".")[0] in ("received", "relay", "project", "alias"):
            del sys.modules[name]


def write_module(path, marker):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(CONTROLLER.format(marker=str(marker)))


def copy_run(template_run, destination, task="gridworld", **task_settings):
    run = Path(shutil.copytree(template_run, destination))
    record = json.loads((run / "run.json").read_text())
    record["task"] = task
    record["config"]["task"] |= task_settings
    (run / "run.json").write_text(json.dumps(record))
    return run


@pytest.mark.parametrize(
    "use_run",
    [
        lambda run: evaluate("gridworld", run),
        lambda run: evaluate("cliff", run / "best.safetensors"),
        lambda run: compare("gridworld", [run], workers=0),
        lambda run: play("gridworld", run, out="video.gif"),
        lambda run: solve("gridworld", agent=run),
        lambda run: train("gridworld", out=run, **TRAIN_ARGUMENTS),
    ],
)
def test_commands_reject_a_controller_inside_the_run(template_run, marker, use_run):
    run = copy_run(template_run, "received", controller="received.relay:Relay")
    write_module("received/relay.py", marker)
    with pytest.raises(InputError, match="executes nothing that came with a run"):
        use_run(run)
    assert not marker.exists()


def test_export_and_report_work_without_the_controller(template_run, marker):
    run = copy_run(template_run, "received", controller="received.relay:Relay")
    write_module("received/relay.py", marker)
    datasheet = export(run, "policy.onnx", task="gridworld")["datasheet"]
    assert "received.relay:Relay" in datasheet["outside"][-1]
    assert "was not evaluated" in report(run, workers=0).read_text()
    assert not marker.exists()


@pytest.mark.parametrize(
    ("run_path", "module_path", "key", "controller"),
    [
        ("received", "received/__init__.py", "controller", "received:Relay"),
        ("received", "received/__init__.py", "controller", "received.absent:Relay"),
        ("received", "received/a/b/relay.py", "controller", "received.a.b.relay:Relay"),
        ("received", "received/relay.py", "Controller", "received.relay:Relay"),
        ("received/run", "received/relay.py", "controller", "received.relay:Relay"),
        ("received", "relay.py", "controller", "relay:Absent"),
        ("received", "project/__main__.py", "controller", "project.__main__:Relay"),
    ],
)
def test_stored_controller_is_not_imported(
    template_run, marker, run_path, module_path, key, controller
):
    run = copy_run(template_run, run_path, **{key: controller})
    write_module(module_path, marker)
    with pytest.raises(InputError, match="executes nothing"):
        evaluate("gridworld", run)
    assert not marker.exists()


def test_controller_in_another_run_is_rejected_through_a_symlink(template_run, marker):
    write_module(copy_run(template_run, "received") / "relay.py", marker)
    Path("alias.py").symlink_to("received/relay.py")
    with pytest.raises(InputError, match=r"from the run .*received"):
        evaluate("gridworld", copy_run(template_run, "run", controller="alias:Relay"))
    assert not marker.exists()


def test_run_as_working_directory_is_not_imported_from(template_run, marker, monkeypatch):
    run = copy_run(template_run, "received", controller="relay:Relay")
    write_module("received/relay.py", marker)
    monkeypatch.chdir(run)
    add_working_directory_to_path()
    with pytest.raises(InputError, match="executes nothing"):
        evaluate("gridworld", ".")
    with pytest.raises(ModuleNotFoundError):
        __import__("relay")  # As a library imports an optional dependency
    with pytest.raises(InputError, match=r"Ray's workers could import .*relay\.py"):
        check_working_directory()
    assert not marker.exists()


def test_controller_in_the_users_project_is_imported(template_run, marker):
    write_module("relay.py", marker)
    run = copy_run(template_run, "runs/first", controller="relay:Relay")
    assert evaluate("gridworld", run, episodes=1)["episodes"] == 1
    assert marker.exists()


def test_run_trained_inside_its_controllers_package_works(marker):
    write_module("project/relay.py", marker)
    settings = SETTINGS | {"task.controller": "project.relay:Relay"}
    expected = train("gridworld", out="project/run", settings=settings, **TRAIN_ARGUMENTS)["eval"]
    del sys.modules["project"], sys.modules["project.relay"]
    assert evaluate("gridworld", "project/run", episodes=1) == expected


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_package_with_its_run_is_trusted_after_a_move_only(
    template_run, marker, monkeypatch, transfer
):
    write_module("project/relay.py", marker)
    run = copy_run(template_run, "project/run", controller="project.relay:Relay")
    record = json.loads((run / "run.json").read_text())
    record[FINGERPRINT_KEY] = compute_controller_fingerprint("project.relay:Relay")
    (run / "run.json").write_text(json.dumps(record))
    Path("elsewhere").mkdir()
    transfer("project", "elsewhere/project")
    monkeypatch.setattr(sys, "path", [*sys.path[:-1], str(Path("elsewhere").absolute())])
    if transfer is shutil.move:
        settings = RunDirectory(Path("elsewhere/project/run")).get_task_settings({})
        assert settings["controller"] == "project.relay:Relay"
    else:
        with pytest.raises(InputError, match="also contains the run"):
            RunDirectory(Path("elsewhere/project/run")).get_task_settings({})


def test_explicit_controller_is_imported_from_a_run(template_run, marker):
    run = copy_run(template_run, "received", controller="received.relay:Relay")
    write_module("received/relay.py", marker)
    evaluate("gridworld", run, episodes=1, settings={"task.controller": "received.relay:Relay"})
    assert marker.exists()


@pytest.mark.parametrize(
    ("task", "stored", "overrides"),
    [
        ("arm-reach", {"robot": "received/arm.xacro"}, {}),
        ("arm-reach", {"robot": "arm.xacro"}, {}),
        ("arm-reach", {"xacro_args": {"name": "${1 + 1}"}}, {"robot": "arm.xacro"}),
        ("arm-pick", {"gripper": "arm.xacro"}, {}),
        ("Custom-v0", {"options": {"wrappers": ["received.relay.Relay"]}}, {}),
        ("Custom-v0", {"script": "received/relay.py"}, {}),
    ],
)
def test_stored_paths_and_arguments_are_rejected(template_run, marker, task, stored, overrides):
    run = copy_run(template_run, "received", task, **stored)
    write_module("received/relay.py", marker)
    Path("arm.xacro").touch()
    Path("received/arm.xacro").touch()
    with pytest.raises(InputError, match="executes nothing"):
        RunDirectory(run).get_task_settings(overrides)


@pytest.mark.usefixtures("marker")
def test_stored_gripper_is_accepted_only_with_the_robot_copy(template_run):
    run = copy_run(template_run, "received", "arm-pick", robot="iiwa", gripper="gripper.xacro")
    record = RunDirectory(run).load_record() | {"files": {"robot": "digest"}}
    (run / "run.json").write_text(json.dumps(record))
    Path("gripper.xacro").touch()
    assert RunDirectory(run).get_task_settings({})["robot"].endswith("robot.safetensors")
    with pytest.raises(InputError, match="a gripper file that would be read"):
        RunDirectory(run).get_task_settings({"robot": "xarm6"})
    record["config"]["task"]["Robot"] = "iiwa"
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="a gripper file that would be read"):
        RunDirectory(run).get_task_settings({})


def test_run_of_another_task_cannot_supply_a_xacro_file(template_run, marker):
    run = copy_run(template_run, "received", "Custom-v0")
    record = RunDirectory(run).load_record()
    del record["plant"]
    record["config"]["task"] = {"robot": "arm.xacro"}
    (run / "run.json").write_text(json.dumps(record))
    Path("arm.xacro").touch()
    with pytest.raises(InputError, match="a robot file that the run has no copy of"):
        evaluate("arm-reach", run)


def test_stored_task_name_is_not_imported(template_run, marker):
    run = copy_run(template_run, "received", task="received.relay:Custom-v0")
    write_module("received/relay.py", marker)
    assert "--task" in export(run, "policy.onnx")["datasheet"]["outside"][-1]
    assert not marker.exists()


@pytest.mark.parametrize("kind", ["received.relay:Relay", "simyard.services:absent", "os:getcwd"])
def test_afterstates_kind_is_not_imported(marker, kind):
    write_module("received/relay.py", marker)
    with pytest.raises(InputError, match=kind):
        Afterstates.from_json({"kind": kind})
    assert not marker.exists()
