"""The `switches` task: rewards, the belief filter, floor plans and the physics plant."""

import itertools
import re
from typing import Any

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simyard.services import InputError
from simyard.sims.household.floor_plan import CELL_SIZE, Command, grid_to_world
from simyard.sims.household.maps import BUILT_IN_MAPS
from simyard.sims.household.model import SwitchesModel
from simyard.sims.household.settings import SwitchesSettings
from simyard.sims.household.simulation import geometry
from simyard.sims.household.simulation.plant import SwitchesPhysicsPlant
from simyard.sims.household.state import CommandStatus

NORTH, SOUTH, EAST, WEST, FLIP, DONE = Command
TWO_ROOM_MAP = ["*..#.*", "S..D..", ".F.#.*"]
DETERMINISTIC_SETTINGS = {"slip": 0, "stall": 0, "flip_failure": 0}


def make_model(**settings) -> SwitchesModel:
    return SwitchesModel(SwitchesSettings.parse(settings))


def make_env(**settings):
    return gymnasium.make("simyard/Switches-v0", **settings)


def test_rewards_and_metrics():
    with make_env(plan=["*S*"], left_on=1, **DETERMINISTIC_SETTINGS) as env:
        env.reset(seed=0)
        steps = [env.step(command) for command in (NORTH, FLIP, WEST, FLIP, FLIP, FLIP, DONE)]
    observations, rewards, _, _, infos = zip(*steps, strict=True)
    assert rewards == pytest.approx([-0.1, -0.1, -0.1, 9.9, -10.1, 9.9, -10.1])
    statuses = [observation["report"][0] for observation in observations[:3]]
    assert statuses == [CommandStatus.FAILURE, CommandStatus.FAILURE, CommandStatus.SUCCESS]
    assert not infos[-1]["success"]
    assert infos[-1]["wrong_flips"] == 1
    assert infos[-1]["distance"] == CELL_SIZE
    assert infos[-1]["time"] == 3 * 0.5 + 2 + 3 * 3
    assert infos[-1]["time"] == sum(info["duration"] for info in infos)


def test_step_limit_applies_final_penalty():
    with make_env(plan=["*S*"], left_on=1, episode_steps=1) as env:
        env.reset(seed=0)
        _, reward, terminated, truncated, _ = env.step(NORTH)
    assert reward == pytest.approx(-20.1)
    assert terminated
    assert not truncated


def test_slip_and_stall_frequencies():
    envs = gymnasium.make_vec(
        "simyard/Switches-v0", 20_000, plan=["*..", ".S.", ".F."], slip=0.2, stall=0.1
    )
    envs.reset(seed=0)
    positions = envs.step(np.full(20_000, EAST))[0]["place"]
    frequencies = [
        (positions == position).all(axis=1).mean() for position in ((1, 2), (0, 1), (1, 1))
    ]
    assert frequencies == pytest.approx([0.7, 0.1, 0.2], abs=0.01)
    assert envs.world.plant.states["collision_count"].mean() == pytest.approx(0.1, abs=0.01)


def test_sensor_accuracy_and_occlusion():
    switches_model = make_model(plan=["S.F..*#.", ".#.#.##.", "........"], sensor_range=3)
    cells = switches_model.get_cell_indices(np.array([(0, 5), (0, 4), (0, 0), (0, 7), (2, 5)]))
    expected = [1, (1 + 2**-0.04) / 2, 0.75, 0.5, 0.5]
    assert switches_model.grid.sensor_accuracy[cells, 0] == pytest.approx(expected)


@given(st.integers(0, 10**6))
def test_belief_matches_joint_bayes_filter(seed):
    settings = {"plan": TWO_ROOM_MAP, "left_on": 0.3, "sensor_range": 1.0, "flip_failure": 0.4}
    switches_model = make_model(**settings)
    switch_states = np.array(list(itertools.product((0, 1), repeat=3)))
    joint = np.where(switch_states, 0.3, 0.7).prod(axis=1)
    with make_env(**settings) as env:
        observation, _ = env.reset(seed=seed)
        for command in np.random.default_rng(seed).integers(DONE, size=30):
            cell = switches_model.get_cell_indices(observation["place"][None])[0]
            accuracy = switches_model.grid.sensor_accuracy[cell]
            readings = observation["readings"]
            assert ((readings != 0) == (accuracy > 0.5)).all()
            joint = joint * np.where(switch_states == (readings > 0), accuracy, 1 - accuracy).prod(
                axis=1
            )
            joint /= joint.sum()
            np.testing.assert_allclose(observation["belief"], joint @ switch_states, atol=1e-6)
            observation = env.step(command)[0]
            if command == FLIP and (switch := switches_model.grid.switch_indices[cell]) >= 0:
                joint = 0.4 * joint + 0.6 * joint[np.arange(8) ^ 4 >> switch]


def test_reading_accuracy_matches_sensor_model():
    envs = gymnasium.make_vec("simyard/Switches-v0", 20_000, plan=["S....*"], sensor_range=3)
    observation = envs.reset(seed=0)[0]
    assert ((observation["readings"] > 0) == observation["switches"]).mean() == pytest.approx(
        0.75, abs=0.01
    )


@given(st.integers(0, 10**6), st.integers(9, 30), st.integers(9, 30), st.integers(1, 12))
def test_random_floor_plan_is_connected(seed, rows, columns, switches):
    floor_plan = make_model(
        plan="random", plan_seed=seed, plan_size=(rows, columns), switches=switches
    ).floor_plan
    assert floor_plan.text_map.cells.shape == (rows, columns)
    assert len(floor_plan.switch_cells) == switches
    assert (
        len(floor_plan.cell_coordinates) == np.isin(floor_plan.text_map.cells, list(".D*S")).sum()
    )


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "   \n\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.lower().encode("utf-16"),
        lambda text: ("My little flat\n" + text).encode(),
    ],
)
def test_floor_plan_file_encodings(encode, tmp_path):
    (tmp_path / "home.txt").write_bytes(encode(BUILT_IN_MAPS["flat"]))
    symbols = make_model(plan=str(tmp_path / "home.txt")).floor_plan.symbols
    np.testing.assert_equal(symbols, make_model().floor_plan.symbols)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("\n  S.*\n  .?.", "line 3, column 4: unknown symbol '?'"),
        ("..*\n...", "there is no start in lines 1 to 2"),
        ("S..\n...", "there is no switch"),
        ("S.*\n.S.", "line 2, column 2: duplicate start cell"),
        ("\n\n S . # *\n . . F .", "line 3, column 8: this switch cannot be reached"),
        ("S..\n.*.\n...", "line 2, column 2: this switch has no adjacent wall"),
        (["S" + "*" * 13], "line 1, column 14: this switch exceeds the limit of 12"),
        (["S*" + "." * 99], "line 1, column 101: it is over the limit of 100"),
        ("S*\n" + "..\n" * 100, "line 101, column 1: it is over the limit of 100"),
        ("#####\n#S*.#\n#   #", "Write . for a free cell"),
    ],
)
def test_invalid_floor_plan_error_reports_location(plan, message):
    with pytest.raises(InputError, match=re.escape(message)):
        make_model(plan=plan)


def test_configuration_warnings():
    assert make_model().get_notes() == []
    assert make_model(plan="house").get_notes() == []
    assert "line 2, column 2" in make_model(plan=["S..", "#*#", "..."]).get_notes()[0]
    assert "task.switches" in make_model(switches=4).get_notes()[0]
    assert "minutes" in make_model(plan="random", plan_size=(90, 90), switches=12).get_notes()[0]


def make_physics_env(plan, **settings) -> tuple[Any, SwitchesPhysicsPlant]:
    envs = gymnasium.make_vec(
        "simyard/Switches-v0", 1, plan=plan, controller="physical", **settings
    )
    plant: SwitchesPhysicsPlant = envs.world.plant
    plant.enable_recording()
    envs.reset(seed=1)
    return envs, plant


def test_base_motion_matches_wheel_odometry():
    envs, plant = make_physics_env(["S...*"], noise=0)
    envs.step(np.array([EAST]))
    initial_wheel_angle = np.mean(plant._robot_states[0][4][:2])
    initial_pose = plant.true_poses[0].copy()
    plant.pop_trajectory(0)
    seconds = sum(envs.step(np.array([EAST]))[4]["duration"][0] for _ in range(3))
    odometry_distance = geometry.WHEEL_RADIUS * (
        np.mean(plant._robot_states[0][4][:2]) - initial_wheel_angle
    )
    assert plant.true_poses[0, 0] - initial_pose[0] == pytest.approx(odometry_distance, rel=0.05)
    np.testing.assert_allclose(plant.true_poses[0, :2], grid_to_world(np.array([1, 5])), atol=0.05)
    trajectory = np.array(plant.pop_trajectory(0))
    assert len(trajectory) * 0.05 == pytest.approx(seconds)
    assert (
        np.hypot(*np.diff(trajectory[:, 1:3], axis=0).T).max()
        < 1.1 * geometry.MAX_LINEAR_SPEED * 0.05
    )


@pytest.mark.parametrize("plan", [["S*."], ["..", "S*"], ["..", "S*", ".."], ["..", "*S", ".."]])
def test_flip_toggles_switch_on_every_wall(plan):
    envs, _ = make_physics_env(plan, noise=0, left_on=1)
    envs.step(np.array([WEST if "*S" in plan else EAST]))
    rewards = [envs.step(np.array([FLIP]))[1][0] for _ in range(3)]
    assert rewards == pytest.approx([9.9, -10.1, 9.9])


def test_missed_press_leaves_switch_and_base_unchanged(monkeypatch):
    monkeypatch.setattr("simyard.controllers.low_level.household._PRESS_HEIGHT_OFFSET", 0.1)
    envs, plant = make_physics_env(["S*."], noise=0, left_on=1)
    envs.step(np.array([EAST]))
    initial_position = plant.true_poses[0, :2].copy()
    observation, reward, *_ = envs.step(np.array([FLIP]))
    assert observation["report"][0, 0] == CommandStatus.FAILURE
    assert observation["belief"][0, 0] == 1
    assert reward[0] == -0.1
    assert plant.true_poses[0, :2] == pytest.approx(initial_position, abs=0.02)


def test_wall_contact_counts_as_one_collision():
    _, plant = make_physics_env(["#*#", ".S.", "###"], noise=0)
    for _ in range(120):
        yaw_rate = np.clip(-5 * plant.poses[0, 2], -3, 3)
        plant.step_motors(np.array([0]), np.array([[0.3 * (abs(yaw_rate) < 0.1), yaw_rate]]))
    assert plant.true_poses[0, 0] == pytest.approx(3.5 * CELL_SIZE - 0.17, abs=0.01)
    assert plant.states["collision_count"][0] == 1


def test_stalled_drive_times_out(monkeypatch):
    envs, _ = make_physics_env(["S.*"])
    monkeypatch.setattr(envs.controller, "steer", lambda indices, goals: 0 * goals)
    observation, *_, info = envs.step(np.array([EAST]))
    assert observation["report"][0, 0] == CommandStatus.TIMEOUT
    assert observation["place"][0].tolist() == [0, 0]
    assert info["duration"][0] == pytest.approx(6)


def test_physics_is_independent_of_batch_and_previous_episodes():
    settings = {"plan": TWO_ROOM_MAP, "controller": "physical", "left_on": 1}
    commands = [NORTH, FLIP, EAST, SOUTH, EAST, EAST]
    batch, single = (
        gymnasium.make_vec("simyard/Switches-v0", num_envs, **settings) for num_envs in (2, 1)
    )
    for _ in range(2):
        batch.reset(seed=[3, 5])
        single.reset(seed=[5])
        for other_command, command in zip(commands[::-1], commands, strict=True):
            batch.step(np.array([other_command, command]))
            single.step(np.array([command]))
        np.testing.assert_equal(batch.world.plant.true_poses[1], single.world.plant.true_poses[0])
