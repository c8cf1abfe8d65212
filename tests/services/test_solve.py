"""`solve`, and the classical methods through the public API."""

import json

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from matplotlib.figure import Figure
from PIL import Image

from simyard.services import InputError, evaluate, export, load_policy, solve, sweep, train
from simyard.services.deployment.endpoint import Endpoint
from simyard.services.runs.directory import RunDirectory


def test_solve_command_output(cli):
    result = json.loads(cli("solve", "paper-toss", "--json").stdout)
    assert len(result["states"]) == len(result["values"]) == len(result["policy"]) == 441
    assert result["policy"][result["states"].index([0, 1])] == "throw 180"
    table = cli("solve", "machine-replacement", "--method", "q-iteration").stdout
    assert ["4", "7.430706", "replace", "7.387636", "7.430706"] in map(
        str.split, table.splitlines()
    )


@pytest.fixture
def plot_solution(tmp_path, monkeypatch):
    """Return a function that solves a task, and returns the result and the saved value axes."""
    figures = []
    save_figure = Figure.savefig

    def record_and_save(figure, *args, **kwargs):
        figures.append(figure)
        save_figure(figure, *args, **kwargs)

    def solve_and_plot(task, settings=None):
        result = solve(task, out=tmp_path / "map.png", settings=settings)
        with Image.open(tmp_path / "map.png") as image:
            assert image.format == "PNG"
        return result, figures[-1].axes[0]

    monkeypatch.setattr(Figure, "savefig", record_and_save)
    return solve_and_plot


def test_grid_value_map(plot_solution):
    result, axes = plot_solution("paper-toss", {"task.bin": [3, -2]})
    x, y = np.transpose(result["states"])
    np.testing.assert_allclose(axes.images[0].get_array()[y + 10, x + 10], result["values"])
    assert list(axes.images[0].get_extent()) == [-10.5, 10.5, -10.5, 10.5]


def test_chain_value_map(plot_solution):
    result, axes = plot_solution("machine-replacement")
    np.testing.assert_allclose(axes.images[0].get_array(), [result["values"]])
    assert [text.get_text() for text in axes.texts] == result["policy"]


def test_value_plot_without_grid_layout(plot_solution):
    result, axes = plot_solution("Taxi-v4")
    np.testing.assert_allclose(axes.lines[0].get_ydata(), result["values"])


def test_continuous_value_map_slices_remaining_dimensions(plot_solution):
    result, axes = plot_solution("two-link")
    in_slice = np.isclose(np.array(result["states"])[:, 2:], 0, atol=1e-6).all(axis=1)
    plotted = axes.collections[0].get_array()
    np.testing.assert_allclose(plotted.T.ravel(), np.array(result["values"])[in_slice])


@pytest.mark.long
@pytest.mark.parametrize(("method", "steps"), [("value-iteration", None), ("q-learning", 5)])
def test_iteration_animation(method, steps, tmp_path):
    solve("cleaning-robot", method, steps=steps, out=tmp_path / "a.gif")
    assert len(set(list(imageio_ffmpeg.read_frames(tmp_path / "a.gif"))[1:])) >= 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: solve("pendulum", "value-iteration"), "continuous.*fuzzy-q-iteration"),
        (lambda: solve("cliff", "fuzzy-q-iteration"), "cliff is finite"),
        (lambda: solve("Acrobot-v1"), "neither a table P, nor a `state`"),
        (lambda: solve("Taxi-v4", settings={"task.fickle_passenger": True}), "fickle"),
        (lambda: solve("bandit", settings={"task.drift": 0.1}), "none with these settings"),
        (lambda: solve("cliff", "td"), "Name one with --agent"),
        (lambda: solve("cliff", "ppo"), "ppo is for `simyard train`"),
        (lambda: solve("cliff", agent=[0, 1]), "for each of 38 states"),
        (lambda: solve("cliff", agent=["up"] * 38), r"from state \[0, 0\] never terminates"),
        (lambda: solve("cliff", "td", agent=["up"] * 38), "never terminates"),
        (lambda: solve("machine-replacement", "q-learning", gamma=1), "never terminates"),
        (lambda: train("cliff", algo="lspi", settings={"task.step_cost": -1}), "positive reward"),
        (
            lambda: solve("cleaning-robot", agent=[1, -1, 2, 0, [1], 0]),
            "In state 2 the policy has 2",
        ),
        (lambda: train("cliff", algo="dhp"), "must be continuous"),
        (
            lambda: train("Pendulum-v1", algo="hdp", settings={"algo.model": "given"}),
            "no equations",
        ),
        (lambda: train("pendulum", algo="sarsa", settings={"algo.approximator": "table"}), "tiles"),
        (lambda: train("elevators", algo="sarsa"), "sarsa does not fit elevators"),
        (lambda: train("cliff", learners=2), "learns in one process"),
        (lambda: evaluate("cliff", "sarsa"), "its agent is a run"),
        (lambda: evaluate("cliff", "optimistic"), "gamma below 1"),
        (lambda: evaluate("pendulum", "optimistic", settings={"algo.budgets": 9}), "algo.budget'"),
    ],
)
def test_incompatible_method_is_rejected(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        call()
    assert not list(tmp_path.iterdir())


def test_settings_reach_evaluated_agent():
    result = solve("machine-replacement", agent="value-iteration", gamma=0.3)
    assert result["policy"] == ["wait"] * 5
    low_budget_result = solve("cleaning-robot", agent="optimistic", settings={"algo.budget": 1})
    assert (
        low_budget_result["start_value"]
        < solve("cleaning-robot", agent="optimistic")["start_value"]
    )


@pytest.mark.parametrize(
    ("max_steps", "termination_probability"), [(50, 0), (500, 0), (np.inf, 0.003), (np.inf, 0)]
)
def test_settable_state_must_determine_transitions(max_steps, termination_probability):
    class LineEnv(gymnasium.Env):
        observation_space = Box(-1, 1, (1,), float)
        action_space = Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.state = np.zeros(1)
            self.step_count = 0
            return self.state, {}

        def step(self, action):
            self.state = (self.state + 0.1 * (action - 0.5)).clip(-1, 1)
            self.step_count += 1
            terminated = (
                self.step_count >= max_steps or self.np_random.random() < termination_probability
            )
            return self.state, self.state[0], terminated, False, {}

    if max_steps == np.inf and not termination_probability:
        assert set(solve(LineEnv)["policy"]) == {1}
    else:
        with pytest.raises(InputError, match="determines its next step"):
            solve(LineEnv)


def test_run_determinism_resume_and_init(tmp_path):
    def train_weights(name, steps=20_000, **train_options):
        options = {"algo.approximator": "adaptive", "eval_episodes": 2}
        train(
            "dc-motor",
            algo="sarsa",
            steps=steps,
            out=tmp_path / name,
            settings=options,
            **train_options,
        )
        return load_policy(tmp_path / name).weights

    weights = train_weights("a")
    np.testing.assert_equal(weights, train_weights("b"))
    assert (weights["linear/weights"] != train_weights("c", seed=1)["linear/weights"]).any()
    for continued in (train_weights("b", 20_032), train_weights("d", 32, init=tmp_path / "a")):
        assert 0 < (continued["linear/weights"] != weights["linear/weights"]).mean() < 0.1
    assert RunDirectory(tmp_path / "b").load_result()["steps"] == 20_032


@pytest.mark.parametrize(
    ("task", "algo", "approximator"),
    [
        *(
            ("dc-motor", "sarsa", approximator)
            for approximator in (
                "tiles",
                "adaptive",
                "coarse",
                "kanerva",
                "rbf",
                "polynomial",
                "fuzzy",
            )
        ),
        ("dc-motor", "fuzzy-q-iteration", None),
        ("Taxi-v4", "q-learning", None),
        ("cliff", "value-iteration", None),
    ],
)
def test_linear_policy_export(task, algo, approximator, tmp_path):
    settings = {"eval_episodes": 1} | ({"algo.approximator": approximator} if approximator else {})
    train(task, algo=algo, steps=10_000, out=tmp_path / "run", settings=settings)
    assert export(tmp_path / "run", tmp_path / "a.onnx")["largest_difference"] < 1e-5


def test_solver_run_resumes_after_interrupted_evaluation(tmp_path):
    first_result = train("cliff", algo="value-iteration", out=tmp_path)
    RunDirectory(tmp_path).result_file.unlink()
    assert train("cliff", out=tmp_path)["eval"] == first_result["eval"]


@pytest.mark.long
def test_tabular_policy_serving(tmp_path):
    train("paper-toss", algo="policy-iteration", out=tmp_path)
    endpoint = Endpoint(load_policy(tmp_path), {})
    request = endpoint.parse_request(b'{"observation": [0, 1]}')
    assert endpoint.compute_responses([request]) == [{"action": 8 + 180}]


@pytest.mark.long
def test_sweep_and_evaluation_on_ray(ray_session, tmp_path):
    result = sweep(
        "cliff", {"algo": ["q-learning", "sarsa"]}, seeds=1, early_stop=False, out=tmp_path
    )
    scores = {
        name: summary["metrics"]["return"]["mean"] for name, summary in result["settings"].items()
    }
    assert scores == {"algo=q-learning": -13, "algo=sarsa": -17}
    assert evaluate("MountainCar-v0", "fuzzy-q-iteration", workers=1, episodes=4) == evaluate(
        "MountainCar-v0", "fuzzy-q-iteration", episodes=4
    )
