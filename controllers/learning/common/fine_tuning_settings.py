"""The settings of an algorithm that can improve a policy that it did not train."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from simyard.sims.common.settings import Settings

IgnoredFeatures = tuple[Annotated[int, Field(ge=0)] | str, ...]
"""The type of `algo.ignore`."""


class FineTuningSettings(Settings):
    """They apply with `--teacher`, or with `--init` from a run of another algorithm."""

    fine_tuning_defaults: ClassVar[dict[str, Any]]
    """The defaults in those cases. They replace the presets for training from scratch."""

    teacher: str | None = None
    """An agent to imitate by DAgger before reinforcement learning, or none. Also `--teacher`."""
    imitation_steps: int | None = Field(None, ge=1)
    """Steps of imitation, within half of the budget. Default: the task's budget for dagger."""
    ignore: IgnoredFeatures | None = None
    """Observations that the policy cannot read while it imitates. Default: as for dagger."""
    critic_warmup: int | None = Field(None, ge=0)
    """Fine-tuning: steps for which only the critic learns, within a quarter of the budget."""
    actor_rate: float | None = Field(None, gt=0, le=1)
    """Fine-tuning: the actor's learning rate, as a fraction of the critic's."""
