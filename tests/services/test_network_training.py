"""Training from images, and with a user's network."""

import json
import shutil
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from simyard.services import InputError, Network, RunError, load_policy, train
from simyard.services.config.loader import load_config
from simyard.services.runs.directory import RunDirectory
from simyard.services.training.resolution import resolve_run

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_network.py"
NETWORK_FLAG = "--set=algo.network=own_network:GatedNetwork"


class BallEnv(gymnasium.Env):
    """Rewards naming the quarter of a 32x32 picture's width in which a 2x2 ball starts."""

    observation_space = spaces.Box(0, 255, (32, 32, 3), np.uint8)

    def __init__(self, is_continuous=False):
        self.action_space = spaces.Box(-0.5, 3.5, (1,)) if is_continuous else spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        row, self._column = self.np_random.integers(31, size=2)
        self._picture = np.full((32, 32, 3), 60, np.uint8)
        self._picture[row : row + 2, self._column : self._column + 2] = 255, 200, 0
        return self._picture, {}

    def step(self, action):
        return self._picture, float(np.rint(action).item() == self._column // 8), True, False, {}


class BallTeacher:
    def reset(self, seeds):
        pass

    def act(self, observations):
        return observations[..., 0].max(axis=1).argmax(axis=1) // 8


class TableEnv(BallEnv):
    observation_space = spaces.Box(0, 255, (32, 32, 3), np.float32)


class UnbatchedNetwork(Network):
    def init_weights(self, rng):
        return {}

    def apply(self, xp, weights, features, images):
        return features[0]


class FailingNetwork(UnbatchedNetwork):
    def apply(self, xp, weights, features, images):
        return weights["absent"]


def resolve_spec(task, settings, run=None, init=None):
    overrides = load_config(None, settings, workers=0)
    return resolve_run(task, overrides, run, init).training_spec.rollout_spec.policy_spec


def test_encoder_setting_selects_flattened_pixels():
    assert resolve_spec(BallEnv, {}).observations.size == 0
    assert resolve_spec(BallEnv, {"algo.encoder": "none"}).observations.size == 32 * 32 * 3


@pytest.mark.parametrize(
    ("network", "error_class", "message"),
    [
        (UnbatchedNetwork, InputError, r"must return an array of \[2, width\]"),
        (FailingNetwork, RunError, "KeyError: 'absent'"),
        ("json:JSONDecoder", InputError, "not a subclass of simyard.services.Network"),
    ],
)
def test_faulty_network_fails_before_training(network, error_class, message):
    with pytest.raises(error_class, match=message):
        resolve_spec("CartPole-v1", {"algo.network": network})


@pytest.mark.long
@pytest.mark.parametrize(
    ("algo", "steps", "options"),
    [("ppo", 24_000, {}), ("dagger", 4000, {"teacher": BallTeacher()})],
)
def test_picture_task_is_learned(algo, steps, options, tmp_path):
    result = train(BallEnv, algo=algo, steps=steps, workers=0, out=tmp_path, **options)
    assert result["eval"]["metrics"]["return"]["mean"] > 0.9  # Chance is 0.25.


@pytest.mark.long
@pytest.mark.parametrize(("algo", "is_continuous"), [("dqn", False), ("sac", True)])
def test_off_policy_encoders_learn(algo, is_continuous, tmp_path):
    settings = {"algo.minibatch": 64, "algo.n_step": 1}
    task = partial(BallEnv, is_continuous)
    result = train(task, algo=algo, steps=6000, workers=0, out=tmp_path, settings=settings)
    assert result["eval"]["metrics"]["return"]["mean"] > 0.7


@pytest.mark.long
def test_run_without_the_encoder_setting_keeps_its_mlp(tmp_path):
    settings = {"algo.encoder": "none", "algo.horizon": 4, "eval_episodes": 1}
    train(BallEnv, steps=64, workers=0, out=tmp_path, settings=settings)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["config"]["algo"]["encoder"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    run = RunDirectory(tmp_path)
    assert not resolve_spec(BallEnv, {}, run=run).observations.image_leaves
    assert not resolve_spec(BallEnv, {}, init=run).observations.image_leaves


@pytest.mark.long
def test_own_network_trains_resumes_and_is_not_imported_from_a_run(cli, tmp_path):
    def run_cli(*arguments):
        process = cli(*arguments, "--json")
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    module = Path(shutil.copy(EXAMPLE, tmp_path))
    run_cli("train", "CartPole-v1", "--out=run", "--steps=8192", "--workers=1", NETWORK_FLAG)
    result = run_cli("train", "CartPole-v1", "--out=run", "--steps=30000", "--workers=0")
    assert result["eval"]["metrics"]["return"]["mean"] > 150
    assert run_cli("export", "run", "--out=policy.onnx")["largest_difference"] == 0

    module.rename(tmp_path / "run" / module.name)
    module.symlink_to(tmp_path / "run" / module.name)
    for command in (["eval", "--agent=run"], ["train", "--out=run"], ["train", "--init=run"]):
        assert "executes nothing that came with a run" in cli(*command, "CartPole-v1").stderr
    run_cli("eval", "CartPole-v1", "--agent=run", "--episodes=2", NETWORK_FLAG)
    with pytest.raises(InputError, match="is not installed"):
        load_policy(tmp_path / "run")


@pytest.mark.parametrize(
    ("task", "settings", "expected"),
    [(TableEnv, {}, True), (TableEnv, {"algo.encoder": "conv"}, False), (BallEnv, {}, False)],
)
def test_float_image_is_reported(task, settings, expected):
    notes = resolve_run(task, load_config(None, settings, workers=0), None, None).notes
    assert any("algo.encoder=none" in note for note in notes) == expected


def test_network_needs_module_and_class():
    with pytest.raises(InputError, match="'cnn' is not of the form module:Class"):
        resolve_run(BallEnv, load_config(None, {"algo.network": "cnn"}, workers=0), None, None)
