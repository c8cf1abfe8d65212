"""Files of arrays and JSON: versioned, written atomically, and safe to load."""

import hashlib
import json
import os
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError

FORMAT_VERSION = 2
"""The format version that is written. Every earlier version can be read."""
SAFETENSORS_SUFFIX = ".safetensors"
PARTIAL_SUFFIX = ".partial"
PARTIAL_PREFIX = ".simyard-"
_MAX_JSON_DEPTH = 128


class CorruptFileError(InputError):
    """A stored file is truncated, altered or malformed."""

    def __init__(self, path: Path | str, reason: object) -> None:
        super().__init__(path, str(reason))

    def __str__(self) -> str:
        return f"{self.args[0]} is damaged, or was not written by simyard: {self.args[1]}"


class SerializedFile(NamedTuple):
    """The parsed content of a file-valued setting, saved so that a run is self-contained."""

    arrays: dict[str, Array]
    header: dict[str, Any]
    """Its `digest` identifies the content, whatever the path of the source file."""


@contextmanager
def name_path_in_errors(path: Path) -> Iterator[None]:
    """Add `path` to an OSError. Those of write() and fsync(), such as ENOSPC, name no file."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextmanager
def wrap_format_errors(path: Path | str) -> Iterator[None]:
    """Raise CorruptFileError for any error in parsing the content of `path`."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise CorruptFileError(path, f"the key {error} is missing") from None
    except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise CorruptFileError(path, error) from None


@contextmanager
def replace_on_success(path: Path, keep_suffix: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` if the block succeeds.

    A crash or a full disk leaves `path` intact. `keep_suffix` is for writers that infer a format.
    """
    suffix = path.suffix if keep_suffix else ""
    partial_path = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}{PARTIAL_SUFFIX}{suffix}")
    with name_path_in_errors(path):
        try:
            yield partial_path
            with partial_path.open("rb") as file:
                os.fsync(file.fileno())
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replace_on_success(path, keep_suffix=False) as partial_path:
        partial_path.write_bytes(content)


def read_bytes_with_limit(path: Path, description: str, max_bytes: int) -> bytes:
    """Read a user's file. `description` names its kind in error messages."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {description} {path}: {error.strerror}.") from None
    if len(content) > max_bytes:
        raise InputError(f"The {description} {path} is over the limit of {max_bytes // 2**20} MB.")
    return content


def read_text(path: Path, description: str, max_bytes: int) -> str:
    """Read a user's file, detecting whether it is UTF-8, UTF-16 or Windows-1252."""
    import charset_normalizer

    content = read_bytes_with_limit(path, description, max_bytes)
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1
    )
    return str(matches.best() or "")


def parse_json_object(text: str | bytes, path: Path | str) -> dict[str, Any]:
    """Limit the nesting depth too, so that no later recursion over the value overflows."""
    depth_error = CorruptFileError(path, f"its JSON is nested over {_MAX_JSON_DEPTH} levels deep")
    try:
        with wrap_format_errors(path):
            value = json.loads(text)
    except RecursionError:
        raise depth_error from None
    if not isinstance(value, dict):
        raise CorruptFileError(path, f"expected a JSON object, got {type(value).__name__}")
    containers: list[Any] = [value]
    for _ in range(_MAX_JSON_DEPTH):
        containers = [
            child
            for parent in containers
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not containers:
            return value
    raise depth_error


def check_format_version(header: dict[str, Any], path: Path) -> None:
    version = header.get("format")
    if type(version) is not int or version < 1:
        raise CorruptFileError(path, f"`format` must be a positive integer, got {version!r:.40}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and this simyard reads up to {FORMAT_VERSION}. Upgrade "
            "it."
        )


def convert_lists_to_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    """Restore the tuples of a dataclass, which JSON stores as lists."""
    return {
        name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
    }


def save_arrays(path: Path, arrays: dict[str, Array], header: dict[str, Any]) -> None:
    # safetensors copies raw memory, whatever the strides.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = json.loads(json.dumps({**header, "format": FORMAT_VERSION}))
    header["checksum"] = _compute_checksum(contiguous, header)
    # One metadata key: safetensors writes several in a random order.
    write_atomically(path, safetensors.numpy.save(contiguous, {"simyard": json.dumps(header)}))


def load_arrays(path: Path) -> tuple[dict[str, Array], dict[str, Any]]:
    """Return the arrays and the JSON header, verified and upgraded to the current format."""
    try:
        with wrap_format_errors(path), safe_open(path, "numpy") as file:
            header = parse_json_object((file.metadata() or {})["simyard"], path)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise CorruptFileError(path, error) from None
    check_format_version(header, path)
    checksum = header.pop("checksum", None)
    predates_checksums = header["format"] == 1 and checksum is None
    if not predates_checksums and checksum != _compute_checksum(arrays, header):
        raise CorruptFileError(path, "its checksum does not match its content")
    if header["format"] < FORMAT_VERSION:
        # Not a top-level import, which would invalidate cached kernels with each new migration.
        from simyard.sims.common.migration import migrate_arrays

        with wrap_format_errors(path):
            migrate_arrays(arrays, header)
    return arrays, header


def compute_short_digest(content: bytes) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `content`. Runs store these."""
    return hashlib.sha256(content).hexdigest()[:16]


def _compute_checksum(arrays: Mapping[str, Array], header: Mapping[str, Any]) -> str:
    """Return the CRC-32 of the header and of each array's name, dtype, shape and bytes.

    CRC-32 keeps pace with the disk on a replay buffer of gigabytes.
    """
    names = sorted(arrays)
    layout = [[name, arrays[name].dtype.name, arrays[name].shape] for name in names]
    checksum = zlib.crc32(json.dumps([header, layout], sort_keys=True).encode())
    for name in names:
        checksum = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"
