"""A learned controller under a planner, the user's own robot in a run, and `compare`."""

import json
import shutil

import numpy as np
import pytest
from scipy import stats
from urdf_builders import make_arm_urdf

from simyard.services import InputError, compare, evaluate, play, train
from simyard.services.evaluation.confidence_intervals import compute_paired_proportion_interval

SHORT_EVALUATION = {"eval_episodes": 4, "video": False}


def train_short_run(task, out, steps=1, **settings):
    return train(
        task,
        steps=steps,
        workers=0,
        out=out,
        settings={**SHORT_EVALUATION, "task": settings},
        progress=False,
    )


def evaluate_save_rate(agent, **settings):
    return evaluate("goalkeeper", agent, episodes=200, settings=settings)["metrics"]["success"][
        "mean"
    ]


@pytest.fixture(scope="module")
def tracker(tmp_path_factory):
    return train_short_run(
        "keeper-track", tmp_path_factory.mktemp("runs") / "tracker", 100_000, history=1
    )["run"]


@pytest.mark.long
def test_run_with_frozen_controller_is_self_contained(tracker, tmp_path):
    controller_run = shutil.copytree(tracker, tmp_path / "low")
    planner_run = tmp_path / "high"
    assert evaluate_save_rate("intercept", **{"task.controller": controller_run}) > 0.85
    scores = train_short_run("goalkeeper", planner_run, 120_000, controller=controller_run)["eval"]
    shutil.rmtree(controller_run)
    moved_run = shutil.move(planner_run, tmp_path / "elsewhere")
    assert evaluate("goalkeeper", moved_run, episodes=4) == scores
    assert evaluate_save_rate(moved_run) > 0.6
    assert (
        train_short_run("goalkeeper", moved_run, 130_000, controller=controller_run)["steps"]
        >= 130_000
    )
    with pytest.raises(InputError, match=r"task\.controller is not what"):
        train_short_run("goalkeeper", moved_run, 140_000, controller="servo")


@pytest.mark.long
def test_ik_with_learned_torque_controller(tmp_path):
    train_short_run("arm-track", tmp_path, 400_000, robot="two-link")
    result = evaluate(
        "arm-reach", f"ik@{tmp_path}", episodes=30, settings={"task.robot": "two-link"}
    )
    assert result["metrics"]["success"]["mean"] > 0.8
    with pytest.raises(InputError, match="trained for two-link, not iiwa"):
        evaluate("arm-reach", f"ik@{tmp_path}")


def test_run_stores_robot_and_detects_changes(tmp_path):
    urdf_path = tmp_path / "mine.urdf"
    run = tmp_path / "run"
    urdf_path.write_text(make_arm_urdf())
    scores = train_short_run("arm-reach", run, robot=urdf_path)["eval"]
    urdf_path.write_text(make_arm_urdf().replace("<link", "<!-- tidied --> <link"))
    assert train_short_run("arm-reach", run, robot=urdf_path)["eval"] == scores
    urdf_path.write_text(make_arm_urdf(1.1))
    with pytest.raises(InputError, match=r"task\.robot is not what .*mine\.urdf was"):
        train_short_run("arm-reach", run, 5000, robot=urdf_path)
    urdf_path.unlink()
    assert evaluate("arm-reach", run, episodes=4) == scores
    assert play("arm-reach", run, out=tmp_path / "a.mp4", episodes=1).stat().st_size > 5000
    assert list(compare("arm-reach", [run, "ik"], episodes=2, workers=0)["agents"]) == [
        str(run),
        "ik",
    ]


@pytest.mark.long
@pytest.mark.usefixtures("ray_session")
def test_compare_matches_evaluate_and_paired_t_test(tmp_path):
    agents = compare("goalkeeper", ["follow", "intercept"], episodes=70, workers=2)["agents"]
    returns = []
    for name, agent_result in agents.items():
        evaluation = evaluate("goalkeeper", name, episodes=70, trajectories=tmp_path / "steps.npz")
        assert agent_result["metrics"] == evaluation["metrics"]
        assert agent_result["seconds_per_decision"] > 0
        returns.append(np.load(tmp_path / "steps.npz")["score.return"])
    expected = stats.ttest_rel(*returns[::-1])
    difference = agents["intercept"]["difference"]["return"]
    assert (difference["low"], difference["high"]) == pytest.approx(expected.confidence_interval())
    assert "difference" not in agents["follow"]


def test_paired_interval_coverage_with_rare_differences():
    differences = np.random.default_rng(0).choice([-1, 0, 1], (2000, 60), p=[0.005, 0.97, 0.025])
    intervals = [compute_paired_proportion_interval(sample) for sample in differences]
    coverage = np.mean([interval["low"] <= 0.02 <= interval["high"] for interval in intervals])
    assert coverage > 0.94
    # Coverage alone would accept [-1, 1]. Compare the width with the known-variance z interval's.
    normal_width = 2 * stats.norm.ppf(0.975) * np.sqrt((0.03 - 0.02**2) / 60)
    mean_width = np.mean([interval["high"] - interval["low"] for interval in intervals])
    assert mean_width < 2 * normal_width


def test_compare_rejects_conflicting_task_settings(tmp_path):
    runs = [tmp_path / "a", tmp_path / "b"]
    train_short_run("goalkeeper", runs[0], sensing="state", controller="volts", history=2)
    train_short_run("goalkeeper", runs[1])
    with pytest.raises(InputError, match=r"task\.sensing, .*a had state; .*b had camera"):
        compare("goalkeeper", runs, workers=0)
    comparison = compare(
        "goalkeeper", runs, episodes=2, workers=0, settings={"task.sensing": "camera"}
    )
    assert [agent_result["controller"] for agent_result in comparison["agents"].values()] == [
        "volts",
        "servo",
    ]
    assert not any(agent_result["privileged"] for agent_result in comparison["agents"].values())
    agents = compare("goalkeeper", [runs[0], "follow", "still"], episodes=2, workers=0)["agents"]
    assert [len(agent_result["privileged"]) for agent_result in agents.values()] == [5, 1, 0]
    with pytest.raises(
        InputError, match=r"commands raw actions, .*servo takes a position.*: volts"
    ):
        evaluate("goalkeeper", f"{runs[0]}@servo")


@pytest.mark.long
def test_compare_cli_agents_and_robustness_table(cli):
    flags = "--episodes=40", "--workers=0", "--vary=task.delay=0,8"
    result = json.loads(cli("compare", "goalkeeper", *flags, "--json").stdout)
    assert list(result["agents"]) == ["intercept", "follow", "still", "random"]
    undelayed_success, delayed_success = (
        agent_result["intercept"]["metrics"]["success"]["mean"]
        for agent_result in result["robustness"].values()
    )
    assert undelayed_success > delayed_success + 0.15
    text = cli("compare", "goalkeeper", *flags, "--set=task.sensing=state").stdout
    assert all(part in text for part in ("paired, less intercept", "follow*", "task.delay=8"))
    torque_comparison = compare(
        "arm-reach", episodes=2, workers=0, settings={"task.controller": "torque"}
    )
    assert list(torque_comparison["agents"]) == ["random"]


def test_trajectories_match_evaluated_episodes(tmp_path):
    result = evaluate("arm-reach", "random", episodes=70, trajectories=tmp_path / "a" / "steps.npz")
    trajectories = np.load(tmp_path / "a" / "steps.npz")
    episode = trajectories["episode"]
    dones = trajectories["terminated"] | trajectories["truncated"]
    assert np.bincount(episode, trajectories["reward"]).mean() == pytest.approx(
        result["metrics"]["return"]["mean"]
    )
    np.testing.assert_equal(dones, np.diff(episode, append=70) == 1)
    np.testing.assert_equal(
        trajectories["next_observation"][:-1][~dones[:-1]],
        trajectories["observation"][1:][~dones[:-1]],
    )
    np.testing.assert_equal(trajectories["observation.angles"], trajectories["observation"][:, :7])


@pytest.mark.parametrize(
    ("agent", "settings", "message"),
    [
        ("rrt", {"controller": "torque"}, "rrt commands joint speeds.*servo, pid, computed-torque"),
        ("ik@pdi", {}, "Unknown task.controller 'pdi'.*a run of arm-track"),
        ("ik", {"controller": "os:getcwd"}, "not a subclass of simyard.services.Controller"),
        ("json:JSONDecoder", {}, "not a subclass of simyard.services.Planner"),
        ("ik", {"robot": "pand"}, "Did you mean 'panda'"),
        ("ik", {"sparse": True, "history": 2}, "task.sparse is incompatible"),
    ],
)
def test_incompatible_components_are_rejected(agent, settings, message):
    with pytest.raises(InputError, match=message):
        evaluate("arm-reach", agent, settings={"task": settings})


@pytest.mark.long
def test_controller_from_wrong_tracking_task_is_rejected(tracker):
    with pytest.raises(InputError, match=r"a run of keeper-track.*simyard train arm-track"):
        evaluate("arm-reach", f"ik@{tracker}")
