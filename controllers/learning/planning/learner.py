"""Adapters that expose a solver as a learner, which writes a run directory, and as an agent."""

from collections.abc import Sequence
from typing import Any

from simyard.controllers.agent import Planner, TaskContext
from simyard.controllers.learning.common.communicator import Communicator
from simyard.controllers.learning.common.in_process import InProcessLearner, StepQuota
from simyard.controllers.learning.common.learner import UpdateResult
from simyard.controllers.learning.common.rollout_spec import RolloutSpec
from simyard.controllers.learning.planning import ALGORITHMS
from simyard.controllers.learning.planning.problems import make_problem
from simyard.controllers.learning.planning.settings import PlanningSettings
from simyard.controllers.policies.linear import LinearPolicy
from simyard.controllers.policies.network import Weights
from simyard.sims.common.arrays import Array
from simyard.sims.common.settings import Settings


class PlanningLearner(InProcessLearner):
    """Solves the model in one update, whose step count is the number of state-action pairs."""

    max_update_steps = min_update_count = 1

    def __init__(
        self, settings: PlanningSettings, rollout_spec: RolloutSpec, communicator: Communicator
    ) -> None:
        self._settings = settings
        self._problem = make_problem(
            settings, rollout_spec.model_provider, lambda: rollout_spec.policy_spec
        )
        self._weights: Weights = {}

    def update(self, quota: StepQuota, update_index: int, progress: float) -> UpdateResult:
        solution = self._problem.solve(self._settings)
        self._weights = self._problem.make_policy_weights(solution, self._settings.gamma)
        metrics = {"error_bound": solution.error_bound, "iterations": solution.iterations}
        return UpdateResult(self._problem.model.table.rewards.size, metrics=metrics, finished=True)

    def get_policy_weights(self) -> Weights:
        return self._weights

    def get_state(self) -> Weights:
        return self._weights

    def restore_state(self, state: Weights, weights_only: bool) -> None:
        self._weights = state


class SolverAgent(Planner):
    """Solves the model at construction, then follows the resulting policy."""

    @classmethod
    def get_settings_class(cls, name: str) -> type[Settings]:
        return ALGORITHMS[name].settings

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        settings: PlanningSettings = self.settings
        policy_spec = settings.adapt_policy_spec(context.policy_spec)
        problem = make_problem(settings, self.model_provider, lambda: policy_spec)
        self._policy = LinearPolicy(
            policy_spec, problem.make_policy_weights(problem.solve(settings), settings.gamma)
        )

    def reset(self, seeds: Sequence[int]) -> None:
        """Do nothing: the policy is deterministic."""

    def reset_envs(self, indices: Array) -> None:
        """Do nothing: the policy has no state."""

    def act(self, observations: Any) -> Array:
        return self._policy.act(observations)
