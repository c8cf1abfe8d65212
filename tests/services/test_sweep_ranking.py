"""Early stopping bounds its false stop rate, and only comparable configurations are co-ranked."""

import json

import gymnasium
import numpy as np
import pytest
from scipy import stats

from simyard.services import InputError, sweep
from simyard.services.cli import tasks
from simyard.services.runs.directory import RunDirectory
from simyard.services.sweeps.early_stopping import is_significantly_worse
from simyard.services.sweeps.state import MILESTONES, ConfigRecord, SweepState


def make_record(settings=None, steps=100, seconds=None, task="maze", task_settings=None):
    fixed = {"task": [task, "", task_settings or {}], "algo": {"name": "ppo"}, "envs": 4}
    return ConfigRecord(settings or {}, fixed, [steps, seconds])


def simulate_sweep(directory, returns):
    """Return which configurations stop, for `returns` of shape [configs, seeds, milestones]."""
    sweep_state = SweepState(RunDirectory(directory))
    for index in range(len(returns)):
        sweep_state.register_config(str(index), make_record(), range(returns.shape[1]))
    for index, seed in np.ndindex(returns.shape[:2]):
        sweep_state.record_report(
            str(index), seed, {"marks": dict(zip(MILESTONES, returns[index, seed], strict=True))}
        )
    config_results = sweep_state.build_summary()["settings"]
    return ["stopped_at" in config_results[str(index)] for index in range(len(returns))]


def record_sweep(directory, records_and_returns):
    sweep_state = SweepState(RunDirectory(directory))
    for name, (record, mean_return) in records_and_returns.items():
        sweep_state.register_config(name, record, [0])
        sweep_state.record_report(name, 0, {"scores": {"return": mean_return}})
    sweep_state.write_file()
    return sweep_state.build_summary()


@pytest.mark.parametrize(("setting_count", "seed_count"), [(2, 3), (6, 2), (6, 3), (12, 3), (6, 8)])
def test_equal_settings_are_rarely_stopped(tmp_path, setting_count, seed_count):
    shape = 360 // setting_count, setting_count, seed_count, len(MILESTONES)
    sweeps = np.random.default_rng(0).normal(size=shape)
    assert np.mean([simulate_sweep(tmp_path, returns) for returns in sweeps]) <= 0.05


def test_equal_bimodal_settings_are_rarely_stopped(tmp_path):
    rng = np.random.default_rng(0)
    sweeps = 100 * rng.integers(2, size=(30, 12, 3, 1)) + rng.normal(size=(30, 12, 3, 3))
    assert np.mean([simulate_sweep(tmp_path, returns) for returns in sweeps]) <= 0.05


@pytest.mark.parametrize(
    ("setting_count", "seed_count", "gap"), [(2, 3, 5), (6, 3, 6), (12, 3, 8), (6, 5, 4)]
)
def test_clearly_worse_setting_is_stopped(tmp_path, setting_count, seed_count, gap):
    sweeps = np.random.default_rng(0).normal(size=(20, setting_count, seed_count, len(MILESTONES)))
    sweeps[:, -1] -= gap
    assert np.mean([simulate_sweep(tmp_path, returns)[-1] for returns in sweeps]) >= 0.9


def test_threshold_matches_corrected_t_test():
    returns = [1.0, 2.5, 4.0]
    competitor = [19.0, 22.0, 27.0, 24.0]
    p_value = max(
        stats.ttest_ind(returns, competitor, equal_var=equal_var, alternative="less").pvalue
        for equal_var in (True, False)
    )
    max_analysis_count = int(0.05 / p_value)
    assert is_significantly_worse(returns, [competitor], max_analysis_count)
    assert not is_significantly_worse(returns, [competitor], max_analysis_count + 1)
    assert not is_significantly_worse(returns, [competitor, []], max_analysis_count)


def test_deterministic_settings_are_compared():
    assert is_significantly_worse([1, 1], [[2, 2]], 3)
    assert not is_significantly_worse([2, 2], [[2, 2]], 3)
    assert not is_significantly_worse([3, 3], [[2, 2]], 3)


def test_earlier_budget_is_ranked_separately(tmp_path):
    record_sweep(tmp_path, {"a": (make_record(), 1), "b": (make_record(), 9)})
    result = record_sweep(tmp_path, {name: (make_record(steps=200), 5) for name in "ac"})
    assert list(result["settings"]) == ["a", "c"]
    (group,) = result["earlier"]
    assert group["budget"] == {"steps": 100, "seconds": None}
    assert list(group["settings"]) == ["b"]
    assert SweepState(RunDirectory(tmp_path)).build_summary() == result


def test_command_prints_a_table_for_each_budget(tmp_path, monkeypatch, capfd):
    record_sweep(tmp_path, {"short": (make_record(), 9)})
    result = record_sweep(tmp_path, {"long": (make_record(steps=200), 5)})
    monkeypatch.setattr("simyard.services.sweep", lambda *_, **__: result)
    tasks.run_sweep("maze")
    latest_table, earlier_table = capfd.readouterr().out.split("(steps=100):")
    assert "long" in latest_table
    assert "short" not in latest_table
    assert "short" in earlier_table


@pytest.mark.parametrize("change", [{"task": "cliff"}, {"task_settings": {"noise": 1}}])
def test_earlier_task_is_ranked_separately(tmp_path, change):
    record_sweep(tmp_path, {"a": (make_record(), 1)})
    assert list(record_sweep(tmp_path, {"b": (make_record(**change), 2)})["settings"]) == ["b"]


@pytest.mark.parametrize(
    "record",
    [
        make_record(),
        make_record({"steps": 200}, steps=200),
        make_record({"task.noise": 1}, task_settings={"noise": 1}),
    ],
)
def test_varied_budget_or_task_setting_shares_the_table(tmp_path, record):
    record_sweep(tmp_path, {"a": (make_record(), 1)})
    result = record_sweep(tmp_path, {"b": (record, 2)})
    assert list(result["settings"]) == ["b", "a"]
    assert "earlier" not in result


def test_default_budgets_of_one_command_share_the_table(tmp_path):
    records = {"ppo": (make_record(steps=900), 1), "sac": (make_record(steps=100), 2)}
    assert list(record_sweep(tmp_path, records)["settings"]) == ["sac", "ppo"]


@pytest.mark.parametrize("budget", [{"steps": 50}, {"steps": None, "seconds": 5}])
def test_lower_budget_is_rejected(tmp_path, budget):
    record_sweep(tmp_path, {"a": (make_record(), 1)})
    with pytest.raises(InputError, match="steps=100, which cannot be lowered"):
        record_sweep(tmp_path, {"a": (make_record(**budget), 1)})


def test_format_1_loads_with_secrets_redacted(tmp_path):
    stored_record = {
        "settings": {},
        "fixed": {
            "task": ["maze", "", {"api_key": "hunter22"}],
            "algo": {"name": "ppo"},
            "envs": 4,
        },
        "budget": [100, None],
        "runs": {"0": {"marks": {"25": 1.0}, "scores": {"return": 7.0}}},
        "stopped_at": None,
    }
    stored = {"format": 1, "entries": {"a": stored_record, "b": stored_record}}
    (tmp_path / "sweep.json").write_text(json.dumps(stored))
    sweep_state = SweepState(RunDirectory(tmp_path))
    config_results = sweep_state.build_summary()["settings"]
    assert list(config_results) == ["a", "b"]
    assert config_results["a"]["metrics"]["return"]["mean"] == 7
    assert sweep_state.register_config(
        "a", make_record(task_settings={"api_key": "<redacted>"}), [0, 1]
    ) == [1]
    sweep_state.write_file()
    assert "hunter22" not in (tmp_path / "sweep.json").read_text()


def test_malformed_sweep_file_is_rejected(tmp_path):
    record_sweep(tmp_path, {"a": (make_record(), 1)})
    stored = json.loads((tmp_path / "sweep.json").read_text())
    stored["entries"]["a"]["runs"]["0"]["scores"] = ["high"]
    (tmp_path / "sweep.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=r"entries\.a\.runs\.0\.scores"):
        SweepState(RunDirectory(tmp_path))


def test_sweep_stores_no_secret(tmp_path, monkeypatch):
    def make_env(api_key="", url=""):
        return gymnasium.make("CartPole-v1")

    def fail_trials(trials, on_report, *_):
        assert trials[0].config_values["task"]["api_key"] == "hunter22"
        on_report(0, {"scores": {"return": 1.0}})
        return {1: "The server rejected hunter22"}

    monkeypatch.setattr("simyard.cluster.tune.run_trials", fail_trials)
    vary = {"task.url": ["https://me:swordfish@a.test", "https://me:swordfish@b.test"]}
    result = sweep(make_env, vary, seeds=1, out=tmp_path, settings={"task.api_key": "hunter22"})
    text = json.dumps(result) + (tmp_path / "sweep.json").read_text()
    assert "The server rejected" in text
    assert "hunter22" not in text
    assert "swordfish" not in text
    with pytest.raises(InputError, match="Secrets are left out of names"):
        sweep(make_env, {"task.api_key": ["first-key", "second-key"]}, out=tmp_path)
