"""A uniform interface for stepping vector environments, whatever their autoreset mode."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.error import DependencyNotInstalled
from gymnasium.vector import AutoresetMode

from simyard.sims.capabilities import SupportsBatchedFinalObservation
from simyard.sims.common.arrays import Array, Info, is_finite, tree_map
from simyard.sims.common.errors import InputError, RunError
from simyard.sims.common.keys import ACTION_MASK_KEY
from simyard.sims.physics.divergence import DivergenceError
from simyard.sims.vector.history import History, HistoryFactory
from simyard.sims.vector.old_gym_api import reject_old_api_error
from simyard.sims.world import AnyVectorEnv, World

_SMALL_SEED_LIMIT = 2**30  # A vector environment adds its indices, and must stay below 2**31.
_process_step_count = [0]


def get_process_step_count() -> int:
    """Return the number of batch steps in this process, which a watchdog reads as a heartbeat."""
    return _process_step_count[0]


@dataclass(frozen=True)
class EnvSource:
    """A picklable environment factory."""

    make_envs: Callable[..., AnyVectorEnv]
    """Called with `num_envs`, and with `render_mode` when rendering."""
    shard_size: int | None = None
    """Environments per seed and per `make_envs` call. None if each takes its own seed."""
    small_seeds: bool = False
    """The environment fails on seeds that do not fit in an int32."""
    validate: Callable[[EnvSource], None] | None = None
    """Called before several environments are built, in the process that will step them."""
    make_history: HistoryFactory | None = None
    """`task.history` for a third-party environment. A world's environment has its own."""


class Transition(NamedTuple):
    """One step of a batch. Every array has one row for each environment."""

    observation: Any
    """The observation to act on next. After an episode ends, it may belong to the next one."""
    next_observation: Any
    """The observation that the action led to, before any autoreset."""
    reward: Array
    terminated: Array
    truncated: Array
    valid: Array
    """False for the dummy step in which next-step autoreset begins an episode."""
    duration: Array
    episode_metrics: dict[str, Array]
    """Final metrics of the episodes that ended; NaN where the environment reported none."""


class EnvBatch:
    """Environments `first_index` to `first_index + num_envs - 1` of a run.

    An action mask in `info` is moved into the observation, so agents always read it from there.
    A non-finite value or an exception becomes a `RunError`.
    """

    def __init__(
        self, source: EnvSource, num_envs: int, first_index: int = 0, **kwargs: Any
    ) -> None:
        self.num_envs = num_envs
        self.first_index = first_index
        self.step_count = 0
        self._source = source
        self._shard_size = source.shard_size or num_envs
        if source.validate and num_envs > 1:
            source.validate(source)
        with wrap_user_errors("while building an environment"):
            envs = [
                source.make_envs(self._shard_size, **kwargs)
                for _ in range(num_envs // self._shard_size)
            ]
        self._shards = [_Shard(env) for env in envs]
        self.first_env = envs[0]
        self.metadata = envs[0].metadata
        self.render_mode = envs[0].render_mode
        self.action_space: Space[Any] = envs[0].single_action_space
        self.unmasked_observation_space: Space[Any] = envs[0].single_observation_space
        self.history: History | None = None
        self._unstacked_observation: Any = None
        if source.make_history:
            self.history, self.unmasked_observation_space = source.make_history(
                num_envs, self.unmasked_observation_space, self.action_space
            )

    @property
    def observation_space(self) -> Space[Any]:
        """Valid after the first reset, which reveals whether masks come in `info`."""
        shard = self._shards[0]
        space = self.unmasked_observation_space
        if shard.mask is None:
            return space
        return spaces.Dict(
            {"observation": space, ACTION_MASK_KEY: spaces.MultiBinary(shard.mask.shape[1])}
        )

    @property
    def mask_in_info(self) -> bool:
        return self._shards[0].mask is not None

    @property
    def resetting(self) -> Array:
        """A mask of the environments whose next step is a dummy, which ignores its action."""
        return ~np.concatenate([shard.valid for shard in self._shards])

    def enable_training_mode(self, self_play: bool = False) -> None:
        """Notify each underlying `World` that its episodes are for training."""
        for shard in self._shards:
            if isinstance(world := getattr(shard.env.unwrapped, "world", None), World):
                world.enable_training_mode(self_play)

    def reset(self, seeds: Sequence[int]) -> Any:
        """`seeds` has one entry for each environment; a shard uses its first."""
        self.step_count = 0
        if self._source.small_seeds:
            seeds = [seed % _SMALL_SEED_LIMIT for seed in seeds]
        with wrap_user_errors("while resetting an environment"):
            if self._source.shard_size is None:
                observation = self._shards[0].reset(list(seeds))
            else:
                pairs = zip(self._shards, seeds[:: self._shard_size], strict=True)
                observation = tree_map(_concatenate, *(shard.reset(seed) for shard, seed in pairs))
        self._check_finite("observation", observation)
        if self.history:
            return self._append_history(self.history, observation, np.arange(self.num_envs))
        return observation

    def step(self, actions: Array) -> Transition:
        self.step_count += 1
        _process_step_count[0] += 1
        if self.history:  # First, since the environment may overwrite its observation's arrays.
            self.history.record_step(self._unstacked_observation, actions)
        try:
            if len(self._shards) == 1:
                transition = self._shards[0].step(actions)
            else:
                shard_actions = actions.reshape(
                    len(self._shards), self._shard_size, *actions.shape[1:]
                )
                pairs = zip(self._shards, shard_actions, strict=True)
                transition = Transition(
                    *tree_map(
                        _concatenate, *(shard.step(actions_slice) for shard, actions_slice in pairs)
                    )
                )
        except Exception as error:
            reject_old_api_error(error)
            # A world's indices are those of this batch only if it simulates the whole batch.
            is_one_world = len(self._shards) == 1 and hasattr(self.first_env, "world")
            if isinstance(error, DivergenceError) and is_one_world:
                raise RunError(
                    f"The simulation of environment {self.first_index + error.index} diverged at "
                    f"its step {self.step_count}: {error.reason}"
                ) from None
            env_range = f"environments {self.first_index} to {self.first_index + self.num_envs - 1}"
            raise _make_run_error(f"at step {self.step_count} of {env_range}") from error
        self._check_finite("reward", transition.reward)
        self._check_finite("observation", transition.observation)
        if transition.next_observation is not transition.observation:
            self._check_finite("observation", transition.next_observation)
        if transition.duration is not self._shards[0].unit_durations:
            is_valid = (transition.duration >= 0) & np.isfinite(transition.duration)
            self.check_rows(is_valid, "a negative or non-finite duration")
        return self._stack_transition(self.history, transition) if self.history else transition

    def find_episode_starts(self, transition: Transition) -> Array:
        """Return the indices of the environments whose `observation` is an episode's first."""
        has_ended = transition.terminated | transition.truncated | ~transition.valid
        return np.flatnonzero(has_ended & ~self.resetting)

    def check_rows(self, is_valid: Array, description: str) -> None:
        """Raise a `RunError` that names the first environment with a False in `is_valid`."""
        if not is_valid.all():
            index = self.first_index + int(
                np.argmin(is_valid.reshape(self.num_envs, -1).all(axis=1))
            )
            raise RunError(f"Environment {index} gave {description} at its step {self.step_count}.")

    def render(self) -> Any:
        """Return the first environment's frame, or None if its render mode produces none."""
        frames = None
        with wrap_user_errors("while rendering"), suppress(NotImplementedError):
            frames = self._shards[0].env.render()
        return frames[0] if frames else None

    def close(self) -> None:
        for shard in self._shards:
            shard.env.close()

    def _stack_transition(self, history: History, transition: Transition) -> Transition:
        next_observation = self._append_history(history, transition.next_observation)
        observation = next_observation
        starts = self.find_episode_starts(transition)
        if starts.size or transition.observation is not transition.next_observation:
            observation = self._append_history(history, transition.observation, starts)
        return transition._replace(observation=observation, next_observation=next_observation)

    def _append_history(
        self, history: History, observation: Any, reset_indices: Array | None = None
    ) -> Any:
        unmasked = observation["observation"] if self.mask_in_info else observation
        self._unstacked_observation = unmasked
        if reset_indices is not None:
            history.reset_envs(reset_indices, unmasked)
        stacked = history.append_history(unmasked)
        return observation | {"observation": stacked} if self.mask_in_info else stacked

    def _check_finite(self, name: str, values: Any) -> None:
        if not isinstance(values, np.ndarray):
            tree_map(lambda leaf: self._check_finite(name, np.asarray(leaf)), values)
        elif not is_finite(values):
            self.check_rows(np.isfinite(values), f"a NaN or infinite {name}")


@contextmanager
def wrap_user_errors(context: str) -> Iterator[None]:
    """Convert an exception from environment code into a `RunError` with its traceback."""
    try:
        yield
    except InputError:
        raise
    except DependencyNotInstalled as error:
        raise InputError(str(error)) from None
    except Exception as error:
        reject_old_api_error(error)
        raise _make_run_error(context) from error


def flatten_mask(mask: Any) -> Array:
    """Return a 1-D mask. Gymnasium writes a MultiDiscrete space's mask as a tuple of arrays."""
    return np.hstack(mask) if isinstance(mask, tuple) else np.array(mask)


def _make_run_error(context: str) -> RunError:
    return RunError(f"An exception was raised {context}:\n\n{traceback.format_exc()}")


def _concatenate(*arrays: Array) -> Array:
    return np.concatenate(arrays)


class _Shard:
    """An adapter that hides one vector environment's autoreset mode."""

    def __init__(self, env: AnyVectorEnv) -> None:
        self.env = env
        self.unit_durations = np.ones(env.num_envs)
        self.mask: Array | None = None
        space = env.single_observation_space
        self._mask_in_observation = (
            isinstance(space, spaces.Dict) and ACTION_MASK_KEY in space.spaces
        )
        # An undeclared mode is inferred when the first episode ends.
        mode = env.metadata.get("autoreset_mode")
        self._autoreset_mode = None if mode is None else AutoresetMode(mode)
        # A wrapper may change the observations, so only an unwrapped environment qualifies.
        self._get_batched_final_observation: Callable[[], Any] | None = None
        if env is env.unwrapped and isinstance(env, SupportsBatchedFinalObservation):
            env.disable_final_obs_info()
            self._get_batched_final_observation = env.get_final_observation
        self._all_valid = self.valid = np.ones(env.num_envs, bool)
        self._missing_metrics = dict.fromkeys(
            ("success", *env.metadata.get("metrics", ())), np.full(env.num_envs, np.nan)
        )

    def reset(self, seed: Any) -> Any:
        observation, info = self.env.reset(seed=seed)
        if not isinstance(info, Mapping):
            raise InputError(
                f"A vector environment's info must be a dict, not a {type(info).__name__}."
            )
        self.valid = self._all_valid
        self.mask = None
        if ACTION_MASK_KEY in info and not self._mask_in_observation:
            self.mask = np.array([flatten_mask(row) for row in info[ACTION_MASK_KEY]])
        return self._attach_mask(observation, info)

    def step(self, actions: Array) -> Transition:
        observation, reward, terminated, truncated, info = self.env.step(actions)
        terminated = np.asarray(terminated, bool)
        truncated = np.asarray(truncated, bool)
        done = terminated | truncated
        valid = self.valid
        self.valid = self._all_valid
        duration = _read_info(info, "duration", self.unit_durations)
        next_observation = observation = self._attach_mask(observation, info)
        metrics = self._missing_metrics
        if np.count_nonzero(done):
            final_info: Mapping[str, Any] = info
            self._autoreset_mode = self._autoreset_mode or _infer_autoreset_mode(info)
            if self._autoreset_mode is AutoresetMode.NEXT_STEP:
                self.valid = ~done
            elif self._autoreset_mode is AutoresetMode.SAME_STEP:
                final_info = _get_final_info(info)
                duration = np.where(
                    done, _read_info(final_info, "duration", self.unit_durations), duration
                )
                next_observation = self._get_final_observation(observation, done, info)
            else:
                next_observation = tree_map(np.copy, observation)
                reward, terminated, truncated = map(np.copy, (reward, terminated, truncated))
                observation = self._attach_mask(*self.env.reset(options={"reset_mask": done}))
            metrics = {
                name: _read_info(final_info, name, fallback) for name, fallback in metrics.items()
            }
            metrics["success"] = _read_info(final_info, "is_success", metrics["success"])
        reward = np.asarray(reward)
        return Transition(
            observation, next_observation, reward, terminated, truncated, valid, duration, metrics
        )

    def _get_final_observation(self, observation: Any, done: Array, info: Info) -> Any:
        if self._get_batched_final_observation:
            return self._get_batched_final_observation()
        next_observation = tree_map(
            np.copy, observation if self.mask is None else observation["observation"]
        )
        final_observations = info[
            "final_observation" if "final_observation" in info else "final_obs"
        ]
        for index in np.flatnonzero(done).tolist():
            # Either a sequence of per-environment observations, or an already batched dict
            is_batch = isinstance(final_observations, Mapping)
            row = (
                tree_map(itemgetter(index), final_observations)
                if is_batch
                else final_observations[index]
            )
            next_observation = _set_row(next_observation, index, row)
        if self.mask is None:
            return next_observation
        mask = self.mask.copy()
        mask[done] = _read_info(_get_final_info(info), ACTION_MASK_KEY, mask)[done]
        return {"observation": next_observation, ACTION_MASK_KEY: mask}

    def _attach_mask(self, observation: Any, info: Info) -> Any:
        if self.mask is None:
            if ACTION_MASK_KEY in info and not self._mask_in_observation:
                raise ValueError(
                    f"step() gives info[{ACTION_MASK_KEY!r}], so reset() must give it too"
                )
            return observation
        self.mask = _read_info(info, ACTION_MASK_KEY, self.mask)
        return {"observation": observation, ACTION_MASK_KEY: self.mask}


def _infer_autoreset_mode(info: Info) -> AutoresetMode:
    """Infer the mode from a step that ended an episode. Gymnasium 0.29 has `final_observation`."""
    has_final = "final_obs" in info or "final_observation" in info
    return AutoresetMode.SAME_STEP if has_final else AutoresetMode.NEXT_STEP


def _get_final_info(info: Info) -> Mapping[str, Any]:
    """Return `final_info` as a dict of columns, even if it has a dict or None per environment."""
    rows = info.get("final_info", {})
    if isinstance(rows, Mapping):
        return rows
    columns: Info = {}
    for index, row in enumerate(rows):
        for key, value in (row or {}).items():
            columns.setdefault(key, np.full(len(rows), None))[index] = value
    return columns


def _read_info(info: Mapping[str, Any], key: str, default: Array) -> Array:
    """Return `info[key]`, with `default` for the environments that Gymnasium marks as absent."""
    if key not in info:
        return default
    values = info[key]
    if isinstance(values, np.ndarray) and values.dtype == object:
        # Gymnasium batches lists and tuples as objects, with None where an environment gave none.
        pairs = zip(values, default, strict=True)
        values = [fallback if row is None else flatten_mask(row) for row, fallback in pairs]
    values = np.array(values, default.dtype)
    if values.size != default.size:
        raise ValueError(f"info[{key!r}] has shape {values.shape}, expected {default.shape}")
    values = values.reshape(default.shape)
    if f"_{key}" in info:
        absent = ~info[f"_{key}"]
        values[absent] = default[absent]
    return values


def _set_row(batch: Any, index: int, row: Any) -> Any:
    """Return `batch` with the row set, in a wider dtype if the row needs one."""
    if not isinstance(batch, np.ndarray):
        return tree_map(lambda leaf, value: _set_row(leaf, index, value), batch, row)
    row = np.asarray(row)
    if row.dtype != batch.dtype:
        batch = batch.astype(np.promote_types(batch.dtype, row.dtype), copy=False)
    batch[index] = row
    return batch
