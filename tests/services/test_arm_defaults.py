"""The default agents, teachers and critic-only fields of arm-reach, on other observations."""

import pytest

from simyard.services import ArmReach, InputError, compare, evaluate
from simyard.services.config.loader import load_config
from simyard.services.training.resolution import resolve_run, validate_remote_run


class MinimalReach(ArmReach):
    def get_field_sizes(self):
        return super().get_field_sizes() | {"pull": 0, "room": 0}


def resolve_two_link_run(task, settings):
    return resolve_run(task, load_config(None, {"task.robot": "two-link", **settings}), None, None)


@pytest.mark.parametrize("observation", [{"task.features": "raw"}, {"task.sparse": True}])
def test_reactive_is_skipped_without_its_fields(observation):
    settings = {"task.robot": "two-link", "task.episode_seconds": 0.1, **observation}
    agents = compare("arm-reach", episodes=2, workers=0, settings=settings)["agents"]
    assert "ik" in agents
    assert "reactive" not in agents
    with pytest.raises(InputError, match=r"task\.features=kinematic"):
        evaluate("arm-reach", "reactive", workers=0, settings=settings)


def test_default_teacher_is_announced():
    notes = resolve_two_link_run("arm-reach", {"task.noise": 0.01}).notes
    assert "default teacher reactive" in notes[-1]
    assert "--teacher none" in notes[-1]


def test_incompatible_default_teacher_is_rejected():
    with pytest.raises(InputError, match=r"default teacher reactive needs .* --teacher none"):
        resolve_two_link_run(MinimalReach, {"task.noise": 0.01})


def test_no_default_teacher_without_avoidance():
    settings = {"task.noise": 0.01, "task.obstacles": 1, "task.avoidance": False}
    assert resolve_two_link_run("arm-reach", settings).record["config"]["algo"]["teacher"] is None


def test_subclass_may_remove_default_critic_only_field():
    rollout_spec = resolve_two_link_run(MinimalReach, {}).training_spec.rollout_spec
    assert not rollout_spec.policy_spec.observations.masked_features


def test_unknown_critic_only_field_lists_fields():
    with pytest.raises(InputError, match="Did you mean 'room'"):
        resolve_two_link_run("arm-reach", {"algo.critic_only": ["rooms"]})


def test_remote_asynchronous_run_has_no_teacher():
    def validate_run(settings):
        settings = {"task.robot": "two-link", "task.noise": 0.01, **settings}
        overrides = load_config(None, settings, asynchronous=True, workers=1000)
        return validate_remote_run("arm-reach", overrides, None)

    assert validate_run({}).record["config"]["algo"]["teacher"] is None
    with pytest.raises(InputError, match="takes no --async"):
        validate_run({"algo.teacher": "ik"})
