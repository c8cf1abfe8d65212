"""Next-step autoreset for a world, which can only step all of its environments together."""

import copy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorWrapper

from simyard.controllers.controlled_env import ControlledVectorEnv
from simyard.sims.common.arrays import Array, Info, tree_map
from simyard.sims.world import StepResult


class NextStepAutoreset(VectorWrapper):
    """Wraps an environment whose autoreset is disabled.

    A finished episode cannot be stepped, so it is reset at once, and takes the ignored action as a
    dummy. It is then reset again from the generator's earlier state, so the dummy leaves no trace.
    """

    def __init__(self, env: ControlledVectorEnv) -> None:
        super().__init__(env)
        self.world = env.world
        self.metadata = env.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self._saved_generators: dict[int, np.random.Generator] = {}
        self._final_frames: dict[int, Any] = {}

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        self._restore_generators((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> StepResult:
        is_dummy = np.zeros(self.num_envs, bool)
        is_dummy[list(self._saved_generators)] = True
        observation, reward, terminated, truncated, info = self.env.step(actions)
        reward[is_dummy] = terminated[is_dummy] = truncated[is_dummy] = 0
        done = terminated | truncated
        if not (is_dummy | done).any():
            return observation, reward, terminated, truncated, info
        self._restore_generators(is_dummy)
        frames = self.env.render() if done.any() else None
        for index in np.flatnonzero(done).tolist():
            self._saved_generators[index] = copy.deepcopy(self.world.generators[index])
            self._final_frames[index] = frames and frames[index]
        initial_observation, _ = self.env.reset(options={"reset_mask": is_dummy | done})
        observation = tree_map(
            lambda initial, final: np.where(is_dummy, initial.T, final.T).T.copy(),
            initial_observation,
            observation,
        )
        info |= {key: mask & ~is_dummy for key, mask in info.items() if key.startswith("_")}
        return observation, reward, terminated, truncated, info

    def render(self) -> tuple[Any, ...] | None:
        frames = self.env.render()
        return frames and tuple(self._final_frames.get(*item) for item in enumerate(frames))

    def _restore_generators(self, mask: Array) -> None:
        for index in [index for index in self._saved_generators if mask[index]]:
            self.world.generators[index] = self._saved_generators.pop(index)
            del self._final_frames[index]
