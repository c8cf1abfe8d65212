"""Checking the task settings that a run supplies, since a run may come from anyone.

A stored setting may name code in the user's project, but never code that came with a run. A
setting that the user passes explicitly is not checked.
"""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from simyard.cluster.runtime.import_guard import find_enclosing_run
from simyard.services.config.plugins import load_class
from simyard.services.tasks.registry import TASKS
from simyard.sims.common.errors import InputError
from simyard.sims.common.file_settings import StoredSettingHooks
from simyard.sims.common.redaction import REDACTED
from simyard.sims.common.settings import normalize_key
from simyard.sims.common.storage import SAFETENSORS_SUFFIX, compute_short_digest

FINGERPRINT_KEY = "controller_fingerprint"
_IMPORT_PATH = re.compile(r"(?P<module>\w+(\.\w+)*)(:.*)?", re.DOTALL)


class StoredSettingError(InputError):
    """A run's setting cannot be used unless the user passes it explicitly."""

    @property
    def reason(self) -> str:
        """The message without its advice, for commands that take no settings."""
        return str(self).partition("\n")[0]


@runtime_checkable
class EmbeddedFileHooks(Protocol):
    """The hooks of a setting whose file is stored within the run's copy of another file."""

    container_key: str


def check_stored_settings(
    run_directory: Path,
    record: Mapping[str, Any],
    settings: Mapping[str, Any],
    overrides: Mapping[str, Any],
) -> None:
    """Raise StoredSettingError if a stored setting is redacted, or could run the run's code.

    `settings` are those of `record` merged with the user's `overrides`.
    """
    is_world = record["task"] in TASKS or "plant" in record
    override_keys = [normalize_key(key) for key in overrides]

    def is_embedded_in_copy(key: str) -> bool:
        hooks = load_setting_hooks(key) if is_world else None
        if not isinstance(hooks, EmbeddedFileHooks) or hooks.container_key in override_keys:
            return False
        # Another spelling of the container's key could replace the copy.
        spellings = [other for other in settings if normalize_key(other) == hooks.container_key]
        return spellings == [hooks.container_key] and hooks.container_key in record["files"]

    for key, value in settings.items():
        has_copy = key in record["files"] or is_embedded_in_copy(key)
        if key in overrides or (has_copy and isinstance(value, str)):
            continue
        for text in _iterate_strings(value):
            if REDACTED in text:
                raise StoredSettingError(
                    f"The run's task.{key} held a secret, which is not stored.\n"
                    f"Give it again, with --set task.{key}=VALUE or in a --config file."
                )
            if is_world and normalize_key(key) == "controller" and ":" in text:
                reason = check_stored_class(text, run_directory, record.get(FINGERPRINT_KEY))
            else:
                reason = _check_module(text, run_directory, None) or _check_file(text)
            if is_world and not reason:
                reason = load_setting_hooks(key).check_value(text, override_keys)
            if reason:
                assignment = f"task.{key}={value if isinstance(value, str) else 'VALUE'}"
                raise StoredSettingError(
                    f"The run's task.{key} names {text!r}, which {reason}. simyard executes "
                    f"nothing that came with a run.\nIf you trust it, pass --set "
                    f"{shlex.quote(assignment)}."
                )


def load_setting_hooks(key: str) -> StoredSettingHooks:
    """Return the hooks that any built-in task declares for `task.KEY`.

    The run's own task does not suffice: its settings may go to a subclass, or to another task.
    """
    for task in TASKS.values():
        if import_path := task.stored_settings.get(normalize_key(key)):
            hooks: StoredSettingHooks = load_class(import_path, StoredSettingHooks)()
            return hooks
    return StoredSettingHooks()


def compute_controller_fingerprint(controller: str) -> str | None:
    """Identify the top-level package of `module:Class` by its directory's name and inode.

    A run that is inside its controller's package stores this, to prove that it was trained there
    and did not arrive in one archive with that package. A rename within a file system keeps the
    inode, and a copy does not. A content digest would prove nothing: the archive's author knows it.
    """
    specs = _find_module_specs(controller.partition(":")[0]) if ":" in controller else []
    if not (specs and specs[0].submodule_search_locations):
        return None
    directories = [Path(location).resolve() for location in specs[0].submodule_search_locations]
    identity = [(directory.name, directory.stat().st_ino) for directory in directories]
    return compute_short_digest(repr(identity).encode())


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _iterate_strings(item)


# Each check returns the reason to reject the value, or None.


def check_stored_class(
    import_path: str, run_directory: Path, fingerprint: str | None
) -> str | None:
    module_name, _, class_name = import_path.rpartition(":")
    if not all(name.isidentifier() for name in (*module_name.split("."), class_name)):
        return "is not of the form module:Class"
    if module_name in sys.modules:
        return None
    if reason := _check_module(import_path, run_directory, fingerprint):
        return reason
    specs = _find_module_specs(module_name)
    if len(specs) <= module_name.count("."):
        return "is not installed, nor in the working directory outside of any run"
    # Importing a script would run it, so it must at least mention the class.
    path = Path(specs[-1].origin or "")
    pattern = rf"\b{class_name}\b|import \*|__getattr__".encode()
    lacks_class = path.suffix == ".py" and not re.search(pattern, path.read_bytes())
    if lacks_class or path.stem == "__main__" or specs[0].name in sys.stdlib_module_names:
        return "is in a module that does not define that class"
    return None


def _check_module(text: str, run_directory: Path, fingerprint: str | None) -> str | None:
    """Check text such as `package.module:name` or `package.module.name`, without importing it."""
    match = _IMPORT_PATH.fullmatch(text)
    specs = _find_module_specs(match["module"]) if match else []
    files = [Path(spec.origin) for spec in specs if spec.origin and spec.has_location]
    for path in files:
        if enclosing_run := find_enclosing_run(path):
            return f"would import {path} from the run {enclosing_run}"
    if not files or text.isidentifier() or re.split(r":|\.\w+$", text)[0] in sys.modules:
        return None
    if fingerprint and fingerprint == compute_controller_fingerprint(text):
        return None
    for location in specs[0].submodule_search_locations or ():
        if run_directory.resolve().is_relative_to(Path(location).resolve()):
            return f"would import from {location}, a directory that also contains the run"
    return None


def _check_file(text: str) -> str | None:
    path = os.path.expanduser(text)  # noqa: PTH111  # Unlike pathlib's, it accepts any text.
    is_untrusted = not path.endswith(SAFETENSORS_SUFFIX) and os.path.isfile(path)  # noqa: PTH113
    if is_untrusted and (enclosing_run := find_enclosing_run(Path(path))):
        return f"is a file in the run {enclosing_run}"
    return None


def _find_module_specs(module_name: str) -> list[ModuleSpec]:
    """Return the specs of a dotted name's packages and module, as far as they exist.

    `importlib.util.find_spec` would import the parent packages.
    """
    top_level_name, *child_names = module_name.split(".")
    specs = []
    try:
        spec = find_spec(top_level_name)
    except ValueError:  # Imported already, without a spec, as a script's __main__ is.
        return []
    while spec:
        specs.append(spec)
        locations = list(spec.submodule_search_locations or ())
        spec = PathFinder.find_spec(child_names.pop(0), locations) if child_names else None
    return specs
