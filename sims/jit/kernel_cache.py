"""Invalidation of Numba's on-disk cache when an imported module changes.

A compiled function embeds the functions and constants that it uses, but Numba checks only the file
that defines it. After an upgrade it would keep running stale code.
"""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from numba.core import caching, config

from simyard.sims import get_cache_directory

_IMPORT_PATTERN = re.compile(r"^from simyard\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
_PACKAGE_ROOT = Path(__file__).parents[__name__.count(".") - 1]


@contextmanager
def use_import_aware_cache() -> Iterator[None]:
    """Apply to the functions decorated inside the block, so other libraries are unaffected."""
    numba_config = vars(config)
    previous_locators = numba_config["CACHE_LOCATOR_CLASSES"]
    numba_config["CACHE_LOCATOR_CLASSES"] = ",".join(
        f"{locator.__module__}.{locator.__name__}"
        for locator in (UserProvidedLocator, InTreeLocator, UserWideLocator)
    )
    try:
        yield
    finally:
        numba_config["CACHE_LOCATOR_CLASSES"] = previous_locators


@cache
def compute_source_digest(source: Path) -> str:
    """Return the SHA-256 of `source` and of the simyard modules that it imports, transitively."""
    files = [source]
    for file in files:
        files += [imported for imported in _read_module(file)[1] if imported not in files]
    return hashlib.sha256(b"".join(_read_module(file)[0] for file in files)).hexdigest()


@cache
def _read_module(file: Path) -> tuple[bytes, list[Path]]:
    content = file.read_bytes()
    imported = []
    for module, names in _IMPORT_PATTERN.findall(content.decode()):
        module_path = _PACKAGE_ROOT.joinpath(*module.split("."))
        candidates = (
            [module_path / name for name in re.findall(r"\w+", names)]
            if module_path.is_dir()
            else [module_path]
        )
        imported += [
            path for candidate in candidates if (path := candidate.with_suffix(".py")).is_file()
        ]
    return content, list(dict.fromkeys(imported))


class _ImportAwareStampMixin:
    _py_file: str

    def get_source_stamp(self) -> str:
        return compute_source_digest(Path(self._py_file))


class UserProvidedLocator(_ImportAwareStampMixin, caching.UserProvidedCacheLocator):
    """Caches in NUMBA_CACHE_DIR."""


class InTreeLocator(_ImportAwareStampMixin, caching.InTreeCacheLocator):
    """Caches in `__pycache__` next to the source."""


class UserWideLocator(_ImportAwareStampMixin, caching.UserWideCacheLocator):
    """Caches in simyard's cache directory, which is writable even if the installation is not."""

    def get_cache_path(self) -> str:
        subpath = self.get_suitable_cache_subpath(self._py_file)  # type: ignore[no-untyped-call]
        return str(get_cache_directory("numba") / subpath)
