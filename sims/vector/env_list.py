"""Plain Gymnasium environments stepped as one batch."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from simyard.sims.common.arrays import Array, Info
from simyard.sims.vector.text_keys import remove_text_keys
from simyard.sims.world import StepResult

Env = gymnasium.Env[Any, Any]

_FORWARDED_INFO_KEYS = frozenset({"action_mask", "duration", "success", "is_success"})


class EnvList(VectorEnv[Any, Any, Any]):
    """Gymnasium's `SyncVectorEnv` under same-step autoreset, with less overhead per step.

    It forwards only the info keys that simyard reads. An `action_masks()` method, the convention of
    sb3-contrib, is reported as `info["action_mask"]`. Text keys are left out of observations.
    """

    def __init__(self, make_env: Callable[..., Env], num_envs: int, **kwargs: Any) -> None:
        self.envs = [make_env(**kwargs) for _ in range(num_envs)]
        first_env = self.envs[0]
        if num_envs > 1 and self.envs[1].unwrapped is first_env.unwrapped:
            raise ValueError("the factory must build a new environment each time it is called")
        self.num_envs = num_envs
        self.metadata = {**first_env.metadata, "autoreset_mode": AutoresetMode.SAME_STEP}
        self.render_mode = first_env.render_mode
        self.single_observation_space = remove_text_keys(first_env.observation_space)
        self.single_action_space = first_env.action_space
        self._forwarded_keys = _FORWARDED_INFO_KEYS | set(self.metadata.get("metrics", ()))
        self._mask_methods = [
            env.get_wrapper_attr("action_masks")
            for env in self.envs
            if env.has_wrapper_attr("action_masks")
        ]

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        """`seed` holds one seed for each environment."""
        results = [env.reset(seed=env_seed) for env, env_seed in zip(self.envs, seed, strict=True)]
        observations, infos = zip(*results, strict=True)
        return self._batch_observations(observations), self._add_masks(self._batch_infos(infos))

    def step(self, actions: Array) -> StepResult:
        results = [env.step(action) for env, action in zip(self.envs, actions, strict=True)]
        observations, rewards, terminations, truncations, infos = zip(*results, strict=True)
        terminated = self._to_array(terminations, bool)
        truncated = self._to_array(truncations, bool)
        reward = self._to_array(rewards, np.float64)
        info = self._batch_infos(infos)
        if any(terminations) or any(truncations):
            final_observations = np.full(self.num_envs, None)
            info = self._add_masks(info)
            next_observations = list(observations)
            next_infos = list(infos)
            for index in np.flatnonzero(terminated | truncated):
                # An environment may write its next observation into the same array.
                final_observations[index] = deepcopy(observations[index])
                next_observations[index], next_infos[index] = self.envs[index].reset()
            observations = tuple(next_observations)
            info = self._batch_infos(next_infos) | {
                "final_obs": final_observations,
                "final_info": info,
            }
        return (
            self._batch_observations(observations),
            reward,
            terminated,
            truncated,
            self._add_masks(info),
        )

    def render(self) -> tuple[Any, ...]:
        return tuple(env.render() for env in self.envs)

    def close_extras(self, **kwargs: Any) -> None:
        for env in self.envs:
            env.close()

    def _to_array(self, values: Sequence[Any], dtype: type) -> Array:
        return np.array(values, dtype).reshape(self.num_envs)

    def _batch_observations(self, observations: Sequence[Any]) -> Any:
        return _stack_observations(self.single_observation_space, observations)

    def _batch_infos(self, infos: Sequence[Info]) -> Info:
        batched: Info = {}
        if any(infos):
            for key in self._forwarded_keys.intersection(set().union(*infos)):
                present = np.array([key in info for info in infos])
                values = np.array([_flatten_info_value(info[key]) for info in infos if key in info])
                batched[key] = np.zeros((self.num_envs, *values.shape[1:]), values.dtype)
                batched[key][present] = values
                batched[f"_{key}"] = present
        return batched

    def _add_masks(self, info: Info) -> Info:
        if self._mask_methods:
            info["action_mask"] = np.array(
                [_flatten_info_value(method()) for method in self._mask_methods]
            )
            info.pop("_action_mask", None)
        return info


def _stack_observations(space: Space[Any], observations: Sequence[Any]) -> Any:
    """Values of a wider dtype than their Box declares keep it, and are not truncated."""
    if isinstance(space, spaces.Box):
        values = np.array(observations)
        if values.dtype == space.dtype:
            return values
        is_numeric = values.dtype.kind in "biuf"
        dtype = np.result_type(values, space.dtype) if is_numeric else space.dtype
        return values.astype(dtype, copy=False)
    if isinstance(space, spaces.Dict):
        return {
            key: _stack_observations(child, [row[key] for row in observations])
            for key, child in space.spaces.items()
        }
    if isinstance(space, spaces.Tuple):
        columns = zip(*observations, strict=True)
        return tuple(map(_stack_observations, space.spaces, columns, strict=True))
    out: Any = create_empty_array(space, len(observations))
    return concatenate(space, observations, out)


def _flatten_info_value(value: Any) -> Any:
    """Gymnasium writes a MultiDiscrete space's mask as a tuple of arrays."""
    return np.hstack(value) if isinstance(value, tuple) else value
