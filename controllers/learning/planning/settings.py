"""The settings of the dynamic programming methods."""

from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from simyard.controllers.dynamic_programming.settings import PolicyEvaluation
from simyard.controllers.learning.common.in_process_settings import InProcessSettings
from simyard.controllers.linear.settings import (
    PartitionSettings,
)
from simyard.controllers.policies.distributions import DiagonalGaussian
from simyard.controllers.policies.policy import PolicySpec


class PlanningSettings(InProcessSettings):
    """The settings of a method that solves a model, and so needs no step budget."""

    evaluation: ClassVar[PolicyEvaluation] = PolicyEvaluation.PARTIAL
    reports_q_values: ClassVar[bool] = False

    tolerance: float = Field(1e-8, gt=0)
    """Target error bound of the values, subject to floating-point precision."""

    def adapt_policy_spec(self, policy_spec: PolicySpec) -> PolicySpec:
        return replace(policy_spec, policy_type="linear")

    def get_default_steps(self, action_dim: int, is_compiled: bool = False) -> int:
        return 1


class ValueIterationSettings(PlanningSettings):
    evaluation = PolicyEvaluation.NONE


class QIterationSettings(ValueIterationSettings):
    reports_q_values = True


class PolicyIterationSettings(PlanningSettings):
    evaluation = PolicyEvaluation.EXACT


class FuzzyQIterationSettings(PartitionSettings, PlanningSettings):
    default_core_count = 20_000

    interpolate: bool = True
    """Interpolate Box actions between the nearest cores. If false, use the best discrete level."""

    def adapt_policy_spec(self, policy_spec: PolicySpec) -> PolicySpec:
        interpolates = self.interpolate and isinstance(
            policy_spec.actions.base_distribution, DiagonalGaussian
        )
        distribution = self.discretize_actions(policy_spec)
        return replace(
            policy_spec,
            actions=distribution.base_distribution if interpolates else distribution,
            policy_type="linear",
        )
