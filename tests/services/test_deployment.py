"""Exported and served policies return the same actions as the original policy."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import psutil
import pytest
import requests
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from simyard.controllers.policies.distributions import (
    DiscretizedBox,
    TanhGaussian,
    make_distribution,
)
from simyard.controllers.policies.network import MlpSpec, init_weights
from simyard.controllers.policies.observation_spec import ObservationSpec
from simyard.controllers.policies.policy import PolicySpec
from simyard.controllers.policies.registry import make_policy
from simyard.services import InputError, export, load_policy, train
from simyard.services.deployment.endpoint import Endpoint

BOX = spaces.Box(np.float32([[-2, 10]]), np.float32([[3, 11]]))
NESTED = spaces.Dict(
    x=spaces.Box(-50, 50, (2, 3)),
    pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 4], start=[5, 0])]),
    flags=spaces.MultiBinary(2),
    secret=spaces.Box(0, 1, (1,)),
)
MASKED = spaces.Dict(x=spaces.Box(-1, 1, (3,)), action_mask=spaces.MultiBinary(6))
UNEVEN = spaces.MultiDiscrete([2, 4], start=[0, 5])
CASES = {
    "box": (spaces.Box(-9, 9, (4,)), make_distribution(BOX)),
    "unbounded": (spaces.Discrete(5), make_distribution(spaces.Box(0, np.inf, (3,)))),
    "squashed": (NESTED, TanhGaussian(**vars(make_distribution(BOX)))),
    "levels": (NESTED, DiscretizedBox.from_box(make_distribution(BOX), 7)),
    "discrete": (spaces.Box(-9, 9, ()), make_distribution(spaces.Discrete(3, start=-1))),
    "binary": (NESTED, make_distribution(spaces.MultiBinary((2, 2)))),
    "padded": (NESTED, make_distribution(UNEVEN)),
    "masked": (MASKED, make_distribution(UNEVEN)),
}


def make_random_policy(case):
    space, actions = CASES[case]
    observation_spec = ObservationSpec.from_space(space, ["secret"] if space is NESTED else [])
    rng = np.random.default_rng(0)
    size = observation_spec.actor_size
    weights = init_weights("actor", (size, 32, 32, actions.output_dim), 1.0, rng)
    weights |= {key: rng.uniform(0.1, 1, size).astype(np.float32) for key in ("mean", "scale")}
    batch = batch_space(space, 200)
    batch.seed(0)
    activation = "relu" if case in ("squashed", "levels") else "tanh"
    policy_spec = PolicySpec(observation_spec, actions, network=MlpSpec((32, 32), activation))
    return make_policy(policy_spec, weights), batch.sample()


def get_json_row(value, row):
    if isinstance(value, dict):
        return {key: get_json_row(item, row) for key, item in value.items()}
    return (
        [get_json_row(item, row) for item in value]
        if isinstance(value, tuple)
        else value[row].tolist()
    )


def get_base_unit(signal):
    """Return a signal's unit without the description that may follow a comma or colon."""
    return signal["unit"].replace(":", ",").partition(",")[0]


@pytest.mark.parametrize("case", CASES)
def test_onnx_actions_match_policy(case, tmp_path):
    policy, observations = make_random_policy(case)
    policy.save(tmp_path / "p.safetensors")
    session = onnxruntime.InferenceSession(
        export(tmp_path / "p.safetensors", tmp_path / "p.onnx")["file"]
    )
    feed = {}
    for onnx_input in session.get_inputs():
        value = observations
        for key in onnx_input.name.removeprefix("observation").strip(".").split("."):
            value = value[int(key) if key.isdigit() else key] if key else value
        feed[onnx_input.name] = value.astype(onnx_input.type[7:-1].replace("float", "float32"))
    (actual,) = session.run(["action"], feed)
    expected = policy.act(observations)
    assert "observation.secret" not in feed
    assert actual.shape == expected.shape
    assert len(np.unique(expected)) > 1
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("task", "period", "first_field_unit", "action_unit", "external_component"),
    [
        ("arm-reach", 0.05, "rad", "rad/s", "controller (servo)"),
        ("arm-track", 0.01, "rad", "N m", "Gravity compensation"),
        ("goalkeeper", 1 / 30, "m", "m", "Kalman"),
        ("keeper-track", 1 / 60, "m/s", "V", "planner"),
    ],
)
def test_export_metadata_has_units_and_period(
    task, period, first_field_unit, action_unit, external_component, tmp_path
):
    settings = {"video": False, "eval_episodes": 1}
    train(
        task,
        algo="ppo",
        steps=1,
        envs=2,
        workers=0,
        out=tmp_path / "run",
        settings=settings,
        progress=False,
    )
    export(tmp_path / "run", tmp_path / "p.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "p.onnx")
    sheet = {
        key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()
    }
    (observation,) = sheet["inputs"]
    (action,) = sheet["outputs"]
    assert sheet["control_period_seconds"] == pytest.approx(period)
    assert all(field["unit"] for field in observation["fields"])
    assert get_base_unit(observation["fields"][0]) == first_field_unit
    assert [observation["fields"][-1]["stop"]] == observation["shape"]
    action_units = [get_base_unit(entry) for entry in action["entries"]]
    assert action_units == [action_unit] * action["shape"][0]
    assert external_component in " ".join(sheet["outside"])


def test_exported_policy_balances_cartpole(cartpole_run, tmp_path):
    result = export(cartpole_run, tmp_path / "p.onnx")
    session = onnxruntime.InferenceSession(result["file"])
    env = gymnasium.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    for _ in range(100):
        observation, _, terminated, *_ = env.step(
            session.run(None, {"observation": observation[None]})[0][0]
        )
        assert not terminated
    assert result["datasheet"]["control_period_seconds"] == 0.02


def test_export_without_installed_task(cartpole_run, tmp_path):
    run = shutil.copytree(cartpole_run, tmp_path / "run")
    (run / "run.json").write_text((run / "run.json").read_text().replace("CartPole", "Gone"))
    sheet = export(run, tmp_path / "p.onnx")["datasheet"]
    assert sheet["task"] == "Gone-v1"
    assert "period are not known" in sheet["outside"][-1]


def test_elevator_export_has_action_mask(tmp_path):
    policy_file = Path(__file__).parents[1] / "data/elevators-1.safetensors"
    result = export(policy_file, tmp_path / "p.onnx", task="elevators")
    sheet = result["datasheet"]
    assert [signal["name"] for signal in sheet["inputs"]] == ["observation.summary", "action_mask"]
    assert result["largest_difference"] == 0
    assert sheet["control_period_seconds"] is None


@pytest.mark.parametrize("case", CASES)
def test_batched_requests_get_matching_actions(case):
    policy, observations = make_random_policy(case)
    if case == "masked":
        observations["action_mask"][:, [0, 3]] = 1
    endpoint = Endpoint(policy, {})
    rows = [get_json_row(observations, row) for row in range(200)]
    bodies = {"observations": rows[:150]}, {"observation": rows[150]}, {"observations": rows[151:]}
    first_batch, single, last_batch = endpoint.compute_responses(
        [endpoint.parse_request(json.dumps(body).encode()) for body in bodies]
    )
    assert [*first_batch["actions"], single["action"], *last_batch["actions"]] == policy.act(
        observations
    ).tolist()


@pytest.mark.parametrize(
    ("case", "body", "message"),
    [
        ("box", "", "not JSON"),
        ("box", "[" * 100_000, "not JSON"),
        ("box", '{"obs": [1]}', "keys"),
        ("box", '{"observations": []}', "must be a list"),
        ("box", '{"observation": [1, 2]}', r"has shape \(2,\), but its space has \(4,\)"),
        ("box", '{"observations": [[1, 2, 3, 4], [1]]}', "one shape"),
        ("box", '{"observation": [1, 2, 3, "4"]}', "numbers only"),
        ("box", '{"observation": [1, 2, 3, null]}', "numbers only"),
        ("box", '{"observation": [1, 2, 3, NaN]}', "NaN"),
        ("box", '{"observation": [1, 2, 3, 1e300]}', "infinite"),
        ("unbounded", '{"observation": 1.5}', "whole numbers"),
        ("unbounded", '{"observation": 5}', "outside its space"),
        ("masked", '{"observation": {"x": [0, 0, 0]}}', r"no observation\['action_mask'\]"),
        ("masked", '{"observation": {"x": [0, 0, 0], "action_mask": [1]}}', "1 entries for 6"),
        ("masked", '{"observation": {"x": [0, 0, 0], "action_mask": [0,0,1,1,1,1]}}', "nothing"),
    ],
    ids=lambda parameter: parameter[:30],
)
def test_malformed_request_is_rejected(case, body, message):
    with pytest.raises(InputError, match=message):
        Endpoint(make_random_policy(case)[0], {}).parse_request(body.encode())


@pytest.mark.long
def test_serve_end_to_end(cartpole_run, start_cli, cli):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert "already in use" in cli("serve", cartpole_run, "--port", port).stderr
    process = start_cli("serve", cartpole_run, "--port", port, "--json")
    url = json.loads(process.stdout.readline())["url"]
    session = requests.Session()
    session.trust_env = False
    batches = np.random.default_rng(0).normal(size=(40, 3, 4))
    with ThreadPoolExecutor(8) as pool:
        responses = pool.map(
            lambda batch: session.post(f"{url}/act", json={"observations": batch.tolist()}), batches
        )
    assert [response.json()["actions"] for response in responses] == [
        load_policy(cartpole_run)(batch).tolist() for batch in batches
    ]
    assert session.get(url).json()["inputs"][0]["shape"] == [4]
    for body, status in (
        ("{", 400),
        (" " * 17 * 2**20, 413),
        (json.dumps({"observations": [[0]] * 10_001}), 413),
    ):
        response = session.post(f"{url}/act", data=body)
        assert response.status_code == status
        assert response.json()["error"]
    children = psutil.Process(process.pid).children(recursive=True)
    hosts = {
        connection.laddr.ip for child in children for connection in child.net_connections("inet")
    }
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    next(child for child in children if child.name() == "raylet").kill()
    assert process.wait(60) == 1
    assert "raylet has died" in process.stderr.read()
