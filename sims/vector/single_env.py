"""A plain Gymnasium environment as a view of a batch of one."""

from operator import itemgetter
from typing import Any

import gymnasium
import numpy as np

from simyard.sims.common.arrays import Array, Info, tree_map
from simyard.sims.world import AnyVectorEnv

_VECTOR_METADATA_KEYS = "autoreset_mode", "shows_endings"


class SingleEnv(gymnasium.Env[Array, Array]):
    """`batch` must hold one environment, with autoreset disabled."""

    def __init__(self, batch: AnyVectorEnv) -> None:
        self.batch = batch
        self.metadata = {
            key: value for key, value in batch.metadata.items() if key not in _VECTOR_METADATA_KEYS
        }
        self.render_mode = batch.render_mode
        self.observation_space = batch.single_observation_space
        self.action_space = batch.single_action_space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Array, Info]:
        super().reset(seed=seed)
        seeds: Any = None if seed is None else [seed]
        observation, info = self.batch.reset(seed=seeds, options=options)
        return _unbatch_observation(observation), _unbatch_info(info)

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.batch.step(np.asarray(action)[None])
        done_flags = bool(terminated[0]), bool(truncated[0])
        return _unbatch_observation(observation), float(reward[0]), *done_flags, _unbatch_info(info)

    def __getattr__(self, name: str) -> Any:
        """Expose a goal-conditioned world's `compute_reward`, for hindsight experience replay."""
        if name != "compute_reward":
            raise AttributeError(name)
        return getattr(getattr(self.batch, "world", None), name)

    def render(self) -> Any:
        frames = self.batch.render()
        return frames[0] if frames else None

    def close(self) -> None:
        self.batch.close()


def _unbatch_observation(observation: Any) -> Any:
    return tree_map(itemgetter(0), observation)


def _unbatch_info(info: Info) -> Info:
    return {
        key: value[0] if value.ndim > 1 else value.item()
        for key, value in info.items()
        if key[0] != "_"
    }
