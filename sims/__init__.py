"""Simulated tasks, and the adapters that step any Gymnasium environment in batches."""

import atexit
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

import platformdirs


def get_cache_root() -> Path:
    """Return the user's cache directory, or a temporary one if that is not writable."""
    root = platformdirs.user_cache_path().absolute()
    existing_path = next(filter(os.path.exists, (root, *root.parents)))
    return root if os.access(existing_path, os.W_OK) else _make_temporary_root()


def get_cache_directory(name: str) -> Path:
    return get_cache_root() / "simyard" / name


@cache
def _make_temporary_root() -> Path:
    root = tempfile.mkdtemp(prefix="simyard-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return Path(root)
