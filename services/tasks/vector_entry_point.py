"""Checking that a Gymnasium id's `vector_entry_point` and `entry_point` are the same task."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from simyard.controllers.evaluation.episodes import StepRecord, run_random_episodes
from simyard.sims.common.errors import InputError, RunError
from simyard.sims.vector.env_batch import EnvBatch, EnvSource, wrap_user_errors
from simyard.sims.vector.env_traits import LARGE_SEED

_SEEDS = range(LARGE_SEED, LARGE_SEED + 3)
_MAX_EPISODE_STEPS = 1000


def find_vector_mismatch(single_source: EnvSource, vector_source: EnvSource) -> str | None:
    """Return how one copy of each differs on the same seeds and actions, or None."""
    try:
        with _open_batch(single_source) as single_envs, _open_batch(vector_source) as vector_envs:
            if single_envs.action_space != vector_envs.action_space:
                return "has another action space"
            if single_envs.unmasked_observation_space != vector_envs.unmasked_observation_space:
                return "has another observation space"
            for expected, actual in zip(
                run_random_episodes(single_envs, _SEEDS, _MAX_EPISODE_STEPS),
                run_random_episodes(vector_envs, _SEEDS, _MAX_EPISODE_STEPS),
                strict=True,
            ):
                if (
                    expected
                    and actual
                    and not _is_close(_get_values(expected), _get_values(actual))
                ):
                    return "plays a seeded episode differently"
    # These wrap an environment's errors. If the single one is at fault, the run reports it.
    except (InputError, RunError) as error:
        return f"could not replay a seeded episode ({type(error.__cause__ or error).__name__})"
    return None


@contextmanager
def _open_batch(source: EnvSource) -> Iterator[EnvBatch]:
    with wrap_user_errors("while reading an environment's attributes"):
        envs = EnvBatch(source, 1)
    try:
        yield envs
    finally:
        with wrap_user_errors("while closing an environment"):
            envs.close()


def _get_values(step: StepRecord) -> tuple[Any, ...]:
    """Leave out the observation after an autoreset, whose timing differs."""
    transition = step.transition
    done_flags = transition.terminated, transition.truncated & ~transition.terminated
    return (
        step.observation,
        transition.next_observation,
        transition.reward,
        transition.duration,
        transition.episode_metrics,
        done_flags,
    )


def _is_close(expected: Any, actual: Any) -> bool:
    """The tolerance allows one of them to compute in float32."""
    if isinstance(expected, Mapping):
        return isinstance(actual, Mapping) and all(
            key in actual and _is_close(value, actual[key]) for key, value in expected.items()
        )
    if isinstance(expected, tuple):
        return all(map(_is_close, expected, actual, strict=True))
    return np.shape(expected) == np.shape(actual) and np.allclose(
        expected, actual, rtol=1e-4, atol=1e-5, equal_nan=True
    )
