"""The settings of the `job-shop` task."""

from pydantic import Field

from simyard.sims.operations.job_shop.instances import MAX_JOBS, MAX_MACHINES
from simyard.sims.world import TaskSettings


class JobShopSettings(TaskSettings):
    instance: str = "random"
    """A file in the standard or Taillard format, or random for a new instance in each episode."""
    jobs: int = Field(15, ge=1, le=MAX_JOBS)
    """The number of jobs in a random instance. Durations are from 1 to 99, as in Taillard's."""
    machines: int = Field(15, ge=1, le=MAX_MACHINES)
    """The number of machines in a random instance."""
