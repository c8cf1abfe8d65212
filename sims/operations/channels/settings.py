"""The settings of the `channels` task."""

from pydantic import Field

from simyard.sims.world import TaskSettings


class ChannelSettings(TaskSettings):
    reported_keys = ("calls",)

    calls: float = Field(200.0, gt=0, le=10_000)
    """The arrival rate in each cell, in calls an hour. A call lasts 3 minutes on average."""
    side: int = Field(7, ge=1, le=30)
    """The number of cells along each side of a rhombus of hexagons."""
    channels: int = Field(70, ge=7, le=700)
    """The number of channels. None can be reused within a distance of 3 cells."""
    minutes: float = Field(30.0, gt=0, le=100_000)
    """The minutes that are scored, after a warm-up of 12."""
