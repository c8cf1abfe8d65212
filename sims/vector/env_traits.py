"""Inspect one copy of a third-party environment. It is reset, but never stepped."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from simyard.sims.common.errors import InputError
from simyard.sims.vector.normalizers import NormalizedSignal, remove_normalizers
from simyard.sims.vector.old_gym_api import reject_old_package, reject_old_reset_result
from simyard.sims.vector.text_keys import find_text_keys

LARGE_SEED = 3 * 2**30
"""It fits in a uint32, as every derived seed does, but not in an int32."""
_NORMALIZER_NOTES = {
    NormalizedSignal.OBSERVATION: (
        "NormalizeObservation and any clipping above it are skipped: the policy "
        "takes raw observations, and normalizes them itself."
    ),
    NormalizedSignal.REWARD: (
        "NormalizeReward and any reward wrappers above it are skipped: returns are in "
        "the environment's own units."
    ),
}


class EnvTraits(NamedTuple):
    time_limit: int
    """The largest step limit that a wrapper or an attribute declares, or 0."""
    accepts_large_seeds: bool
    notes: tuple[str, ...]


def inspect_env(env: Any) -> EnvTraits:
    """Inspect a `gymnasium.Env` or `VectorEnv` as its factory returned it."""
    is_vector = isinstance(env, VectorEnv)
    space = env.single_observation_space if is_vector else env.observation_space
    reject_old_package(space, env.single_action_space if is_vector else env.action_space)
    env, signals = remove_normalizers(env)
    notes = [_NORMALIZER_NOTES[signal] for signal in signals]
    notes += [f"The text key {key!r} is left out of observations." for key in find_text_keys(space)]
    limits = [
        limit
        for name in ("_max_episode_steps", "max_episode_steps")
        for limit in _read_attribute(env, name)
        if isinstance(limit, int | np.integer)
    ]
    if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        _check_sub_envs(env.unwrapped)
    return EnvTraits(int(max(limits, default=0)), _accepts_large_seeds(env), tuple(notes))


def _read_attribute(env: Any, name: str) -> list[Any]:
    """Return the value of each sub-environment, or no value if one lacks the attribute."""
    if isinstance(env, gymnasium.Env):
        return [env.get_wrapper_attr(name)] if env.has_wrapper_attr(name) else []
    env = env.unwrapped
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv):
        return list(env.get_attr(name)) if all(env.call("has_wrapper_attr", name)) else []
    return [getattr(env, name, None)]


def _accepts_large_seeds(env: Any) -> bool:
    try:
        result = env.reset(seed=LARGE_SEED)
    except Exception:  # If the seed is not the cause, the run's first reset reports the error.
        _check_unwrapped_reset(env.unwrapped)
        return False
    reject_old_reset_result(result)
    return True


def _check_unwrapped_reset(env: Any) -> None:
    """A wrapper raises an unrelated error when it unpacks the result of an old `reset`."""
    with _open_single_env(env) as single_env:
        try:
            result = single_env.unwrapped.reset(seed=0)
        except Exception:
            return
    reject_old_reset_result(result)


def _open_single_env(env: Any) -> AbstractContextManager[Any]:
    if isinstance(env, AsyncVectorEnv):
        return closing(env.env_fns[0]())
    return nullcontext(env.envs[0] if isinstance(env, SyncVectorEnv) else env)


def _check_sub_envs(env: SyncVectorEnv | AsyncVectorEnv) -> None:
    name = type(env).__name__
    if isinstance(env, SyncVectorEnv) and len({id(x.unwrapped) for x in env.envs}) < env.num_envs:
        raise InputError(f"{name} holds one environment twice. Each function must build a new one.")
    # These classes copy observations into an array of the space's dtype.
    if not (paths := list(_find_integer_boxes(env.single_observation_space))):
        return
    with _open_single_env(env) as single_env:
        result = single_env.reset(seed=0)
    reject_old_reset_result(result)
    for path in paths:
        values = result[0]
        for key in path:
            values = values[key]
        if np.asarray(values).dtype.kind == "f":
            raise InputError(
                f"The observation{''.join(f'[{key!r}]' for key in path)} holds floats under an "
                f"integer Box, which {name} would truncate. Give the Box a float dtype."
            )


def _find_integer_boxes(space: Space[Any], path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, child in children:
            yield from _find_integer_boxes(child, (*path, key))
    elif isinstance(space, spaces.Box) and not np.issubdtype(space.dtype, np.floating):
        yield path
