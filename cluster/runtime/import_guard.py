"""Keeping the code in run directories off the import path.

The working directory is on the path, and libraries import optional modules by fixed names, so a
run could supply one without naming it in a setting.
"""

import json
import sys
from importlib import machinery
from pathlib import Path
from types import ModuleType

from simyard.sims.common.errors import InputError

_RECORD_KEYS = {"run.json": {"format", "config"}, "sweep.json": {"format", "entries"}}
_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)

_requested_packages: set[str] = set()


def find_enclosing_run(path: Path) -> Path | None:
    """Return the run or sweep directory that contains `path`, or the target of that symlink."""
    for variant in (path.absolute(), path.resolve()):
        for directory in (variant, *variant.parents):
            if _is_run_directory(directory):
                return directory
    return None


def add_working_directory_to_path() -> None:
    """Make the user's modules importable, last so that they never shadow a library."""
    directory = str(Path.cwd())
    sys.path.append(directory)
    sys.path_importer_cache[directory] = _RunExcludingFinder(directory, *_LOADERS)


def allow_import(module_name: str) -> None:
    """Exempt a module that the user named, wherever it is."""
    _requested_packages.add(module_name.partition(".")[0])


def check_working_directory() -> None:
    """Ray puts the working directory first on its workers' import path, with no such filter."""
    directory = Path.cwd()
    pattern = "**/*" if find_enclosing_run(directory) else "*/__init__.*"
    for path in directory.glob(pattern):
        is_code = path.name.endswith(tuple(machinery.all_suffixes()))
        if is_code and (run_directory := find_enclosing_run(path)):
            raise InputError(
                f"Ray's workers could import {path}, which is part of the run {run_directory}. "
                "Use another working directory, or move that file."
            )


class _RunExcludingFinder(machinery.FileFinder):
    def find_spec(
        self, fullname: str, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        spec = super().find_spec(fullname, target)
        if spec is None or fullname in _requested_packages:
            return spec
        return None if find_enclosing_run(Path(spec.origin or Path(self.path, fullname))) else spec


def _is_run_directory(directory: Path) -> bool:
    for file_name, keys in _RECORD_KEYS.items():
        try:
            if keys <= dict(json.loads((directory / file_name).read_bytes())).keys():
                return True
        except OSError, RecursionError, TypeError, ValueError:
            continue
    return False
