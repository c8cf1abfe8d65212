"""Picklable factories for third-party and user-defined environments."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from simyard.sims.vector.action_masks import expose_action_masks
from simyard.sims.vector.env_list import Env, EnvList
from simyard.sims.vector.normalizers import make_without_normalizers
from simyard.sims.vector.text_keys import DropTextKeys, find_text_keys
from simyard.sims.world import AnyVectorEnv


def make_registered_env(
    spec: EnvSpec, module: str | None, env_kwargs: Mapping[str, Any], **overrides: Any
) -> Env:
    """Import `module` first, since an environment may need more of it than its registration."""
    if module:
        import_module(module)
    return gymnasium.make(spec, **{"disable_env_checker": True, **env_kwargs, **overrides})


def make_registered_vector(
    spec: EnvSpec, env_kwargs: Mapping[str, Any], num_envs: int, **overrides: Any
) -> AnyVectorEnv:
    return gymnasium.make_vec(spec, num_envs, "vector_entry_point", **{**env_kwargs, **overrides})


def make_fixed_vector(
    factory: Callable[..., AnyVectorEnv], num_envs: int, **kwargs: Any
) -> AnyVectorEnv:
    """Ignore `num_envs`: the factory chooses its own size, which is the run's shard size."""
    return factory(**kwargs)


def make_env_list(factory: Callable[..., Env], num_envs: int, **kwargs: Any) -> AnyVectorEnv:
    """Batch plain environments, without their normalizers."""
    return EnvList(partial(make_without_normalizers, factory), num_envs, **kwargs)


def make_adapted_vector(
    factory: Callable[..., AnyVectorEnv], num_envs: int, **kwargs: Any
) -> AnyVectorEnv:
    """Build a vector environment that follows the same conventions as `make_env_list`."""
    env = expose_action_masks(make_without_normalizers(partial(factory, num_envs), **kwargs))
    return DropTextKeys(env) if any(find_text_keys(env.single_observation_space)) else env
