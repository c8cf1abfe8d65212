"""The settings of the arm's tasks."""

from typing import Any, Literal

from pydantic import Field

from simyard.sims.world import TaskSettings


class ArmSettings(TaskSettings):
    robot: str = "iiwa"
    """iiwa, panda, xarm6, two-link, or the path of a URDF, xacro or MJCF file."""
    tool: str | None = None
    """The link whose origin is the end effector (tool). Default: inferred from the file."""
    xacro_args: dict[str, Any] = Field({})
    """Values for a xacro file's arguments, such as {ur_type="ur5"}."""
    engine: Literal["mujoco", "pybullet"] = "mujoco"
    """The physics engine. `train` also scores the policy in the other one."""
    mass_spread: float = Field(0.0, ge=0, le=0.9)
    """Each episode scales each link's mass by up to this fraction, unknown to the controller."""
    friction: float = Field(0.0, ge=0, le=0.5)
    """Each episode adds Coulomb friction to each joint, up to this fraction of its torque scale."""


class ReachSettings(ArmSettings):
    agent_keys = (*ArmSettings.agent_keys, "features", "avoidance")

    controller: str = "servo"
    """The low-level controller: a name, module:Class, or a run of arm-track."""
    obstacles: int = Field(0, ge=0, le=16)
    """The number of spherical obstacles. The first blocks the direct path to the goal."""
    stand_ins: bool = False
    """Allow obstacles even if missing meshes are replaced by capsules."""
    orientation: bool = False
    """Goals specify an orientation as well as a position."""
    features: Literal["kinematic", "raw"] = "kinematic"
    """The observation's fields: raw omits the inverse-kinematics fields `fine` and `pull`."""
    avoidance: bool = True
    """Whether the fields `fine` and `pull` steer around obstacles, or straight to the goal."""
    sparse: bool = False
    """Use a sparse reward and a goal-conditioned Dict observation, for hindsight replay."""
    latency: float = Field(0.0, ge=0, le=1)
    """The maximum delay of joint observations, in seconds. Each episode samples a delay."""
    noise: float = Field(0.0, ge=0, le=0.2)
    """Standard deviation of the noise on observed angles, in rad. For speeds it is 10 times it."""
    episode_seconds: float | None = Field(None, ge=0.1, le=600)
    """Default: 3, or longer for a slow arm, and twice that with obstacles."""
    control_period: float | None = Field(None, ge=0.002, le=0.25)
    """Seconds between commands. Default: 0.05, or longer for a slow arm."""
    tolerance: float | None = Field(None, gt=0, le=0.5)
    """The position tolerance for success, in meters. Default: 0.02, or less for a small arm."""
    angle_tolerance: float = Field(0.1, gt=0, le=3)
    """The orientation tolerance for success, in radians."""
    still_speed: float | None = Field(None, gt=0, le=5)
    """The maximum tool speed for success, in m/s. Default: 0.05, or less for a small arm."""
    start_spread: float = Field(0.5, ge=0, le=1)
    """The fraction of each joint's range, around the home position, that starts are drawn from."""
