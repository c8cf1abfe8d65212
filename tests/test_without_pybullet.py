"""Without PyBullet, everything else works, and what needs it says how to install it."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from simyard.sims.arm.built_in.__main__ import derive_built_in_robot
from simyard.sims.arm.built_in.files import get_derived_path
from simyard.sims.arm.library import BUILT_IN_ROBOTS
from simyard.sims.common.storage import load_arrays

# Runs each command line of a JSON list in one process, and prints its exit code to stderr.
RUN_COMMANDS = """
import json, sys
sys.modules["pybullet"] = sys.modules["pybullet_data"] = None
from simyard.services.cli import main

for command in json.loads(sys.argv[1]):
    sys.argv = ["simyard", *command.split()]
    try:
        main()
    except SystemExit as error:
        print("EXIT CODE", error.code or 0, file=sys.stderr)
"""


def run_without_pybullet(commands, working_directory):
    """Return the exit code and the standard error of each command."""
    process = subprocess.run(
        [sys.executable, "-c", RUN_COMMANDS, json.dumps(commands)],
        cwd=working_directory,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    matches = re.findall(r"(.*?)EXIT CODE (\d+)", " ".join(process.stderr.split()))
    return [(int(code), message) for message, code in matches]


def test_commands_work_or_say_how_to_install_pybullet(tmp_path):
    working_commands = [
        "train arm-reach --steps 1 --workers 0 --out run --set eval_episodes=1"
        " --set task.episode_seconds=0.2",
        "list goalkeeper",
        "play switches --agent random --out switches.png",
    ]
    failing_commands = [
        "train arm-reach --set task.engine=pybullet",
        "train goalkeeper",
        "eval switches --agent random --set task.controller=physical",
        "eval arm-reach --agent random --set task.tool=lbr_iiwa_link_6",
        "play arm-reach --agent random --gui",
    ]
    results = run_without_pybullet(working_commands + failing_commands, tmp_path)
    assert [code for code, _ in results] == [0] * 3 + [2] * 5, results
    for _, message in results[3:]:
        assert "needs PyBullet, which is not installed. Install it with `pip install" in message
    assert (tmp_path / "run" / "video.mp4").stat().st_size
    assert (tmp_path / "switches.png").stat().st_size
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("name", BUILT_IN_ROBOTS)
def test_shipped_robot_matches_its_source_file(name):
    """If this fails, run `python -m simyard.sims.arm.built_in`."""
    arrays, header = load_arrays(get_derived_path(name))
    expected_arrays, expected_header = derive_built_in_robot(name)
    assert arrays.keys() == expected_arrays.keys()
    for key, expected in expected_arrays.items():
        np.testing.assert_allclose(arrays[key], expected, atol=1e-9, err_msg=key)
    del header["format"]
    assert round_floats(header) == round_floats(expected_header)


def round_floats(header):
    return json.loads(json.dumps(header), parse_float=lambda text: round(float(text), 7))
