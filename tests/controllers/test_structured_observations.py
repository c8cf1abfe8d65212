"""A Dict observation keeps its structure and dtypes from the environment to the input encoder."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

from simyard.controllers.learning.common.communicator import Communicator
from simyard.controllers.learning.common.input_encoder import encode_inputs, prepare_inputs
from simyard.controllers.learning.off_policy.replay import ReplayBuffer
from simyard.controllers.learning.rollout.collector import Collector
from simyard.controllers.policies.network import init_weights
from simyard.services.config.loader import load_config
from simyard.services.training.resolution import resolve_run
from simyard.sims.common.arrays import tree_map

EXPECTED_LAYOUT = {
    "camera": {"image": ((4, 4, 3), np.uint8)},
    "joints": ((2,), np.float32),
    "mode": ((2,), np.int64),
}


class CameraEnv(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.observation_space = spaces.Dict(
            camera=spaces.Dict(image=spaces.Box(0, 255, (4, 4, 3), np.uint8)),
            joints=spaces.Box(-1, 1, (2,)),
            mode=spaces.MultiDiscrete([2, 3], start=[-1, 5]),
        )

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed or 0)
        self.step_count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.step_count += 1
        return self.observation_space.sample(), 1.0, False, self.step_count == 3, {}


def resolve_camera_run(algo):
    settings = {"algo.hidden": [], "algo.horizon": 5, "algo.minibatch": 4}
    config = load_config(None, settings, algo=algo, envs=2, workers=0)
    return resolve_run(CameraEnv, config, None, None)


@pytest.fixture(scope="module")
def resolved_run():
    return resolve_camera_run("dqn")


@pytest.fixture(scope="module")
def experience(resolved_run):
    weights = init_weights("actor", (55, 2), 1.0, np.random.default_rng(0))
    weights |= {"mean": np.float32(0), "scale": np.float32(1), "epsilon": np.float32(1)}
    collector = Collector(resolved_run.source, resolved_run.training_spec.rollout_spec, range(2))
    return collector.collect_fragment(weights).experience


def get_layout(observations, batch_ndim):
    return tree_map(lambda array: (array.shape[batch_ndim:], array.dtype), observations)


def flatten_with_gymnasium(observations):
    """Return the [5, 2, 55] features of a fragment's observations."""
    space = CameraEnv().observation_space
    rows = [
        tree_map(lambda array, index=index: array[index], observations)
        for index in np.ndindex(5, 2)
    ]
    return np.float32([spaces.flatten(space, row) for row in rows]).reshape(5, 2, -1)


def make_replay(resolved_run):
    return ReplayBuffer(
        resolved_run.training_spec.settings, resolved_run.training_spec.rollout_spec
    )


def test_fragment_and_replay_keep_layout(resolved_run, experience):
    assert get_layout(experience.observations, 2) == EXPECTED_LAYOUT
    assert get_layout(experience.to_dense().next_observations, 2) == EXPECTED_LAYOUT
    replay = make_replay(resolved_run)
    replay.add(experience)
    assert get_layout(replay.sample(3, np.random.default_rng(0)).x, 1) == EXPECTED_LAYOUT


@pytest.mark.parametrize(("algo", "module"), [("ppo", "ppo.update"), ("dqn", "off_policy.learner")])
def test_compiled_update_receives_uint8_image(algo, module, monkeypatch):
    layouts = []

    def record_layout(spec, inputs, normalizer):
        layouts.append(get_layout(inputs, 1))
        return encode_inputs(spec, inputs, normalizer)

    monkeypatch.setattr(f"simyard.controllers.learning.{module}.encode_inputs", record_layout)
    training_spec = resolve_camera_run(algo).training_spec
    training_spec.algorithm.make_learner(
        training_spec.settings, training_spec.rollout_spec, Communicator()
    )
    assert layouts == 2 * [EXPECTED_LAYOUT | {"mode": ((2,), np.int32)}]


@pytest.mark.parametrize("offset_column", [None, 0, 48, 54])
def test_input_encoder_matches_gymnasium(resolved_run, experience, offset_column):
    spec = resolved_run.training_spec.rollout_spec.policy_spec.observations
    offset = 3.0 * (np.arange(55) == offset_column)
    inputs = prepare_inputs(spec, experience.observations, offset)
    features = jax.jit(lambda tree: encode_inputs(spec, tree, (0.0, 1 / 256)))(inputs)
    expected = (flatten_with_gymnasium(experience.observations) - offset) / 256
    np.testing.assert_allclose(features, expected, rtol=1e-6)


def test_format_1_replay_is_split_into_leaves(resolved_run, experience):
    replay = make_replay(resolved_run)
    replay.add(experience)
    expected = replay.to_arrays()
    stored = {key: array for key, array in expected.items() if "observations/" not in key}
    del stored["next_index"]
    stored["features"] = flatten_with_gymnasium(experience.observations)
    stored["next_features"] = flatten_with_gymnasium(experience.to_dense().next_observations)
    resumed_replay = make_replay(resolved_run)
    resumed_replay.load_arrays(stored)
    actual = resumed_replay.to_arrays()
    assert actual.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_array_equal(actual[key], array, strict=True)
