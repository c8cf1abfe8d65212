"""The Gymnasium vector environment that combines a world with a low-level controller."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from simyard.controllers.controller import Controller
from simyard.controllers.policies.observation_history import HistorySpec, ObservationHistory
from simyard.sims.capabilities import SupportsResetOptions
from simyard.sims.common.arrays import Array, Info, clip_array, is_finite, tree_map
from simyard.sims.common.errors import InputError, make_unknown_name_error
from simyard.sims.world import Model, Plant, StepResult, World

_MAX_IDLE_COMMANDS = 100


class ControlledVectorEnv(VectorEnv[Any, Any, Any]):
    """An action is a command, and a step lasts until the controller has executed it.

    It implements `SupportsBatchedFinalObservation`.
    """

    def __init__(
        self,
        world_class: type[World],
        model: Model,
        controller: Callable[[Plant], Controller],
        num_envs: int,
        render_mode: str | None = None,
        autoreset: bool = True,
        *,
        omits_critic_only: bool = False,
    ) -> None:
        """`omits_critic_only` is for other libraries, whose policies would read every key."""
        modes = ["rgb_array"] if world_class.draw is not World.draw else []
        # "human" is omitted from the metadata, or Gymnasium's checker would need a display.
        if render_mode not in (None, "human", "rgb_array"):
            raise make_unknown_name_error("render mode", str(render_mode), modes)
        self.world = world = world_class(num_envs, model)
        if render_mode:
            world.enable_rendering()
        self.controller = controller(world.plant)
        self.num_envs = num_envs
        self.render_mode = render_mode
        self._autoreset = autoreset
        self.metadata = {
            "render_modes": modes,
            "render_fps": 1 / world.period,
            "metrics": world.metrics,
            "privileged": sorted(world.fields.privileged if world.fields else world.privileged),
            "shows_endings": True,
            "autoreset_mode": AutoresetMode.SAME_STEP if autoreset else AutoresetMode.DISABLED,
        }
        for owner, name in ((world, "observation_space"), (self.controller, "command_space")):
            if not hasattr(owner, name):
                raise InputError(f"{type(owner).__name__} must set its {name}.")
        observation_space = world.observation_space
        self._omitted_keys = world.critic_only if omits_critic_only else ()
        if self._omitted_keys and isinstance(observation_space, Dict):
            observation_space = Dict(self._omit_keys(observation_space.spaces))
        command_space = self.controller.command_space
        self.history: ObservationHistory | None = None
        if depth := model.settings.history:
            spec = HistorySpec.from_spaces(
                depth,
                observation_space,
                command_space,
                unstacked_keys=world.critic_only,
                flattens_images=isinstance(command_space, Box),  # The layout of format-1 runs
            )
            self.history = ObservationHistory(spec, num_envs)
            observation_space = spec.stack_space(observation_space)
        self.single_observation_space = observation_space
        self.single_action_space = command_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(command_space, num_envs)
        bounds = (command_space.low, command_space.high) if isinstance(command_space, Box) else ()
        self._bounds = [bound.astype(float)[None] for bound in bounds]
        self._final_observation: Any = None
        self._fills_final_obs_info = True
        self._latest_observation: Any = None
        self._steps_left: Array | None = None
        self._idle_counts = np.zeros(num_envs, int)
        self._final_frames: dict[int, Any] = {}

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: Info | None = None
    ) -> tuple[Any, Info]:
        """`seed` is one integer for the batch, or one for each environment."""
        options = dict(options or {})
        indices = np.flatnonzero(options.pop("reset_mask", np.ones(self.num_envs)))
        if seed is not None:
            seeds: Any = seed
            if np.ndim(seed) == 0:
                seeds = np.random.SeedSequence(seed).spawn(self.num_envs)
            for index in indices:
                self.world.generators[index] = np.random.default_rng(seeds[index])
        self._final_frames = {}
        return self._reset_and_observe(indices, options), {}

    def step(self, actions: Array) -> StepResult:
        commands = self._validate_actions(actions)
        self._final_frames = {}
        if self.history:
            self.history.record_step(self._latest_observation, commands)
        self.controller.carry_out(commands)
        reward, terminated, truncated, info = self.world.conclude()
        observation = self._reset_and_observe()
        if "success" in info:  # Stable-Baselines3 logs a success rate under this name.
            info = info | {"is_success": info["success"]}
        # Copy, since a world may return arrays that its next `begin` overwrites.
        info = {key: np.array(value) for key, value in info.items()}
        reward = self._broadcast_to_envs(reward, float)
        terminated = self._broadcast_to_envs(terminated, bool)
        truncated = self._broadcast_to_envs(truncated, bool)
        if "duration" in info and not self.world.allows_zero_duration:
            self._count_idle_commands(info["duration"])
        if self._steps_left is not None:
            self._steps_left -= 1
            truncated |= (self._steps_left == 0) & ~terminated
        done = terminated | truncated
        if not (self._autoreset and np.count_nonzero(done)):
            return observation, reward, terminated, truncated, _add_info_masks(info, done | True)
        final_observations = np.full(self.num_envs, None)
        self._final_observation = observation
        done_indices = np.flatnonzero(done)
        if self._fills_final_obs_info:
            final_observations[done_indices] = np.fromiter(
                _unbatch(observation, done_indices), object, len(done_indices)
            )
        if self.render_mode:
            self._final_frames = {
                index: self._render_frame(index) for index in done_indices.tolist()
            }
        final_info = _add_info_masks(
            {"final_obs": final_observations, "final_info": _add_info_masks(info, done)}, done
        )
        observation = self._reset_and_observe(done_indices)
        return observation, reward, terminated, truncated, _add_info_masks(info, ~done) | final_info

    def disable_final_obs_info(self) -> None:
        self._fills_final_obs_info = False

    def get_final_observation(self) -> Any:
        return self._final_observation

    def stagger_episodes(self, env_indices: Array, stride: int) -> Array:
        """Truncate the initial episodes at staggered lengths, about `stride` steps apart.

        Fixed-length episodes would otherwise stay synchronized, and each update would see only one
        phase of them. `env_indices` are global to the run. Returns the mask of truncated episodes.
        """
        phase_count = max(round(self.world.episode_steps / stride), 1)
        self._steps_left = env_indices % phase_count * self.world.episode_steps // phase_count
        return np.asarray(self._steps_left > 0)

    def render(self) -> tuple[Any, ...] | None:
        """Return a frame for each environment: the final frame if its episode just ended."""
        if self.render_mode is None:
            return None
        final_frames = self._final_frames
        return tuple(
            final_frames[index] if index in final_frames else self._render_frame(index)
            for index in range(self.num_envs)
        )

    def close_extras(self, **kwargs: Any) -> None:
        self.world.close()

    def _omit_keys(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key not in self._omitted_keys}

    def _count_idle_commands(self, durations: Array) -> None:
        self._idle_counts = np.where(durations > 0, 0, self._idle_counts + 1)
        if np.count_nonzero(self._idle_counts >= _MAX_IDLE_COMMANDS):
            raise ValueError(
                f"the controller has not moved its plant in {_MAX_IDLE_COMMANDS} commands"
            )

    def _render_frame(self, index: int) -> Array | None:
        return self.world.draw(index, window=self.render_mode == "human")

    def _broadcast_to_envs(self, values: Any, dtype: type) -> Array:
        """Return `values`, a scalar or one for each environment, as a new array of [num_envs]."""
        result: Array = np.empty(self.num_envs, dtype)
        result[:] = values
        return result

    def _validate_actions(self, actions: Array) -> Array:
        commands = np.asarray(actions)
        if commands.shape != self.action_space.shape:
            raise ValueError(f"expected actions of {self.action_space.shape}, not {commands.shape}")
        if not is_finite(commands):
            raise ValueError("an action is NaN or infinite")
        return clip_array(commands.astype(float), *self._bounds) if self._bounds else commands

    def _reset_and_observe(
        self, reset_indices: Array | None = None, options: Info | None = None
    ) -> Any:
        if reset_indices is not None and len(reset_indices):
            if self._steps_left is not None:
                self._steps_left[reset_indices] = 0
            if options and isinstance(self.world, SupportsResetOptions):
                self.world.begin_with_options(reset_indices, options)
            else:
                self.world.begin(reset_indices)
            self.controller.begin(reset_indices)
        self._latest_observation = tree_map(np.array, self.world.observe())
        if self._omitted_keys:
            self._latest_observation = self._omit_keys(self._latest_observation)
        if not self.history:
            return self._latest_observation
        if reset_indices is not None and len(reset_indices):
            self.history.reset_envs(reset_indices, self._latest_observation)
        return self.history.append_history(self._latest_observation)


def _unbatch(batch: Any, indices: Array) -> Iterable[Any]:
    if isinstance(batch, np.ndarray):
        return list(batch[indices])
    if isinstance(batch, Mapping):
        keys = tuple(batch)
        return [
            dict(zip(keys, row, strict=False)) for row in _unbatch(tuple(batch.values()), indices)
        ]
    return zip(*(_unbatch(child, indices) for child in batch), strict=True)


def _add_info_masks(info: Info, mask: Array) -> Info:
    """Add Gymnasium's `_key` entries, which mark the environments that each key applies to."""
    return info | {f"_{key}": mask for key in info}
