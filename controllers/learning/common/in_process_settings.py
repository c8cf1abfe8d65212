"""The base settings of in-process learners."""

from pydantic import Field

from simyard.controllers.learning.common.settings import AlgorithmSettings
from simyard.controllers.linear.settings import ApproximatorSettings
from simyard.sims.common.errors import InputError
from simyard.sims.mdp.model_provider import ModelProvider

APPROXIMATOR_KEYS = tuple(ApproximatorSettings.model_fields)


class InProcessSettings(AlgorithmSettings):
    prefers_single_process = True

    gamma: float = Field(0.99, ge=0, le=1)
    """Discount factor per step. Default: the task's, if it defines one."""

    def check_distribution(self, algorithm_name: str, asynchronous: bool, learners: int) -> None:
        if asynchronous or learners > 1:
            raise InputError(
                f"{algorithm_name} learns in one process, so it takes no --async or --learners. "
                "`simyard sweep --seeds N` runs seeds in parallel."
            )

    def check_model(self, model_provider: ModelProvider) -> None:
        if self.gamma == 1 and (
            model := model_provider.get_or_none(model_provider.get_finite_model)
        ):
            from simyard.controllers.dynamic_programming.solvers import (
                check_undiscounted_values_exist,
            )

            check_undiscounted_values_exist(model)
