"""Validation of output paths, before a command starts its work."""

import os
import re
import shlex
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from simyard.services.config.loader import PathLike
from simyard.services.runs.directory import RunDirectory
from simyard.services.runs.object_store import to_local_path
from simyard.sims.common.errors import InputError, make_unknown_name_error
from simyard.sims.common.storage import (
    SAFETENSORS_SUFFIX,
)

_SIGNATURE_SEARCH_BYTES = 1024


def prepare_output_path(
    name: PathLike, description: str, suffixes: Collection[str], *, inputs: Iterable[Any] = ()
) -> Path:
    """Create the output's directory, and check that the file can be written.

    `inputs` are the command's arguments and settings. The output must not be a file that they name.
    """
    path = Path(name).expanduser()
    if re.match(r"\w+:/", str(path)):
        raise InputError(f"The {description} output must be a local file, not a URL.")
    if path.suffix.lower() not in suffixes:
        raise make_unknown_name_error(f"{description} format", path.suffix, suffixes)
    for input_file in _list_input_files(list(inputs)):
        if is_same_file(path, input_file):
            raise InputError(
                f"The {description} output {path} would replace {input_file}, which is an input "
                "of this command. Choose another output path."
            )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
        if path.is_dir():
            raise IsADirectoryError(0, "it is a directory")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    return path


def is_same_file(first: PathLike, second: PathLike) -> bool:
    """Return whether both paths lead to one existing file, through any links or `..`."""
    try:
        return Path(first).resolve().samefile(Path(second).resolve())
    except OSError:
        return False


def require_replaceable(path: Path, signature: bytes) -> None:
    """Reject a default output path whose existing file lacks `signature` near its start."""
    if not os.path.lexists(path):
        return
    with suppress(OSError), path.open("rb") as file:
        if signature in file.read(_SIGNATURE_SEARCH_BYTES):
            return
    raise InputError(
        f"The default output {path} exists and was not written by simyard. Pass --out with another "
        f"path, or --out {shlex.quote(str(path))} to replace it."
    )


def _list_input_files(value: Any) -> Iterator[Path]:
    """Yield every path that an argument or setting may name, including the files of a run."""
    if isinstance(value, partial):
        yield from _list_input_files([value.args, value.keywords])
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _list_input_files(item)
    elif isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        for name in dict.fromkeys([text, *text.split("@", 1)]):  # AGENT@CONTROLLER: two paths
            with suppress(RuntimeError):  # A ~user prefix with an unknown user
                if name and (path := to_local_path(name)).exists():
                    yield path
                    yield from _list_run_files(path)


def _list_run_files(path: Path) -> list[Path]:
    """Return the files that training wrote, if `path` is a run directory or a file in one."""
    run_directory = RunDirectory(path if path.is_dir() else path.parent)
    if not run_directory.record_file.exists():
        return []
    records = [run_directory.record_file, run_directory.result_file, run_directory.metrics_file]
    images = [run_directory.curve_file, run_directory.chart_file, run_directory.video_file]
    return [*records, *images, *run_directory.path.glob(f"**/*{SAFETENSORS_SUFFIX}")]
