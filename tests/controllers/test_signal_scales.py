"""Observations, actions and rewards of any magnitude, and integer Box actions."""

import json
from functools import partial

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

from simyard.cluster.execution.executor import LocalExecutor
from simyard.controllers.dynamic_programming.solvers import solve_model
from simyard.controllers.learning.common.communicator import Communicator
from simyard.controllers.learning.common.running_stats import RunningMeanStd
from simyard.controllers.learning.rollout.collector import Collector
from simyard.controllers.policies.distributions import (
    DiscretizedBox,
    TanhGaussian,
    distribution_from_json,
    make_distribution,
)
from simyard.controllers.policies.network import MlpSpec, init_weights, normalize, subtract_offset
from simyard.controllers.policies.observation_spec import ObservationSpec
from simyard.controllers.policies.policy import PolicySpec
from simyard.controllers.policies.registry import make_policy
from simyard.services import InputError, export, load_policy, train
from simyard.services.config.loader import load_config
from simyard.services.deployment.endpoint import Endpoint
from simyard.services.training.resolution import resolve_run
from simyard.sims.mdp.finite import FiniteModel, TransitionTable

UNBOUNDED = spaces.Box(-np.inf, np.inf, (1,))


class TargetActionEnv(gymnasium.Env):
    """Observes one of `readings`, and penalizes the action's distance from its target."""

    def __init__(self, action_space, targets, readings=(0.0, 1.0), reward_scale=1.0, clip=np.inf):
        self.readings = np.array(readings)[:, None]
        self.observation_space = spaces.Box(0, 2**62, (1,), self.readings.dtype)
        self.action_space = action_space
        self.targets = targets
        self.reward_scale = reward_scale
        self.clip = clip

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._sample_reading(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        error = np.clip(action.astype(float), -self.clip, self.clip) - self.targets[self.index]
        self.step_count += 1
        reward = -self.reward_scale * np.abs(error).sum()
        return self._sample_reading(), reward, False, self.step_count == 8, {}

    def _sample_reading(self):
        self.index = self.np_random.integers(len(self.readings))
        return self.readings[self.index]


class TerminalTargetEnv(gymnasium.Env):
    """Penalizes, only at the end, the distance of an episode's mean action from 30."""

    observation_space = action_space = UNBOUNDED

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.actions = []
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.actions.append(action[0])
        terminated = len(self.actions) == self.length
        reward = -abs(np.mean(self.actions) - 30) if terminated else 0.0
        return np.zeros(1, np.float32), reward, terminated, False, {}


def make_resolved_run(task, algo="ppo", steps=1):
    return resolve_run(task, load_config(None, None, algo=algo, steps=steps, workers=0), None, None)


def train_policy(task, steps):
    resolved_run = make_resolved_run(task, steps=steps)
    trainer = LocalExecutor().start_training(
        resolved_run.source, resolved_run.training_spec, "test"
    )
    while trainer.run_updates(1) is not None:
        pass
    return make_policy(
        resolved_run.training_spec.rollout_spec.policy_spec, trainer.learner.get_policy_weights()
    )


def run_exported(source, output_path, observations):
    session = onnxruntime.InferenceSession(export(source, output_path)["file"])
    (signal,) = session.get_inputs()
    dtype = {"tensor(double)": np.float64, "tensor(float)": np.float32}[signal.type]
    return session.run(None, {signal.name: observations.astype(dtype)})[0]


@pytest.mark.parametrize(("origin", "unit"), [(7e6, 0.01), (-(2.0**50), 1), (1, 1e-10), (0, 1e-19)])
def test_normalization_at_any_origin_and_unit(origin, unit):
    values = np.random.default_rng(0).integers(5, size=(600, 1))
    rows = origin + unit * values.astype(float)
    stats = (
        RunningMeanStd.make_empty(1)
        .merge_with(RunningMeanStd.from_rows(rows[:200]))
        .merge_with(RunningMeanStd.from_rows(rows[200:]))
    )
    x = normalize(np, subtract_offset(rows, stats.get_offset()), *stats.get_normalizer())
    np.testing.assert_allclose(x - x.mean(), (values - values.mean()) / values.std(), atol=0.02)
    assert abs(x.mean()) < 0.1


def test_ordinary_and_constant_float64_features_need_no_offset():
    rows = np.column_stack([np.linspace(3, 4, 999), np.full(999, 0.1)])
    assert (
        RunningMeanStd.make_empty(2).merge_with(RunningMeanStd.from_rows(rows)).get_offset() is None
    )


@pytest.mark.parametrize(
    ("algo", "steps", "readings"),
    [
        ("ppo", 12_000, (8e6, 8e6 + 0.01)),
        ("sac", 5000, (8e6, 8e6 + 0.01)),
        ("dqn", 3000, (2**45, 2**45 + 1)),
        pytest.param("q-learning", 5000, (8e6, 8e6 + 0.01), marks=pytest.mark.long),
    ],
)
def test_extreme_scales_train_export_and_serve(algo, steps, readings, tmp_path):
    task = partial(
        TargetActionEnv, spaces.Box(3, 5, (1,), np.int16), (5, 3), readings, reward_scale=1e-13
    )
    settings = {"video": False, "eval_episodes": 1}
    if algo == "q-learning":
        settings |= {"algo.low": [readings[0]], "algo.high": [readings[1]]}
    run = tmp_path / "run"
    train(task, algo=algo, steps=steps, workers=0, out=run, settings=settings, progress=False)
    policy = load_policy(run)
    observations = np.array(readings)[:, None]
    endpoint = Endpoint(policy, {})
    request = endpoint.parse_request(json.dumps({"observations": observations.tolist()}).encode())
    assert policy(observations).tolist() == [[5], [3]]
    assert json.dumps(endpoint.compute_responses([request])) == '[{"actions": [[5], [3]]}]'
    assert run_exported(run, tmp_path / "policy.onnx", observations).tolist() == [[5], [3]]


@pytest.mark.parametrize("reward_scale", [1e-25, 1e25])
def test_ppo_values_at_extreme_reward_scales(reward_scale):
    """Every step costs `reward_scale`, so with gamma = 0.5 each value is twice that."""
    task = partial(
        TargetActionEnv, spaces.Box(0, 0, (1,), np.int64), (1, 1), reward_scale=reward_scale
    )
    resolved_run = resolve_run(
        task, load_config(None, {"algo.gamma": 0.5}, steps=30_000, workers=0), None, None
    )
    trainer = LocalExecutor().start_training(
        resolved_run.source, resolved_run.training_spec, "test"
    )
    while trainer.run_updates(1) is not None:
        pass
    values = trainer.learner.compute_values(np.array([[0.0], [1.0]]))
    np.testing.assert_allclose(values, -2 * reward_scale, rtol=0.03)


def test_ppo_survives_reward_scale_jump():
    resolved_run = make_resolved_run(
        partial(TargetActionEnv, spaces.Box(0, 0, (1,), np.int64), (1, 1))
    )
    rollout_spec = resolved_run.training_spec.rollout_spec
    learner = resolved_run.training_spec.algorithm.make_learner(
        resolved_run.training_spec.settings, rollout_spec, Communicator()
    )
    collector = Collector(resolved_run.source, rollout_spec, range(rollout_spec.num_envs))
    experience = collector.collect_fragment(learner.get_policy_weights()).experience
    learner.update(experience._replace(reward=experience.reward * 1e-30), 0, 0)
    learner.update(experience, 1, 0)
    assert -10 < learner.compute_values(np.zeros((1, 1)))[0] < -1


def test_exact_solver_with_tiny_rewards():
    """In state 0, action 0 stays with reward 1; action 1 leads to state 1, with reward 5 a step."""
    table = TransitionTable(
        np.arange(5, dtype=np.uint32),
        np.uint32([0, 1, 1, 1]),
        np.ones(4),
        1e-13 * np.array([[1.0, 0], [5, 5]]),
        np.zeros(0),
        np.zeros(0, np.int8),
    )
    solution = solve_model(FiniteModel(table, [0, 1], [0, 1]), 0.9)
    assert solution.policy[0] == 1
    np.testing.assert_allclose(solution.values, [45e-13, 50e-13], rtol=1e-6)


@pytest.mark.parametrize(
    ("space", "targets"),
    [
        (UNBOUNDED, (-40, 25)),
        (spaces.Box(0, np.inf, (1,)), (3000, 1000)),
        (spaces.Box(-1e9, 1e9, (1,)), (12, 7)),
        (spaces.Box(0, np.inf, (1,), np.int64), (200, 500)),
    ],
)
def test_ppo_reaches_actions_of_any_size(space, targets):
    policy = train_policy(partial(TargetActionEnv, space, targets), 80_000)
    np.testing.assert_allclose(policy(np.array([[0.0], [1.0]]))[:, 0], targets, rtol=0.1)


@pytest.mark.parametrize(
    "task",
    [
        partial(TargetActionEnv, UNBOUNDED, (0.3, -0.5)),
        partial(TargetActionEnv, UNBOUNDED, (9, -9), clip=1),
        partial(TargetActionEnv, UNBOUNDED, (9, -9), reward_scale=0),
        partial(TargetActionEnv, spaces.Box(0, 1e6, (1,)), (2e5, 7e5)),
    ],
)
def test_suitable_default_action_scale_is_kept(task):
    assert make_resolved_run(task).training_spec.settings.action_scale is None


def test_action_scale_is_measured_for_each_dimension():
    space = spaces.Box(np.float32([-np.inf, -np.inf, -2]), np.float32([np.inf, np.inf, 2]))
    resolved_run = make_resolved_run(partial(TargetActionEnv, space, [(200, 0.5, 1)] * 2))
    distribution = resolved_run.training_spec.rollout_spec.policy_spec.actions
    large, small, bounded = distribution.decode(np.ones((1, 3)))[0]
    assert 100 < large < 400
    assert small == 1
    assert bounded == 2
    assert distribution_from_json(json.loads(json.dumps(distribution.to_json()))) == distribution


@pytest.mark.parametrize("length", [20, 100])
def test_action_scale_is_measured_from_terminal_rewards(length):
    resolved_run = make_resolved_run(partial(TerminalTargetEnv, length))
    assert 15 < resolved_run.training_spec.settings.action_scale < 60


def test_action_scale_needs_one_entry_for_each_dimension():
    config = load_config(None, {"algo.action_scale": [1, 2]}, workers=0)
    with pytest.raises(InputError, match="2 entries for 1 dimensions"):
        resolve_run(partial(TerminalTargetEnv, 1), config, None, None)


def test_sac_narrows_very_wide_action_range():
    resolved_run = make_resolved_run(
        partial(TargetActionEnv, spaces.Box(-1e9, 1e9, (1,)), (12, 7)), "sac"
    )
    assert (
        12
        < resolved_run.training_spec.rollout_spec.policy_spec.actions.decode(np.ones((1, 1)))[0, 0]
        < 120
    )


def test_random_integer_actions_are_uniform():
    distribution = make_distribution(spaces.Box(-1, 2, (), np.int8))
    decoded = distribution.decode(
        distribution.sample_random(np.random.default_rng(0).spawn(4000), None)
    )
    np.testing.assert_allclose(np.bincount(decoded + 1) / 4000, 0.25, atol=0.03)


def test_discretized_box_enumerates_small_integer_range():
    distribution = DiscretizedBox.from_box(
        make_distribution(spaces.Box(np.array([4, -9]), np.array([4, 9]), dtype=int)), 3
    )
    expected = [[4, value] for value in range(-9, 10)]
    assert distribution.decode(distribution.joint_actions).tolist() == expected


@pytest.mark.parametrize("form", ["gaussian", "squashed", "levels"])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 1, (3,), bool),
        spaces.Box(0, 255, (), np.uint8),
        spaces.Box(
            np.array([[0, -7], [2**40, 3]]), np.array([[2, 900], [2**40 + 5, 3]]), None, int
        ),
    ],
)
def test_integer_actions_export_exactly(space, form, tmp_path):
    box = make_distribution(space)
    distribution = {
        "gaussian": box,
        "squashed": TanhGaussian(box.shape, box.dtype, box.low, box.high),
        "levels": DiscretizedBox.from_box(box, 5),
    }[form]
    rng = np.random.default_rng(0)
    weights = init_weights("actor", (2, 16, distribution.output_dim), 3.0, rng)
    weights |= {"mean": np.zeros(2, np.float32), "scale": np.ones(2, np.float32)}
    path = tmp_path / "policy.safetensors"
    make_policy(
        PolicySpec(
            ObservationSpec.from_space(spaces.Box(-9, 9, (2,))),
            distribution,
            network=MlpSpec((16,)),
        ),
        weights,
    ).save(path)
    observations = rng.standard_normal((50, 2), np.float32)
    expected = load_policy(path)(observations)
    assert all(space.contains(np.asarray(action)) for action in expected)
    assert len(np.unique(expected, axis=0)) > 1
    np.testing.assert_array_equal(run_exported(path, tmp_path / "p.onnx", observations), expected)
