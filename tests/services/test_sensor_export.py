"""The graph from sensors to motors, against the simulator's observations and its servo."""

import json
from contextlib import closing

import gymnasium
import numpy as np
import onnxruntime
import pytest
from urdf_builders import ARM_URDFS

from simyard.controllers.policies.distributions import TanhGaussian, make_distribution
from simyard.controllers.policies.network import MlpSpec, init_weights
from simyard.controllers.policies.observation_spec import ObservationSpec
from simyard.controllers.policies.onnx.arm_reach import ArmReachSensorGraph
from simyard.controllers.policies.onnx.sensor_graph import convert_sensor_graph
from simyard.controllers.policies.policy import PolicySpec
from simyard.controllers.policies.registry import make_policy
from simyard.services import InputError, export, train

ENV_COUNT = 32
CASES = {
    "iiwa": {},
    "orientation": {"robot": "panda", "orientation": True},
    "raw": {"robot": "xarm6", "features": "raw"},
    "raw orientation": {"features": "raw", "orientation": True},
    "sparse": {"robot": "two-link", "sparse": True},
    "mimic": {"robot": "mimic", "orientation": True},
    "prismatic": {"robot": "scara", "orientation": True},
    "continuous": {"robot": "continuous"},
}


def make_envs(**settings):
    return closing(gymnasium.make_vec("simyard/ArmReach-v0", ENV_COUNT, **settings))


def make_random_policy(envs, reads_room=False):
    """Return a policy that depends on each feature. A sparse task gets SAC's distribution."""
    observation_spec = ObservationSpec.from_space(envs.single_observation_space, [])
    actions = make_distribution(envs.single_action_space)
    if isinstance(envs.single_observation_space, gymnasium.spaces.Dict):
        actions = TanhGaussian(**vars(actions))
    size = observation_spec.actor_size
    weights = init_weights("actor", (size, 32, actions.output_dim), 1.0, np.random.default_rng(0))
    weights |= {"mean": np.zeros(size, np.float32), "scale": np.ones(size, np.float32)}
    if not reads_room:
        weights["scale"][-envs.world.fields.size :][envs.world.fields.slices["room"]] = 0
    policy_spec = PolicySpec(observation_spec, actions, network=MlpSpec((32,), "tanh"))
    return make_policy(policy_spec, weights)


def create_session(envs, policy):
    sensor_graph = ArmReachSensorGraph(envs, policy)
    datasheet = sensor_graph.get_datasheet()
    json.dumps(datasheet, allow_nan=False)
    model = convert_sensor_graph(sensor_graph, policy, datasheet["inputs"], datasheet["outputs"])
    return onnxruntime.InferenceSession(model.SerializeToString())


def run_graph(session, angles, speeds, goals):
    signals = {"joint_positions": angles, "joint_velocities": speeds, "goal": goals}
    return session.run(
        ["joint_position_targets", "joint_velocity_targets"],
        {name: np.float32(values) for name, values in signals.items()},
    )


@pytest.mark.parametrize("case", CASES)
def test_graph_gives_the_servo_setpoints(case, tmp_path, monkeypatch):
    settings = dict(CASES[case])
    if settings.get("robot") in ARM_URDFS:
        (tmp_path / "arm.urdf").write_text(ARM_URDFS[settings["robot"]])
        settings["robot"] = str(tmp_path / "arm.urdf")
    with make_envs(**settings, start_spread=1) as envs:
        world = envs.world
        policy = make_random_policy(envs)
        session = create_session(envs, policy)
        setpoints = []
        drive_speeds = world.plant.drive_speeds
        monkeypatch.setattr(
            world.plant,
            "drive_speeds",
            lambda speeds, seconds: setpoints.append(speeds) or drive_speeds(speeds, seconds),
        )
        observations, _ = envs.reset(seed=1)
        for _ in range(15):
            angles, speeds = map(np.copy, world.plant.joints)
            goal_columns = [3, 0, 1] if world.settings.orientation else [3]
            goals = np.hstack([world.goals[..., column] for column in goal_columns])
            positions, velocities = run_graph(session, angles, speeds, goals)
            # Near a half turn, float32 cannot resolve the axis of the rotation error.
            features = world.compute_features(slice(None), world.plant.joints)
            rows = (features.angle < np.pi - 1e-3) | (not world.settings.orientation)
            observations, *_ = envs.step(policy.act(observations))
            expected_positions = angles + setpoints[-1] * world.period
            np.testing.assert_allclose(velocities[rows], setpoints[-1][rows], atol=1e-3)
            np.testing.assert_allclose(positions[rows], expected_positions[rows], atol=1e-4)


def test_targets_respect_the_limits_from_any_state():
    with make_envs() as envs:
        session = create_session(envs, make_random_policy(envs))
        robot = envs.world.robot
    low, high = np.float32([robot.chain.low, robot.chain.high])
    angles, speeds = np.random.default_rng(0).uniform(-4, 4, (2, 1000, 7))
    positions, velocities = run_graph(session, angles, 10 * speeds, speeds[:, :3])
    assert (positions >= low).all()
    assert (positions <= high).all()
    assert (np.abs(velocities) <= np.float32(robot.drives.max_speed)).all()
    assert (velocities[angles > high] <= 0).all()
    assert (velocities[angles < low] >= 0).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"obstacles": 1}, "task.obstacles=0"),
        ({"history": 1}, "task.history=0"),
        ({"controller": "torque"}, "task.controller=torque"),
        ({}, "reads the field `room`"),
    ],
)
def test_undeployable_policy_is_rejected(settings, message):
    with make_envs(**settings) as envs, pytest.raises(InputError, match=message):
        ArmReachSensorGraph(envs, make_random_policy(envs, reads_room=True))


def test_task_without_a_sensor_graph_is_rejected(tmp_path):
    with closing(gymnasium.make_vec("simyard/ArmTrack-v0")) as envs:
        make_random_policy(envs, reads_room=True).save(tmp_path / "policy.safetensors")
    with pytest.raises(InputError, match="does not support arm-track, only arm-reach"):
        export(tmp_path / "policy.safetensors", tmp_path / "a.onnx", task="arm-track", sensors=True)


def test_command_exports_a_default_run(cli, tmp_path):
    small_settings = {"eval_episodes": 1, "video": False}
    train("arm-reach", steps=1, workers=0, out=tmp_path / "run", settings=small_settings)
    cli("export", tmp_path / "run", "--sensors", "--out", tmp_path / "arm.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "arm.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    assert [signal.shape for signal in session.get_inputs()] == [["batch", n] for n in (7, 7, 3)]
    assert json.loads(metadata["joint_names"]) == [f"lbr_iiwa_joint_{k}" for k in range(1, 8)]
    assert json.loads(metadata["control_period_seconds"]) == 0.05
