"""The settings of the adaptive critics, in a module that does not import JAX."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from simyard.controllers.learning.common.settings import HiddenSizes
from simyard.controllers.learning.off_policy.settings import OffPolicySettings
from simyard.controllers.policies.distributions import DiagonalGaussian
from simyard.controllers.policies.policy import PolicySpec
from simyard.sims.common.errors import InputError
from simyard.sims.mdp.model_provider import ModelProvider

_MAX_INPUTS = 100


class AdaptiveCriticSettings(OffPolicySettings):
    network_keys: ClassVar[tuple[str, ...]] = ("critic_only", "hidden", "model")
    prefers_single_process = True
    learning_rate_decay = 1.0
    learns_value: ClassVar[bool] = True
    learns_gradient: ClassVar[bool] = False

    model: Literal["given", "learned", "none"] = "given"
    """given, or learned from the same transitions. Default: given, if it is differentiable."""
    learning_rate: float = Field(3e-3, gt=0, le=1)
    """The critic's initial learning rate. It decays linearly to 0."""
    noise: float = Field(0.35, gt=0, le=3)
    """Standard deviation of the exploration noise, where 1 is half an action's range."""
    hidden: HiddenSizes = (32, 32)
    """Widths of the tanh layers. With [], the actor is linear and the critic quadratic."""
    replay: int = Field(50_000, ge=1)
    """Capacity of the replay buffer, in transitions. Data of early policies is soon evicted."""
    n_step: int = Field(1, ge=1, le=1)
    """Always 1."""
    hindsight: float = Field(0.0, ge=0, le=0)
    """Always 0."""
    target_rate: float = Field(0.05, gt=0, le=1)
    """Polyak averaging rate of the target network, per gradient step."""
    update_ratio: float = Field(0.0625, gt=0, le=100)
    """Gradient steps per environment step."""

    def adapt_policy_spec(self, policy_spec: PolicySpec) -> PolicySpec:
        observation_spec = policy_spec.observations
        distribution = policy_spec.actions
        if not isinstance(distribution, DiagonalGaussian) or any(
            leaf.counts for leaf in observation_spec.leaves
        ):
            raise InputError(
                "An adaptive critic differentiates with respect to the state and the action, so "
                "both must be continuous. Valid choices here: q-learning, sarsa, actor-critic, "
                "ppo, dqn."
            )
        if observation_spec.size + distribution.action_dim > _MAX_INPUTS or self.critic_only:
            raise InputError(
                f"An adaptive critic supports up to {_MAX_INPUTS} state and action dimensions, and "
                "no algo.critic_only. Valid choices: ppo, sac."
            )
        return super().adapt_policy_spec(policy_spec)

    def get_model_defaults(self, model_provider: ModelProvider) -> dict[str, Any]:
        if self.model == "none":
            raise InputError("Only adhdp supports algo.model=none. Valid choices: given, learned.")
        dynamics = model_provider.get_or_none(model_provider.get_dynamics)
        is_differentiable = bool(dynamics and dynamics.differentiable)
        if self.model == "given" and "model" in self.model_fields_set and not is_differentiable:
            raise InputError("This task has no equations to differentiate. Use algo.model=learned.")
        return {"model": "given" if is_differentiable else "learned"}

    def get_task_defaults(self, policy_spec: PolicySpec, num_envs: int) -> dict[str, Any]:
        return {"horizon": super().get_task_defaults(policy_spec, num_envs)["horizon"] * 4}

    def get_default_steps(self, action_dim: int, is_compiled: bool = False) -> int:
        return 300_000 * min(action_dim, 4)


class ADHDPSettings(AdaptiveCriticSettings):
    model: Literal["none"] = "none"
    """Always none: adhdp is model-free."""

    def get_model_defaults(self, model_provider: ModelProvider) -> dict[str, Any]:
        return {}


class DHPSettings(AdaptiveCriticSettings):
    learns_value = False
    learns_gradient = True


class GDHPSettings(AdaptiveCriticSettings):
    learns_gradient = True
