"""Uploads to a cluster, worker capacity, and the deployment files."""

import shlex
import subprocess
import sys
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import pytest
import typer
import yaml

from simyard.cluster.execution.placement import check_persistent_directory
from simyard.cluster.settings import ClusterSettings
from simyard.services import InputError
from simyard.services.cli import app

DEPLOY_DIRECTORY = files("simyard.cluster") / "deploy"
LIST_UPLOADS_SCRIPT = """
import sys, pathlib
from simyard.cluster.settings import ClusterSettings
from simyard.cluster.runtime.upload import UploadSpec
from simyard.cluster.runtime.upload import build_runtime_env
exec(sys.argv[1])
with build_runtime_env(UploadSpec(), ClusterSettings.parse(eval(sys.argv[2]))) as runtime_env:
    root = pathlib.Path(runtime_env["working_dir"])
    print(*(path.relative_to(root) for path in root.rglob("*") if path.is_file()))
"""


@pytest.fixture
def list_uploads(tmp_path):
    names = "mine.py arm.urdf .env data/a.bag runs/a/run.json runs/a/x venv2/pyvenv.cfg venv2/x"
    for name in [
        *(f"work/{relative_path}" for relative_path in names.split()),
        "lib/pack/__init__.py",
        "lib/diary",
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "work/circle").symlink_to(tmp_path / "work")

    def run_script(code, **settings):
        command = [sys.executable, "-c", LIST_UPLOADS_SCRIPT, code, repr(settings)]
        result = subprocess.run(command, cwd=tmp_path / "work", capture_output=True, text=True)
        generated_files = {"_simyard/README", "_simyard/omissions.txt"}
        return result.stderr if result.returncode else set(result.stdout.split()) - generated_files

    return run_script


def test_upload_is_limited_to_user_code_and_assets(list_uploads):
    assert list_uploads("") == set()
    assert list_uploads("import mine") == {"mine.py", "arm.urdf", "data/a.bag"}
    uploaded = list_uploads(
        "sys.path.append('../lib'); import pack", exclude=["*.bag"], ship=["runs/a"]
    )
    assert uploaded == {
        "mine.py",
        "arm.urdf",
        "runs/a/run.json",
        "runs/a/x",
        "_simyard/code-0/pack/__init__.py",
    }


def test_oversized_upload_error_names_file(list_uploads, tmp_path):
    with (tmp_path / "work/data/a.bag").open("w") as file:
        file.truncate(2**30)
    assert "400 MB or 20,000 files was exceeded at" in list_uploads("import mine")


def test_worker_capacity_is_counted_per_node():
    settings = ClusterSettings.parse({"sim_cpus": 3, "learner_cpus": 2, "learner_gpus": 1})
    nodes = [{"CPU": 4}, {"CPU": 7, "GPU": 1}, {"CPU": 2}]
    assert [settings.compute_worker_capacity(nodes, learners) for learners in range(3)] == [3, 2, 0]


def test_job_rejects_ephemeral_output_directory(monkeypatch, tmp_path):
    ephemeral_directory = tmp_path / "session_1/runtime_resources/working_dir_files/x/runs"
    check_persistent_directory(ephemeral_directory)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    check_persistent_directory(Path("/runs"))
    with pytest.raises(InputError, match="would be deleted"):
        check_persistent_directory(ephemeral_directory)
    monkeypatch.setenv("KUBERAY_GEN_RAY_START_CMD", "ray start")
    with pytest.raises(InputError, match="would be deleted"):
        check_persistent_directory(Path("/runs"))


def test_rayjob_manifest_matches_release():
    job, claim = yaml.safe_load_all((DEPLOY_DIRECTORY / "rayjob.yaml").read_text())
    spec = job["spec"]
    _, name, *arguments = shlex.split(spec["entrypoint"])
    parameters = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    assert parameters["out"].startswith("s3://")
    assert spec["rayClusterSpec"]["rayVersion"] == version("ray")
    head = spec["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"][0]
    assert head["image"] == f"simyard:{version('simyard')}"
    (volume,) = spec["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["volumes"]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert head["env"] == [
        {"name": "SIMYARD_SPOOL_DIR", "value": head["volumeMounts"][0]["mountPath"]}
    ]
