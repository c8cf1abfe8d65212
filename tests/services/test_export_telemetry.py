"""`export` turns onnxruntime's telemetry off."""

import os
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

from simyard.controllers.policies.distributions import make_distribution
from simyard.controllers.policies.network import MlpSpec, init_weights
from simyard.controllers.policies.observation_spec import ObservationSpec
from simyard.controllers.policies.policy import PolicySpec
from simyard.controllers.policies.registry import make_policy
from simyard.services import export

# The audit hook exits before the library loads, so a regression sends nothing.
EXPORT_UNTIL_IMPORT = """
import os, sys

def exit_on_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)

sys.addaudithook(exit_on_import)
from simyard.services import export

print(os.environ.get("ORT_DISABLE_TELEMETRY"))
export(sys.argv[1], sys.argv[2])
"""


@pytest.fixture
def policy_file(tmp_path):
    policy_spec = PolicySpec(
        ObservationSpec.from_space(spaces.Box(-1, 1, (2,))),
        make_distribution(spaces.Discrete(3)),
        network=MlpSpec((4,)),
    )
    weights = init_weights("actor", (2, 4, 3), 1.0, np.random.default_rng(0))
    weights |= {"mean": np.zeros(2, np.float32), "scale": np.ones(2, np.float32)}
    make_policy(policy_spec, weights).save(tmp_path / "policy.safetensors")
    return tmp_path / "policy.safetensors"


def test_export_disables_telemetry_before_onnxruntime_loads(policy_file, tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", EXPORT_UNTIL_IMPORT, policy_file, tmp_path / "policy.onnx"],
        env={**os.environ, "ORT_DISABLE_TELEMETRY": "0"},
        capture_output=True,
        text=True,
        check=True,
    )
    after_simyard_import, at_onnxruntime_import = process.stdout.split()
    assert after_simyard_import == "0"
    assert at_onnxruntime_import == "1"


def test_export_disables_telemetry_in_a_loaded_onnxruntime(policy_file, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("onnxruntime.disable_telemetry_events", lambda: calls.append("disable"))
    export(policy_file, tmp_path / "policy.onnx")
    assert calls == ["disable"]
