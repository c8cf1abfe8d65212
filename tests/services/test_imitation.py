"""Imitation, on environments whose correct action is a known function of the observation."""

import json
import logging
import shutil
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from simyard.controllers.learning.imitation.dataset import Dataset
from simyard.controllers.learning.imitation.labels import encode_actions
from simyard.controllers.policies.distributions import DiscretizedBox, make_distribution
from simyard.services import InputError, Planner, evaluate, load_policy, record, train
from simyard.services.config.loader import load_config
from simyard.services.runs.directory import RunDirectory
from simyard.services.tasks.resolution import resolve_task
from simyard.services.training.imitation import find_ignored_features
from simyard.services.training.resolution import resolve_run

TARGETS = np.linspace(-0.9, 0.9, 7, dtype=np.float32)
SETTINGS = {"algo.hidden": [16], "eval_episodes": 8}
train_locally = partial(train, workers=0, envs=8, progress=False)


class Copy(gymnasium.Env):
    """The observation is a target and the last action. The best action is 2 + 2 * target."""

    observation_space = spaces.Box(-4, 4, (2,), np.float32)
    action_space = spaces.Box(0, 4, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-1, 1)
        self.steps_left = self.np_random.integers(2, 6)
        return np.float32([self.target, 0]), {}

    def step(self, action):
        self.steps_left -= 1
        reward = -abs(float(action[0]) - 2 - 2 * self.target)
        return np.float32([self.target, action[0]]), reward, bool(self.steps_left == 0), False, {}


class CopyPlanner(Planner):
    """It plans once for a whole batch, so it is wrong unless it is reset with each episode."""

    def reset(self, seeds):
        self.plan = None

    def act(self, observations):
        if self.plan is None:
            self.plan = 2 + 2 * observations[:, :1].astype(float)
        return self.plan


class MaskedChoice(gymnasium.Env):
    """The best action is the first allowed one from `start` on, cyclically."""

    observation_space = spaces.Dict(start=spaces.Discrete(3), action_mask=spaces.MultiBinary(3))
    action_space = spaces.Discrete(3, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start, blocked = self.np_random.integers(3, size=2)
        self.observation = {"start": self.start, "action_mask": np.int8(np.arange(3) != blocked)}
        return self.observation, {}

    def step(self, action):
        is_blocked = not self.observation["action_mask"][self.start]
        reward = float(action == 5 + (self.start + is_blocked) % 3)
        return self.observation, reward, True, False, {}


class ChoicePlanner(Planner):
    def act(self, observations):
        starts = observations["start"]
        is_blocked = observations["action_mask"][np.arange(len(starts)), starts] == 0
        return 5 + (starts + is_blocked) % 3


def compute_max_error(run, last_action=2.0):
    observations = np.column_stack([TARGETS, np.full_like(TARGETS, last_action)])
    return np.abs(load_policy(run)(observations)[:, 0] - (2 + 2 * TARGETS)).max()


def train_clone(out, steps=4000, **flags):
    settings = SETTINGS | {"algo.ignore": [1], "algo.horizon": 16, "algo.update_ratio": 0.2}
    return train_locally(Copy, algo="dagger", steps=steps, out=out, settings=settings, **flags)


@pytest.fixture(scope="module")
def clone_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("clone") / "run"
    train_clone(out, teacher=CopyPlanner)
    return out


@pytest.fixture(scope="module")
def demos_file(tmp_path_factory):
    out = tmp_path_factory.mktemp("demos") / "demos.npz"
    record(Copy, CopyPlanner, out=out, episodes=60)
    return out


def test_dagger_clones_stateful_planner(clone_run):
    assert compute_max_error(clone_run) < 0.1


def test_ignored_feature_has_no_effect(clone_run):
    assert compute_max_error(clone_run, last_action=0) == compute_max_error(clone_run, 4)


def test_returns_exclude_episodes_of_teacher(clone_run):
    assert "return" not in RunDirectory(clone_run).load_metrics()[0]


def test_dagger_clones_masked_dict_task(tmp_path):
    settings = SETTINGS | {"eval_episodes": 50, "algo.update_ratio": 0.2}
    result = train_locally(
        MaskedChoice,
        algo="dagger",
        teacher=ChoicePlanner,
        steps=3000,
        out=tmp_path,
        settings=settings,
    )
    assert result["eval"]["metrics"]["return"]["mean"] == 1


def test_labels_do_not_depend_on_worker_split():
    from simyard.controllers.learning.rollout.collector import Collector
    from simyard.controllers.learning.rollout.trainer import Trainer

    overrides = load_config(None, SETTINGS | {"algo.teacher": "random", "algo.horizon": 9})
    run = resolve_run(
        Copy, load_config(None, overrides, algo="dagger", envs=4, workers=0), None, None
    )
    weights = Trainer(run.training_spec, sampler=object()).get_checkpoint().policy_weights
    weights |= {"imitation_progress": np.float32(0.15)}
    whole, *parts = (
        Collector(run.source, run.training_spec.rollout_spec, indices)
        .collect_fragment(weights)
        .experience
        for indices in (range(4), range(1), range(1, 4))
    )
    np.testing.assert_array_equal(whole.action, np.hstack([part.action for part in parts]))
    labels = np.hstack([part.extras["label"] for part in parts])
    np.testing.assert_array_equal(whole.extras["label"], labels)


def test_resume_keeps_dataset(clone_run, tmp_path):
    run = RunDirectory(shutil.copytree(clone_run, tmp_path / "run"))
    result = train_clone(run.path, steps=4500, teacher=CopyPlanner)
    assert (
        len(run.load_latest_checkpoint(with_replay=True).replay_state["labels"]) == result["steps"]
    )


def test_stored_teacher_is_not_imported(clone_run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "received_teacher.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    run = RunDirectory(shutil.copytree(clone_run, tmp_path / "run"))
    stored = run.load_record()
    stored["config"]["algo"]["teacher"] = "received_teacher:Teacher"
    run.record_file.write_text(json.dumps(stored))
    with pytest.raises(
        InputError, match="If you trust it, pass --teacher received_teacher:Teacher"
    ):
        train_clone(run.path, steps=5000)
    assert not (tmp_path / "executed").exists()


def test_critic_warmup_leaves_clone_unchanged(clone_run, tmp_path):
    settings = {"algo.horizon": 16, "eval_episodes": 1}
    train_locally(Copy, algo="ppo", init=clone_run, steps=1, out=tmp_path, settings=settings)
    assert compute_max_error(tmp_path) == pytest.approx(compute_max_error(clone_run), abs=1e-5)
    assert (
        RunDirectory(tmp_path)
        .load_latest_checkpoint()
        .learner_state["critic.critic/1/weight"]
        .any()
    )


def test_ppo_imitates_run_then_reinforces_and_resumes(clone_run, tmp_path):
    settings = SETTINGS | {"algo.horizon": 64, "algo.imitation_steps": 8000, "algo.ignore": [1]}
    train_ppo = partial(train_locally, Copy, algo="ppo", out=tmp_path)
    train_ppo(teacher=clone_run, steps=16_000, settings=settings)
    train_ppo(steps=17_000)
    rows = RunDirectory(tmp_path).load_metrics()
    is_imitating = ["imitation_loss" in row for row in rows]
    assert is_imitating == sorted(is_imitating, reverse=True)
    assert is_imitating[0]
    assert "value_loss" in rows[-1]
    assert compute_max_error(tmp_path) < 0.3


def test_bc_clones_recorded_file(demos_file, tmp_path):
    settings = SETTINGS | {"algo.ignore": [1]}
    train_locally(Copy, algo="bc", demos=demos_file, steps=200_000, out=tmp_path, settings=settings)
    assert compute_max_error(tmp_path) < 0.1


def test_evaluation_avoids_demonstrated_episodes(demos_file, tmp_path):
    evaluate(Copy, CopyPlanner, episodes=60, trajectories=tmp_path / "evaluation.npz")
    first_targets = [
        set(np.load(path)["observation"][:, 0])
        for path in (demos_file, tmp_path / "evaluation.npz")
    ]
    assert first_targets[0].isdisjoint(first_targets[1])

    def get_eval_seed(demos):
        overrides = load_config(None, {"algo.demos": demos}, algo="bc")
        return resolve_run(Copy, overrides, None, None).run_settings.get_eval_seed()

    assert get_eval_seed(demos_file) == 0
    assert get_eval_seed(tmp_path / "evaluation.npz") != 0


@pytest.mark.parametrize(("task", "agent"), [(Copy, CopyPlanner), (MaskedChoice, ChoicePlanner)])
def test_minari_reads_export(task, agent, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    result = record(task, agent, out=tmp_path / "planner-v0", episodes=5)
    dataset = minari.load_dataset("planner-v0")
    assert dataset.total_episodes == 5
    assert dataset.total_steps == result["steps"]
    env = task()
    for episode, metadata in zip(
        dataset, dataset.storage.get_episode_metadata(range(5)), strict=True
    ):
        assert episode.actions.dtype == env.action_space.dtype
        env.reset(seed=metadata["seed"])
        assert [env.step(action)[1] for action in episode.actions] == pytest.approx(
            episode.rewards, abs=1e-6
        )
    overrides = load_config(None, {"algo.demos": "planner-v0"}, algo="bc")
    examples = resolve_run(task, overrides, None, None).training_spec.algorithm.examples
    assert len(examples.labels) == result["steps"]


def test_record_prints_settings_that_agent_chose(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("simyard"), "propagate", True)
    with caplog.at_level(logging.INFO, "simyard"):
        record("arm-pick", "scripted@skills", out=tmp_path / "demos.npz", episodes=1)
    assert "train with --set task.controller=skills\n" in caplog.text


def test_record_clips_actions(tmp_path):
    class Overshoot(Planner):
        def act(self, observations):
            return np.full((len(observations), 1), 9.0)

    record(Copy, Overshoot, out=tmp_path / "demos.npz", episodes=2)
    assert set(np.load(tmp_path / "demos.npz")["action"].ravel()) == {4}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"observation": np.zeros((3, 2))}, "no array `action`"),
        ({"observation": np.zeros((0, 2)), "action": np.zeros((0, 1))}, "no steps"),
        ({"observation": np.zeros((3, 5)), "action": np.zeros((3, 1))}, r"shape \(5,\)"),
        ({"observation": np.zeros((2, 2)), "action": np.zeros((3, 1))}, "has 2 rows"),
        ({"observation": [[0, 0], [0, np.nan]], "action": np.zeros((2, 1))}, "row 1 has a NaN"),
        ({"observation": np.zeros((1, 2)), "action": [[None]]}, "not an intact .npz"),
        ({"observation": np.zeros((1, 2)), "action": [["1"]]}, "not an array of numbers"),
    ],
)
def test_bad_demonstrations_are_rejected(arrays, message, tmp_path):
    np.savez(tmp_path / "demos.npz", **arrays)
    with pytest.raises(InputError, match=message):
        train_locally(Copy, algo="bc", demos=tmp_path / "demos.npz", out=tmp_path / "run")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"algo": "dagger"}, "needs --teacher"),
        ({"algo": "bc"}, "needs --demos"),
        ({"algo": "bc", "demos": "missing.npz"}, "no such file"),
        ({"algo": "dqn", "teacher": "random"}, "Valid choices of --algo: ppo, sac, dagger"),
        ({"algo": "dagger", "teacher": "random", "settings": {"algo.ignore": [2]}}, "2 features"),
    ],
)
def test_bad_flags_are_rejected(flags, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train_locally(Copy, out=tmp_path, **flags)


def test_history_hides_past_commands_and_velocities():
    instance = resolve_task("arm-reach")[1]({"robot": "two-link", "history": 1})
    context = instance.build_context(instance.source)
    size = context.fields.size
    speeds = range(size)[context.fields.slices["speeds"]]
    expected = (*speeds, *(size + index for index in speeds), 2 * size, 2 * size + 1)
    assert find_ignored_features(["speeds"], context) == expected


def test_labels_invert_integer_actions():
    box = make_distribution(spaces.Box(-3, 27, (1,), np.int64))
    labels = encode_actions(DiscretizedBox.from_box(box, 32), np.arange(-3, 28)[:, None])
    assert labels.ravel().tolist() == list(range(31))


def test_dataset_keeps_latest_rows():
    dataset = Dataset(capacity=5)
    for start in range(0, 21, 3):
        dataset.add_rows({"labels": np.arange(start, start + 3)})
    assert dataset.get_columns()["labels"].tolist() == [16, 17, 18, 19, 20]
