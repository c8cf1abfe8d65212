"""Limits on simyard's dependencies: Ray's version and the size of JAX's disk cache."""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

FILL_CACHE_SCRIPT = """
import sys, jax
from simyard.controllers.learning.common.backend import select_device
sys.modules[select_device.__module__].MAX_CACHE_BYTES = 10_000
select_device()
for size in range(1, 13):
    jax.jit(lambda x: x * size + 1)(jax.numpy.ones(size))
"""


def test_ray_is_capped_at_the_tested_minor_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (ray,) = (Requirement(line) for line in project["dependencies"] if line.startswith("ray"))
    tested = Version(version("ray"))
    assert tested in ray.specifier
    assert f"{tested.major}.{tested.minor + 1}.0" not in ray.specifier


def test_jax_disk_cache_is_bounded(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", FILL_CACHE_SCRIPT], env=environment, check=True)
    sizes = [path.stat().st_size for path in tmp_path.glob("simyard/jax/*-cache")]
    assert 0 < sum(sizes) <= 10_000
