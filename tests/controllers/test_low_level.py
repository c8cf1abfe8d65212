"""The low-level controllers, and the planners that command them."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest

from simyard.controllers.controller import PassthroughController
from simyard.controllers.planners.arm.path_planning import (
    ConfigurationSpace,
    plan_rrt_connect,
    shortcut_path,
    smooth_path,
)
from simyard.services import Controller, RunError, evaluate
from simyard.services.agents.resolution import bind_agent
from simyard.sims.arm import plant as arm_plant

JOINT_CONTROLLERS = ["servo", "pid", "computed-torque"]


def make_reach_envs(num_envs=8, **settings):
    envs = gymnasium.make_vec("simyard/ArmReach-v0", num_envs, **settings)
    envs.reset(seed=0)
    return closing(envs)


def get_tool_positions(world, angles=None):
    return world.model.kinematics(world.plant.joints.angles if angles is None else angles)[0][
        ..., 3
    ]


def measure_tracking_error(controller, robot="iiwa", **settings):
    """Return the tool's maximum distance in m from a sinusoidal joint-space reference."""
    with make_reach_envs(1, controller=controller, robot=robot, start_spread=0, **settings) as envs:
        world = envs.world
        errors = []
        start = world.plant.joints.angles.copy()
        cruise = world.robot.tuning.cruise
        frequencies = np.linspace(1.5, 2.5, len(cruise))
        amplitudes = 0.15 * np.resize([-1, 1], len(cruise))
        for time in world.period * np.arange(1, 59):
            envs.step((amplitudes * frequencies * np.sin(frequencies * time) / cruise)[None])
            errors.append(
                np.linalg.norm(
                    get_tool_positions(world)
                    - get_tool_positions(
                        world, start + amplitudes * (1 - np.cos(frequencies * time))
                    )
                )
            )
        return max(errors)


@pytest.mark.parametrize("robot", ["iiwa", "panda", "xarm6", "two-link"])
def test_computed_torque_tracking_error(robot):
    assert measure_tracking_error("computed-torque", robot) < 1e-3


def test_mass_error_degrades_computed_torque():
    nominal_error = measure_tracking_error("computed-torque")
    assert measure_tracking_error("computed-torque", mass_spread=0.5) > 2 * nominal_error


def test_pid_tracking_error():
    assert measure_tracking_error("pid") < 2e-3


@pytest.mark.parametrize("controller", JOINT_CONTROLLERS)
def test_position_hold_and_velocity_tracking(controller):
    with make_reach_envs(controller=controller) as envs:
        world = envs.world
        start = get_tool_positions(world)
        for _ in range(30):
            envs.step(np.zeros((8, 7)))
        assert np.abs(get_tool_positions(world) - start).max() < 2e-3
        for _ in range(6):
            envs.step(np.tile([0.5, 0, 0, 0, 0, 0, -0.25], (8, 1)))
        expected = np.radians([0.5 * 85, 0, 0, 0, 0, 0, -0.25 * 135])
        np.testing.assert_allclose(world.plant.joints.speeds, np.tile(expected, (8, 1)), atol=0.05)


def test_operational_space_tracks_tool_velocity():
    with make_reach_envs(controller="operational-space", start_spread=0.1) as envs:
        start = get_tool_positions(envs.world)
        command = np.array([0.1, -0.2, 0.05])
        for _ in range(15):
            envs.step(np.tile(command, (8, 1)))
        expected = start + 0.75 * command * envs.world.robot.reach
        np.testing.assert_allclose(get_tool_positions(envs.world), expected, atol=0.003)


def apply_saturated_commands(envs):
    """Step with out-of-range commands whose signs rarely flip, and yield each joint state."""
    rng = np.random.default_rng(0)
    shape = envs.action_space.shape
    commands = rng.choice([-9.0, 9.0], shape)
    for _ in range(150):
        commands *= rng.choice([1, -1], shape, p=[0.97, 0.03])
        envs.step(commands)
        yield envs.world.plant.joints


@pytest.mark.parametrize("controller", [*JOINT_CONTROLLERS, "operational-space", "torque"])
def test_joint_limits_hold_before_clipping(controller, monkeypatch):
    """The plant clips its final state, so this checks the integrator's output instead."""
    unclipped_states = []
    clip_to_limits = arm_plant._clip_to_limits

    def record_state(angles, speeds, *limits):
        unclipped_states.append((angles.copy(), speeds.copy()))
        clip_to_limits(angles, speeds, *limits)

    monkeypatch.setattr(arm_plant, "_clip_to_limits", record_state)
    with make_reach_envs(controller=controller) as envs:
        robot = envs.world.robot
        list(apply_saturated_commands(envs))
    angles, speeds = np.abs(np.concatenate(unclipped_states, axis=1))
    assert (angles - robot.chain.high).max() == pytest.approx(0, abs=1e-3)
    assert (speeds / robot.drives.max_speed).max() == pytest.approx(1, abs=0.01)


def test_plant_clips_state_under_raw_torques():
    with make_reach_envs(controller="torque") as envs:
        robot = envs.world.robot
        angles, speeds = np.abs(np.concatenate(list(apply_saturated_commands(envs)), axis=1))
    assert (angles - robot.chain.high).max() == 0
    assert (speeds / robot.drives.max_speed).max() == 1


@pytest.mark.parametrize("controller", [*JOINT_CONTROLLERS, "operational-space"])
def test_ik_reaches_oriented_goals(controller):
    settings = {"task.orientation": True, "task.robot": "panda", "task.start_spread": 0.3}
    result = evaluate("arm-reach", f"ik@{controller}", episodes=20, settings=settings)
    assert result["metrics"]["success"]["mean"] >= 0.8


def test_rrt_avoids_obstacles():
    settings = {"task.obstacles": 6, "task.robot": "xarm6"}
    rrt, ik = (
        evaluate("arm-reach", name, episodes=60, settings=settings)["metrics"]
        for name in ("rrt", "ik")
    )
    assert rrt["collision"]["mean"] == 0
    assert rrt["success"]["mean"] > 0.95
    assert ik["collision"]["mean"] > 0.1


def test_rrt_trajectory_is_feasible():
    agent = bind_agent("arm-reach", "rrt", {"task": {"obstacles": 3}, "algo": {}}).agent
    with make_reach_envs(12, obstacles=3) as envs:
        world = envs.world
        tuning = world.robot.tuning
        for start, goal, spheres in zip(
            world.plant.joints.angles, world.goals, world.spheres, strict=True
        ):
            trajectory = agent.plan_trajectory(start, goal, spheres, np.random.default_rng(0))
            np.testing.assert_allclose(
                get_tool_positions(world, trajectory[-1:])[0], goal[:, 3], atol=1e-3
            )
            assert (
                agent.compute_clearance(
                    np.linspace(trajectory[:-1], trajectory[1:], 8).reshape(-1, 7), spheres
                )
                > 0
            ).all()
            assert (np.abs(np.diff(trajectory, axis=0)) <= tuning.cruise * world.period).all()
            assert (
                np.abs(np.diff(trajectory, 2, axis=0)) <= tuning.acceleration * world.period**2
            ).all()


@pytest.mark.parametrize(("gap", "shortest"), [(0.1, 2 * np.hypot(0.35, 0.4) + 0.1), (-1, None)])
def test_rrt_connect_through_narrow_passage(gap, shortest):
    def is_free(points):
        return (np.abs(points[:, 0] - 0.5) > 0.05) | (points[:, 1] > 1 - gap)

    space = ConfigurationSpace(np.zeros(2), np.ones(2), is_free, np.full(2, 0.005))
    rng = np.random.default_rng(0)
    path = plan_rrt_connect(space, np.array([0.1, 0.5]), np.array([[0.9, 0.5]]), rng)
    if shortest is None:
        assert path is None
        return
    path = smooth_path(space, shortcut_path(space, path, rng), 200)
    assert is_free(path).all()
    assert np.linalg.norm(np.diff(path, axis=0), axis=1).sum() == pytest.approx(shortest, rel=0.05)


class PositionController(Controller):
    """A command is a target angle for the first joint, and lasts until the joint reaches it."""

    command_space = gymnasium.spaces.Box(-1, 1, (1,))

    def carry_out(self, commands):
        for _ in range(200):
            error = commands[:, 0] - self.plant.joints.angles[:, 0]
            self.plant.drive_speeds(
                np.outer(error / 0.01, np.eye(7)[0]), 0.01, np.abs(error) > 1e-3
            )


def test_variable_duration_commands():
    with make_reach_envs(2, controller=PositionController, start_spread=0) as envs:
        start = envs.world.plant.joints.angles[0, 0]
        max_speed = np.radians(85)
        info = envs.step(start + np.array([[0.2], [0.8]]))[4]
        np.testing.assert_allclose(
            info["duration"] * 0.05, [0.2 / max_speed, 0.8 / max_speed], atol=0.025
        )


def test_keeper_servo_settling_time():
    with closing(gymnasium.make_vec("simyard/Goalkeeper-v0", 1)) as envs:
        envs.reset(seed=0)
        plant = envs.world.plant
        path = []
        plant.reset_state(np.array([0]), 0.0)
        for _ in range(20):
            envs.controller.carry_out(np.array([[0.2 / 0.355]]))
            path.append(plant.positions[0])
        assert max(path) < 0.205
        # At full voltage, the keeper would pass the target at frame 8.
        np.testing.assert_allclose(path[10:], 0.2, atol=0.004)


def make_voltage_controller(get_volts=lambda commands: commands[:, 0], frames=3):
    class VoltageController(PassthroughController):
        def carry_out(self, commands):
            self.plant.apply_volts(get_volts(commands), frames / 30)

    return VoltageController


def test_camera_rate_is_independent_of_controller():
    observations = []
    for frames in (1, 3):
        with closing(
            gymnasium.make_vec(
                "simyard/Goalkeeper-v0", 8, controller=make_voltage_controller(frames=frames)
            )
        ) as envs:
            envs.reset(seed=0)
            observations.append([envs.step(np.ones((8, 1)))[0] for _ in range(9 // frames)][-1])
    np.testing.assert_allclose(*observations, atol=1e-5)


def test_latency_is_independent_of_command_duration():
    with make_reach_envs(100, controller=PositionController, start_spread=0, latency=0.1) as envs:
        for angle in 0.03 * np.arange(1, 15):
            observation = envs.step(np.full((100, 1), angle))[0]
        ages = (angle - envs.world.fields.read_field(observation, "angles")[:, 0]) / 0.03
        seconds_per_command = envs.world.plant.clock[0] / 14
        assert ages.max() * seconds_per_command == pytest.approx(0.1, abs=0.015)


@pytest.mark.parametrize(
    ("controller", "message"),
    [
        (make_voltage_controller(frames=0.5), "whole number of the camera's frames"),
        (make_voltage_controller(frames=0), "has not moved its plant"),
        (
            make_voltage_controller(lambda commands: commands),
            r"volts must have the shape \(2,\), not \(2, 1\)",
        ),
    ],
)
def test_controller_errors_are_reported(controller, message):
    with pytest.raises(RunError, match=message):
        evaluate("goalkeeper", "random", episodes=2, settings={"task.controller": controller})
