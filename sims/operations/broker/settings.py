"""The settings of the `broker` task."""

from pydantic import Field

from simyard.sims.world import TaskSettings


class BrokerSettings(TaskSettings):
    agent_keys = (*TaskSettings.agent_keys, "foresight")

    prices: str = "sinusoid"
    """sinusoid, random-walk, or the path of a CSV file with a date and a price in each row."""
    column: str | None = None
    """The title of the file's price column. Default: Adj Close, Close or Price."""
    split: float = Field(0.7, gt=0, lt=1)
    """The leading fraction of a file that is used for training. Evaluation uses all the rest."""
    commission: float = Field(0.002, ge=0, le=0.5)
    """The fraction of the capital that a purchase or a sale costs."""
    window: int = Field(8, ge=1, le=256)
    """The number of most recent log returns that are observed."""
    episode_steps: int = Field(250, ge=1, le=100_000)
    """Days in an episode of synthetic prices, or of training on a file."""
    foresight: bool = False
    """Whether the observation includes the optimal holding, which is privileged."""
