"""Step rates under random actions. This uses only Gymnasium's API, so the release can run it."""

import itertools
import time
from collections.abc import Callable
from contextlib import closing

import gymnasium

import simyard.services  # noqa: F401


def measure_call_rate(function: Callable[[], object], seconds: float) -> float:
    """Return the calls per second, after one call that warms up."""
    function()
    start_time = time.perf_counter()
    call_count = 0
    while (elapsed_seconds := time.perf_counter() - start_time) < seconds:
        function()
        call_count += 1
    return call_count / elapsed_seconds


def measure_step_rate(seed: int, env_id: str, num_envs: int | None, settings: dict) -> list[float]:
    """Return steps per second with resets, and simulated seconds per second.

    With `num_envs` None, the environment is from `gymnasium.make`.
    """
    make_env = gymnasium.make_vec if num_envs else gymnasium.make
    with closing(
        make_env(env_id, **settings, **({"num_envs": num_envs} if num_envs else {}))
    ) as env:
        env.reset(seed=seed)
        env.action_space.seed(seed)
        actions = itertools.cycle([env.action_space.sample() for _ in range(101)])

        def take_steps() -> None:  # Enough for most tasks' episodes to end.
            for action in itertools.islice(actions, 100):
                _, _, terminated, truncated, _ = env.step(action)
                if not num_envs and (terminated or truncated):
                    env.reset()

        rate = 100 * (num_envs or 1) * measure_call_rate(take_steps, 1)
        # panda-gym declares no frame rate.
        fps = env.metadata.get("render_fps") or 1 / env.unwrapped.sim.dt
        return [rate, rate / fps]
