"""Applying a run's task settings to a task of another name."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from simyard.services.config.plugins import load_class
from simyard.services.runs.directory import RunDirectory
from simyard.services.tasks.instance import TaskInstance
from simyard.services.tasks.registry import TASKS
from simyard.sims.common.errors import InputError, UnknownNameError
from simyard.sims.common.redaction import REDACTED, redact_secrets
from simyard.sims.common.settings import normalize_key
from simyard.sims.world import TaskSettings, World


class TransferredRun(RunDirectory):
    """A read-only view of a run, with only the task settings that apply to the other task.

    Settings that were left at a built-in task's defaults are omitted, so that the other task's
    defaults, which are what distinguishes it, still apply.
    """

    def __init__(self, run: RunDirectory, target_task: str) -> None:
        super().__init__(run.path, run.name)
        self.notes: list[str] = []
        self._record = run.load_record()
        self._comparable_settings: dict[str, Any] | None = None
        name = self._record["task"]
        is_world = name in TASKS or "plant" in self._record
        # The defaults of a user's World are unknown without importing it.
        self._knows_defaults = name in TASKS or not is_world
        world = load_class(TASKS[name].world, World) if name in TASKS else None
        fields = (world.settings_class if world else TaskSettings).model_fields if is_world else {}
        self._settings = {
            key: value
            for key, value in self._record["config"]["task"].items()
            if key not in fields or value != json.loads(json.dumps(fields[key].default))
        }
        make_arguments, _ = _parse_factory_arguments(self._record["origin"])
        if target_task in TASKS and make_arguments.get("task") == target_task:
            # The run's factory built the target task, through its Gymnasium id.
            keys = make_arguments.keys() - {"task", "render_mode"}
            self._settings = {key: make_arguments[key] for key in keys} | self._settings

    def load_record(self) -> dict[str, Any]:
        files = self._record["files"]
        return self._record | {
            "config": self._record["config"] | {"task": self._settings},
            "files": {key: digest for key, digest in files.items() if key in self._settings},
            "command": "",  # The other task may be a wrapper, which declares none.
            "plant": None,  # It may also be a World, so the settings get a World's checks.
        }

    def load_comparable_settings(self) -> dict[str, Any]:
        return (
            super().load_comparable_settings()
            if self._comparable_settings is None
            else self._comparable_settings
        )

    def adapt_settings(
        self, build_task: Callable[[Mapping[str, Any]], TaskInstance], overrides: Mapping[str, Any]
    ) -> None:
        """Drop the settings that the task lacks. Raises InputError if that would change a score."""
        dropped = {}
        instance = None
        while instance is None:
            try:
                instance = build_task(self.get_task_settings(overrides))
            except UnknownNameError as error:
                inherited = self._settings.keys() - overrides.keys()
                keys = [
                    key
                    for key in inherited
                    if normalize_key(f"task.{key}") == normalize_key(error.name)
                ]
                if not keys:
                    raise
                dropped[keys[0]] = self._settings.pop(keys[0])
        make_arguments, bound_arguments = _parse_factory_arguments(instance.factory_origin)
        if bound_keys := bound_arguments.keys() & self._settings.keys():
            for key in bound_keys:  # The user's `partial` is as explicit as --set.
                del self._settings[key]
            instance = build_task(self.get_task_settings(overrides))
        self._comparable_settings = redact_secrets(instance.comparable_settings)
        dropped_text = ", ".join(
            f"task.{key}={value!r}"
            for key, value in dropped.items()
            if REDACTED not in repr(value) and make_arguments.get(key) != value
        )
        message = f"{self} was trained on {self._record['task']} with {dropped_text}"
        if dropped_text and self._knows_defaults:
            raise InputError(
                f"{message}, which {instance.name} does not take. To score the policy there "
                f"regardless, copy {self.policy_file.name} out of the run and use it as the agent."
            )
        if dropped_text:
            self.notes.append(f"{message}, which {instance.name} does not take.")


def _parse_factory_arguments(origin: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the keywords that a factory passes to `gymnasium.make`, and those of its `partial`."""
    try:
        parts = json.loads(origin)
    except ValueError, RecursionError:  # The task is not a factory.
        parts = []
    match parts:
        case [_, dict(make_arguments), _, dict(bound_arguments)]:
            return make_arguments, bound_arguments
        case [_, dict(make_arguments)]:
            return make_arguments, {}
        case [_, _, dict(bound_arguments)]:
            return {}, bound_arguments
    return {}, {}
