"""Training from pixels: the default command, its teachers, and what its policy may read."""

import numpy as np
import pytest

from simyard.controllers.policies.registry import make_policy
from simyard.services import load_policy, train
from simyard.services.config.loader import load_config
from simyard.services.training.resolution import resolve_run
from simyard.sims.common.errors import InputError

SETTINGS = {"task.sensing": "pixels", "video": False}
ARM_INPUTS = {"camera", "wrist_camera", "angles", "gap", "tool", "tool_yaw"}


def resolve_pixel_run(task, settings=None):
    overrides = load_config(None, SETTINGS | (settings or {}), workers=0)
    return resolve_run(task, overrides, None, None)


def make_random_policy(policy_spec):
    size = policy_spec.observations.actor_size
    normalizer = {"mean": np.zeros(size, np.float32), "scale": np.ones(size, np.float32)}
    actor = policy_spec.architecture.init_actor(0.1, np.random.default_rng(0))
    return make_policy(policy_spec, actor | normalizer)


@pytest.mark.parametrize(
    ("task", "teacher", "inputs"),
    [
        ("goalkeeper", "intercept", {"camera", "frame_ages", "keeper", "keeper_speed"}),
        ("arm-pick", "scripted", ARM_INPUTS | {"goal_offset"}),
        ("arm-stack", "scripted", ARM_INPUTS),
    ],
)
def test_default_policy_reads_images_and_not_state(task, teacher, inputs):
    run = resolve_pixel_run(task)
    assert run.record["config"]["algo"]["name"] == "ppo"
    assert run.record["config"]["algo"]["teacher"] == teacher
    policy = make_random_policy(run.training_spec.rollout_spec.policy_spec)
    assert set(policy.reads) == inputs
    envs = run.source.make_envs(2)
    envs.reset(seed=0)
    for _ in range(5):
        observations = envs.step(np.zeros(envs.action_space.shape))[0]
    envs.close()
    actions = policy.act(observations)
    other_state = observations | {"state": observations["state"][::-1] + 1}
    np.testing.assert_array_equal(policy.act(other_state), actions)
    other_images = observations | {"camera": observations["camera"][::-1]}
    assert (policy.act(other_images) != actions).any()


def test_state_stays_hidden_under_explicit_critic_only():
    run = resolve_pixel_run("goalkeeper", {"algo.critic_only": ["keeper_speed"]})
    policy = make_random_policy(run.training_spec.rollout_spec.policy_spec)
    assert set(policy.reads) == {"camera", "frame_ages", "keeper"}


def test_state_based_policy_teaches_from_state(tmp_path):
    overrides = load_config(None, {"task.sensing": "state", "video": False}, algo="ppo", workers=0)
    state_run = resolve_run("goalkeeper", overrides, None, None)
    teacher = make_random_policy(state_run.training_spec.rollout_spec.policy_spec)
    teacher.save(path := tmp_path / "teacher.safetensors")
    algorithm = resolve_pixel_run("goalkeeper", {"algo.teacher": str(path)}).training_spec.algorithm
    states = np.random.default_rng(0).normal(size=(3, 11)).astype(np.float32)
    np.testing.assert_array_equal(algorithm.teacher.act({"state": states}), teacher.act(states))
    with pytest.raises(InputError, match="does not fit arm-pick"):
        resolve_pixel_run("arm-pick", {"algo.teacher": str(path)})


@pytest.mark.long
def test_pixel_run_is_independent_of_worker_count(tmp_path):
    settings = SETTINGS | {"eval_episodes": 2, "algo.critic_warmup": 0}
    weights = []
    for workers in (0, None):
        out = tmp_path / str(workers)
        train("goalkeeper", settings=settings, steps=1024, envs=8, workers=workers, out=out)
        weights.append(load_policy(out).weights)
    for key, array in weights[0].items():
        np.testing.assert_array_equal(array, weights[1][key])
