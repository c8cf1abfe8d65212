"""A task with its resolved settings, and the factories that build its environments."""

import math
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Dict

from simyard.cluster.runtime.upload import UploadSpec
from simyard.controllers.agent import TaskContext
from simyard.controllers.controlled_env import ControlledVectorEnv
from simyard.controllers.policies.distributions import make_distribution
from simyard.controllers.policies.observation_history import find_history_spec
from simyard.controllers.policies.observation_spec import ObservationSpec
from simyard.controllers.policies.policy import PolicySpec
from simyard.services.config.plugins import load_class
from simyard.services.tasks.registry import TASKS
from simyard.sims.common.errors import InputError, make_unknown_name_error
from simyard.sims.common.keys import STATE_KEY
from simyard.sims.common.storage import SerializedFile
from simyard.sims.mdp.model_provider import ModelProvider
from simyard.sims.task_spec import TaskSpec
from simyard.sims.vector.env_batch import EnvBatch, EnvSource
from simyard.sims.world import Model, World

if TYPE_CHECKING:
    from simyard.sims.mdp.finite import FiniteModel

type TaskLike = str | Callable[..., Any] | FiniteModel

DEFAULT_MAX_EPISODE_STEPS = 10_000


@dataclass(frozen=True)
class TaskInstance:
    """A task with resolved settings. `spec`, `model` and `files` are set only for a `World`."""

    name: str
    settings: Mapping[str, Any]
    source: EnvSource
    default_num_envs: int
    """The default number of environments in a run."""
    max_episode_steps: int = DEFAULT_MAX_EPISODE_STEPS
    vector_factory: Callable[..., Any] | None = None
    """Builds the environment's native vectorized form, which training prefers for its speed."""
    accepts_render_mode: bool = True
    """Whether the environment accepts a `render_mode` argument."""
    factory_origin: str = ""
    """For a factory, a JSON description of its environment and bound arguments."""
    env_notes: tuple[str, ...] = ()
    """How a third-party environment was adapted."""
    finite_model: FiniteModel | None = None
    """The user's finite model, if the task was given as one."""
    spec: TaskSpec | None = None
    model: Model | None = None
    files: Mapping[str, SerializedFile] = field(default_factory=dict)

    @cached_property
    def origin(self) -> str:
        """A string that distinguishes two user-defined tasks with the same name."""
        return self.finite_model.compute_digest() if self.finite_model else self.factory_origin

    @property
    def comparable_settings(self) -> dict[str, Any]:
        """The settings as a run stores them, with each file's path replaced by its digest."""
        list_settings = {
            key: list(value) for key, value in self.settings.items() if isinstance(value, tuple)
        }
        return {
            **self.settings,
            **list_settings,
            **{key: file.header["digest"] for key, file in self.files.items()},
        }

    @property
    def controller(self) -> str | None:
        if "controller" in self.files:
            return "learned"
        return self.settings["controller"] if self.spec else None

    @property
    def reported_settings(self) -> dict[str, Any]:
        return (
            {key: self.settings[key] for key in self.model.settings.reported_keys}
            if self.model
            else {}
        )

    @property
    def upload_spec(self) -> UploadSpec:
        """What workers need. Only a task that is not built in may read the working directory."""
        candidate_paths = [
            value for value in self.settings.values() if isinstance(value, str | os.PathLike)
        ]
        may_read_files = (
            any(map(os.path.lexists, candidate_paths))
            or bool(self.factory_origin)
            or self.spec is not None
        )
        return UploadSpec(
            needs_working_directory=may_read_files
            and self.name not in TASKS
            and not self.finite_model,
            setting_paths=candidate_paths,
            source=replace(self.source, validate=None),
        )

    def get_notes(self) -> list[str]:
        return self.model.get_notes() if self.model else list(self.env_notes)

    def get_presets(self, algo: str) -> list[Mapping[str, Any]]:
        settings = {**self.settings, "controller": self.controller, "algo": algo}
        presets = self.spec.presets if self.spec else ()
        layers = [preset.values for preset in presets if preset.applies_to(settings)]
        if self.model and self.model.gamma is not None:
            layers.insert(0, {"algo": {"gamma": self.model.gamma}})
        return layers

    @cached_property
    def model_provider(self) -> ModelProvider:
        return ModelProvider(self.name, self.source, self.model)

    @cached_property
    def policy_spec(self) -> PolicySpec:
        """The task's observation and action specs. The first access builds an environment."""
        return self.build_context(self.source).policy_spec

    def choose_num_envs(self, num_workers: int) -> int:
        """Return the default environment count, doubled until each worker has a shard."""
        num_envs = self.default_num_envs
        while num_envs // (self.get_training_source(num_envs).shard_size or 1) < num_workers:
            num_envs *= 2
        return num_envs

    def get_training_source(self, num_envs: int) -> EnvSource:
        """Choose the shard size from `num_envs` alone, so workers cannot affect results."""
        if self.vector_factory:
            # Shard size (for speed) and shard count (for workers) both grow with num_envs.
            max_shard_size = max(min(math.isqrt(16 * num_envs), num_envs // 2), 1)
            shard_size = max(size for size in range(1, max_shard_size + 1) if num_envs % size == 0)
            return replace(self.source, make_envs=self.vector_factory, shard_size=shard_size)
        if num_envs % (self.source.shard_size or 1):
            raise InputError(
                f"The factory builds {self.source.shard_size} environments at a time, so envs "
                f"must be a multiple of that, not {num_envs}."
            )
        return self.source

    def make_render_envs(self, render_mode: str) -> EnvBatch:
        arguments: dict[str, Any] = {"render_mode": render_mode} if self.accepts_render_mode else {}
        return EnvBatch(self.source, self.source.shard_size or 1, **arguments)

    @property
    def supports_replay(self) -> bool:
        """Whether videos are rendered by replaying finished episodes, which also yields charts."""
        return (
            self.spec is not None and load_class(self.spec.world, World).replay is not World.replay
        )

    def require_rendering(self) -> None:
        with closing(self.make_render_envs("rgb_array")) as envs:
            envs.reset([0] * envs.num_envs)
            # A world's metadata declares its render modes, which avoids loading its meshes.
            if not (envs.metadata["render_modes"] if self.spec else np.ndim(envs.render()) == 3):
                requirement = (
                    "its World's `draw` method" if self.spec else "the rgb_array render mode"
                )
                raise InputError(f"{self.name} renders no frames. A video needs {requirement}.")

    def build_context(
        self, source: EnvSource, critic_only: Collection[str] = (), is_strict: bool = True
    ) -> TaskContext:
        """Build one shard and return the task's context. This validates the task before a run.

        Unless `is_strict`, `critic_only` may name fields that a subclass of the task has removed.
        """
        # Skip `source.validate`: it steps the environment, whose crash must not end the driver.
        with closing(EnvBatch(replace(source, validate=None), source.shard_size or 1)) as envs:
            actions = make_distribution(envs.action_space)
            ObservationSpec.from_space(envs.unmasked_observation_space)
            observation = envs.reset([0] * envs.num_envs)
            env = envs.first_env
            fields = env.world.fields if isinstance(env, ControlledVectorEnv) else None
            field_names = [name for name in fields or () if name in critic_only]
            dict_keys = [key for key in critic_only if key not in field_names]
            space = envs.unmasked_observation_space
            if fields:
                names = [*fields, *(space.spaces if isinstance(space, Dict) else ())]
                if is_strict and (unknown_keys := [key for key in dict_keys if key not in names]):
                    raise make_unknown_name_error("algo.critic_only field", unknown_keys[0], names)
                dict_keys = [key for key in dict_keys if key in names]
            if isinstance(env, ControlledVectorEnv):
                dict_keys += env.world.critic_only
            if STATE_KEY in dict_keys and isinstance(space, Dict):  # That key holds the fields.
                dict_keys += [name for name in field_names if name in space.spaces]
                field_names = []
            if history := find_history_spec(envs):
                # The past of a flat observation would reveal the fields that are masked in it.
                masked_keys = ["observation"] if field_names else []
                dict_keys += history.get_history_keys([*dict_keys, *masked_keys])
            observation_spec = ObservationSpec.from_space(
                envs.observation_space, dict_keys, envs.mask_in_info
            )
            if history:
                observation_spec = history.restore_image_layouts(observation_spec)
            if fields and field_names:
                observation_spec = observation_spec.mask_fields(
                    fields, field_names, actions.output_dim
                )
            observation_spec.encode(observation)
            actions.pad_mask(observation_spec.get_mask(observation))
        privileged = frozenset(envs.metadata.get("privileged", ()))
        command = env.controller.command if isinstance(env, ControlledVectorEnv) else ""
        return TaskContext(
            PolicySpec(observation_spec, actions, history=history),
            self.model,
            fields,
            command,
            privileged,
            self.model_provider,
        )
