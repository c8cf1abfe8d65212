"""Settings that name a file: either the user's original, or the parsed copy that a run stores."""

import csv
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from simyard.sims.common.errors import InputError
from simyard.sims.common.storage import SAFETENSORS_SUFFIX, SerializedFile, load_arrays, read_text


class FileContent(Protocol):
    """The parsed content of a user's file."""

    def serialize(self) -> SerializedFile: ...


class StoredSettingHooks:
    """How to treat one task setting of a stored run. `TaskSpec.stored_settings` declares it."""

    def check_value(self, text: str, override_keys: Sequence[str]) -> str | None:
        """Return the reason why `text` is unsafe unless the user passes it, or else None."""
        return None

    def matches_copy(self, settings: Mapping[str, Any], stored_path: Path, resuming: bool) -> bool:
        """Return whether the run's copy at `stored_path` replaces the file that `settings` name."""
        return False


@dataclass(frozen=True)
class FileFormat:
    description: str
    """The kind of file, for error messages."""
    max_bytes: int
    stored_keys: Sequence[str]
    """The array names of a run's copy."""

    def load_file[T](
        self, file_name: str, parse: Callable[[str], T], restore: Callable[..., T]
    ) -> T:
        """Return `parse(text)` of a user's file, or `restore(*arrays)` of a run's copy.

        The arrays are in the order of `stored_keys`. Errors are prefixed with the file's path.
        """
        path = Path(file_name).expanduser()
        is_stored_copy = path.suffix == SAFETENSORS_SUFFIX
        arrays = load_arrays(path)[0] if is_stored_copy else {}
        if is_stored_copy and set(arrays) != set(self.stored_keys):
            raise InputError(f"{path} is not a stored {self.description}.")
        text = "" if is_stored_copy else read_text(path, self.description, self.max_bytes)
        try:
            return restore(*map(arrays.get, self.stored_keys)) if is_stored_copy else parse(text)
        except (InputError, csv.Error) as error:
            reason = str(error).removesuffix(".")
            end = "" if reason.endswith("?") else "."
            raise InputError(f"In the {self.description} {path}, {reason}{end}") from None
