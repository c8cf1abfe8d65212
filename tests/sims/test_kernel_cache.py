"""The Numba cache is invalidated by a change in a transitively imported module."""

import shutil
import subprocess
import sys
from pathlib import Path

import simyard.sims
from simyard.sims.jit.kernels import jit_cached

SCRIPT = """
from simyard.sims.consumer import double_constant
print(double_constant(), len(double_constant.stats.cache_hits))
"""
CONSUMER_SOURCE = f"""
from {jit_cached.__module__} import {jit_cached.__name__} as jit
from simyard.sims.intermediate import VALUE

@jit
def double_constant():
    return 2 * VALUE
"""


def test_cache_invalidation_on_imported_constant_change(tmp_path):
    def get_result_and_cache_hits(value):
        (package_copy / "constant.py").write_text(f"VALUE = {value}")
        output = subprocess.check_output([sys.executable, "-Bc", SCRIPT], cwd=tmp_path)
        return tuple(map(int, output.split()))

    package_copy = tmp_path / "simyard" / "sims"
    package = Path(simyard.sims.__file__).parent
    shutil.copytree(package, package_copy, ignore=shutil.ignore_patterns("__pycache__"))
    (package_copy / "consumer.py").write_text(CONSUMER_SOURCE)
    (package_copy / "intermediate.py").write_text("from simyard.sims.constant import VALUE")
    assert get_result_and_cache_hits(1) == (2, 0)
    assert get_result_and_cache_hits(1) == (2, 1)
    assert get_result_and_cache_hits(7) == (14, 0)
