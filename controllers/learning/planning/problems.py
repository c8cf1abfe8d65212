"""Planning problems: a finite model, and the conversion of its solution to policy weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from simyard.controllers.dynamic_programming.solvers import Solution, compute_q_table, solve_model
from simyard.controllers.learning.planning.settings import FuzzyQIterationSettings, PlanningSettings
from simyard.controllers.linear import approximators
from simyard.controllers.policies.distributions import DiagonalGaussian
from simyard.controllers.policies.network import Weights
from simyard.controllers.policies.policy import LINEAR_WEIGHTS_KEY, PolicySpec
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.mdp.finite import FiniteModel, TransitionTable
from simyard.sims.mdp.model_provider import ModelProvider
from simyard.sims.vector.env_batch import wrap_user_errors

_MAX_FUZZY_ENTRIES = 10**8


class PlanningProblem(ABC):
    model: FiniteModel
    points: Array
    """[states, observation_dim]: the observation of each model state."""

    def solve(self, settings: PlanningSettings) -> Solution:
        return solve_model(self.model, settings.gamma, settings.evaluation, settings.tolerance)

    @abstractmethod
    def make_policy_weights(self, solution: Solution, gamma: float) -> Weights:
        """Return the weights of a linear `Policy` that follows `solution`."""

    def _compute_policy_q_values(self, solution: Solution, gamma: float) -> Array:
        """Return Q-values with ties broken for the solver's action, since another may loop."""
        q_values = np.maximum(compute_q_table(self.model, gamma, solution.values), -1e300)
        q_values[np.arange(len(q_values)), solution.policy] = np.nextafter(
            q_values.max(axis=1), np.inf
        )
        return np.asarray(q_values)


class TabularProblem(PlanningProblem):
    def __init__(self, model: FiniteModel, get_policy_spec: Callable[[], PolicySpec]) -> None:
        """The policy spec is built lazily: only a policy needs it, and huge models have none."""
        self.model = model
        self.points = model.state_vectors
        self._get_policy_spec = get_policy_spec

    def make_policy_weights(self, solution: Solution, gamma: float) -> Weights:
        num_actions = len(self.model.actions)
        encoder = approximators.build_table_encoder(
            approximators.get_discrete_bounds(self._get_policy_spec()), num_actions
        )
        weights = np.zeros((encoder.feature_count, num_actions))
        weights[encoder.compute_features(self.model.state_vectors).indices] = (
            self._compute_policy_q_values(solution, gamma)
        )
        return {LINEAR_WEIGHTS_KEY: weights, **encoder.to_arrays()}


class FuzzyProblem(PlanningProblem):
    """Fuzzy Q-iteration (Busoniu et al. 2010).

    Its update is the Bellman backup of a finite model whose states are the cores and whose
    transition probabilities are the memberships of the next state, so the exact solvers apply.
    """

    def __init__(
        self,
        settings: FuzzyQIterationSettings,
        model_provider: ModelProvider,
        policy_spec: PolicySpec,
    ) -> None:
        dynamics = model_provider.get_dynamics("fuzzy-q-iteration")
        distribution = settings.discretize_actions(policy_spec)
        bounds = approximators.resolve_bounds(model_provider.source, policy_spec, settings)
        self._encoder = encoder = approximators.build_fuzzy_encoder(
            settings, bounds, distribution.joint_action_count, dynamics.default_cores
        )
        if (
            encoder.feature_count * distribution.joint_action_count * encoder.max_active
            > _MAX_FUZZY_ENTRIES
        ):
            raise InputError(
                f"{encoder.feature_count:,} cores and {distribution.joint_action_count:,} actions "
                f"need a model of over {_MAX_FUZZY_ENTRIES:,} entries. Lower algo.cells or "
                "algo.levels."
            )
        cores = approximators.get_core_points(encoder)
        actions = distribution.decode(distribution.joint_actions)
        self._normalized_actions = (
            distribution.joint_actions / (np.array(distribution.counts) - 1) * 2 - 1
        )
        self._interpolates_actions = isinstance(
            settings.adapt_policy_spec(policy_spec).actions, DiagonalGaussian
        )
        state_indices, action_indices = np.divmod(
            np.arange(encoder.feature_count * len(actions)), len(actions)
        )
        with wrap_user_errors("in the task's model"):
            next_states, rewards, terminated = dynamics.step(
                cores[state_indices], actions[action_indices]
            )
        if not (is_finite := np.isfinite(next_states).all(axis=1) & np.isfinite(rewards)).all():
            invalid_state = cores[state_indices[is_finite.argmin()]].tolist()
            raise InputError(f"The model returns a NaN or infinite value in state {invalid_state}.")
        memberships = encoder.compute_features(next_states)
        table = TransitionTable(
            memberships.indptr.astype(np.uint32),
            memberships.indices.astype(np.uint32),
            memberships.data,
            np.ascontiguousarray(rewards, float).reshape(encoder.feature_count, -1),
            np.zeros(0),
            terminated.astype(np.int8).repeat(encoder.max_active * terminated.any()),
        )
        self.model = FiniteModel(table, cores.tolist(), actions.tolist())
        self.points = cores

    def make_policy_weights(self, solution: Solution, gamma: float) -> Weights:
        weights = (
            self._normalized_actions[solution.policy]
            if self._interpolates_actions
            else self._compute_policy_q_values(solution, gamma)
        )
        return {LINEAR_WEIGHTS_KEY: weights, **self._encoder.to_arrays()}


def make_problem(
    settings: PlanningSettings,
    model_provider: ModelProvider,
    get_policy_spec: Callable[[], PolicySpec],
) -> PlanningProblem:
    if isinstance(settings, FuzzyQIterationSettings):
        return FuzzyProblem(settings, model_provider, get_policy_spec())
    return TabularProblem(model_provider.get_finite_model("An exact method"), get_policy_spec)
