"""Git-ignored and key-like files stay off the cluster, unless they are needed or named."""

import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

from simyard.cluster.jobs.client import JobClient
from simyard.cluster.runtime import connection, upload
from simyard.cluster.runtime.upload import UploadSpec, build_runtime_env, read_omissions
from simyard.cluster.settings import ClusterSettings
from simyard.services import InputError, RunError
from simyard.services.tasks.resolution import resolve_task

PEM_KEY = "-----BEGIN " + "PRIVATE KEY-----\\nMIIEvQIBADANBgkqhkiG9w0BAQEFAASC\\n"
TASK_SOURCE = """
import pathlib, gymnasium

SCALE = pathlib.Path("tables/scale.txt").read_text()

class Reader(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, mesh=""):
        import generated
        self.objects = list(pathlib.Path("objects").glob("*.urdf"))
        self.certificate = pathlib.Path("client.pem").read_text()
        with open("output.log", "a") as log:
            log.write("built")

    def reset(self, *, seed=None, options=None):
        sorted(pathlib.Path("levels").iterdir())[0].read_text()
        return 0, {}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory inside a repository, on a machine without git."""
    directory = tmp_path / "repository/project"
    directory.mkdir(parents=True)
    (directory.parent / ".git").mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setattr(upload, "_find_user_code", dict)  # The tests' own modules
    return directory


def write_files(names, texts=None):
    for name, text in (dict.fromkeys(names.split(), "1") | (texts or {})).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def stage_upload(upload_spec=None, **settings):
    """Return the names of the user's uploaded files, and the note on the others."""
    upload_spec = upload_spec or UploadSpec(needs_working_directory=True)
    with build_runtime_env(upload_spec, ClusterSettings.parse(settings)) as environment:
        root = Path(environment["working_dir"])
        names = {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}
        return {name for name in names if not name.startswith("_simyard/")}, read_omissions(root)


def test_ignore_rules_of_every_level_apply(project, tmp_path):
    rules = {
        "../.gitignore": "*.bag\n/project/top.txt\n",
        "../.git/info/exclude": "local.txt\n",
        str(tmp_path / ".config/git/ignore"): "*.swp\n",
        str(tmp_path / ".gitignore"): "*\n",  # Above the repository
        ".gitignore": "build/\n!build/kept.txt\ndata/*\n!data/kept.txt\n",
        "sub/.gitignore": "notes.txt\n!small.bag\n",
    }
    uploaded = "notes.txt sub/top.txt sub/small.bag data/kept.txt"
    ignored = "a.bag top.txt local.txt a.swp build/kept.txt data/a.txt sub/notes.txt"
    write_files(f"{uploaded} {ignored}", rules)
    Path("alias.txt").symlink_to("data/a.txt")
    assert stage_upload()[0] == set(uploaded.split())


def test_ignore_rules_apply_without_a_repository(project):
    (project.parent / ".git").rmdir()
    write_files("a.txt b.txt c.txt", {".gitignore": "a.txt", "../.gitignore": "b.txt"})
    assert stage_upload()[0] == {"c.txt"}


def test_key_like_files_are_withheld_unless_ship_names_them(project):
    keys = "id_rsa id_ed25519 key.pem credentials.json data/TLS.KEY prod.env secrets.toml"
    keys += " hf_token client_secret_12.json serviceAccountKey.json secrets/database.txt"
    ordinary = "keyboard.py credentials.py keys.csv tokenizer.json token.stl data/arm.urdf"
    write_files(f"{keys} {ordinary} ../.ssh/config ../id_ecdsa", {"project-12.json": PEM_KEY})
    Path("innocent.txt").symlink_to("../id_ecdsa")
    Path("assets").symlink_to("../.ssh")
    assert stage_upload()[0] == set(ordinary.split())
    assert stage_upload(ship=["data", "assets"])[0] == set(ordinary.split())
    uploaded, omissions = stage_upload(ship=["key.pem"])
    assert uploaded == {*ordinary.split(), "key.pem"}
    assert "id_rsa" in omissions
    assert "key.pem" not in omissions


@pytest.mark.parametrize(
    ("name", "text", "is_uploaded"),
    [
        *((name, "x", False) for name in ("deploy_key", "wandb_key.txt", "key.json")),
        *((name, "x", False) for name in ("kaggle.json", "tokens.json")),
        ("service.json", '{"server": {"api_key": "abc123"}}', False),
        ("service.yaml", "broker:\n  mqtt_pass: swordfish\n", False),
        ("service.toml", 'url = "https://bob:pw@sim.invalid"', False),
        ("openai.txt", "sk-abcdef0123456789abcdef\n", False),
        ("token_prod.txt", "0123456789abcdef0123\n", False),
        ("service.yaml", "password: ${PASSWORD}\napi_key: null\ntoken: X", True),
        ("run.json", '{"api_key": "<redacted>"}', True),
        ("tokenizer.json", '{"unk_token": "[UNK]", "vocab": {"password": 20786}}', True),
        ("keys.csv", "0.12345678901234567,2", True),
        ("keypoints.npy", "x", True),
        ("keymap.py", "api_key = load_key()", True),
    ],
)
def test_config_files_with_secrets_are_withheld(name, text, is_uploaded, project):
    write_files("", {name: text})
    assert (name in stage_upload()[0]) == is_uploaded


def test_ship_overrides_gitignore(project):
    write_files("meshes/a.stl b.stl", {".gitignore": "*.stl\nmeshes/"})
    assert stage_upload(ship=["meshes"])[0] == {"meshes/a.stl"}


def test_count_size_and_withheld_files_are_logged(project, caplog):
    write_files("a.txt id_rsa logs/a", {".gitignore": "logs/", "b.bin": "0" * 3 * 2**20})
    stage_upload()
    assert caplog.messages[-1].splitlines() == [
        "Uploading simyard and 2 of your files (3.0 MB) to the cluster",
        "Not uploaded (git-ignored): logs/",
        "Not uploaded (key-like): id_rsa",
    ]


def test_ignored_files_that_the_task_reads_are_uploaded(project, monkeypatch):
    required = "generated.py tables/scale.txt levels/1.map levels/2.map objects/a.urdf arm.stl"
    rules = "generated.py\nunused.py\ntables/\n*.map\n*.md\nobjects/\n*.stl\n*.log\n*.pem"
    texts = {".gitignore": rules, "reading_task.py": TASK_SOURCE}
    write_files(f"{required} unused.py tables/other.txt levels/z.md b.stl client.pem", texts)
    monkeypatch.syspath_prepend(project)
    try:
        task_instance = resolve_task(import_module("reading_task").Reader)[1]({"mesh": "arm.stl"})
        uploaded, omissions = stage_upload(task_instance.upload_spec)
    finally:
        for name in ("reading_task", "generated"):
            sys.modules.pop(name, None)
    assert uploaded == {*required.split(), "reading_task.py"}
    assert "Not uploaded (key-like): client.pem" in omissions
    assert "cluster.ship" in omissions


def test_run_error_names_the_withheld_files(project, monkeypatch):
    write_files("meshes/a.stl", {".gitignore": "meshes/"})
    monkeypatch.setattr(connection.ray, "init", lambda *_, **__: SimpleNamespace(dashboard_url=""))
    monkeypatch.setattr(connection.ray, "shutdown", lambda: None)
    session = connection.connect_to_cluster(
        "auto", UploadSpec(needs_working_directory=True), ClusterSettings.parse({})
    )
    with pytest.raises(RunError, match=r"URDF file.\n\n.*: meshes/\n.*cluster.ship"), session:
        raise RunError("Cannot load URDF file.")


class RecordingClient:
    def submit_job(self, **request):
        self.request = request
        working_directory = Path(request["runtime_env"]["working_dir"])
        self.arguments = (working_directory / upload.ARGUMENTS_FILE).read_text()


def test_job_request_holds_no_secret(project):
    client = RecordingClient()
    out = "s3://user:swordfish@bucket/run"
    arguments = ["train", "CartPole-v1", "--set", "task.pin=hunter2", "--out", out]
    JobClient(client).submit_job(
        arguments, "CartPole-v1", out, UploadSpec(), ClusterSettings.parse({})
    )
    assert "hunter2" not in repr(client.request)
    assert "swordfish" not in repr(client.request)
    assert "hunter2" in client.arguments


@pytest.mark.parametrize("as_extra", [False, True])
def test_job_over_the_dashboard_limit_is_rejected_before_upload(project, as_extra):
    from ray._private.ray_constants import DASHBOARD_CLIENT_MAX_SIZE

    path = project / "large.bin"
    with path.open("wb") as file:
        file.truncate(DASHBOARD_CLIENT_MAX_SIZE - 50)  # The archive's headers exceed the limit.
    upload_spec = (
        UploadSpec(extra_files={Path("large.bin"): path})
        if as_extra
        else UploadSpec(needs_working_directory=True)
    )
    with pytest.raises(InputError, match=r"limit of 100 MB .* exceeded at .*large\.bin"):
        JobClient(RecordingClient()).submit_job(
            [], "task", "/run", upload_spec, ClusterSettings.parse({})
        )
