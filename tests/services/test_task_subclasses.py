"""A subclass of a built-in world inherits that task's registration."""

import subprocess
import sys

import pytest

from simyard.controllers.low_level.keeper import KeeperServo
from simyard.controllers.planners.keeper import StillKeeper
from simyard.services import InputError
from simyard.services.agents.resolution import bind_agent
from simyard.services.config.loader import load_config
from simyard.services.tasks.registry import derive_task_spec
from simyard.services.tasks.resolution import resolve_task
from simyard.sims.classic.gridworld import Cliff
from simyard.sims.goalkeeper.task import Goalkeeper
from simyard.sims.world import World


class CustomKeeper(Goalkeeper):
    pass


def test_subclass_inherits_controllers():
    instance = resolve_task(CustomKeeper)[1]({})
    envs = instance.source.make_envs(1)
    envs.close()
    assert type(envs.world) is CustomKeeper
    assert type(envs.controller) is KeeperServo


def test_subclass_inherits_agents():
    assert type(bind_agent(CustomKeeper, "still", load_config(None, None)).agent) is StillKeeper


def test_subclass_does_not_get_another_tasks_agents():
    with pytest.raises(InputError, match="Valid choices: intercept, follow, still, random"):
        bind_agent(CustomKeeper, "patrol", load_config(None, None))


def test_subclass_inherits_presets():
    layers = resolve_task(CustomKeeper)[1]({}).get_presets("sac")
    assert layers[-1]["steps"] == 800_000


def test_nearest_base_class_supplies_the_spec():
    spec = derive_task_spec(type("CustomCliff", (Cliff,), {}))
    assert spec.summary.startswith("Walk along a cliff")


def test_unrelated_world_inherits_nothing():
    spec = derive_task_spec(type("Custom", (World,), {}))
    assert list(spec.controllers) == ["direct"]
    assert spec.agents == {}
    assert spec.presets == ()


def test_registry_imports_no_simulator():
    code = (
        "import sys, simyard.services.tasks.registry;"
        "print({'numba', 'pybullet', 'jax', 'simyard.sims.world'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
