"""Settings of the goalkeeper task."""

from typing import Literal

from pydantic import Field

from simyard.sims.world import TaskSettings


class KeeperSettings(TaskSettings):
    controller: str = "servo"
    """The low level: a controller's name, module:Class, or a run of keeper-track."""
    sensing: Literal["camera", "pixels", "state"] = "camera"
    """camera detects the ball in images; pixels observes the images; state is privileged."""
    appearance_spread: float = Field(1.0, ge=0, le=3)
    """With pixels: scales each episode's random colors, lighting and camera pose."""
    delay: int = Field(2, ge=0, le=10)
    """Camera latency, in frames of 1/30 s."""
    dropped: float = Field(0.1, ge=0, le=1)
    """The probability that a frame is dropped."""
    noise: float = Field(0.04, ge=0, le=0.5)
    """Standard deviation of pixel noise, as a fraction of full scale."""
    shot_speed: float = Field(3.2, ge=2, le=5)
    """The maximum shot speed, in m/s. The minimum is half of it."""
