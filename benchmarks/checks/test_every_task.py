"""Every built-in task is learned with its default settings."""

import subprocess
import sys

import imageio_ffmpeg
import pytest
from small_tasks import ROBOT_TASKS, SMALL_SETTINGS, make_small_env, supports_rendering

from simyard.services import evaluate, load_policy, train
from simyard.services.tasks.registry import TASKS

pytestmark = pytest.mark.parametrize("name", TASKS)
STEPS = {"arm-reach": 40_000, "arm-track": 40_000, "drive-track": 16_000, "switches": 600_000}
STEPS |= {"backgammon": 150_000, "channels": 200_000, "inventory": 200_000, "job-shop": 50_000}
STEPS |= {"transfer-line": 300_000}
STEPS |= dict.fromkeys(("arm-push", "arm-pick", "arm-stack", "arm-skills"), 20_000)


def test_short_run_beats_random_and_loads_without_ray_or_jax(name, tmp_path):
    run = tmp_path / "run"
    # A random policy often finds the cleaning robot's can, so that task needs more episodes.
    episodes = 1000 if name == "cleaning-robot" else 40
    result = train(
        name,
        steps=STEPS.get(name, 10**6 if TASKS[name].is_schematic else 100_000),
        workers=0,
        out=run,
        settings={"eval_episodes": episodes, "task": SMALL_SETTINGS.get(name, {})},
    )
    assert result["eval"] == evaluate(name, run, episodes=episodes)
    random_result = evaluate(
        name, "random", episodes=episodes, settings={"task": SMALL_SETTINGS.get(name, {})}
    )
    assert result["eval"]["metrics"]["return"]["low"] > random_result["metrics"]["return"]["high"]
    if supports_rendering(name) and name in (*ROBOT_TASKS, "switches"):
        assert imageio_ffmpeg.count_frames_and_secs(run / "video.mp4")[0] > 10
    with make_small_env(name) as env:
        assert env.action_space.contains(load_policy(run)(env.reset(seed=0)[0]))
    script = (
        "import sys; from simyard.services import load_policy; load_policy(sys.argv[1]);"
        "print({'ray', 'jax'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, run], text=True) == "set()\n"
