"""TD, Monte Carlo and batch methods, compared with exact solutions and with each other."""

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simyard.controllers.learning.td.core import TDCore
from simyard.controllers.learning.td.kernel import ObservationBatch
from simyard.controllers.learning.td.settings import (
    MonteCarloPredictionSettings,
    PredictionSettings,
)
from simyard.controllers.learning.td.state import ScheduleValues, StepType
from simyard.controllers.linear.approximators import ObservationBounds, build_encoder
from simyard.services import RunError, compare, evaluate, finite_model, solve, train
from simyard.services.runs.directory import RunDirectory

SLIP_SETTINGS = {"task.slip": True}


def train_on_episodes(settings_class, episodes, **options):
    """Return the weights after `episodes` of (point, reward) steps, and each step's features."""
    settings = settings_class(approximator="tiles", tilings=4, cells=3, gamma=0.9, **options)
    encoder = build_encoder(
        settings, ObservationBounds(np.zeros(1), np.ones(1), np.zeros(1, int)), 1, 0
    )
    core = TDCore(settings, encoder, 1, 1, False, 0)
    schedule = ScheduleValues(0.3, 0.0)
    for episode in episodes:
        observations = [
            ObservationBatch(np.array([[x]]), np.zeros((1, 0), bool))
            for x, _ in [*episode, (0.0, 0)]
        ]
        core.start_episodes(schedule, observations[0])
        for t, (_, reward) in enumerate(episode, 1):
            step_types = np.array([StepType.MID if t < len(episode) else StepType.TERMINATED])
            core.learn_and_act(
                schedule, step_types, observations[t], observations[t], [reward], [1]
            )
    features = [
        encoder.compute_features(np.array(episode)[:, :1]).toarray() for episode in episodes
    ]
    return core.td_state.learned.weights[:, 0], features


STEP_STRATEGY = st.tuples(st.floats(0, 1), st.floats(-5, 5))
EPISODES_STRATEGY = st.lists(
    st.lists(STEP_STRATEGY, min_size=1, max_size=12), min_size=1, max_size=4
)


@given(EPISODES_STRATEGY)
def test_td_1_equals_monte_carlo(episodes):
    monte_carlo_weights, features = train_on_episodes(MonteCarloPredictionSettings, episodes)
    expected = np.zeros(len(monte_carlo_weights))
    for episode, rows in zip(episodes, features, strict=True):
        for t, x in enumerate(rows):
            discounted_return = sum(reward * 0.9**k for k, (_, reward) in enumerate(episode[t:]))
            expected += 0.3 * (discounted_return - expected @ x) * x / (x @ x)
    td_lambda_weights, _ = train_on_episodes(
        PredictionSettings, episodes, trace_decay=1, traces="dutch"
    )
    n_step_weights, _ = train_on_episodes(PredictionSettings, episodes, n_step=12)
    np.testing.assert_allclose(monte_carlo_weights, expected, atol=1e-9)
    np.testing.assert_allclose(td_lambda_weights, expected, atol=1e-9)
    np.testing.assert_allclose(n_step_weights, expected, atol=1e-9)


@pytest.mark.parametrize("traces", ["accumulating", "replacing"])
@given(episodes=EPISODES_STRATEGY, decay=st.sampled_from([0, 0.7]))
def test_sparse_traces_match_dense_traces(traces, episodes, decay):
    actual, features = train_on_episodes(
        PredictionSettings, episodes, trace_decay=decay, traces=traces
    )
    expected = np.zeros(len(actual))
    for episode, rows in zip(episodes, features, strict=True):
        trace = 0 * expected
        for (_, reward), x, next_x in zip(episode, rows, [*rows[1:], 0 * expected], strict=True):
            trace = 0.9 * decay * trace * (traces == "accumulating" or x == 0) + x / (x @ x)
            expected += 0.3 * (reward + 0.9 * expected @ next_x - expected @ x) * trace
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("method", "options"),
    [("monte-carlo", {}), ("td", {}), ("td", {"n_step": 3}), ("td", {"trace_decay": 0.8})],
)
def test_prediction_matches_exact_policy_values(method, options):
    expected = solve("cleaning-robot", agent="random", settings=SLIP_SETTINGS)["values"]
    settings = SLIP_SETTINGS | {"algo": options | {"rate_schedule": "visits"}}
    result = solve("cleaning-robot", method, agent="random", steps=10**6, settings=settings)
    np.testing.assert_allclose(result["values"], expected, atol=0.06)


@pytest.mark.long
def test_continuous_prediction_matches_solver_values():
    settings = {"algo.approximator": "fuzzy", "task.episode_steps": 30}
    result = solve("dc-motor", agent="fuzzy-q-iteration", steps=100_000, settings=settings)
    optimal = solve("dc-motor")
    for point in ([0, 0], [np.pi / 2.5, 0]):
        actual, expected = (
            solution["values"][np.square(np.subtract(solution["states"], point)).sum(1).argmin()]
            for solution in (result, optimal)
        )
        assert actual == pytest.approx(expected, abs=8)


def compute_regret(task, method, settings=(), steps=None, **options):
    learned = solve(task, method, steps=steps, settings={**dict(settings), "algo": options})
    optimal = solve(task, gamma=min(learned["gamma"], 0.9999), settings=dict(settings))
    evaluated = solve(
        task, agent=learned["policy"], gamma=optimal["gamma"], settings=dict(settings)
    )
    return optimal["start_value"] - evaluated["start_value"]


@pytest.mark.parametrize("method", ["q-learning", "sarsa", "fitted-q", "lspi"])
@pytest.mark.parametrize(
    "task", ["machine-replacement", "gridworld", "bandit", "FrozenLake-v1", "Taxi-v4"]
)
def test_learner_reaches_optimal_policy(task, method):
    assert compute_regret(task, method) < 1e-6


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("monte-carlo", {}),
        ("actor-critic", {}),
        ("actor-critic", {"trace_decay": 0.5}),
        ("q-learning", {"trace_decay": 0.8}),
        ("q-learning", {"n_step": 3}),
        ("q-learning", {"exploration": "random"}),
        ("q-learning", {"exploration": "greedy", "initial_value": 20, "learning_rate": 0.05}),
        ("sarsa", {"exploration": "softmax", "exploration_end": 0.01}),
        ("sarsa", {"trace_decay": 0.5, "traces": "dutch"}),
        ("sarsa", {"replays": 2}),
    ],
)
def test_td_variant_reaches_optimal_policy(method, options):
    assert compute_regret("cleaning-robot", method, SLIP_SETTINGS, 500_000, **options) < 1e-6


@pytest.mark.parametrize("options", [{}, {"trace_decay": 0.9}, {"n_step": 4}, {"replays": 1}])
def test_q_learning_converges_under_random_behavior(options):
    settings = {"algo": options | {"exploration": "random"}}
    result = solve("cleaning-robot", "q-learning", steps=100_000, settings=settings)
    np.testing.assert_allclose(result["values"], [0, 1, 1.25, 2.5, 5, 0], atol=1e-6)


@pytest.mark.parametrize("method", ["fitted-q", "lspi"])
@pytest.mark.parametrize(("task", "gamma"), [("paper-toss", 0.8), ("machine-replacement", 0.999)])
def test_tabular_batch_method_matches_exact_values(task, gamma, method):
    expected = solve(task, gamma=gamma)["values"]
    np.testing.assert_allclose(solve(task, method, gamma=gamma)["values"], expected, rtol=2e-3)


def test_replay_improves_sample_efficiency():
    assert compute_regret("gridworld", "q-learning", steps=10_000, replays=50) < 1e-6
    assert compute_regret("gridworld", "q-learning", steps=10_000) > 1


def test_greedy_cache_does_not_change_results(monkeypatch):
    def run_q_learning():
        return solve("paper-toss", "q-learning", steps=300_000, settings={"task.room": 2})

    cached_result = run_q_learning()
    monkeypatch.setattr("simyard.controllers.learning.td.core._GREEDY_CACHE_ACTION_THRESHOLD", 1000)
    assert run_q_learning() == cached_result


def test_masked_actions_are_never_selected(tmp_path):
    rewards = np.array([[-1, -np.inf, -2], [-np.inf, -3, -1.5]])
    model = finite_model(np.full((2, 3, 2), 0.5), rewards, 0.5, limit=10)
    for method in ("q-learning", "actor-critic", "lspi", "value-iteration"):
        result = train(model, algo=method, steps=20_000, out=tmp_path / method)
        assert result["eval"]["metrics"]["return"]["mean"] == pytest.approx(-12.5, abs=0.3)


def test_cliff_walking_q_learning_versus_sarsa(tmp_path):
    lengths = {}
    returns = {}
    for algo in ("q-learning", "sarsa"):
        result = train("cliff", algo=algo, out=tmp_path / algo)
        lengths[algo] = result["eval"]["metrics"]["length"]["mean"]
        returns[algo] = np.mean(
            [row["return"] for row in RunDirectory(tmp_path / algo).load_metrics()[50:]]
        )
    assert lengths == {"q-learning": 13, "sarsa": 17}
    assert returns["sarsa"] > returns["q-learning"] + 100


@pytest.mark.parametrize(("drift", "sign"), [(0, -1), (0.02, 1)])
def test_constant_step_size_beats_averaging_only_under_drift(drift, sign):
    settings = {"task.drift": drift, "task.episode_steps": 4000}
    result = compare(
        "bandit", ["average", "constant-step"], workers=0, episodes=64, settings=settings
    )
    return_difference = result["agents"]["constant-step"]["difference"]["return"]
    assert min(sign * return_difference["low"], sign * return_difference["high"]) > 0


@pytest.mark.long
def test_tile_coded_sarsa_lambda_solves_mountain_car(tmp_path):
    result = train("MountainCar-v0", algo="sarsa", out=tmp_path)
    assert result["eval"]["metrics"]["return"]["mean"] > -110


@pytest.mark.parametrize("algo", ["q-learning", "fitted-q"])
def test_wrapped_env_is_stepped_instead_of_its_model(algo, tmp_path):
    def make_negated_lake():
        lake = gymnasium.make("FrozenLake-v1", is_slippery=False)
        return gymnasium.wrappers.TransformReward(lake, lambda reward: -reward - 0.1)

    train(make_negated_lake, algo=algo, steps=20_000, out=tmp_path)
    mean_length = evaluate(make_negated_lake, tmp_path)["metrics"]["length"]["mean"]
    assert mean_length == 2  # The distance to the nearest hole


def test_divergence_raises_and_writes_no_result(tmp_path):
    unstable_settings = {
        "approximator": "polynomial",
        "learning_rate": 2,
        "trace_decay": 1,
        "traces": "accumulating",
    }
    with pytest.raises(RunError, match="diverged"):
        train("dc-motor", algo="sarsa", out=tmp_path, settings={"algo": unstable_settings})
    assert RunDirectory(tmp_path).load_result() is None
    with pytest.raises(RunError, match="No episode ended"):
        solve("dc-motor", "sarsa", gamma=1, steps=10_000)
    with pytest.raises(RunError, match="diverged"):
        solve(
            "dc-motor",
            "lspi",
            steps=30_000,
            settings={"algo": {"approximator": "polynomial", "degree": 4, "levels": 11}},
        )
