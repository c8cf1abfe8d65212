"""The user's files that go to a cluster, and those that are withheld."""

import os
from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path

from simyard.cluster.runtime.file_tracing import FileAccesses
from simyard.cluster.runtime.upload_filters import GitIgnoreMatcher, is_key_like
from simyard.sims.common.errors import InputError

MAX_FILE_COUNT = 20_000
_ZIP_HEADER_BYTES = 128  # Per file. Ray's archive is uncompressed, and stores each name twice.
_MAX_LISTED_PATHS = 20


class UploadManifest:
    """`find_accesses` is slow, so it is called only once a git-ignored path is encountered."""

    def __init__(self, max_bytes: int, find_accesses: Callable[[], FileAccesses]) -> None:
        self.files: dict[Path, Path] = {}
        """Each file's local path, by its path in the nodes' working directory."""
        self._max_bytes = max_bytes
        self._find_accesses = find_accesses
        self._gitignore = GitIgnoreMatcher()
        self._file_bytes = 0
        self._header_bytes = 0
        self._ignored_paths: set[Path] = set()
        self._key_paths: set[Path] = set()
        self._hidden_paths: set[Path] = set()
        self._required_ignored_files: set[Path] = set()

    def add_file(self, destination: Path, path: Path) -> None:
        if destination in self.files:
            return
        self.files[destination] = path
        self._file_bytes += path.stat().st_size
        self._header_bytes += _ZIP_HEADER_BYTES + 2 * len(os.fsencode(destination))
        archive_bytes = self._file_bytes + self._header_bytes
        if archive_bytes > self._max_bytes or len(self.files) > MAX_FILE_COUNT:
            raise InputError(
                f"The upload is too large: the limit of {self._max_bytes // 2**20} MB or "
                f"{MAX_FILE_COUNT:,} files was exceeded at {path}. Use a dedicated working "
                """directory, or --set 'cluster.exclude=["data"]'."""
            )

    def check_path(self, path: Path, apply_gitignore: bool) -> bool:
        """Return whether to upload this file or enter this directory, and record it if not."""
        if path.name.startswith("."):
            if not path.name.startswith(".git"):
                self._hidden_paths.add(path)
            return False
        is_ignored = apply_gitignore and self._gitignore.is_ignored(path)
        if is_ignored and not self._is_required(path):
            self._ignored_paths.add(path)
            return False
        if path.is_file() and is_key_like(path):
            self._key_paths.add(path)
            return False
        if is_ignored and path.is_file():
            self._required_ignored_files.add(path)
        return True

    def format_summary(self) -> str:
        lines = [
            f"Uploading simyard and {len(self.files):,} of your files "
            f"({self._file_bytes / 2**20:,.1f} MB) to the cluster"
        ]
        if self._required_ignored_files:
            paths = _format_paths(self._required_ignored_files)
            lines.append(f"Uploaded although git-ignored, since the task reads them: {paths}")
        withheld = {"git-ignored": self._ignored_paths, "key-like": self._key_paths}
        lines += self._format_withheld(withheld)
        return "\n".join(lines)

    def format_omissions(self) -> str:
        """Return a note for error messages, or "" if nothing was withheld."""
        lines = self._format_withheld(
            {
                "git-ignored": self._ignored_paths,
                "key-like": self._key_paths,
                "hidden": self._hidden_paths,
            }
        )
        advice = """If the task needs one of these, name it: --set 'cluster.ship=["PATH"]'"""
        return "\n".join([*lines, advice]) if lines else ""

    def _format_withheld(self, paths_by_reason: dict[str, set[Path]]) -> list[str]:
        uploaded_paths = {
            path for file in set(self.files.values()) for path in (file, *file.parents)
        }
        return [
            f"Not uploaded ({reason}): {_format_paths(withheld_paths)}"
            for reason, paths in paths_by_reason.items()
            if (withheld_paths := paths - uploaded_paths)
        ]

    @cached_property
    def _required_paths(self) -> _RequiredPaths:
        return _RequiredPaths(self._find_accesses(), self._gitignore.is_ignored)

    def _is_required(self, path: Path) -> bool:
        return any(map(self._required_paths.contains_path, (path, path.resolve())))


class _RequiredPaths:
    """The paths that the task read, and those that another episode may pick from a listing."""

    def __init__(self, accesses: FileAccesses, is_ignored: Callable[[Path], bool]) -> None:
        files = _add_symlink_targets(accesses.read_files)
        listed = _add_symlink_targets(accesses.listed_directories)
        self._listed_suffixes = {
            (file.parent, file.suffix) for file in files if file.parent in listed
        }
        # A directory that is only reached by walking its parent was not asked for by name.
        self._trees = {
            directory
            for directory in listed
            if directory.parent not in listed
            and not Path.cwd().is_relative_to(directory)
            and is_ignored(directory)
        }
        self._paths = {path for leaf in files | self._trees for path in (leaf, *leaf.parents)}

    def contains_path(self, path: Path) -> bool:
        return (
            path in self._paths
            or (path.is_file() and (path.parent, path.suffix) in self._listed_suffixes)
            or not self._trees.isdisjoint(path.parents)
        )


def _add_symlink_targets(paths: set[Path]) -> set[Path]:
    return paths | {path.resolve() for path in paths}


def _format_paths(paths: Collection[Path]) -> str:
    names = sorted(os.path.relpath(path) + ("/" if path.is_dir() else "") for path in paths)
    text = ", ".join(names[:_MAX_LISTED_PATHS])
    if len(names) > _MAX_LISTED_PATHS:
        text += f" and {len(names) - _MAX_LISTED_PATHS:,} more"
    return text
