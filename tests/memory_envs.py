"""Environments that only a policy with memory can solve."""

import gymnasium
import numpy as np
from gymnasium import spaces

from simyard.services import Planner


class CueEnv(gymnasium.Env):
    """Shows a sign in its first step, and rewards the action that matches it in its last.

    The last step looks the same for both signs, so that without memory the mean return is 0.
    """

    def __init__(self, max_length=6, is_continuous=False, has_mask=False, has_image=False):
        self.max_length = max_length
        self.action_space = spaces.Box(-1, 1, (1,)) if is_continuous else spaces.Discrete(3)
        parts = {"signal": spaces.Box(-1, 1, (2,))}
        if has_mask:
            parts["action_mask"] = spaces.MultiBinary(3)
        if has_image:
            parts["image"] = spaces.Box(0, 255, (16, 16, 3), np.uint8)
        self.observation_space = spaces.Dict(parts)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        self.remaining_steps = self.np_random.integers(3, self.max_length + 1)
        return self._get_observation(self.sign), {}

    def step(self, action):
        self.remaining_steps -= 1
        is_last = self.remaining_steps == 0
        value = np.clip(action[0], -1, 1) if self.action_space.shape else action - 1
        return self._get_observation(0), float(is_last * self.sign * value), is_last, False, {}

    def _get_observation(self, cue):
        parts = {
            "signal": np.array([cue, self.remaining_steps == 1], np.float32),
            "action_mask": np.array([1, self.remaining_steps % 2, 1], np.int8),
            "image": np.full((16, 16, 3), 100 + 100 * cue, np.uint8),
        }
        return {key: parts[key] for key in self.observation_space}


class CueTeacher(Planner):
    """Repeats the latest cue in every step."""

    def reset(self, seeds):
        self.signs = np.zeros(len(seeds), int)

    def act(self, observations):
        cues = observations["signal"][:, 0].astype(int)
        self.signs = np.where(cues != 0, cues, self.signs)
        return self.signs + 1
