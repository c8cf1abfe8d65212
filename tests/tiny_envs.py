"""Environments small enough that their optimal values and policies are known."""

import os
import time
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv


class CorridorEnv(gymnasium.Env):
    """Three steps with a reward of 1 each, then termination or truncation, as `ending` says.

    The observation is the position. The step from 2 leads to 1 again, so that the true last
    observation differs from the next episode's first.
    """

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def __init__(self, ending="truncated", duration=None, rewards=(1, 1, 1)):
        self.ending = ending
        self.rewards = rewards
        self.info = {} if duration is None else {"duration": duration}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return 0, {}

    def step(self, action):
        reward = self.rewards[self.position]
        is_last = self.position == 2
        self.position = 1 if is_last else self.position + 1
        done_flags = is_last and self.ending == "terminated", is_last and self.ending == "truncated"
        return self.position, reward, *done_flags, dict(self.info)


def make_corridor_vector(mode, num_envs=8, **kwargs):
    return SyncVectorEnv([lambda: CorridorEnv(**kwargs)] * num_envs, autoreset_mode=mode)


class ContextualBanditEnv(gymnasium.Env):
    """One step with two contexts. The reward is 1 minus the distance to the best action."""

    observation_space = spaces.Discrete(2)

    def __init__(self, kind="discrete"):
        self.action_space, self.best_actions = {
            "discrete": (spaces.Discrete(3, start=-1), [-1, 1]),
            "multi": (spaces.MultiDiscrete([2, 4], start=[0, 5]), [[0, 8], [1, 6]]),
            "binary": (spaces.MultiBinary(2), [[0, 1], [1, 0]]),
            "box": (spaces.Box(10, 30, (1, 2)), [[[14, 25]], [[27, 18]]]),
        }[kind]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.context = int(self.np_random.integers(2))
        return self.context, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        error = float(np.abs(action - np.array(self.best_actions[self.context])).max())
        return self.context, 1 - error, True, False, {"is_success": error < 1}


def make_box_action_env(action_dim):
    """Return an environment with `action_dim` continuous actions, which cannot be stepped."""
    env = ContextualBanditEnv("box")
    env.action_space = spaces.Box(-1, 1, (action_dim,))
    return env


class MaskedEnv(gymnasium.Env):
    """Action k has reward k, and a masked action raises. `mask_source` selects the mask's API."""

    action_space = spaces.Discrete(4)

    def __init__(self, mask_source="observation"):
        self.mask_source = mask_source
        self.observation_space = spaces.Box(0, 1, (1,))
        if mask_source == "observation":
            subspaces = {"x": self.observation_space, "action_mask": spaces.MultiBinary(4)}
            self.observation_space = spaces.Dict(subspaces)
        if mask_source == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._observe()

    def step(self, action):
        if not self.mask[action]:
            raise ValueError("a forbidden action")
        success = action == np.flatnonzero(self.mask)[-1]
        self.step_count += 1
        observation, info = self._observe()
        return observation, float(action), self.step_count == 2, False, info | {"success": success}

    def _observe(self):
        self.mask = self.np_random.permutation(np.int8([0, 0, 1, 1]))
        x = np.zeros(1, np.float32)
        if self.mask_source == "observation":
            return {"x": x, "action_mask": self.mask}, {}
        return x, {"action_mask": self.mask} if self.mask_source == "info" else {}


class HiddenStateEnv(gymnasium.Env):
    """One step whose reward is 10 times the `secret` key, whatever the action."""

    observation_space = spaces.Dict({"secret": spaces.Discrete(2), "seen": spaces.Box(0, 1, (1,))})
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = {"secret": int(self.np_random.integers(2)), "seen": np.ones(1, np.float32)}
        return self.state, {}

    def step(self, action):
        return self.state, 10.0 * self.state["secret"], True, False, {}


class FaultyEnv(gymnasium.Env):
    """Injects `fault` at step `fault_step`."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, fault="none", fault_step=300):
        self.fault = fault
        self.fault_step = fault_step
        self.step_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.step_count += 1
        fault = self.fault if self.step_count == self.fault_step else "none"
        if fault == "exception":
            raise ZeroDivisionError("the gearbox broke")
        if fault == "crash":
            time.sleep(1)  # Ray sends the previous reply from another thread, which the exit ends.
            os._exit(1)
        if fault == "hang":
            time.sleep(3600)
        observation = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        observation[1] = np.nan if fault == "observation" else observation[1]
        reward = {"reward": np.nan, "huge": 1e39}.get(fault, -abs(float(action[0])))
        return observation, reward, False, self.step_count % 10 == 0, {}


class SlowEnv(ContextualBanditEnv):
    """Slow in the first process that steps it, which links `pid_link` to its process id."""

    def __init__(self, pid_link, delay_seconds=0.02):
        super().__init__()
        self.pid_link = Path(pid_link)
        self.delay_seconds = delay_seconds
        self.is_slow = None

    def step(self, action):
        if self.is_slow is None:
            with suppress(FileExistsError):
                self.pid_link.symlink_to(str(os.getpid()))
            self.is_slow = self.pid_link.readlink().name == str(os.getpid())
        time.sleep(self.delay_seconds * self.is_slow)
        return super().step(action)


class EndlessEnv(CorridorEnv):
    def __init__(self):
        super().__init__(ending="never")


class TextObservationEnv(CorridorEnv):
    observation_space = spaces.Text(5)


class IntegerBoxActionEnv(CorridorEnv):
    action_space = spaces.Box(0, 9, (1,), np.int64)


gymnasium.register("TinyGuess-v0", entry_point="tiny_envs:ContextualBanditEnv")


class PointGoalEnv(gymnasium.Env):
    """Goal-conditioned: move a point to a small target, with a small action cost."""

    action_space = spaces.Box(-1, 1, (3,))
    observation_space = spaces.Dict(
        dict.fromkeys(("observation", "achieved_goal", "desired_goal"), spaces.Box(-9, 9, (3,)))
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 3)).astype(np.float32)
        self.step_count = 0
        return self._observe(), {}

    def step(self, action):
        self.position = self.position + 0.2 * action
        self.step_count += 1
        reward = self.compute_reward(self.position, self.goal, None)
        at_goal = bool(reward == 0)
        cost = 0.01 * np.abs(action).sum()
        return (
            self._observe(),
            reward - cost,
            at_goal,
            self.step_count == 20,
            {"is_success": at_goal},
        )

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.15).astype(np.float32)

    def _observe(self):
        return {
            "observation": self.position,
            "achieved_goal": self.position,
            "desired_goal": self.goal,
        }
