"""Config files, and input that must be rejected before a run starts."""

from pathlib import Path

import pytest
from gymnasium import spaces
from tiny_envs import CorridorEnv, HiddenStateEnv, TextObservationEnv

from simyard.services import InputError, evaluate, play, train
from simyard.services.config.loader import load_config, parse_assignments


def make_text_action_env():
    env = CorridorEnv()
    env.action_space = spaces.Text(4)
    return env


CANONICAL_CONFIG = (
    'seed = 2\neval_episodes = 5\n[algo]\nhidden = [32, 32]\n[task]\ncontroller = "servo"\n'
)


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_CONFIG,
        "\ufeff" + CANONICAL_CONFIG.replace("\n", "\r\n"),
        CANONICAL_CONFIG.replace("\n", "\r"),
        "# mine\n\n" + CANONICAL_CONFIG.replace(" = ", "\t=  ").replace("\n", "  \n\n"),
        CANONICAL_CONFIG.replace("[algo]", "[Algo]")
        .replace("hidden", "HIDDEN")
        .replace("eval_", "Eval-"),
        'algo.hidden = [32, 32]\ntask = {controller = "servo"}\nseed = 2\neval_episodes = 5',
    ],
)
def test_config_encodings_and_spellings(text, tmp_path):
    (tmp_path / "a.toml").write_bytes(text.encode())
    assert load_config(tmp_path / "a.toml", None) == {
        "seed": 2,
        "eval_episodes": 5,
        "algo": {"hidden": [32, 32]},
        "task": {"controller": "servo"},
        "cluster": {},
    }


def test_setting_precedence(tmp_path):
    (tmp_path / "a.toml").write_text("seed = 1\nenvs = 1\nworkers = 1\nsteps = 5")
    settings = parse_assignments(["seed=2", "envs = 2", "task.name=a=b", "video=False"])
    values = load_config(tmp_path / "a.toml", settings, seed=3, envs=None, seconds=9)
    assert values["seed"] == 3
    assert values["envs"] == 2
    assert values["workers"] == 1
    assert "steps" not in values
    assert values["task"] == {"name": "a=b"}
    assert values["video"] is False


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"seed = \n", "line 1"),
        ("seed = 1".encode("utf-16"), "UTF-8"),
        (b"[algorithm]\nepochs = 1", "Valid choices: task, algo, cluster"),
        (b"seed = 1\nSeed = 2", "set twice"),
        (b"epochs = 1", "Unknown setting 'epochs'"),
        (b"#" * 2_000_000, "limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_malformed_config_is_rejected(content, message, tmp_path):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        train("CartPole-v1", config=tmp_path / "a.toml", out=tmp_path / "run")


@pytest.mark.parametrize(
    ("task", "arguments", "message"),
    [
        ("arm-reech", {}, "Did you mean 'arm-reach'"),
        ("CartPole-v7", {}, "Did you mean 'CartPole-v"),
        ("nowhere:Thing-v0", {}, "Cannot import 'nowhere'"),
        (CorridorEnv(), {}, "pass the class"),
        (lambda: 3, {}, "returned a int"),
        (TextObservationEnv, {}, "Unsupported observation space Text. Valid choices: Box"),
        (make_text_action_env, {}, "Unsupported action space"),
        (
            HiddenStateEnv,
            {"settings": {"algo.critic_only": ["secrte"]}},
            "Valid choices: secret, seen",
        ),
        (
            HiddenStateEnv,
            {"settings": {"algo.critic_only": ["secret", "seen"]}},
            "nothing to observe",
        ),
        ("CartPole-v1", {"algo": "ppp"}, "Valid choices: ppo"),
        ("CartPole-v1", {"steps": 0}, "steps.*greater than or equal to 1"),
        ("CartPole-v1", {"seconds": float("nan")}, "seconds"),
        ("CartPole-v1", {"workers": 4096}, "Valid choices: --workers 0 to"),
        ("CartPole-v1", {"workers": 2, "envs": 1, "settings": {"cluster.sim_cpus": 0.1}}, "--envs"),
        ("CartPole-v1", {"settings": {"algo.gama": 1}}, "Did you mean 'algo.gamma'"),
        ("CartPole-v1", {"settings": {"algo.gamma": 1.5}}, "algo.gamma.*less than or equal to 1"),
        ("CartPole-v1", {"settings": {"algo.epochs": True}}, "algo.epochs"),
        ("CartPole-v1", {"settings": {"algo.hidden": [64, 0]}}, "algo.hidden"),
        ("CartPole-v1", {"settings": {"algo.horizon": 1_000_000}}, "the limit is 4"),
        ("CartPole-v1", {"settings": {"task.wind": 1}}, "task.sutton_barto_reward"),
        ("arm-reach", {"settings": {"task.controller": "magic"}}, "Valid choices: servo"),
        ("arm-reach", {"settings": {"task.tolerance": -1}}, "task.tolerance"),
        ("CartPole-v1", {"settings": {"task.max_episode_steps": 0}}, "1 or more"),
        (CorridorEnv, {"settings": {"video": True}}, "renders no frames"),
        ("./mine.py:Env", {}, "not a module name"),
        ("arm-reach", {"init": "missing"}, "not a simyard run"),
    ],
)
def test_invalid_training_input_creates_no_files(task, arguments, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(task, out=tmp_path / "run", **arguments)
    assert not list(tmp_path.iterdir())


def test_invalid_output_directory_is_rejected(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/run.json").write_text('{"mine": 1}')
    for out, message in [
        (tmp_path, "not a simyard run"),
        (tmp_path / "other", "not written by simyard"),
        (tmp_path / "notes.txt", "is a file"),
        (tmp_path / "notes.txt" / "run", "Cannot write"),
    ]:
        with pytest.raises(InputError, match=message):
            train("CartPole-v1", out=out, workers=0)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert (tmp_path / "other/run.json").read_text() == '{"mine": 1}'


def test_invalid_evaluation_input_is_rejected(cartpole_run):
    with pytest.raises(InputError, match="Valid choices: random"):
        evaluate("CartPole-v1", "randum")
    with pytest.raises(InputError, match="does not fit Acrobot-v1"):
        evaluate("Acrobot-v1", cartpole_run)
    with pytest.raises(InputError, match="apply to `train`"):
        evaluate("CartPole-v1", "random", settings={"algo.epochs": 1})
    with pytest.raises(InputError, match=r"\.mp4, \.gif"):
        play("CartPole-v1", "random", out="a.avi")


def test_script_on_a_guarded_node_gets_the_real_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "private"))
    monkeypatch.setenv("SIMYARD_REAL_HOME", str(tmp_path))
    evaluate("CartPole-v1", "random", episodes=1)
    assert Path.home() == tmp_path
