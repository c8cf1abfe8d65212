"""The afterstate learner's settings, in a separate module so that they load without JAX."""

from dataclasses import replace
from typing import Literal

from pydantic import Field

from simyard.controllers.learning.common.memory_profile import SAMPLE_OVERHEAD_BYTES, MemoryProfile
from simyard.controllers.learning.common.settings import HiddenSizes, RolloutLearnerSettings
from simyard.controllers.policies.network import MlpSpec
from simyard.controllers.policies.policy import PolicySpec
from simyard.sims.common.errors import IncompatibleTaskError
from simyard.sims.mdp.model_provider import ModelProvider


class AfterstateSettings(RolloutLearnerSettings):
    network_keys = ("critic_only", "hidden", "activation", "normalise")

    horizon: int = Field(32, ge=1, le=1_000_000)
    """Rollout length: the steps that each environment takes for an update."""
    minibatch: int = Field(512, ge=1)
    """Samples in a gradient step, capped at the samples of an update."""
    epochs: int = Field(1, ge=1, le=1000)
    """Passes over each update's samples."""
    hidden: HiddenSizes = (64, 64)
    """Hidden layer sizes. With none, the value is linear in the features."""
    activation: Literal["tanh", "relu"] = "tanh"
    """tanh or relu."""
    normalise: bool = True
    """Whether each feature is standardized by its running mean and standard deviation."""
    optimiser: Literal["muon", "adam"] = "adam"
    """muon needs fewer samples; adam's steps cost less."""
    learning_rate: float = Field(2e-3, gt=0, le=1)
    """The initial learning rate. It decays linearly to 0 over the budget."""
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount factor for a step, or for a unit of info["duration"] if the task reports it."""
    average: bool = False
    """Maximize the undiscounted average reward per unit of time."""
    trace_decay: float = Field(0.7, ge=0, le=1)
    """Lambda of TD(lambda). An exploratory action cuts the trace."""
    epsilon: float = Field(0.1, ge=0, le=1)
    """The probability of selecting a uniformly random candidate."""
    temperature: float = Field(0.0, ge=0)
    """The softmax temperature over candidate scores, in units of reward. 0 is greedy."""
    self_play: bool = True
    """In a game, whether the agent plays both sides. Otherwise it plays task.opponent."""

    def bind_model(self, policy_spec: PolicySpec, model_provider: ModelProvider) -> PolicySpec:
        model = model_provider.model
        return replace(policy_spec, afterstates=model.afterstates if model else None)

    def get_network_spec(self) -> MlpSpec:
        return MlpSpec(self.hidden, self.activation)

    def adapt_policy_spec(self, policy_spec: PolicySpec) -> PolicySpec:
        if not policy_spec.afterstates:
            raise IncompatibleTaskError(
                "This algorithm needs a task that lists its afterstates. `simyard list TASK` shows "
                "its algorithms. Valid choices for any task: ppo, dqn, q-learning."
            )
        return replace(super().adapt_policy_spec(policy_spec), policy_type="afterstate")

    def get_memory_profile(
        self, policy_spec: PolicySpec, num_envs: int, steps: int | None
    ) -> MemoryProfile:
        sample_bytes = 2 * 4 * policy_spec.feature_count + SAMPLE_OVERHEAD_BYTES
        profile = super().get_memory_profile(policy_spec, num_envs, steps)
        return profile._replace(
            layer_widths=(policy_spec.feature_count, *self.hidden, 1),
            rollout_sample_bytes=sample_bytes,
            stored_sample_bytes=sample_bytes,
        )

    def uses_self_play(self, policy_spec: PolicySpec) -> bool:
        return self.self_play and bool(
            policy_spec.afterstates and policy_spec.afterstates.alternating
        )
