"""Writing generated files without replacing any that the user has written or edited."""

import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path

from simyard.sims.common.errors import InputError
from simyard.sims.common.storage import write_atomically

CHECKSUMS_FILE = ".simyard-checksums.json"


def write_generated_files(
    directory: Path, texts: Mapping[str, str], private_names: Collection[str] = ()
) -> None:
    """Write each text under its relative name, or none if one would replace a user's file.

    Only the owner can read the files in `private_names`.
    """
    checksums = _read_checksums(directory / CHECKSUMS_FILE)
    for name, text in texts.items():
        path = directory / name
        checksum = _compute_checksum(text.encode())
        if path.is_symlink() or (
            path.exists()
            and _compute_checksum(path.read_bytes()) not in (checksum, checksums.get(name))
        ):
            raise make_conflict_error(path)
        checksums[name] = checksum
    for name, text in {**texts, CHECKSUMS_FILE: json.dumps(checksums)}.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name in private_names:
            path.unlink(missing_ok=True)
            path.touch(0o600)
            path.write_text(text, "utf-8")
        else:
            write_atomically(path, text.encode())


def make_conflict_error(path: Path) -> InputError:
    return InputError(
        f"{path} was not written by simyard, or has been edited, so nothing was written. Move it, "
        "or choose another directory with --out."
    )


def _read_checksums(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except TypeError, ValueError:
        raise make_conflict_error(path) from None


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
