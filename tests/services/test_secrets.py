"""Credentials reach the environment, but no stored file or message."""

import json
from functools import partial

import pytest
from tiny_envs import CorridorEnv

from simyard.services import InputError, RunError, compare, evaluate, export, report, train
from simyard.services.config.loader import parse_assignments
from simyard.sims.common.redaction import REDACTED, redact_secrets

API_KEY = "k9-Zebra-41"
PASSWORD = "p4/ss@Walrus"
SETTINGS = {
    "task.api_key": API_KEY,
    "task.server": {"url": f"https://ann:{PASSWORD}@sim.invalid/v1", "retries": 3},
    "task.max_tokens": 4096,
    "eval_episodes": 1,
}
TRAIN_ARGUMENTS = {"algo": "q-learning", "workers": 0, "progress": False}


def make_remote_env(api_key, server, max_tokens=0):
    if api_key != API_KEY or PASSWORD not in server["url"]:
        raise PermissionError(f"{api_key} was denied by {server['url']}")
    return CorridorEnv()


def assert_no_secrets(directory):
    for path in directory.rglob("*"):
        if path.is_file():
            assert b"Zebra" not in path.read_bytes(), path
            assert b"Walrus" not in path.read_bytes(), path


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"clientSecret": "a", "password": 123456}, {"clientSecret": "*", "password": "*"}),
        ({"headers": {"X-Api-Key": "a"}}, {"headers": {"X-Api-Key": "*"}}),
        ({"credentials": {"id": ["a"]}}, {"credentials": {"id": ["*"]}}),
        ({"vendor_key": "0a1b2c3d4e5f6a7b8c"}, {"vendor_key": "*"}),
        ("s3://id:a/b@bucket/run", "s3://*@bucket/run"),
        ("https://token@host/a?v=2&X-Amz-Signature=ab", "https://*@host/a?v=2&X-Amz-Signature=*"),
        ("host=db password=abc", "host=db password=*"),
        *(
            ({name: "swordfish"}, {name: "*"})
            for name in ("api_key_prod", "mqtt_pass", "secret_value", "password_b64")
        ),
        ({"token": "hunter22", "auth": ["bob", "pw"]}, {"token": "*", "auth": ["*", "*"]}),
        ("sim --api-key=abc --password pw --port 80", "sim --api-key=* --password * --port 80"),
        (["--api-key", "abc", "--level", "one"], ["--api-key", "*", "--level", "one"]),
        ("bob:pw@db:5432", "*@db:5432"),
        ("Authorization: Basic dXNlcjpwYXNz", "Authorization: Basic *"),
        ("X-Api-Key: abc failed", "X-Api-Key: * failed"),
        ("https://u:1234/ab@h", "https://*@h"),
    ],
)
def test_secrets_are_redacted(value, expected):
    assert json.dumps(redact_secrets(value)) == json.dumps(expected).replace("*", REDACTED)


def test_ordinary_settings_are_unchanged():
    settings = {
        "max_tokens": 4096,
        "key_position": "left",
        "obs_key": "robot0_eye_in_hand_image",
        "pad_token": "<pad>",
        "secret": 7,
        "use_auth": True,
        "token_file": "token.txt",
        "password_file": "password.txt",
        "auth": "none",
        "token": "X",
        "agent_token": "red",
        "render_pass": "shadow",
        "secrets_found": {"count": 1000},
        "agent": "module:Class@computed-torque",
        "urls": ["http://host:80/a@v1?page=2", "abfs://container@account.invalid/a"],
    }
    assert redact_secrets(settings) == settings


def test_secrets_are_required_again_and_never_stored(tmp_path):
    run = tmp_path / "run"
    train(make_remote_env, steps=30, out=run, settings=SETTINGS, **TRAIN_ARGUMENTS)
    assert json.loads((run / "run.json").read_text())["config"]["task"]["max_tokens"] == 4096
    with pytest.raises(InputError, match=r"--set task\.api_key=VALUE"):
        evaluate(make_remote_env, run)
    with pytest.raises(InputError, match=r"--set task\.server=VALUE"):
        train(
            make_remote_env,
            steps=60,
            out=run,
            settings={"task.api_key": API_KEY},
            **TRAIN_ARGUMENTS,
        )
    assert evaluate(make_remote_env, run, settings=SETTINGS)["metrics"]["return"]["mean"] == 3
    assert (
        train(make_remote_env, steps=900, out=run, settings=SETTINGS, **TRAIN_ARGUMENTS)["steps"]
        >= 900
    )
    export(run, tmp_path / "policy.onnx", task=make_remote_env)
    report(run, tmp_path / "report.html", task=make_remote_env, workers=0)
    assert_no_secrets(tmp_path)


def test_legacy_stored_secrets_are_used_but_not_copied(tmp_path):
    run = tmp_path / "run"
    train(make_remote_env, steps=30, out=run, settings=SETTINGS, **TRAIN_ARGUMENTS)
    record = json.loads((run / "run.json").read_text())
    record["config"]["task"] |= {"api_key": API_KEY, "server": SETTINGS["task.server"]}
    (run / "run.json").write_text(json.dumps(record))
    report(run, tmp_path / "report.html")
    assert train(make_remote_env, steps=900, out=run, **TRAIN_ARGUMENTS)["steps"] >= 900
    assert_no_secrets(tmp_path)


def test_factory_arguments_are_not_stored(tmp_path):
    factory = partial(make_remote_env, API_KEY, server=SETTINGS["task.server"])
    for steps in (30, 900):
        train(factory, steps=steps, out=tmp_path, settings={"eval_episodes": 1}, **TRAIN_ARGUMENTS)
    assert_no_secrets(tmp_path)


def test_environment_traceback_is_redacted():
    with pytest.raises(RunError, match=f"{REDACTED} was denied by https://{REDACTED}@sim.invalid"):
        evaluate(make_remote_env, "random", settings=SETTINGS | {"task.api_key": "revoked-Otter"})


def test_malformed_assignment_is_redacted():
    with pytest.raises(InputError, match=f"not 'task.token {REDACTED}'"):
        parse_assignments(["task.token:Heron"])


def test_variation_labels_are_redacted_and_distinct():
    vary = {"task.token": ["first-Heron", "second-Heron"]}
    result = compare(lambda token="": CorridorEnv(), ["random"], vary=vary, episodes=1, workers=0)
    assert list(result["robustness"]) == [f"task.token={REDACTED} #{n}" for n in (1, 2)]
