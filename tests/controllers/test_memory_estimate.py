"""The peak memory of training on images, compared with its estimate."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces

from simyard.controllers.learning.rollout.collector import Collector
from simyard.controllers.learning.rollout.memory_estimate import estimate_peak_bytes
from simyard.controllers.policies.network import init_weights
from simyard.services import InputError, train
from simyard.services.config.loader import load_config
from simyard.services.training.resolution import resolve_run


class ImageEnv(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, side=84, dtype=np.uint8):
        self.observation_space = spaces.Box(0, 255, (side, side, 3), dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._capture_frame(), {}

    def step(self, action):
        self.step_count += 1
        return self._capture_frame(), float(action), False, self.step_count == 20, {}

    def _capture_frame(self):
        space = self.observation_space
        return np.full(space.shape, self.np_random.integers(256), space.dtype)


def make_resolved_run(task, algo, steps=None, settings=None):
    return resolve_run(
        task, load_config(None, settings, algo=algo, steps=steps, workers=0), None, None
    )


def print_peak_bytes(algo, steps, settings, output_directory):
    """Runs in a subprocess. VmHWM, unlike ru_maxrss, is not inherited from the parent."""
    settings = settings | {"video": False, "eval_episodes": 1}
    train(ImageEnv, algo=algo, steps=steps, workers=0, out=output_directory, settings=settings)
    status = Path("/proc/self/status").read_text()
    print(1024 * int(status.partition("VmHWM:")[2].split()[0]))


@pytest.mark.long
@pytest.mark.skipif(not psutil.LINUX, reason="Reads /proc")
@pytest.mark.parametrize(
    ("algo", "steps", "settings"),
    [("ppo", 8000, {"algo.epochs": 1}), ("dqn", 6000, {"algo.warmup": 5900})],
)
def test_estimate_bounds_measured_peak(algo, steps, settings, tmp_path):
    call = f"print_peak_bytes({algo!r}, {steps}, {settings!r}, {str(tmp_path / 'run')!r})"
    command = [sys.executable, "-c", f"from {Path(__file__).stem} import *; {call}"]
    # The estimate includes the compiler's memory, which a cached program would not use.
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax")}
    output = subprocess.check_output(command, cwd=Path(__file__).parent, env=environment, text=True)
    training_spec = make_resolved_run(ImageEnv, algo, steps, settings).training_spec
    estimate = estimate_peak_bytes(
        training_spec.settings,
        training_spec.rollout_spec.policy_spec,
        num_envs=training_spec.rollout_spec.num_envs,
        steps=steps,
        num_workers=0,
    )
    assert estimate < 2e9
    assert 0.6 * estimate < int(output.split()[-1]) < estimate


def test_images_stay_uint8_in_experience():
    resolved_run = make_resolved_run(partial(ImageEnv, 2), "ppo", settings={"algo.hidden": []})
    weights = init_weights("actor", (12, 2), 1.0, np.random.default_rng(0))
    weights |= {"mean": np.zeros(12, np.float32), "scale": np.ones(12, np.float32)}
    collector = Collector(resolved_run.source, resolved_run.training_spec.rollout_spec, range(2))
    experience = collector.collect_fragment(weights, 30).experience
    assert experience.observations.dtype == np.uint8
    assert experience.next_observations.dtype == np.uint8


def test_oversized_update_is_rejected():
    """One copy of its experience takes 0.8 GB."""
    with pytest.raises(InputError, match=r"An update of 4,096 samples .* the limit is 4"):
        make_resolved_run(partial(ImageEnv, 128, np.float32), "ppo", settings={"algo.horizon": 256})


def test_default_image_horizon_is_longest_that_fits_with_workers():
    training_spec = make_resolved_run(partial(ImageEnv, 100, np.float32), "ppo").training_spec
    settings = training_spec.settings
    estimate_bytes = partial(
        estimate_peak_bytes,
        policy_spec=training_spec.rollout_spec.policy_spec,
        num_envs=training_spec.rollout_spec.num_envs,
        steps=None,
        num_workers=2,
    )
    assert estimate_bytes(settings) <= 4 * 2**30
    assert estimate_bytes(settings.model_copy(update={"horizon": settings.horizon + 1})) > 4 * 2**30


def test_default_image_replay_fits_limit():
    assert 25_000 < make_resolved_run(ImageEnv, "dqn").training_spec.settings.replay < 40_000
