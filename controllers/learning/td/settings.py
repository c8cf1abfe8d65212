"""The settings of the temporal-difference and Monte Carlo methods."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from simyard.controllers.learning.common.in_process_settings import (
    APPROXIMATOR_KEYS,
    InProcessSettings,
)
from simyard.controllers.learning.td.state import TDMethod
from simyard.controllers.linear.settings import (
    ApproximatorSettings,
)
from simyard.controllers.policies.policy import PolicySpec
from simyard.sims.common.errors import InputError

_TABULAR_Q_LEARNING_DEFAULTS = {"epsilon": 0.5, "exploration_end": 1.0, "rate_end": 0.003}
_STEP_SIZE_KEYS = {"approximator", "learning_rate", "rate_schedule", "rate_end"}


class TDSettings(ApproximatorSettings, InProcessSettings):
    network_keys = APPROXIMATOR_KEYS
    method: ClassVar[TDMethod]
    default_n_step: ClassVar[int] = 1
    """Rewards in a target, for methods without an `n_step` setting. 0 is the whole episode."""

    learning_rate: float = Field(0.2, gt=0, le=2)
    """Initial step size: the fraction of the TD error that one update removes."""
    rate_schedule: Literal["geometric", "linear", "constant", "visits", "average"] = "geometric"
    """geometric, linear, constant, visits (1 / visit count^0.75) or average (1 / visit count)."""
    rate_end: float = Field(0.01, gt=0, le=1)
    """Final step size, as a fraction of the initial one. Default for finite q-learning: 0.003."""
    initial_value: float = 0.0
    """Initial value estimate. An optimistic one encourages exploration."""
    refine: Literal["unsettled", "visits"] = "unsettled"
    """Which cells adaptive splits: unsettled (largest TD errors) or visits (most visited)."""
    movable: bool = True
    """Whether kanerva moves its rarely active prototypes next to frequently active ones."""

    def get_default_steps(self, action_dim: int, is_compiled: bool = False) -> int:
        return 20_000_000 if is_compiled else 1_000_000

    def get_task_defaults(self, policy_spec: PolicySpec, num_envs: int) -> dict[str, Any]:
        is_count_based = self.rate_schedule in ("visits", "average")
        return super().get_task_defaults(policy_spec, num_envs) | (
            {"learning_rate": 1.0} if is_count_based else {}
        )

    def evaluate_schedules(self, progress: float) -> tuple[float, float]:
        """Return the step size and the exploration parameter at `progress` through the budget."""
        return self.learning_rate * _get_decay_factor(
            self.rate_schedule, self.rate_end, progress
        ), 1.0


class ExplorationSettings(TDSettings):
    exploration: Literal["epsilon-greedy", "softmax", "greedy", "random"] = "epsilon-greedy"
    """epsilon-greedy, softmax, greedy or random."""
    epsilon: float = Field(0.2, ge=0, le=1)
    """Initial probability of a random action. Default for q-learning: 0.5; if continuous: 0.03."""
    temperature: float = Field(1.0, gt=0)
    """Initial softmax temperature, in units of value."""
    exploration_schedule: Literal["geometric", "linear", "constant"] = "geometric"
    """Decay of epsilon or the temperature over the budget: geometric, linear or constant."""
    exploration_end: float = Field(0.05, gt=0, le=1)
    """Final fraction of epsilon or the temperature. Default for q-learning on a finite task: 1."""

    def evaluate_schedules(self, progress: float) -> tuple[float, float]:
        decay = _get_decay_factor(self.exploration_schedule, self.exploration_end, progress)
        exploration_by_strategy = {
            "epsilon-greedy": self.epsilon * decay,
            "softmax": self.temperature * decay,
            "greedy": 0.0,
            "random": 1.0,
        }
        return super().evaluate_schedules(progress)[0], exploration_by_strategy[self.exploration]


class MultistepSettings(TDSettings):
    trace_decay: float = Field(0.0, ge=0, le=1)
    """Lambda. 0 disables eligibility traces. Default for sarsa on continuous observations: 0.9."""
    traces: Literal["replacing", "accumulating", "dutch"] = "replacing"
    """replacing, accumulating, or dutch for true online TD(lambda)."""
    n_step: int = Field(1, ge=1, le=1000)
    """Number of rewards in an n-step return, an alternative to eligibility traces."""

    def get_task_defaults(self, policy_spec: PolicySpec, num_envs: int) -> dict[str, Any]:
        if self.n_step > 1 and self.trace_decay:
            raise InputError("algo.n_step and algo.trace_decay are mutually exclusive. Set one.")
        defaults = super().get_task_defaults(policy_spec, num_envs)
        # Replacing traces are defined only for binary features.
        has_real_valued_features = self.approximator in ("rbf", "polynomial", "fuzzy")
        if "approximator" in defaults and self.method is TDMethod.SARSA and self.n_step == 1:
            defaults["trace_decay"] = 0.9
        if self.approximator == "polynomial":  # Every feature is active everywhere.
            defaults |= {"learning_rate": 0.02}
        return defaults | ({"traces": "dutch"} if has_real_valued_features else {})


class QLearningSettings(ExplorationSettings, MultistepSettings):
    method = TDMethod.Q_LEARNING

    replays: int = Field(0, ge=0, le=10_000)
    """Number of stored transitions that are replayed after each new step."""
    replay: int = Field(100_000, ge=1)
    """Capacity of the replay buffer, in transitions."""

    def get_task_defaults(self, policy_spec: PolicySpec, num_envs: int) -> dict[str, Any]:
        defaults = super().get_task_defaults(policy_spec, num_envs)
        if "approximator" in defaults:  # Generalization across states provides exploration.
            return defaults | {"epsilon": 0.03}
        # Q-learning is off-policy, so continued exploration does not bias its values.
        return defaults | (
            _TABULAR_Q_LEARNING_DEFAULTS if self.method is TDMethod.Q_LEARNING else {}
        )


class SarsaSettings(QLearningSettings):
    method = TDMethod.SARSA


class MonteCarloSettings(ExplorationSettings):
    method = TDMethod.SARSA
    default_n_step = 0

    def get_task_defaults(self, policy_spec: PolicySpec, num_envs: int) -> dict[str, Any]:
        """Use smaller steps and more exploration, since Monte Carlo returns have high variance."""
        base_defaults = {
            "learning_rate": 0.05,
            "rate_end": 0.05,
            "epsilon": 0.5,
            "exploration_end": 0.02,
        }
        defaults = base_defaults | super().get_task_defaults(policy_spec, num_envs)
        if "approximator" in defaults or self.model_fields_set & _STEP_SIZE_KEYS:
            return defaults
        # A table entry can average its own returns, however rarely it is visited.
        return defaults | {"rate_schedule": "visits", "learning_rate": 1.0}


class ActorCriticSettings(TDSettings):
    method = TDMethod.ACTOR_CRITIC

    trace_decay: float = Field(0.0, ge=0, le=1)
    """Lambda of the actor's and the critic's accumulating traces."""
    actor_rate: float = Field(0.5, gt=0)
    """The actor's step size relative to the critic's, for a TD error of RMS magnitude."""
    entropy: float = Field(0.3, ge=0)
    """Initial entropy coefficient, in RMS TD errors. It decays by the factor algo.rate_end."""

    def evaluate_schedules(self, progress: float) -> tuple[float, float]:
        entropy_coefficient = self.entropy * _get_decay_factor("geometric", self.rate_end, progress)
        return super().evaluate_schedules(progress)[0], entropy_coefficient


class PredictionSettings(MultistepSettings):
    method = TDMethod.PREDICTION


class MonteCarloPredictionSettings(TDSettings):
    method = TDMethod.PREDICTION
    default_n_step = 0


def _get_decay_factor(schedule: str, final_factor: float, progress: float) -> float:
    factors = {"geometric": final_factor**progress, "linear": 1 + (final_factor - 1) * progress}
    return float(factors.get(schedule, 1))
