"""Regenerate the built-in arms' files: `python -m simyard.sims.arm.built_in`."""

import json

from simyard.sims.arm.built_in.files import PYBULLET_DATA_DIRECTORY, get_derived_path
from simyard.sims.arm.importer.builder import build_robot
from simyard.sims.arm.library import BUILT_IN_ROBOTS
from simyard.sims.common.storage import SerializedFile, save_arrays


def derive_built_in_robot(name: str) -> SerializedFile:
    """Parse the arm's URDF file. Mesh paths become relative to PyBullet's data directory."""
    robot = build_robot(name, BUILT_IN_ROBOTS[name], None, {}, built_in_name=name)
    arrays, header = robot.serialize()
    text = json.dumps(header).replace(f"{PYBULLET_DATA_DIRECTORY}/", "")
    return SerializedFile(arrays, json.loads(text))


if __name__ == "__main__":
    for robot_name in BUILT_IN_ROBOTS:
        save_arrays(get_derived_path(robot_name), *derive_built_in_robot(robot_name))
