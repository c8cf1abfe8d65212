"""Resolve `task.robot`: a built-in robot, a robot file, or the copy stored in a run."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from simyard.sims.arm.built_in.files import PYBULLET_DATA_DIRECTORY, get_derived_path
from simyard.sims.arm.robot import Robot
from simyard.sims.common.errors import InputError, make_unknown_name_error
from simyard.sims.common.redaction import redact_secrets
from simyard.sims.common.storage import SAFETENSORS_SUFFIX

BUILT_IN_ROBOTS = {
    "iiwa": PYBULLET_DATA_DIRECTORY / "kuka_iiwa" / "model.urdf",
    "panda": PYBULLET_DATA_DIRECTORY / "franka_panda" / "panda.urdf",
    "xarm6": PYBULLET_DATA_DIRECTORY / "xarm" / "xarm6_robot.urdf",
    "two-link": Path(str(files("simyard.sims.arm") / "two_link.urdf")),
}


def get_built_in_name(name: str) -> str | None:
    """Return the canonical spelling of `name`, or None if it is not a built-in robot."""
    normalized_name = name.lower().replace("_", "-")
    return normalized_name if normalized_name in BUILT_IN_ROBOTS else None


def load_robot(
    name: str, tool: str | None, xacro_args: Mapping[str, Any], gripper: str | None = None
) -> Robot:
    """`gripper` is the path of a file to mount on the arm. A stored robot already includes it."""
    built_in_name = get_built_in_name(name)
    if built_in_name and not (tool or xacro_args or gripper):
        return _load_built_in_robot(built_in_name)
    path = BUILT_IN_ROBOTS[built_in_name] if built_in_name else Path(name).expanduser().absolute()
    if not path.exists():
        if built_in_name:
            from simyard.sims.physics.bullet import require_pybullet

            require_pybullet(f"Changing the tool or gripper of the built-in {built_in_name}")
        raise make_unknown_name_error(
            "task.robot", name, BUILT_IN_ROBOTS, "Also the path of a URDF, xacro or MJCF file."
        )
    if path.suffix != SAFETENSORS_SUFFIX:
        # Only the driver parses files, so workers skip this import.
        from simyard.sims.arm.importer.builder import build_robot

        return build_robot(
            built_in_name or path.name,
            path,
            tool,
            xacro_args,
            gripper=gripper,
            built_in_name=built_in_name,
        )
    robot = Robot.load(path)
    if not robot.has_source(tool, xacro_args) or gripper not in (None, robot.gripper_file):
        source = robot.source | ({"gripper": robot.gripper_file} if gripper else {})
        raise InputError(
            f"The run's copy of {robot.name} was made with {redact_secrets(source)}. To "
            "change these, give the file itself again in task.robot."
        )
    return robot


@cache
def _load_built_in_robot(name: str) -> Robot:
    return Robot.load(get_derived_path(name))
