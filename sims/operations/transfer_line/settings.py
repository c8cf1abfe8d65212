"""The settings of the `transfer-line` task."""

from pydantic import Field

from simyard.sims.world import TaskSettings


class TransferLineSettings(TaskSettings):
    machines: int = Field(3, ge=1, le=6)
    """The number of machines in series, each with an output buffer. Demand draws on the last."""
    capacity: int = Field(20, ge=1, le=100)
    """The capacity of each buffer, in parts."""
    demand: float = Field(0.5, gt=0, le=1)
    """The probability that a part is demanded in a period."""
    lost_cost: float = Field(60.0, ge=0)
    """The cost of a demand that is not met at once. A part in stock costs 1 a period."""
    wear: float = Field(0.05, ge=0, le=1)
    """The probability that producing a part advances a machine to the next of five wear levels."""
    hazard: float = Field(0.001, ge=0, le=0.012)
    """The probability that a new machine fails on a part. Each wear level triples it."""
    repair: float = Field(20.0, ge=1)
    """The mean repair time after a failure, in periods."""
    maintenance: float = Field(4.0, ge=1)
    """The mean maintenance time, in periods. Maintenance and repair both reset the wear."""
    episode_steps: int = Field(2000, ge=1, le=10**7)
    """The periods that are scored, after a warm-up of 200."""
