"""The location of the disk caches."""

import os
from pathlib import Path

import pytest

from simyard.sims.jit.kernel_cache import UserWideLocator


@pytest.mark.parametrize("is_writable", [True, False])
def test_kernel_cache_falls_back_to_temporary_directory(is_writable, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(os, "access", lambda *_: is_writable)
    cache_path = Path(UserWideLocator.from_function(lambda: None, __file__).get_cache_path())
    assert cache_path.is_dir()
    assert cache_path.is_relative_to(tmp_path / "simyard") == is_writable
