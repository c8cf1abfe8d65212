"""The settings of the `inventory` task."""

from typing import Literal

from pydantic import Field

from simyard.sims.world import TaskSettings


class InventorySettings(TaskSettings):
    case: Literal[1, 2] = 1
    """The paper's case study, which sets the defaults of the next four settings."""
    store_delay: int | None = Field(None, ge=1, le=20)
    """The lead time from the warehouse to a store, in days."""
    warehouse_delay: int | None = Field(None, ge=1, le=20)
    """The lead time of the warehouse's orders, in days."""
    demand_mean: float | None = Field(None, ge=-50, le=50)
    """The mean of a normal variable that, rounded and clipped at 0, is a store's daily demand."""
    demand_deviation: float | None = Field(None, gt=0, le=50)
    """The standard deviation of that variable."""
    stores: int = Field(10, ge=1, le=100)
    """The number of identical stores."""
    episode_steps: int = Field(1000, ge=1, le=10**7)
    """The days that are scored, after a warm-up of 50."""
