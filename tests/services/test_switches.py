"""Planning, training, calibration and playback on the `switches` task."""

import json
import tomllib

import gymnasium
import numpy as np
import pytest

from simyard.controllers.low_level.household import Skills
from simyard.controllers.policies.policy import Policy
from simyard.services import InputError, calibrate, compare, evaluate, play, solve, train
from simyard.services.agents.resolution import bind_agent
from simyard.services.config.loader import load_config
from simyard.sims.rendering.palette import GREEN

SMALL_SETTINGS = {"task.plan": ["*..#.*", "S..D..", ".F.#.*"]}
PHYSICS_SETTINGS = SMALL_SETTINGS | {"task.controller": "physical"}


def get_metric_means(result):
    return {name: estimate["mean"] for name, estimate in result["metrics"].items()}


def test_planner_ranking():
    settings = {"algo.expansions": 5}
    agents = ["aems2", "patrol", "qmdp", "optimal"]
    results = compare("switches", agents, episodes=30, workers=0, settings=settings)["agents"]
    assert results["patrol"]["difference"]["return"]["high"] < -1
    assert results["qmdp"]["difference"]["return"]["mean"] < 0
    assert results["optimal"]["difference"]["return"]["low"] > 0
    assert [result["privileged"] for result in results.values()] == [[], [], [], ["switches"]]
    assert get_metric_means(results["patrol"])["success"] == 1
    assert get_metric_means(results["aems2"])["wrong_flips"] == 0


def test_aems2_reuses_search_tree():
    bound_agent = bind_agent("switches", "aems2", load_config(None, None))
    agent = bound_agent.agent
    envs = gymnasium.make_vec("simyard/Switches-v0")
    trees = []
    observations, _ = envs.reset(seed=0)
    terminated = False
    while not terminated:
        observations, _, (terminated,), *_ = envs.step(agent.act(observations))
        trees.append(agent._env_states[0][0])
    assert len(trees) > 50
    assert all(tree is trees[0] for tree in trees)


def test_q_learning_is_optimal_and_transfers_to_physics(tmp_path):
    settings = SMALL_SETTINGS | {"task.observed": True, "video": False}
    train("switches", algo="q-learning", steps=10**6, out=tmp_path, settings=settings)
    results = compare("switches", ["optimal", tmp_path], episodes=2000, workers=0)["agents"]
    optimal, learned = results.values()
    assert learned["difference"]["return"]["mean"] == pytest.approx(0, abs=0.02)
    value = solve("switches", settings=SMALL_SETTINGS | {"task.observed": True})["start_value"]
    assert optimal["metrics"]["return"]["low"] < value < optimal["metrics"]["return"]["high"]
    hidden_settings = PHYSICS_SETTINGS | {"task.observed": False}
    assert (
        get_metric_means(evaluate("switches", tmp_path, episodes=3, settings=hidden_settings))[
            "success"
        ]
        == 1
    )


@pytest.mark.long
def test_calibrated_grid_matches_physics(cli, tmp_path):
    (tmp_path / "home.txt").write_text("\n".join(SMALL_SETTINGS["task.plan"]))
    arguments = "--set", "task.plan=home.txt", "--episodes", 12, "--out", "a.toml", "--json"
    printed = json.loads(cli("calibrate", "switches", *arguments).stdout)["settings"]
    written = tomllib.loads((tmp_path / "a.toml").read_text())["task"]
    assert written.pop("plan") == str(tmp_path / "home.txt")
    assert written == pytest.approx(
        {name: estimate["mean"] for name, estimate in printed.items()}, abs=1e-5
    )
    calibrated_settings = {"task": written, "seed": 1} | SMALL_SETTINGS
    agents = ["aems2", "aems2@physical"]
    results = compare("switches", agents, episodes=8, workers=0, settings=calibrated_settings)
    grid, physics = results["agents"].values()
    assert get_metric_means(physics)["return"] == pytest.approx(
        get_metric_means(grid)["return"], rel=0.05
    )
    assert get_metric_means(physics)["time"] == pytest.approx(
        get_metric_means(grid)["time"], rel=0.2
    )
    assert get_metric_means(physics)["success"] == 1
    assert get_metric_means(physics)["collided"] == 0


class StallingSkills(Skills):
    """Commands zero speed on every third drive."""

    drive_count = 0

    def carry_out(self, commands):
        self.drive_count += commands[0] < 4
        super().carry_out(commands)

    def steer(self, indices, goals):
        return super().steer(indices, goals) * (self.drive_count % 3 != 0)


def test_calibration_and_planning_with_stalling_controller():
    settings = SMALL_SETTINGS | {"task.controller": StallingSkills}
    estimates = calibrate("switches", episodes=1, settings=settings)["settings"]
    assert estimates["stall"]["mean"] == pytest.approx(1 / 3, abs=0.05)
    assert (
        get_metric_means(evaluate("switches", "aems2", episodes=1, settings=settings))["success"]
        == 1
    )


def test_in_place_calibration_preserves_other_settings(tmp_path):
    (path := tmp_path / "a.toml").write_text('seed = 4\n[task]\nplan = ["S*"]\n[algo]\ncaution = 2')
    calibrate("switches", config=path, out=path, episodes=1)
    written = tomllib.loads(path.read_text())
    assert written["seed"] == 4
    assert written["algo"] == {"caution": 2}
    assert written["task"]["slip"] == 0


def test_calibration_requires_physics():
    with pytest.raises(InputError, match="Valid choices: switches"):
        calibrate("cliff")
    with pytest.raises(InputError, match="is the model itself"):
        calibrate("switches", settings={"task.controller": "grid"})


@pytest.mark.long
def test_drive_track_policy_as_controller(tmp_path, monkeypatch):
    train("drive-track", steps=1, envs=2, workers=0, out=tmp_path, settings={"eval_episodes": 1})
    agent = f"patrol@{tmp_path}"
    settings = SMALL_SETTINGS | {"task.episode_steps": 30}
    untrained = get_metric_means(evaluate("switches", agent, episodes=1, settings=settings))

    def steer_to_goal(_, observations, indices):
        bearing = np.arctan2(*np.sinh(observations[:, [3, 2]]).T)
        return np.column_stack([observations[:, 2] / 2 * (abs(bearing) < 0.2), 2 * bearing]).clip(
            -1, 1
        )

    monkeypatch.setattr(Policy, "act", steer_to_goal)
    scripted = get_metric_means(evaluate("switches", agent, episodes=1, settings=settings))
    assert untrained["length"] == 30
    assert scripted["length"] < 30
    assert scripted["success"] == 1


def test_video_shows_planned_tour(monkeypatch, tmp_path):
    green_pixel_counts = []

    def count_green_pixels(frames, fps, path):
        green_pixel_counts.append((next(frames)[60:] == GREEN).all(axis=2).sum())
        path.touch()

    monkeypatch.setattr("simyard.services.evaluation.playback.encode_video", count_green_pixels)
    for agent in ("aems2", "random"):
        play("switches", agent, out=tmp_path / "a.mp4", settings=SMALL_SETTINGS)
    assert green_pixel_counts[0] > 100
    assert green_pixel_counts[1] == 0
