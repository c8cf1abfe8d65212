"""The settings of the manipulation tasks."""

from typing import Any, Literal

from pydantic import Field

from simyard.sims.world import TaskSettings


class ManipulationSettings(TaskSettings):
    controller: str = "tool"
    """The low-level controller: a name, module:Class, or a run of arm-skills."""
    robot: str = "panda"
    """panda, xarm6, iiwa, or the path of a URDF, xacro or MJCF file."""
    gripper: str | None = None
    """The URDF, xacro or MJCF file of a gripper, to mount on an arm that has none."""
    tool: str | None = None
    """The link at the end of the arm. Default: inferred from the file."""
    xacro_args: dict[str, Any] = Field({})
    """Values for a xacro file's arguments, such as {ur_type="ur5"}."""
    engine: Literal["mujoco", "pybullet"] = "mujoco"
    """The physics engine. `train` also scores the policy in the other one."""
    sensing: Literal["state", "pixels"] = "state"
    """state observes the objects' poses; pixels observes two cameras and the arm's encoders."""
    image_size: int = Field(40, ge=16, le=96)
    """With pixels: the width and the height of each camera's image."""
    appearance_spread: float = Field(1.0, ge=0, le=3)
    """With pixels: scales each episode's random colors, lighting and camera pose."""
    object_size: float | None = Field(None, ge=0.005, le=0.3)
    """The object's width, in meters. Default: 0.04, less for a small robot, or a mesh's own."""
    object_mass: float | None = Field(None, ge=0.001, le=1000)
    """In kg. Default: that of its volume of water."""
    object_friction: float = Field(0.6, ge=0, le=2)
    """The friction coefficient between an object and the table or the robot."""
    object_size_spread: float = Field(0.0, ge=0, le=0.3)
    """Each episode scales the objects' size by up to this fraction."""
    object_mass_spread: float = Field(0.0, ge=0, le=0.9)
    """Each episode scales each object's mass by up to this fraction, unknown to the agent."""
    object_friction_spread: float = Field(0.0, ge=0, le=0.9)
    """Each episode scales each object's friction by up to this fraction, unknown to the agent."""
    mass_spread: float = Field(0.0, ge=0, le=0.9)
    """Each episode scales each link's mass by up to this fraction, unknown to the agent."""
    episode_seconds: float | None = Field(None, ge=0.1, le=600)
    """Default: 2.5 to pick, 5 to push and 3 for each block to move, or longer for a slow arm."""
    tolerance: float | None = Field(None, gt=0, le=0.5)
    """The distance to the goal for success, in meters. Default: 0.025, or less for a small arm."""


class PickSettings(ManipulationSettings):
    object: str = "cube"
    """cube, cylinder, or the path of a mesh file in meters."""


class StackSettings(ManipulationSettings):
    blocks: int = Field(2, ge=2, le=4)
    """The number of cubes. Block k belongs on block k - 1."""
