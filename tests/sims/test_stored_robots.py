"""Robots of format-1 runs keep their meaning. The data files were written by that format's code."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import trimesh
from robot_loading import write_file
from urdf_builders import make_arm_urdf, make_joint, make_link

from simyard.sims.arm.importer.legacy import matches_legacy_robot
from simyard.sims.arm.library import BUILT_IN_ROBOTS, load_robot
from simyard.sims.arm.model import ArmModel
from simyard.sims.arm.robot import Robot
from simyard.sims.arm.settings import ArmSettings

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
STORED_ROBOT = DATA_DIRECTORY / "format1-robot.safetensors"
TOOL_FRAMES = (
    make_link("ee_link"),
    make_link("tool_point"),
    make_joint("m1", "hand", "ee_link", "0 0 0.15", kind="fixed"),
    make_joint("m2", "ee_link", "tool_point", "0 0 0.1", kind="fixed"),
)


def write_mesh(directory, width):
    mesh = trimesh.creation.box((width, 0.05, 0.4))
    write_file(directory / "upper.stl", mesh.export(file_type="stl"))


@pytest.fixture
def urdf_path(tmp_path):
    """The source of STORED_ROBOT, whose tool is the inner frame."""
    write_mesh(tmp_path, 0.05)
    return write_file(tmp_path / "arm.urdf", make_arm_urdf(mesh="upper.stl", extra=TOOL_FRAMES))


@pytest.mark.parametrize("name", BUILT_IN_ROBOTS)
def test_built_in_arm_is_unchanged(name):
    stored = safetensors.numpy.load_file(DATA_DIRECTORY / "format1-built-in-arms.safetensors")
    robot = load_robot(name, None, {})
    assert robot.digest == stored.pop(f"{name}/digest").tobytes().decode()
    arrays = robot.serialize().arrays
    for key, expected in stored.items():
        if key.startswith(f"{name}/"):
            np.testing.assert_allclose(
                arrays[key.partition("/")[2]], expected, atol=1e-9, err_msg=key
            )


def test_stored_robot_loads_as_a_serial_chain():
    model = ArmModel(ArmSettings(robot=str(STORED_ROBOT)))
    poses, _ = model.kinematics(np.array([[0, np.pi / 2, 0, 0]]))
    np.testing.assert_allclose(poses[0, :, 3], [0.9, 0, 0.3], atol=1e-9)


@pytest.mark.parametrize("resuming", [False, True])
def test_unchanged_urdf_matches_its_stored_robot(resuming, urdf_path):
    assert matches_legacy_robot({"robot": str(urdf_path)}, STORED_ROBOT, resuming)


def test_changed_urdf_does_not_match(urdf_path):
    urdf_path.write_text(urdf_path.read_text().replace("2.2", "2.1"))
    assert not matches_legacy_robot({"robot": str(urdf_path)}, STORED_ROBOT, resuming=True)


def test_changed_mesh_does_not_match(urdf_path, tmp_path):
    write_mesh(tmp_path, 0.04)
    assert not matches_legacy_robot({"robot": str(urdf_path)}, STORED_ROBOT, resuming=False)


def test_controller_digest_matches_until_the_mesh_changes(urdf_path, tmp_path):
    settings = ArmSettings(robot=str(urdf_path), tool="ee_link")
    model = ArmModel(settings)
    assert model.matches_plant(Robot.load(STORED_ROBOT).digest)
    write_mesh(tmp_path, 0.04)
    assert not ArmModel(settings).matches_plant(model.get_plant_identity()[1])
