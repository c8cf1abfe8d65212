"""Approximator settings, separate from the encoders so that importing them avoids Numba."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from simyard.controllers.policies.distributions import (
    MAX_OUTPUTS,
    Categorical,
    DiagonalGaussian,
    DiscretizedBox,
)
from simyard.controllers.policies.policy import PolicySpec
from simyard.sims.common.errors import InputError
from simyard.sims.common.settings import Settings

CellCount = Annotated[int, Field(ge=1, le=10**6)]
ApproximatorName = Literal[
    "table", "aggregation", "tiles", "adaptive", "coarse", "kanerva", "rbf", "polynomial", "fuzzy"
]


class DiscretizationSettings(Settings):
    levels: int = Field(3, ge=2, le=1001)
    """Number of evenly spaced values for each dimension of a Box action."""

    def discretize_actions(self, policy_spec: PolicySpec) -> Categorical:
        """Return the action space as a finite set, discretizing a Box."""
        actions = policy_spec.actions.base_distribution
        if isinstance(actions, DiagonalGaussian):
            if None in actions.low + actions.high:
                raise InputError("This method needs bounds on every action. Valid choice: ppo.")
            actions = DiscretizedBox.from_box(actions, self.levels)
        if actions.joint_action_count > MAX_OUTPUTS:
            raise InputError(
                f"The {actions.action_dim} action dimensions have over {MAX_OUTPUTS:,} "
                "combinations. Lower algo.levels, or use ppo, sac or dqn."
            )
        return actions


class PartitionSettings(DiscretizationSettings):
    default_core_count: ClassVar[int] = 500

    cells: CellCount | tuple[CellCount, ...] | None = None
    """Cells, cores or centers per observation dimension, or a list of such counts."""
    cores: tuple[tuple[float, ...], ...] = ()
    """For fuzzy: an increasing list per observation dimension, instead of even spacing."""
    low: tuple[float, ...] = ()
    """Lower bounds of the encoded region. Default: the space's, or those of a random rollout."""
    high: tuple[float, ...] = ()
    """Upper bounds of the encoded region. Observations outside it are clipped."""


class ApproximatorSettings(PartitionSettings):
    default_continuous_approximator: ClassVar[str] = "tiles"

    approximator: ApproximatorName = "table"
    """table, aggregation, tiles, adaptive, coarse, kanerva, rbf, polynomial or fuzzy. The
    default is a table, or for continuous observations tiles."""
    tilings: int = Field(8, ge=1, le=256)
    """For tiles: the number of offset tilings."""
    features: int | None = Field(None, ge=2)
    """Prototypes of coarse and kanerva (500), or the maximum cells of adaptive (600)."""
    active: int = Field(8, ge=1, le=1000)
    """Nearest prototypes that kanerva activates, and about how many coarse activates."""
    radius: float | None = Field(None, gt=1e-6)
    """Radius of coarse's receptive fields or rbf's Gaussians, with observations in [0, 1]."""
    degree: int = Field(6, ge=1, le=100)
    """For polynomial: the total degree."""

    def adapt_policy_spec(self, policy_spec: PolicySpec) -> PolicySpec:
        distribution = self.discretize_actions(policy_spec)
        return replace(policy_spec, actions=distribution, policy_type="linear")

    def get_task_defaults(self, policy_spec: PolicySpec, num_envs: int) -> dict[str, Any]:
        discrete = all(leaf.counts for leaf in policy_spec.observations.actor_leaves)
        return {} if discrete else {"approximator": self.default_continuous_approximator}
