"""A run's task settings apply on a task of another name."""

from functools import partial

import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec
from tiny_envs import CorridorEnv

from simyard.services import InputError, compare, evaluate, train
from simyard.services.agents.resolution import bind_agent, resolve_agent
from simyard.services.config.loader import load_config

TRAIN_ARGUMENTS = {"algo": "q-learning", "steps": 30, "workers": 0, "progress": False}


def make_corridor(rewards=(1, 1, 1)):
    return CorridorEnv(rewards=rewards)


def get_return(evaluation):
    return evaluation["metrics"]["return"]["mean"]


@pytest.fixture(scope="module")
def corridor_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("corridor")
    train(
        CorridorEnv,
        out=run,
        settings={"task.rewards": [2, 3, 4], "eval_episodes": 1},
        **TRAIN_ARGUMENTS,
    )
    return run


def test_stored_settings_are_the_defaults(corridor_run):
    assert get_return(evaluate(make_corridor, corridor_run, episodes=1)) == 9
    agents = compare(make_corridor, [corridor_run, "random"], episodes=1, workers=0)["agents"]
    assert get_return(agents["random"]) == 9
    overridden = evaluate(make_corridor, corridor_run, settings={"task.rewards": [0, 0, 1]})
    assert get_return(overridden) == 1


def test_unsupported_stored_setting_is_rejected(corridor_run):
    def make_fixed_corridor():
        return CorridorEnv()

    with pytest.raises(InputError, match=r"task\.rewards=\[2, 3, 4\], which make_fixed_corridor"):
        evaluate(make_fixed_corridor, corridor_run)


def test_factory_may_apply_the_setting_itself(corridor_run):
    def make_registered_corridor():
        return gymnasium.make(EnvSpec("Corridor-v0", CorridorEnv), rewards=[2, 3, 4])

    assert get_return(evaluate(make_registered_corridor, corridor_run, episodes=1)) == 9


def test_bound_argument_overrides_the_stored_setting(corridor_run):
    factory = partial(make_corridor, rewards=[0, 0, 5])
    assert get_return(evaluate(factory, corridor_run, episodes=1)) == 5


def test_default_settings_do_not_replace_the_other_tasks(tmp_path):
    train(
        "cliff", out=tmp_path, settings={"algo.gamma": 0.9, "eval_episodes": 1}, **TRAIN_ARGUMENTS
    )
    assert "map" not in resolve_agent("gridworld", tmp_path).get_task_settings({})
    assert resolve_agent("cliff", tmp_path).get_task_settings({})["map"] == "cliff"


def make_arm(robot="iiwa"):
    return gymnasium.make("simyard/ArmReach-v0", robot=robot)


@pytest.mark.long
@pytest.mark.parametrize(
    ("task", "task_settings"),
    [(make_arm, {"robot": "panda"}), (partial(make_arm, "panda"), {})],
)
def test_panda_policy_is_scored_on_the_panda(tmp_path, task, task_settings):
    settings = {"task": task_settings, "algo.horizon": 16, "eval_episodes": 1}
    train(task, steps=1, envs=2, workers=0, out=tmp_path, settings=settings, progress=False)
    assert (
        bind_agent("arm-reach", tmp_path, load_config(None, None)).task_instance.model.robot.name
        == "panda"
    )
