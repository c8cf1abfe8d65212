"""MENACE's settings."""

from dataclasses import replace

from pydantic import Field

from simyard.controllers.learning.common.in_process_settings import InProcessSettings
from simyard.controllers.policies.distributions import Categorical
from simyard.controllers.policies.policy import PolicySpec
from simyard.sims.common.errors import IncompatibleTaskError


class MenaceSettings(InProcessSettings):
    beads: int = Field(4, ge=1, le=10**6)
    """Initial bead count of each action. It is restored when a state has no beads left."""
    win: int = Field(3, ge=0, le=10**6)
    """Beads added for each action of an episode with a positive return."""
    draw: int = Field(1, ge=0, le=10**6)
    """Beads added for each action of an episode with a return of 0."""
    loss: int = Field(1, ge=0, le=10**6)
    """Beads removed for each action of an episode with a negative return."""

    def adapt_policy_spec(self, policy_spec: PolicySpec) -> PolicySpec:
        is_discrete = all(leaf.counts for leaf in policy_spec.observations.actor_leaves)
        if not (is_discrete and isinstance(policy_spec.actions, Categorical)):
            raise IncompatibleTaskError("menace needs discrete observations and discrete actions.")
        return replace(policy_spec, policy_type="linear")

    def get_default_steps(self, action_dim: int, is_compiled: bool = False) -> int:
        return 300_000
