"""Subclasses of the arm tasks, and the two examples of docs/your-task.md."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from simyard.services import ArmPick, ArmPush, ArmReach, ArmStack, evaluate, make_preset
from simyard.services.tasks.registry import TASKS, derive_task_spec
from simyard.services.tasks.resolution import resolve_task

EXAMPLES = Path(__file__).parents[1] / "examples"
ARM_TASKS = {"arm-reach": ArmReach, "arm-push": ArmPush, "arm-pick": ArmPick, "arm-stack": ArmStack}
COMMAND = 0.3, 0.4, -0.5


def load_example_class(file_name, class_name):
    return runpy.run_path(str(EXAMPLES / file_name))[class_name]


def make_envs(world_class, count, render_mode=None, **settings):
    instance = resolve_task(world_class)[1](settings)
    envs = instance.source.make_envs(count, render_mode=render_mode, autoreset=False)
    envs.reset(seed=0)
    return envs


def step_with_zeros(envs):
    return envs.step(np.zeros(envs.action_space.shape))


@pytest.fixture(scope="module")
def quadruped_class():
    return load_example_class("quadruped.py", "Quadruped")


@pytest.mark.parametrize(("file_name", "limit"), [("moving_goal.py", 30), ("quadruped.py", 150)])
def test_example_is_short(file_name, limit):
    assert len((EXAMPLES / file_name).read_text().splitlines()) <= limit


@pytest.mark.parametrize("base", ARM_TASKS.values())
def test_same_hooks_change_every_arm_task(base):
    class Custom(base):
        def __init__(self, count, model):
            super().__init__(count, model)
            self.bonuses = np.array([1.0, 2.0])

        def get_field_sizes(self):
            return super().get_field_sizes() | {"bonus": 1}

        def compute_fields(self, rows, features):
            return super().compute_fields(rows, features) | {"bonus": self.bonuses[rows]}

        def compute_reward_terms(self, features):
            return super().compute_reward_terms(features) | {"bonus": self.bonuses}

    base_observations, base_rewards, *_ = step_with_zeros(make_envs(base, 2))
    observations, rewards, *_ = step_with_zeros(make_envs(Custom, 2))
    assert rewards - base_rewards == pytest.approx([1, 2])
    assert np.array_equal(observations, np.column_stack([base_observations, [1, 2]]))


@pytest.mark.parametrize("base", [ArmReach, ArmPush, ArmPick])
def test_subclass_sets_goals_and_success(base):
    class Custom(base):
        def sample_episodes(self, indices, options):
            episodes = super().sample_episodes(indices, options)
            return episodes._replace(goals=episodes.goals[::-1])

        def is_solved(self, features):
            return np.array([True, False])

    envs = make_envs(Custom, 2)
    assert np.array_equal(envs.world.goals, make_envs(base, 2).world.goals[::-1])
    for _ in range(envs.world.episode_steps):
        info = step_with_zeros(envs)[-1]
    assert info["success"].tolist() == [True, False]


@pytest.mark.parametrize("name", ARM_TASKS)
def test_subclass_inherits_spec_and_appends_presets(name):
    class Custom(ARM_TASKS[name]):
        presets = (make_preset("ppo", {}, 123, gamma=0.5),)

    spec = derive_task_spec(Custom)
    assert spec.presets == (*TASKS[name].presets, *Custom.presets)
    assert spec.agents == TASKS[name].agents
    assert spec.transfer_setting == "engine"


def test_moving_goal_circles_at_its_stated_speed():
    envs = make_envs(load_example_class("moving_goal.py", "MovingGoal"), 1)
    goals = [envs.world.goals[0, :, 3].copy()]
    for _ in range(envs.world.episode_steps):
        goals.append(envs.world.fields.read_field(step_with_zeros(envs)[0], "goal")[0])
    speeds = np.linalg.norm(np.diff(goals, axis=0), axis=1) / 0.05
    assert speeds == pytest.approx(0.08, abs=1e-4)
    assert goals[-1] == pytest.approx(goals[0], abs=1e-6)


def test_energy_penalty_is_quadratic_in_speed():
    world = make_envs(load_example_class("moving_goal.py", "MovingGoal"), 3).world
    world.plant.joints.angles[:] = 0
    world.plant.joints.speeds[:, -1] = 0, 1, 2
    features = world.compute_features(slice(None), world.plant.joints)
    # The iiwa's last link has 0.001 kg m^2 about its joint's axis.
    expected = -0.05 * 0.001 * np.array([0, 1, 4]) / 2
    assert world.compute_reward_terms(features)["energy"] == pytest.approx(expected, rel=1e-3)


def test_ik_follows_a_moving_goal():
    class DriftingGoal(load_example_class("moving_goal.py", "MovingGoal")):
        def sample_episodes(self, indices, options):
            episodes = super().sample_episodes(indices, options)
            episodes.goals[:, 2, 3] += 0.09
            return episodes

        def conclude(self):  # It ends far from where the planner first saw it.
            self.goals[:, 2, 3] -= 0.03 * self.period
            return super().conclude()

    result = evaluate(DriftingGoal, "ik", episodes=8, workers=0, progress=False)
    assert result["metrics"]["success"]["mean"] == 1


@pytest.mark.parametrize("engine", ["mujoco", "pybullet"])
def test_marching_quadruped_stays_up_and_fails(quadruped_class, engine):
    envs = make_envs(quadruped_class, 2, engine=engine)
    first_commands = envs.world.commands.copy()
    for _ in range(200):
        observations, _, terminated, truncated, info = step_with_zeros(envs)
        assert not terminated.any()
    assert observations.shape == envs.observation_space.shape
    assert truncated.all()
    assert not info["success"].any()
    assert (envs.world.commands != first_commands).all()


def test_quadruped_reward_uses_the_base_axes(quadruped_class):
    world = make_envs(quadruped_class, 2).world
    state = world.scene.state
    world.commands[:] = COMMAND
    world.step_counts[:] = 200
    world.error_sums[1] = 199 * 0.5
    state.base_poses[:, 3:] = 0.5**0.5, 0, 0, 0.5**0.5  # Facing +y, with -x on its left
    state.base_velocities[0] = -0.4, 0.3, 0, 0, 0, -0.5
    reward, _, _, info = world.conclude()
    assert reward == pytest.approx([1.5, np.exp(-0.5 / 0.4) + 0.5 * np.exp(-1)])
    assert info["velocity_error"] == pytest.approx([0, 0.5])
    assert info["success"].tolist() == [True, False]


@pytest.mark.parametrize("engine", ["mujoco", "pybullet"])
def test_quadruped_falls_when_its_trunk_touches(quadruped_class, engine):
    envs = make_envs(quadruped_class, 2, engine=engine)
    scene = envs.world.scene
    scene.state.base_poses[1, 2] = 0.0571  # The trunk's box is 0.114 m high.
    scene.state.joint_positions[1] = np.tile([0, np.pi, -1.5], 4)  # The legs point up.
    scene.reset(np.arange(2))
    _, reward, terminated, _, _ = step_with_zeros(envs)
    assert terminated.tolist() == [False, True]
    assert reward[1] == -5


def test_video_follows_the_quadruped(quadruped_class):
    envs = make_envs(quadruped_class, 1, render_mode="rgb_array")
    masks = []
    for position in (0, 0), (30, -20):
        envs.world.scene.state.base_poses[0, :2] = position
        frame = envs.render()[0].astype(int)
        masks.append(frame[..., 0] > frame[..., 2] + 50)  # The robot is orange.
    assert masks[0].mean() > 0.02
    assert (masks[0] != masks[1]).mean() < 1e-3
