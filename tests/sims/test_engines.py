"""MuJoCo and PyBullet against each other, and what both must guarantee."""

from contextlib import closing
from copy import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from urdf_builders import ARM_URDFS

from simyard.controllers.controller import Controller
from simyard.services.config.plugins import load_class
from simyard.services.tasks.resolution import resolve_task
from simyard.sims.arm.library import load_robot
from simyard.sims.arm.model import ReachModel
from simyard.sims.arm.plant import ArmPlant
from simyard.sims.arm.registration import TASKS
from simyard.sims.arm.settings import ReachSettings
from simyard.sims.arm.simulation.backend import Arms, make_backend
from simyard.sims.arm.simulation.dynamics import compute_dynamics
from simyard.sims.common.errors import RunError
from simyard.sims.physics.divergence import DivergenceError
from simyard.sims.vector.env_batch import EnvBatch

ENGINES = "mujoco", "pybullet"
RANDOMIZATION = {"mass_spread": 0.3, "friction": 0.05}
each_engine = pytest.mark.parametrize("engine", ENGINES)


@cache
def make_model(**settings):
    return ReachModel(ReachSettings(**settings))


def make_plant(engine, seeds, **settings):
    """Each arm's start, masses and friction depend only on its seed."""
    model = copy(make_model(**settings))
    model.settings = model.settings.model_copy(update={"engine": engine})
    generators = [np.random.default_rng(seed) for seed in seeds]

    def sample_uniform(_, low, high, count):
        return np.array([generator.uniform(low, high, count) for generator in generators])

    plant = ArmPlant(len(seeds), model)
    starts = sample_uniform(None, *model.get_bounds_around_home(0.3), len(model.joint_scales))
    plant.reset_state(np.arange(len(seeds)), starts, sample_uniform)
    return plant


def simulate_commands(engine, controller_name, **settings):
    """Return the displacements [steps, arms, joints] under a fixed sequence of commands."""
    with closing(make_plant(engine, range(3), **settings)) as plant:
        controller = load_class(TASKS["arm-reach"].controllers[controller_name], Controller)(plant)
        controller.begin(np.arange(3))
        start = plant.joints.angles.copy()
        shape = 2, 3, *controller.command_space.shape
        angles = []
        for commands in np.random.default_rng(0).uniform(-0.5, 0.5, shape).repeat(4, axis=0):
            controller.carry_out(commands)
            angles.append(plant.joints.angles)
        return np.array(angles) - start


@pytest.fixture(scope="module", params=["iiwa", "panda", "xarm6", "two-link", "mimic", "scara"])
def robot(request, tmp_path_factory):
    if request.param not in ARM_URDFS:
        return request.param
    path = tmp_path_factory.mktemp("robot") / "arm.urdf"
    path.write_text(ARM_URDFS[request.param])
    return str(path)


@pytest.mark.parametrize("controller", TASKS["arm-reach"].controllers)
def test_engines_agree(robot, controller):
    actual, expected = (
        simulate_commands(engine, controller, robot=robot, **RANDOMIZATION) for engine in ENGINES
    )
    relative_error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert 0 < relative_error < 0.05


@each_engine
@pytest.mark.parametrize("method", ["step_torques", "step_motors"])
def test_armature_and_mass_scales_slow_the_arm(method, engine):
    """The motors are saturated, so both methods apply the maximum efforts."""
    robot = load_robot("two-link", None, {})
    armature = np.array([0.2, 0.3])
    robot = replace(robot, drives=robot.drives._replace(armature=armature, damping=np.zeros(2)))
    arms = Arms(np.array([[0.3, 1.0]]), np.zeros((1, 2)), mass_scales=np.array([[1.5, 0.6]]))
    efforts = robot.drives.max_effort
    with closing(make_backend(engine, robot, 1)) as backend:
        _, speeds = getattr(backend, method)(arms, efforts[None], 0.02)
    mass_matrix = compute_dynamics(robot.chain, robot.bodies, *arms[:3])[0][0] + np.diag(armature)
    np.testing.assert_allclose(speeds[0], 0.02 * np.linalg.solve(mass_matrix, efforts), rtol=1e-3)


@each_engine
@pytest.mark.parametrize("method", ["step_torques", "step_motors"])
def test_saturated_inputs_respect_limits_without_clipping(method, engine):
    """The plant clips what a backend returns, which would hide an overshoot."""
    robot = load_robot("panda", None, {})
    low, high = robot.chain.low, robot.chain.high
    max_speed = robot.drives.max_speed
    rng = np.random.default_rng(0)
    arms = Arms(rng.uniform(low, high, (6, 7)), np.zeros((6, 7)))
    limit_count = 0
    with closing(make_backend(engine, robot, 6)) as backend:
        for signs in rng.choice([-1, 1], (4, 6, 7)).repeat(5, axis=0):
            inputs = signs * robot.drives.max_effort
            if method == "step_motors":
                inputs = (signs * max_speed).clip(
                    *(np.array([low, high])[:, None] - arms[0]) / 0.05
                )
            arms = Arms(*getattr(backend, method)(arms, inputs, 0.05))
            distances = np.minimum(arms.angles - low, high - arms.angles)
            assert distances.min() > -1e-6
            assert (np.abs(arms.speeds) - max_speed).max() < 1e-5
            limit_count += np.count_nonzero(distances < 1e-3)
    assert limit_count > 10


@each_engine
@pytest.mark.parametrize("method", ["apply_torques", "drive_speeds"])
def test_result_is_independent_of_other_arms(method, engine):
    """Arm 2 is stepped alone, and as part of a batch whose other rows change."""
    inputs = np.random.default_rng(0).uniform(-3, 3, (4, 4, 7))
    row_selections = slice(None), np.array([3, 2]), np.array([True, False, True, True]), slice(2, 3)
    with (
        closing(make_plant(engine, range(4), robot="panda", **RANDOMIZATION)) as batch,
        closing(make_plant(engine, [2], robot="panda", **RANDOMIZATION)) as single,
    ):
        for step_inputs, rows in zip(inputs, row_selections, strict=True):
            getattr(batch, method)(step_inputs, 0.05, rows)
            getattr(single, method)(step_inputs[2:3], 0.05)
    np.testing.assert_array_equal(np.hstack(batch.joints)[2], np.hstack(single.joints)[0])
    np.testing.assert_allclose(batch.clock, [0.1, 0.05, 0.2, 0.15])


def test_divergence_names_the_arm_among_selected_rows():
    plant = make_plant("mujoco", range(4))
    plant.joints.speeds[3] = 1e12
    with pytest.raises(DivergenceError, match="Simulation 3 diverged"):
        plant.apply_torques(np.zeros((4, 7)), 0.05, np.array([1, 3]))


def test_divergence_names_the_environment_in_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = resolve_task("arm-reach")[1]({"robot": "two-link"}).source
    with closing(EnvBatch(source, 3, first_index=40)) as envs:
        envs.reset([0, 1, 2])
        envs.first_env.world.plant.joints.speeds[2] = 1e12
        with pytest.raises(RunError, match="environment 42 diverged at its step 1"):
            envs.step(np.zeros((3, 2), np.float32))
    assert not list(tmp_path.iterdir())
