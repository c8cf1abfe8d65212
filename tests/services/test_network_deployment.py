"""Policies with images, memory or a user's network compute the same everywhere."""

import json
from dataclasses import replace

import jax
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from simyard.controllers.learning.common.backend import XP
from simyard.controllers.learning.common.input_encoder import encode_inputs, prepare_inputs
from simyard.controllers.policies.distributions import TanhGaussian, make_distribution
from simyard.controllers.policies.network import MlpSpec
from simyard.controllers.policies.observation_spec import ObservationSpec
from simyard.controllers.policies.policy import PolicySpec
from simyard.controllers.policies.registry import make_policy
from simyard.services import InputError, Network, export, load_policy
from simyard.services.deployment.endpoint import Endpoint
from simyard.sims.common.arrays import tree_map

BATCH_SIZE = 6
BOX = make_distribution(spaces.Box(-2, 2, (2,)))
CHOICES = make_distribution(spaces.MultiDiscrete([2, 3]))
PICTURE = spaces.Box(0, 255, (2, 26, 22, 3), np.uint8)
VECTOR = spaces.Box(-1, 1, (3,))
MIXED = spaces.Dict(
    board=spaces.Box(0, 1, (10, 10, 4), bool),
    depth=spaces.Box(0, 1000, (1, 24, 24)),
    secret=spaces.Box(0, 255, (7, 7, 3), np.uint8),
    speed=VECTOR,
)


class AttentionNetwork(Network):
    def init_weights(self, rng):
        return {"key_weight": rng.normal(size=(6, 4)), "query": rng.normal(size=4)}

    def apply(self, xp, weights, features, images):
        tokens = images[0][:, ::4, 1:-1:4].reshape(len(features), -1, 6) @ weights["key_weight"]
        scores = xp.exp((tokens * xp.tanh(weights["query"])).mean(axis=-1, keepdims=True))
        pooled = xp.sum(tokens * scores, axis=1) / scores.sum(axis=1)
        last = xp.where(tokens[:, -1] > 0, tokens[..., -1, :] ** 2, 1 - pooled)
        return xp.concatenate([features, pooled, xp.stack([last, -last], 2).max(axis=2)], axis=1)


class UnexportableNetwork(AttentionNetwork):
    def apply(self, xp, weights, features, images):
        return xp.sort(images[0][:, 0, 0], axis=1)


CASES = {
    "picture": (PICTURE, BOX, {}),
    "keypoints": (PICTURE, BOX, {"keypoint_count": 2}),
    "mixed": (MIXED, CHOICES, {"memory_size": 5}),
    "memory": (VECTOR, BOX, {"memory_size": 5}),
    "squashed": (VECTOR, TanhGaussian(**vars(BOX)), {"memory_size": 5}),
    "custom": (PICTURE, BOX, {"network_class": AttentionNetwork}),
}


def make_random_policy(case, **changes):
    space, actions, options = CASES[case]
    options = options | changes
    if network_class := options.get("network_class"):
        options["network_name"] = f"{__name__}:{network_class.__name__}"
    observation_spec = ObservationSpec.from_space(space, ["secret"] if space is MIXED else [])
    spec = PolicySpec(observation_spec.select_encoder(True), actions, network=MlpSpec((8,)))
    spec = replace(spec, **options)
    weights = spec.architecture.init_actor(1.0, np.random.default_rng(0))
    weights["mean"] = np.full(spec.observations.actor_size, 0.25, np.float32)
    weights["scale"] = np.full(spec.observations.actor_size, 2, np.float32)
    batch = batch_space(space, BATCH_SIZE)
    batch.seed(0)
    return make_policy(spec, weights), [batch.sample() for _ in range(3)]


@pytest.mark.parametrize("case", ["picture", "mixed", "custom"])
def test_learner_computes_the_actors_outputs(case):
    policy, (observations, *_) = make_random_policy(case)
    spec = policy.policy_spec
    state = tree_map(lambda zeros: zeros + 0.5, policy.get_initial_state(BATCH_SIZE))

    @jax.jit
    def compute_outputs(actor, inputs):
        x = encode_inputs(spec.observations, inputs, (0.25, 2.0))
        encoded = spec.architecture.encode(XP, actor, x)
        if state:
            return spec.architecture.step_memory(XP, actor, encoded, state["state"])[0]
        return spec.architecture.apply_head(XP, actor, encoded)

    actual = compute_outputs(policy.weights, prepare_inputs(spec.observations, observations, None))
    np.testing.assert_allclose(actual, policy.compute_step(observations, state, 1)[0], atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_outputs_do_not_depend_on_the_other_shards(case):
    policy, (observations, *_) = make_random_policy(case)
    expected = policy.compute_step(observations, policy.get_initial_state(BATCH_SIZE), 2)[0]
    shard = tree_map(lambda array: array[2:4], observations)
    actual = policy.compute_step(shard, policy.get_initial_state(2), 2)[0]
    np.testing.assert_array_equal(actual, expected[2:4])


@pytest.mark.parametrize("case", CASES)
def test_onnx_follows_the_policy_through_an_episode(case, tmp_path):
    policy, episode = make_random_policy(case)
    policy.save(tmp_path / "policy.safetensors")
    export(tmp_path / "policy.safetensors", tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    state = policy.get_initial_state(BATCH_SIZE)
    for observations in episode:
        feed = {"observation": observations}
        if isinstance(observations, dict):
            feed = {f"observation.{key}": x for key, x in observations.items() if key != "secret"}
        actions, *next_state = session.run(None, feed | state)
        state = dict(zip(state, next_state, strict=True))
        np.testing.assert_allclose(actions, policy(observations), atol=1e-4)


def test_export_names_an_unsupported_function(tmp_path):
    policy, _ = make_random_policy("custom", network_class=UnexportableNetwork)
    policy.save(tmp_path / "policy.safetensors")
    with pytest.raises(InputError, match="cannot convert the network's call of `sort`"):
        export(tmp_path / "policy.safetensors", tmp_path / "policy.onnx")


def test_changed_network_is_rejected(tmp_path):
    class WiderNetwork(AttentionNetwork):
        def init_weights(self, rng):
            return super().init_weights(rng) | {"query": np.zeros(5)}

    make_random_policy("custom")[0].save(tmp_path / "policy.safetensors")
    with pytest.raises(InputError, match=r"'query' has the shape \(4,\), not \(5,\)"):
        load_policy(tmp_path / "policy.safetensors", network=WiderNetwork)


def test_policy_keeps_its_state_until_reset():
    policy, (observations, *_) = make_random_policy("memory")
    first_action = policy(observations[0])
    assert not np.allclose(policy(observations[0]), first_action)
    with pytest.raises(InputError, match=r"Call reset\(\)"):
        policy(observations)
    policy.reset()
    np.testing.assert_array_equal(policy(observations)[0], first_action)


def test_partial_reset_may_precede_first_call():
    policy, (observations, *_) = make_random_policy("memory")
    expected = policy(observations)
    policy.reset()
    policy.reset_envs(np.arange(BATCH_SIZE))
    np.testing.assert_array_equal(policy(observations), expected)


@pytest.mark.parametrize("case", ["picture", "mixed", "memory"])
def test_server_takes_and_returns_the_state(case):
    policy, episode = make_random_policy(case)
    endpoint = Endpoint(policy, {})
    single, batch = {}, {}
    for observations in episode:
        rows = [
            tree_map(lambda array, index=index: array[index].tolist(), observations)
            for index in range(BATCH_SIZE)
        ]
        bodies = single | {"observation": rows[0]}, batch | {"observations": rows[1:]}
        single, batch = endpoint.compute_responses(
            [endpoint.parse_request(json.dumps(body).encode()) for body in bodies]
        )
        actions = [single.pop("action"), *batch.pop("actions")]
        np.testing.assert_allclose(actions, policy(observations), atol=1e-5)


@pytest.mark.parametrize("state", [[0] * 6, [np.nan] * 7, ["0"] * 7, 0])
def test_server_rejects_an_invalid_state(state):
    endpoint = Endpoint(make_random_policy("memory")[0], {})
    with pytest.raises(InputError, match="must be the 7 numbers"):
        endpoint.parse_request(json.dumps({"observation": [0, 0, 0], "state": state}).encode())
