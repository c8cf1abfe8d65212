"""Names that the released manual and examples show to users keep their spelling."""

import importlib.metadata
import inspect
import operator
from annotationlib import Format

import gymnasium
import pytest

import simyard.services
from simyard.controllers.planners.belief.finite import FinitePOMDP
from simyard.controllers.planners.belief.search import BeliefSearch

FUNCTION_PARAMETERS = {
    "calibrate": "task out episodes seed workers address config settings progress",
    "compare": "task agents episodes seed workers address vary robustness built_in config "
    "settings progress",
    "duel": "task agent episodes seed config settings",
    "evaluate": "task agent episodes seed workers address trajectories config settings progress",
    "export": "run out task",
    "finite_model": "transitions rewards gamma ends starts states actions limit",
    "gamma_for": "horizon weight",
    "load_policy": "run",
    "load_scene_robot": "path stiffness damping xacro_args",
    "make_preset": "algo when steps",
    "play": "task agent out gui episodes seed config settings progress",
    "report": "runs out task episodes workers seed progress",
    "serve": "run host port replicas task ready",
    "solve": "task method agent gamma horizon steps seed out config settings progress",
    "sweep": "task vary seeds early_stop algo steps seconds workers address envs seed out "
    "config settings progress",
    "train": "task algo steps seconds workers learners asynchronous address envs seed out "
    "init config settings progress",
}
CLASS_MEMBERS = {
    "Planner": "act commands read reads reset task_settings",
    "Controller": "begin carry_out command",
    "World": "begin conclude draw fields metrics observe period replay settings_class uniform",
    "Outcome": "info reward terminated truncated",
    "TaskSettings": "model_fields",
    **dict.fromkeys(
        ("ArmReach", "ArmPush", "ArmPick", "ArmStack"),
        "compute_fields compute_reward_terms get_field_sizes is_solved sample_episodes",
    ),
    "SceneTask": "get_caption to_base_axes transfer_setting",
    "SceneRobot": "get_link_index links notes servos",
    "SceneSpec": "compensates_gravity contact_sensors ground_height has_floating_base objects",
    "InputError": "args",
    "RunError": "args",
}
PLANT_MEMBERS = {
    "simyard/ArmReach-v0": "action_space apply_torques clock drive_speeds joints.angles "
    "joints.speeds model.clearance model.dynamics model.inverse_kinematics model.kinematics "
    "model.period model.robot.tuning.cruise",
    "simyard/Goalkeeper-v0": "apply_volts clock positions speeds",
    "simyard/Elevators-v0": "apply clock people sites",
}
GYMNASIUM_NAMES = (
    "ArmReach ArmTrack Backgammon Bandit Broker Channels CleaningRobot Cliff DCMotor DriveTrack "
    "Elevators Goalkeeper Gridworld Inventory JobShop KeeperTrack MachineReplacement PaperToss "
    "Pendulum Switches TicTacToe TransferLine TwoLink"
)


@pytest.mark.parametrize("name", FUNCTION_PARAMETERS)
def test_function_keeps_its_parameters(name):
    signature = inspect.signature(getattr(simyard.services, name), annotation_format=Format.STRING)
    assert set(FUNCTION_PARAMETERS[name].split()) <= set(signature.parameters)


@pytest.mark.parametrize("name", CLASS_MEMBERS)
def test_class_keeps_its_members(name):
    assert set(CLASS_MEMBERS[name].split()) <= set(dir(getattr(simyard.services, name)))


def test_gymnasium_ids_are_registered():
    expected = {f"simyard/{name}-v0" for name in GYMNASIUM_NAMES.split()}
    assert expected <= set(gymnasium.registry)


@pytest.mark.parametrize("env_id", PLANT_MEMBERS)
def test_plant_keeps_its_members(env_id):
    missing = []

    class InspectingController(simyard.services.Controller):
        def __init__(self, plant):
            super().__init__(plant)
            self.command_space = plant.action_space
            for path in PLANT_MEMBERS[env_id].split():
                try:
                    operator.attrgetter(path)(plant)
                except AttributeError:
                    missing.append(path)

        def carry_out(self, commands):
            self.plant.apply(commands)

    gymnasium.make_vec(env_id, 1, controller=InspectingController).close()
    assert missing == []


def test_belief_search_keeps_its_parameters():
    assert list(inspect.signature(FinitePOMDP).parameters) == ["model", "sensing"]
    assert {"expansions", "seconds"} <= set(inspect.signature(BeliefSearch.search).parameters)


def test_dir_lists_the_api():
    assert {"InputError", "World", "finite_model", "load_policy", "train"} <= set(
        dir(simyard.services)
    )
    for name in dir(simyard.services):
        assert getattr(simyard.services, name).__name__ == name


def test_version_is_that_of_the_distribution():
    assert simyard.__version__ == importlib.metadata.version("simyard")
