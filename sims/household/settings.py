"""The settings of the `switches` task."""

from typing import Annotated, Literal

from pydantic import Field

from simyard.sims.world import TaskSettings

MAX_SWITCHES = 12
MAX_MAP_SIZE = 100
MapSize = Annotated[int, Field(ge=5, le=MAX_MAP_SIZE)]


class SwitchesSettings(TaskSettings):
    agent_keys = (*TaskSettings.agent_keys, "view")

    controller: str = "grid"
    """grid, or in PyBullet: physical, module:Class, or a run of drive-track."""
    plan: str | tuple[str, ...] = "flat"
    """flat, house, random, a file, or a list of rows of . # D (door) F (furniture) * (switch) S."""
    plan_seed: int = Field(0, ge=0)
    """The seed of a random floor plan."""
    plan_size: tuple[MapSize, MapSize] = (13, 19)
    """The rows and columns of a random floor plan."""
    switches: int = Field(8, ge=1, le=MAX_SWITCHES)
    """The number of switches in a random floor plan."""
    left_on: float = Field(0.5, ge=0, le=1)
    """The probability that a switch is initially on."""
    observed: bool = False
    """Whether the switch states are fully observed."""
    sensor_range: float = Field(4.0, gt=0)
    """The distance in meters at which the sensor's accuracy is 75%."""
    view: Literal["belief", "table"] | None = None
    """belief, or table for a cell index and a switch bitmask. Default: table if observed."""
    episode_steps: int | None = Field(None, ge=1, le=10**6)
    """Maximum commands per episode. Default: three times a greedy tour's, plus 50."""
    slip: float = Field(0.04, ge=0, le=0.4)
    """Grid model: the probability that a move slips sideways."""
    stall: float = Field(0.02, ge=0, le=0.4)
    """Grid model: the probability that a move stays in the same cell."""
    flip_failure: float = Field(0.1, ge=0, le=0.95)
    """Grid model: the probability that a flip has no effect."""
    move_seconds: float = Field(2.0, gt=0)
    """Grid model: the duration of a move."""
    flip_seconds: float = Field(3.0, gt=0)
    """Grid model: the duration of a flip."""
    noise: float = Field(0.02, ge=0, le=0.2)
    """Physics: standard deviation of the localization error, in meters and radians."""

    @property
    def uses_physics(self) -> bool:
        return self.controller.lower() != "grid"

    @property
    def is_tabular(self) -> bool:
        return self.view == "table" if self.view else self.observed
