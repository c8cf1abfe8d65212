"""An environment that sleeps instead of computing, so that two cores can emulate many."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box


class SleepEnv(gymnasium.Env):
    """Each step sleeps for `step_seconds`.

    Each process records the time of its first step in `directory`. The first process to do so is
    the straggler, whose steps take `slowdown` times as long.
    """

    observation_space = Box(-1, 1, (24,))
    action_space = Box(-1, 1, (6,))

    def __init__(self, directory: str, step_seconds: float, slowdown: float = 1) -> None:
        self.directory = Path(directory)
        self.step_seconds = step_seconds
        self.slowdown = slowdown
        self.step_count = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 24).astype(np.float32)
        return self.state, {}

    def step(self, action: Any) -> Any:
        if not self.step_count:
            pid = str(os.getpid())
            with suppress(FileExistsError):
                (self.directory / f"pid-{pid}").symlink_to(str(time.time()))
            with suppress(FileExistsError):
                (self.directory / "first").symlink_to(pid)
            if (self.directory / "first").readlink().name == pid:
                self.step_seconds *= self.slowdown
        time.sleep(self.step_seconds)
        self.step_count += 1
        return self.state, -abs(float(action[0])), False, self.step_count % 100 == 0, {}


def read_first_step_times(directory: Path) -> dict[int, float]:
    """Return the time of each process's first step, by PID."""
    return {int(link.name[4:]): float(link.readlink().name) for link in directory.glob("pid-*")}
