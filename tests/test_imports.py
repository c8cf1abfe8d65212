"""Rules for imports that import-linter's contracts cannot express."""

import json
import os
import subprocess
import sys
from graphlib import TopologicalSorter

import grimp
import pytest

import simyard

PACKAGES = [f"simyard.{layer}" for layer in ("sims", "controllers", "cluster", "services")]
# Dependencies set variables of their own, so each write is attributed to the module that made it.
RECORD_WRITES_SCRIPT = """
import importlib, json, os, sys

def record_write(event, arguments):
    if event in ("os.putenv", "os.unsetenv"):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].partition(".")[0] in sys.stdlib_module_names:
            frame = frame.f_back
        writes.append([frame.f_globals["__name__"], os.fsdecode(arguments[0])])

writes = []
sys.addaudithook(record_write)
os.access = lambda *_: False  # As for a read-only home directory
for name in sys.argv[1:]:
    importlib.import_module(name)
os.environ["LAST_WRITE"] = "1"
print(json.dumps([write for write in writes if write[0].startswith(("simyard", "__main__"))]))
"""


@pytest.fixture(scope="module")
def import_graph():
    with pytest.MonkeyPatch.context() as patch:
        # grimp accepts subpackages as roots only if their parent is a namespace package.
        patch.setattr(simyard.__spec__, "has_location", False)
        return grimp.build_graph(*PACKAGES, exclude_type_checking_imports=True, cache_dir=None)


def test_module_imports_are_acyclic(import_graph):
    """Imports inside functions count. `prepare` raises `CycleError`, which lists the modules."""
    imports = {
        module: import_graph.find_modules_directly_imported_by(module)
        for module in import_graph.modules
    }
    assert "simyard.sims.world" in imports["simyard.sims.vector.env_batch"]
    TopologicalSorter(imports).prepare()


def test_imports_change_no_environment_variable(import_graph, tmp_path):
    modules = sorted(name for name in import_graph.modules if not name.endswith("__main__"))
    output = subprocess.check_output(
        [sys.executable, "-c", RECORD_WRITES_SCRIPT, *modules],
        env=os.environ | {"SIMYARD_REAL_HOME": str(tmp_path)},
    )
    assert json.loads(output.splitlines()[-1]) == [["__main__", "LAST_WRITE"]]
