"""The built-in tasks, with settings that make them small enough for tests."""

import gymnasium

from simyard.services.tasks.registry import TASKS

ROBOT_TASKS = [name for name in TASKS if "arm" in name or "keeper" in name or name == "elevators"]
SMALL_SETTINGS = {
    "channels": {"side": 4, "channels": 14, "calls": 40, "minutes": 4},
    "inventory": {"episode_steps": 100},
    "job-shop": {"jobs": 6, "machines": 4},
    "switches": {"plan": ["*..#.*", "S..D..", ".F.#.*"]},
    "transfer-line": {"episode_steps": 100},
}


def make_small_env(name, num_envs=None):
    arguments = TASKS[name].gym_id, num_envs
    settings = SMALL_SETTINGS.get(name, {})
    return (
        gymnasium.make_vec(*arguments, **settings)
        if num_envs
        else gymnasium.make(*arguments, **settings)
    )


def supports_rendering(name):
    """Return False for the tracking tasks, which only train a controller."""
    return not name.endswith("-track")
