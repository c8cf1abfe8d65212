"""Detect copies of a third-party environment that interfere with each other in one process.

One copy runs seeded random episodes alone, and again while a second copy is stepped in between.
"""

# ruff: noqa: NPY002 (environments use the legacy global generator)

import gc
import random
import sys
import time
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import Any
from uuid import UUID, uuid4

import numpy as np
from gymnasium import Space

from simyard.controllers.evaluation.episodes import run_random_episodes
from simyard.sims.common.arrays import tree_map
from simyard.sims.common.errors import InputError, RunError
from simyard.sims.vector.env_batch import EnvBatch, EnvSource, Transition

_MIN_STEPS = 8
_MAX_STEPS = 256
_TIME_BUDGET_SECONDS = 0.25
_SEED = 1
_NEIGHBOR_SEED = 1001

type _Checksums = tuple[int, int]
"""Of one step's observations, and of its rewards and episode ends."""

_passed_checks: set[tuple[UUID, int | None]] = set()


def make_independence_check() -> Callable[[EnvSource], None]:
    """Return an `EnvSource.validate` that runs once in each process, however often it is sent."""
    return partial(_check_copies_independent, uuid4())


def _check_copies_independent(check_id: UUID, source: EnvSource) -> None:
    """Raise an `InputError` if the copies that `source` builds share mutable state."""
    if (key := (check_id, source.shard_size)) in _passed_checks:
        return
    source = replace(source, validate=None)
    with _preserve_generators():
        # Finding the spaces is slow, so it is done only to confirm a difference.
        shares_state = _shares_state(source, ()) and _shares_state(source, _find_seeded_spaces())
        shares_bullet = shares_state is not False and _shares_bullet_client(source)
    if shares_bullet:
        cause = (
            "share PyBullet's default client, so each one steps the others' simulation. Give each "
            "its own pybullet_utils.bullet_client.BulletClient (or pass physicsClientId)"
        )
    elif shares_state:
        cause = (
            "share global state: a seeded episode changes when another copy is stepped. Move the "
            "state from module or class variables into the instance"
        )
    else:
        _passed_checks.add(key)
        return
    raise InputError(
        f"Copies of the environment in one process {cause}, or isolate them with a factory that "
        "returns gymnasium.vector.AsyncVectorEnv([make_env] * 4)."
    )


def _shares_state(source: EnvSource, spaces: Sequence[Space[Any]]) -> bool | None:
    """Return None if the environment does not repeat its seeded episodes, even alone."""
    isolated_trace = _record_trace(source, _MAX_STEPS, time_budget_seconds=_TIME_BUDGET_SECONDS)
    if not isolated_trace or isolated_trace[-1] is None:  # The run itself reports the exception.
        return False
    record_trace = partial(_record_trace, source, len(isolated_trace), spaces=spaces)
    interleaved_trace = record_trace(with_neighbor=True)
    # The rewards are compared separately, since only the observations may have unseeded noise.
    columns = _find_differing_columns(isolated_trace, interleaved_trace)
    if not columns:
        return False
    # Both results must repeat, in an order that no cycle over the copies would produce.
    for with_neighbor in (True, False, True, False):
        expected = interleaved_trace if with_neighbor else isolated_trace
        columns -= _find_differing_columns(record_trace(with_neighbor=with_neighbor), expected)
        if not columns:
            return None
    return True


def _find_differing_columns(*traces: list[_Checksums | None]) -> set[int]:
    return {
        column
        for column in range(2)
        if len({tuple(row and row[column] for row in trace) for trace in traces}) > 1
    }


def _record_trace(
    source: EnvSource,
    step_count: int,
    *,
    with_neighbor: bool = False,
    spaces: Sequence[Space[Any]] = (),
    time_budget_seconds: float = np.inf,
) -> list[_Checksums | None]:
    """Return the checksums of each step of a new copy. None marks an exception."""
    random.seed(_SEED)
    np.random.seed(_SEED)
    trace: list[_Checksums | None] = []
    with (
        closing(_generate_checksums(source, _SEED)) as copy,
        closing(_generate_checksums(source, _NEIGHBOR_SEED)) as neighbor,
    ):
        deadline = np.inf
        for checksum in islice(copy, step_count):
            trace.append(checksum)
            deadline = min(deadline, time.perf_counter() + time_budget_seconds)
            if len(trace) >= _MIN_STEPS and time.perf_counter() > deadline:
                break
            if with_neighbor:
                # Sharing these generators changes the draws, but not their distribution.
                with _preserve_generators(spaces):
                    next(neighbor, None)
    return trace


def _generate_checksums(source: EnvSource, first_seed: int) -> Generator[_Checksums | None]:
    """Yield after the construction of one copy, and after each of its resets and steps."""
    try:
        envs = EnvBatch(source, source.shard_size or 1)
    except RunError:
        yield None
        return
    try:
        yield 0, 0
        for record in run_random_episodes(envs, count(first_seed), _MAX_STEPS):
            yield _compute_checksums(record.transition) if record else (0, 0)
    except RunError:
        yield None
    finally:
        with suppress(Exception):  # The neighbor may have closed a shared resource.
            envs.close()


def _compute_checksums(transition: Transition) -> _Checksums:
    """Cover only the seeded episodes, since an autoreset passes no seed."""

    def compute_checksum(tree: Any) -> int:
        leaves: list[Any] = []
        tree_map(leaves.append, tree)
        return zlib.crc32(b"".join(np.asarray(x)[transition.valid].tobytes() for x in leaves))

    outcome = (transition.reward, transition.terminated, transition.truncated)
    return compute_checksum(transition.next_observation), compute_checksum(outcome)


def _shares_bullet_client(source: EnvSource) -> bool:
    """Return whether a second copy moves the bodies of client 0, which needs no determinism."""
    with (
        closing(_generate_checksums(source, _SEED)) as copy,
        closing(_generate_checksums(source, _NEIGHBOR_SEED)) as neighbor,
    ):
        list(islice(copy, 2))
        if not (state := _read_default_bullet_client()):
            return False
        return any(_read_default_bullet_client() != state for _ in islice(neighbor, _MIN_STEPS))


def _read_default_bullet_client() -> list[Any]:
    bullet = sys.modules.get("pybullet")
    if bullet is None or not bullet.isConnected():
        return []
    return [
        (
            bullet.getBasePositionAndOrientation(body),
            [bullet.getJointState(body, joint)[:2] for joint in range(bullet.getNumJoints(body))],
        )
        for body in map(bullet.getBodyUniqueId, range(bullet.getNumBodies()))
    ]


def _find_seeded_spaces() -> list[Space[Any]]:
    """Return every space with a generator, including the class attributes that wrappers hide."""
    spaces = (item for item in gc.get_objects() if Space in type(item).__mro__)
    return [space for space in spaces if getattr(space, "_np_random", None) is not None]


@contextmanager
def _preserve_generators(spaces: Sequence[Space[Any]] = ()) -> Iterator[None]:
    """Undo the draws from Python's and NumPy's global generators, and from those of `spaces`."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    space_states = [(space.np_random, space.np_random.bit_generator.state) for space in spaces]
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for space, (generator, state) in zip(spaces, space_states, strict=True):
            generator.bit_generator.state = state
            space._np_random = generator
