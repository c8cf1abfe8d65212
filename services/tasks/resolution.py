"""Resolving a TASK argument: a built-in name, a Gymnasium id, a factory or a finite model."""

import inspect
import json
import sys
from annotationlib import Format
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from simyard.controllers.evaluation.shared_state import make_independence_check
from simyard.controllers.policies.observation_history import make_history
from simyard.services.config.plugins import import_user_module
from simyard.services.tasks.assembly import assemble_task
from simyard.services.tasks.instance import DEFAULT_MAX_EPISODE_STEPS, TaskInstance, TaskLike
from simyard.services.tasks.registry import TASKS, derive_task_spec
from simyard.services.tasks.vector_entry_point import find_vector_mismatch
from simyard.sims.common.errors import InputError, RunError, make_unknown_name_error
from simyard.sims.common.redaction import redact_secrets, redact_text, register_secrets
from simyard.sims.task_spec import TaskSpec
from simyard.sims.vector.env_batch import EnvSource, wrap_user_errors
from simyard.sims.vector.env_traits import EnvTraits, inspect_env
from simyard.sims.vector.old_gym_api import reject_old_package
from simyard.sims.vector.third_party import (
    make_adapted_vector,
    make_env_list,
    make_fixed_vector,
    make_registered_env,
    make_registered_vector,
)
from simyard.sims.world import TaskSettings, World

# Eight for each of two workers, since a PyBullet environment uses 35 MB.
_DEFAULT_NUM_ENVS = 16
_VECTOR_SHARD_SIZE = 32
_HISTORY_KEY = "history"
_FINITE_MODEL_CLASS = "simyard.sims.mdp.finite:FiniteModel"
# Packages to import for an id that is not registered yet, each with a substring of its ids
_KNOWN_SUITES = {"pybullet_envs_gymnasium": "BulletEnv-", "panda_gym": "Panda"}


def resolve_task(task: TaskLike) -> tuple[str, Callable[[Mapping[str, Any]], TaskInstance]]:
    """Return the task's canonical name, and a function that builds an instance from settings."""
    if isinstance(task, type) and issubclass(task, World):
        return task.__name__, _WorldBuilder(task.__name__, derive_task_spec(task))
    if not isinstance(task, str):
        if not callable(task):
            if _is_finite_model(task):
                return "finite-model", partial(_build_from_finite_model, "finite-model", task)
            raise InputError(
                f"A task is a name, a Gymnasium id, or a function that builds an environment, not "
                f"a {type(task).__name__}. Workers build their own copies, so pass the class."
            )
        factory = task.func if isinstance(task, partial) else task
        name = getattr(factory, "__name__", type(factory).__name__)
        return name, partial(_build_with_history, partial(_build_from_factory, name, task), task)
    for name, task_spec in TASKS.items():
        if task in (name, task_spec.gym_id):
            return name, _WorldBuilder(name, task_spec)
    if task.lower().endswith(".npz"):
        from simyard.sims.mdp.npz_loader import load_model

        name = Path(task).name
        return name, partial(_build_from_finite_model, name, load_model(Path(task).expanduser()))
    module, _, name = task.rpartition(":")
    if module:
        attribute: Any = getattr(import_user_module(module), name, None)
        if (callable(attribute) or _is_finite_model(attribute)) and name not in gymnasium.registry:
            return resolve_task(attribute)
    spec, module = _find_env_spec(name, module)
    build_task = partial(_build_from_gym_id, spec, module)
    if _HISTORY_KEY in spec.kwargs:
        return spec.id, build_task
    entry_point = spec.entry_point or spec.vector_entry_point
    return spec.id, partial(_build_with_history, build_task, entry_point)


def get_task_spec(build_task: Callable[..., TaskInstance]) -> TaskSpec | None:
    """Return the spec behind `resolve_task`'s function, if the task is built in or a `World`."""
    return build_task.spec if isinstance(build_task, _WorldBuilder) else None


@dataclass(frozen=True)
class _WorldBuilder:
    name: str
    spec: TaskSpec

    def __call__(self, settings: Mapping[str, Any]) -> TaskInstance:
        with wrap_user_errors(f"while preparing {self.name}"):
            assembled = assemble_task(self.spec, settings)
        # Episodes of the built-in tasks always end.
        max_episode_steps = 2**62 if self.name in TASKS else DEFAULT_MAX_EPISODE_STEPS
        source = EnvSource(assembled.make_envs)
        return TaskInstance(
            self.name,
            assembled.settings,
            source,
            self.spec.default_num_envs,
            max_episode_steps,
            spec=self.spec,
            model=assembled.model,
            files=assembled.files,
        )


def _is_finite_model(task: Any) -> bool:
    """Avoids importing Numba: if `task` is a finite model, its module is already imported."""
    module_name, _, class_name = _FINITE_MODEL_CLASS.partition(":")
    module = sys.modules.get(module_name)
    return module is not None and isinstance(task, getattr(module, class_name))


def _build_from_finite_model(name: str, model: Any, settings: Mapping[str, Any]) -> TaskInstance:
    from simyard.sims.mdp.finite_world import FiniteTaskModel, FiniteWorld

    task = TaskSpec(
        FiniteWorld,
        default_algorithm="q-learning",
        model_factory=partial(FiniteTaskModel, mdp=model),
    )
    return replace(
        _WorldBuilder("", task)(settings), name=name, max_episode_steps=2**62, finite_model=model
    )


def _build_with_history(
    build_task: Callable[[Mapping[str, Any]], TaskInstance],
    entry_point: Any,
    settings: Mapping[str, Any],
) -> TaskInstance:
    """Apply `task.history`, unless the environment has an argument of that name."""
    if _HISTORY_KEY not in settings:
        return build_task(settings)
    with wrap_user_errors("while importing the environment"):
        creator = _load_entry_point(entry_point)
    if _HISTORY_KEY in _get_parameters(creator):
        return build_task(settings)
    arguments = dict(settings)
    value = arguments.pop(_HISTORY_KEY)
    instance = None
    if _accepts_keyword(creator, _HISTORY_KEY):
        instance = _build_if_accepted(build_task, settings)
    if instance:
        # Many constructors ignore their **kwargs, so accepting the argument proves no use of it.
        default_instance = _build_if_accepted(build_task, arguments)
        if (
            not (type(value) is int and value > 0)
            or not default_instance
            or default_instance.policy_spec != instance.policy_spec
        ):
            return instance
        note = (
            f"The **kwargs of {instance.name} accept `history`, which changes none of its spaces, "
            "so task.history also stacks observations. To prevent that, declare the parameter."
        )
        instance = replace(instance, env_notes=(*instance.env_notes, note))
    depth = TaskSettings.parse({_HISTORY_KEY: value}, "task.").history
    instance = instance or build_task(arguments)
    source = replace(instance.source, make_history=partial(make_history, depth) if depth else None)
    return replace(instance, settings=arguments | {_HISTORY_KEY: depth}, source=source)


def _build_if_accepted(
    build_task: Callable[[Mapping[str, Any]], TaskInstance], settings: Mapping[str, Any]
) -> TaskInstance | None:
    """Return None if the constructor reports an unexpected or a missing argument."""
    try:
        return build_task(settings)
    except RunError as error:
        if isinstance(error.__cause__, TypeError | KeyError):
            return None
        raise


def _build_from_gym_id(spec: EnvSpec, module: str, settings: Mapping[str, Any]) -> TaskInstance:
    with wrap_user_errors(f"while importing {spec.id}"):
        entry_creator, vector_creator = map(
            _load_entry_point, (spec.entry_point, spec.vector_entry_point)
        )
    # A class defined in the user's script can be pickled to an actor, but not imported by name.
    spec = replace(spec, entry_point=entry_creator, vector_entry_point=vector_creator)
    _check_arguments(entry_creator or vector_creator, settings, "max_episode_steps")
    max_episode_steps = settings.get(
        "max_episode_steps", spec.max_episode_steps or DEFAULT_MAX_EPISODE_STEPS
    )
    if type(max_episode_steps) is not int or max_episode_steps < 1:
        raise InputError(
            f"Bad value {max_episode_steps!r} for task.max_episode_steps: it should be 1 or more."
        )
    make_single = partial(make_registered_env, spec, module, settings)
    make_vector = partial(make_registered_vector, spec, settings)
    vector_factory = partial(make_adapted_vector, make_vector)
    with (
        wrap_user_errors("while building an environment"),
        closing(make_single() if entry_creator else make_vector(_VECTOR_SHARD_SIZE)) as env,
    ):
        traits = inspect_env(env)
    if entry_creator is None:
        source = EnvSource(vector_factory, _VECTOR_SHARD_SIZE)
    else:
        source = EnvSource(partial(make_env_list, make_single))
    accepts_render_mode = _accepts_keyword(entry_creator or vector_creator, "render_mode")
    instance = TaskInstance(
        spec.id,
        settings,
        source,
        _DEFAULT_NUM_ENVS,
        max_episode_steps,
        accepts_render_mode=accepts_render_mode,
    )
    instance = _apply_traits(instance, traits)
    # Gymnasium's own environments share no state between copies.
    if getattr(entry_creator, "__module__", "").startswith("gymnasium.envs."):
        instance = replace(instance, source=replace(instance.source, validate=None))
    if not vector_creator or spec.additional_wrappers:
        return instance
    if entry_creator and (
        mismatch := find_vector_mismatch(
            instance.source, replace(instance.source, make_envs=vector_factory, shard_size=1)
        )
    ):
        note = f"The vector_entry_point of {spec.id} is not used: it {mismatch}."
        return replace(instance, env_notes=(*instance.env_notes, note))
    return replace(instance, default_num_envs=2 * _VECTOR_SHARD_SIZE, vector_factory=vector_factory)


def _apply_traits(instance: TaskInstance, traits: EnvTraits) -> TaskInstance:
    source = replace(
        instance.source,
        small_seeds=not traits.accepts_large_seeds,
        validate=make_independence_check(),
    )
    max_steps = max(instance.max_episode_steps, traits.time_limit)
    return replace(instance, source=source, max_episode_steps=max_steps, env_notes=traits.notes)


def _build_from_factory(
    name: str, factory: Callable[..., Any], settings: Mapping[str, Any]
) -> TaskInstance:
    _check_arguments(factory, settings)
    make_env = partial(factory, **settings)
    bound_arguments = _redact_bound_arguments(factory) if isinstance(factory, partial) else []
    with wrap_user_errors(f"while calling {name}"):
        env = make_env()
    if not isinstance(env, gymnasium.Env | VectorEnv):
        reject_old_package(env)
        raise InputError(
            f"{name} returned a {type(env).__name__}, not a Gymnasium Env or VectorEnv."
        )
    with wrap_user_errors(f"while inspecting {name}"), closing(env):
        traits = inspect_env(env)
    max_episode_steps = (env.spec and env.spec.max_episode_steps) or DEFAULT_MAX_EPISODE_STEPS
    source = EnvSource(partial(make_env_list, make_env))
    num_envs = _DEFAULT_NUM_ENVS
    if isinstance(env, VectorEnv):
        source = EnvSource(
            partial(make_adapted_vector, partial(make_fixed_vector, make_env)), env.num_envs
        )
        num_envs = env.num_envs * max(num_envs // env.num_envs, 2)
    description = [env.spec.id, env.spec.kwargs] if env.spec else [type(env.unwrapped).__name__]
    origin = json.dumps(
        redact_secrets([*description, *bound_arguments]),
        skipkeys=True,
        default=lambda x: type(x).__name__,
    )
    accepts_render_mode = _accepts_keyword(factory, "render_mode")
    instance = TaskInstance(
        name,
        settings,
        source,
        num_envs,
        max_episode_steps,
        accepts_render_mode=accepts_render_mode,
        factory_origin=redact_text(origin),
    )
    return _apply_traits(instance, traits)


def _redact_bound_arguments(factory: partial[Any]) -> list[Any]:
    """Return its args and keywords. A positional secret is known by its parameter's name."""
    names = chain(_get_parameters(factory.func), repeat("")) if factory.args else ()
    named_args = [{name: value} for name, value in zip(names, factory.args, strict=False)]
    register_secrets([named_args, factory.keywords])
    args = [value for named in redact_secrets(named_args) for value in named.values()]
    return [args, redact_secrets(factory.keywords)]


def _load_entry_point(entry_point: Any) -> Any:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _find_env_spec(name: str, module: str) -> tuple[EnvSpec, str]:
    suites = [] if module else [suite for suite in _KNOWN_SUITES if find_spec(suite)]
    for candidate in (module, *suites):
        if candidate:
            import_user_module(candidate)
        if name in gymnasium.registry:
            return gymnasium.registry[name], candidate
    for suite, id_marker in _KNOWN_SUITES.items():
        if id_marker in name and not module and suite not in suites:
            raise InputError(f"{name} needs a package: pip install {suite.replace('_', '-')}")
    raise make_unknown_name_error(
        "task",
        name,
        TASKS,
        f"Also any id that {module} registers, or any of its functions or classes."
        if module
        else "Also any Gymnasium id, or module:Id-v0 for one that a module registers.",
        unlisted_choices=gymnasium.registry,
    )


def _get_parameters(creator: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Annotations are not evaluated, since they may use names imported under TYPE_CHECKING."""
    return inspect.signature(creator, annotation_format=Format.STRING).parameters


def _accepts_keyword(creator: Callable[..., Any], key: str) -> bool:
    parameters = _get_parameters(creator).values()
    return any(
        parameter.name == key or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters
    )


def _check_arguments(
    creator: Callable[..., Any], settings: Mapping[str, Any], *extra_keys: str
) -> None:
    for key in settings:
        if key not in extra_keys and not _accepts_keyword(creator, key):
            names = (*_get_parameters(creator), *extra_keys)
            raise make_unknown_name_error(
                "setting", f"task.{key}", (f"task.{name}" for name in names)
            )
