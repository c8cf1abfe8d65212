"""Training on real Ray actors."""

import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from tiny_envs import ContextualBanditEnv, CorridorEnv, FaultyEnv

from simyard.services import InputError, RunError, evaluate, load_policy, train
from simyard.services.runs.directory import RunDirectory

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("ray_session")]
# Half a CPU per rollout worker, so that two workers fit on a machine with one CPU.
SMALL_SETTINGS = {"cluster.sim_cpus": 0.5, "eval_episodes": 40, "video": False}


@pytest.mark.parametrize(
    ("task", "envs", "workers"),
    [("arm-reach", 5, 2), ("CartPole-v1", 96, 2), ("Pendulum-v1", 3, 1)],
)
def test_policy_is_independent_of_worker_count(task, envs, workers, tmp_path):
    def train_and_summarize(workers, seed=1):
        out = tmp_path / f"{workers}-{seed}"
        result = train(
            task,
            steps=8000,
            envs=envs,
            workers=workers,
            seed=seed,
            out=out,
            settings=SMALL_SETTINGS,
        )
        return (out / "policy.safetensors").read_bytes(), result["eval"], result["steps"]

    expected = train_and_summarize(0)
    assert train_and_summarize(workers) == expected
    assert train_and_summarize(0, seed=2)[0] != expected[0]


def test_rollout_worker_has_real_home_and_no_jax(tmp_path):
    home = Path.home()

    class InspectingEnv(CorridorEnv):
        def step(self, action):
            import sys

            observation, _, *rest = super().step(action)
            return observation, float(Path.home() == home and "jax" not in sys.modules), *rest

    result = train(InspectingEnv, steps=1, workers=1, out=tmp_path)
    assert result["eval"]["metrics"]["return"]["mean"] == 3


def test_distributed_evaluation_matches_local():
    distributed = evaluate(ContextualBanditEnv, "random", workers=2, settings=SMALL_SETTINGS)
    assert distributed == evaluate(ContextualBanditEnv, "random", settings=SMALL_SETTINGS)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("exception", rf"(?s){FaultyEnv.__module__}.py.*the gearbox broke"),
        ("reward", r"Environment \d+ gave a NaN or infinite reward at its step 300"),
    ],
)
def test_env_error_in_actor_keeps_last_checkpoint(fault, message, tmp_path):
    with pytest.raises(RunError, match=message):
        train(partial(FaultyEnv, fault), workers=1, out=tmp_path)
    assert RunDirectory(tmp_path).load_latest_checkpoint().counters.steps == 4096
    assert np.isfinite(load_policy(tmp_path)([0, 0])).all()


def test_unserializable_or_unschedulable_run_is_rejected(tmp_path):
    lock = threading.Lock()
    with pytest.raises(InputError, match="cannot be serialized"):
        train(lambda: lock and CorridorEnv(), workers=1, out=tmp_path)
    with pytest.raises(InputError, match="need 99 GPUs"):
        train(CorridorEnv, workers=1, out=tmp_path, settings={"cluster.learner_gpus": 99})


def test_rendered_outputs_are_independent_of_worker_count(tmp_path):
    def render_outputs(workers):
        settings = SMALL_SETTINGS | {"video": True}
        train(
            "CartPole-v1", steps=1, workers=workers, out=tmp_path / str(workers), settings=settings
        )
        run_directory = RunDirectory(tmp_path / str(workers))
        return run_directory.video_file.read_bytes(), run_directory.curve_file.exists()

    video, has_curve = render_outputs(2)
    assert has_curve
    assert video == render_outputs(0)[0]
