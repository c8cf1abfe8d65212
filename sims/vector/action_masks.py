"""Report a vector environment's `action_masks()` methods as `info["action_mask"]`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from simyard.sims.common.arrays import Array, Info
from simyard.sims.common.keys import ACTION_MASK_KEY
from simyard.sims.vector.env_batch import flatten_mask

_MASK_METHOD_NAME = "action_masks"


def expose_action_masks(env: Any) -> Any:
    """Use the method of the outermost wrapper that has one, down to the sub-environments."""
    layer = env
    while isinstance(layer, VectorWrapper) and not hasattr(layer, _MASK_METHOD_NAME):
        layer = layer.env
    if hasattr(layer, _MASK_METHOD_NAME):
        return _VectorMaskInfoWrapper(env, getattr(layer, _MASK_METHOD_NAME))
    if isinstance(layer, SyncVectorEnv):
        # A wrapper per sub-environment also reports the final mask under same-step autoreset.
        layer.envs = [
            _MaskInfoWrapper(x) if x.has_wrapper_attr(_MASK_METHOD_NAME) else x for x in layer.envs
        ]
    elif isinstance(layer, AsyncVectorEnv) and any(
        layer.call("has_wrapper_attr", _MASK_METHOD_NAME)
    ):
        return _VectorMaskInfoWrapper(env, partial(layer.call, _MASK_METHOD_NAME))
    return env


class _MaskInfoWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._get_mask = env.get_wrapper_attr(_MASK_METHOD_NAME)

    def reset(self, **kwargs: Any) -> Any:
        observation, info = self.env.reset(**kwargs)
        return observation, self._add_mask(info)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, self._add_mask(info)

    def _add_mask(self, info: Info) -> Info:
        return {**info, ACTION_MASK_KEY: flatten_mask(self._get_mask())}


class _VectorMaskInfoWrapper(VectorWrapper):
    def __init__(self, env: Any, get_masks: Callable[[], Any]) -> None:
        super().__init__(env)
        self._get_masks = get_masks

    def reset(self, **kwargs: Any) -> Any:
        observations, info = self.env.reset(**kwargs)
        return observations, self._add_masks(info)

    def step(self, actions: Array) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        return observations, rewards, terminated, truncated, self._add_masks(info)

    def _add_masks(self, info: Info) -> Info:
        masks = np.array([flatten_mask(mask) for mask in self._get_masks()])
        return {**info, ACTION_MASK_KEY: masks, f"_{ACTION_MASK_KEY}": np.ones(self.num_envs, bool)}
