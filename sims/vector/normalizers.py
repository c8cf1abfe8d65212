"""Remove running normalizers from a third-party environment.

Their statistics belong to one copy and start empty, so a score under them is not the task's return,
and a policy trained under them cannot be used elsewhere. The learners normalize both signals.
"""

from collections.abc import Callable
from contextlib import closing
from enum import Flag, auto
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import vector

from simyard.sims.common.errors import InputError

_PROBE_MAGNITUDE = 1e6
_SATURATION_LIMIT = 1e3


class NormalizedSignal(Flag):
    NONE = 0
    OBSERVATION = auto()
    REWARD = auto()


def remove_normalizers(env: Any) -> tuple[Any, NormalizedSignal]:
    """Return `env` without normalizers, and the signals that had one. `env` is modified.

    Wrappers that clip a normalized signal are removed too, since their bounds are in its units.
    """
    if isinstance(env, vector.SyncVectorEnv):
        return env, _remove_from_sync(env)
    if isinstance(env, vector.AsyncVectorEnv):
        return env, _remove_from_async(env)
    if not isinstance(env, gymnasium.Wrapper | vector.VectorWrapper):
        return env, NormalizedSignal.NONE
    env.env, signals = remove_normalizers(env.env)
    if normalized := _get_normalized_signals(env):
        return env.env, signals | normalized
    transforms_reward = isinstance(env, gymnasium.RewardWrapper | vector.VectorRewardWrapper)
    if NormalizedSignal.REWARD in signals and transforms_reward:
        return env.env, signals
    if NormalizedSignal.OBSERVATION in signals and _clips_observations(env):
        return env.env, signals
    return env, signals


def make_without_normalizers(factory: Callable[..., Any], **kwargs: Any) -> Any:
    return remove_normalizers(factory(**kwargs))[0]


def _get_normalized_signals(wrapper: Any) -> NormalizedSignal:
    """Match by class name, which also identifies vendored copies of Gymnasium's wrappers."""
    signals = NormalizedSignal.NONE
    if any("normali" in base.__name__.lower() for base in type(wrapper).__mro__):
        # Frozen observation statistics are a fixed function, and so part of the task.
        if "obs_rms" in vars(wrapper) and getattr(wrapper, "update_running_mean", True):
            signals |= NormalizedSignal.OBSERVATION
        if "return_rms" in vars(wrapper):
            signals |= NormalizedSignal.REWARD
    return signals


def _remove_from_sync(env: vector.SyncVectorEnv) -> NormalizedSignal:
    signals = NormalizedSignal.NONE
    for index, sub_env in enumerate(env.envs):
        env.envs[index], removed = remove_normalizers(sub_env)
        signals |= removed
    if NormalizedSignal.OBSERVATION in signals:
        # The spaces and the buffer have the normalizer's dtype, so they are rebuilt.
        metadata = env.metadata
        vector.SyncVectorEnv.__init__(
            env,
            [partial(env.envs.__getitem__, index) for index in range(env.num_envs)],
            copy=env.copy,
            observation_mode=env.observation_mode,
            autoreset_mode=env.autoreset_mode,
        )
        env.metadata = metadata
    return signals


def _remove_from_async(env: vector.AsyncVectorEnv) -> NormalizedSignal:
    """Restart the subprocesses, which is the only way to change their wrappers."""
    if not any(any(env.call("has_wrapper_attr", name)) for name in ("obs_rms", "return_rms")):
        return NormalizedSignal.NONE
    with closing(env.env_fns[0]()) as sub_env:
        signals = remove_normalizers(sub_env)[1]
    if signals:
        metadata = env.metadata
        env.close()
        env.closed = False
        vector.AsyncVectorEnv.__init__(
            env,
            [partial(make_without_normalizers, factory) for factory in env.env_fns],
            shared_memory=env.shared_memory,
            copy=env.copy,
            context=env.context,
            daemon=env.daemon,
            worker=env.worker,
            observation_mode=env.observation_mode,
            autoreset_mode=env.autoreset_mode,
        )
        env.metadata = metadata
    return signals


def _clips_observations(wrapper: Any) -> bool:
    """Return whether `wrapper` only clips or squashes entries, judged by its output for huge ones.

    Wrappers that stack, flatten, select or mask entries work at any scale, and are kept.
    """
    transform: Callable[[Any], Any]
    if isinstance(wrapper, vector.VectorObservationWrapper):
        transform = wrapper.observations
    elif isinstance(wrapper, gymnasium.ObservationWrapper):
        transform = wrapper.observation
    else:
        return False
    shape = wrapper.env.observation_space.shape
    if shape is None or isinstance(wrapper, gymnasium.wrappers.DelayObservation):
        return False
    probe = np.random.default_rng(0).choice([-_PROBE_MAGNITUDE, _PROBE_MAGNITUDE], shape)
    inputs = np.array([probe, -probe])
    try:
        with np.errstate(all="ignore"):
            outputs = np.array([transform(row) for row in inputs.copy()], float)
    except Exception:  # It needs the state of an episode, or returns no array.
        return False
    saturated = np.abs(outputs) < _SATURATION_LIMIT
    if np.array_equal(np.sign(outputs), np.sign(inputs)):
        return bool(saturated.any())
    if saturated.all():
        raise InputError(
            f"{type(wrapper).__name__} both bounds and rearranges the output of "
            "NormalizeObservation, so it cannot be applied to raw observations. Remove "
            "NormalizeObservation and the bounds: the policy normalizes its own input."
        )
    return False
