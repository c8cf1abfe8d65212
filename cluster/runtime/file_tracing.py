"""Finding the files that an environment reads while it is imported, built and reset.

The trace runs in a subprocess, where module-level code runs again and no cache is warm, and
because an audit hook cannot be removed. Files that C code opens raise no audit event.
"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from simyard.cluster.runtime.serialization import SerializedObject
from simyard.sims.vector.env_batch import EnvBatch, EnvSource


class FileAccesses(NamedTuple):
    read_files: set[Path]
    listed_directories: set[Path]


def list_module_files() -> list[str]:
    """Return the file of each imported module."""
    namespaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    return [path for namespace in namespaces if isinstance(path := namespace.get("__file__"), str)]


def trace_file_accesses(source: EnvSource, timeout_seconds: float) -> FileAccesses:
    """A failure or a timeout only truncates the trace: the run itself reports the cause."""
    with tempfile.NamedTemporaryFile("r", prefix="simyard-") as trace_file:
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(
                [sys.executable, "-P", "-m", __name__, trace_file.name],
                input=pickle.dumps(SerializedObject.from_value(source)),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=timeout_seconds,
            )
        events = [json.loads(line) for line in trace_file]
    return FileAccesses(
        read_files={Path(path) for event, path in events if event == "open"},
        listed_directories={Path(path) for event, path in events if event != "open"},
    )


def _run_trace(trace_path: Path) -> None:
    serialized_source = pickle.load(sys.stdin.buffer)
    trace_file = trace_path.open("w", buffering=1)

    def record_access(event: str, path: Any) -> None:
        if not isinstance(path, int):
            absolute_path = os.path.abspath(os.fsdecode(path or "."))  # noqa: PTH100
            trace_file.write(json.dumps([event, absolute_path]) + "\n")

    def audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
        is_read = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_TRUNC)
        # The import system lists every directory of sys.path.
        is_listing = event in ("os.listdir", "os.scandir") and not _is_importlib_caller()
        if is_read or is_listing:
            record_access(event, arguments[0])

    sys.addaudithook(audit_hook)
    try:
        source = serialized_source.deserialize()
        with closing(EnvBatch(source, source.shard_size or 1)) as envs:
            envs.reset([0] * envs.num_envs)
    finally:
        # Importing opens a module's cached bytecode, and not its source.
        for module_file in list_module_files():
            record_access("open", module_file)


def _is_importlib_caller() -> bool:
    return "importlib" in sys._getframe(2).f_code.co_filename


if __name__ == "__main__":
    _run_trace(Path(sys.argv[1]))
