"""Fitted Q-iteration (Ernst, Geurts and Wehenkel 2005) and LSPI (Lagoudakis and Parr 2003)."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from simyard.controllers.learning.batch.settings import (
    BatchSettings,
    FittedQSettings,
    LSPISettings,
)
from simyard.controllers.learning.batch.transitions import (
    NextStates,
    TransitionBatch,
    collect_transitions,
    enumerate_transitions,
    mask_q_values,
    sample_transitions,
)
from simyard.controllers.learning.common.communicator import Communicator
from simyard.controllers.learning.common.env_stepper import EnvStepper
from simyard.controllers.learning.common.in_process import (
    InProcessLearner,
    StepQuota,
    check_episodes_terminate,
    check_values_bounded,
)
from simyard.controllers.learning.common.learner import UpdateResult
from simyard.controllers.learning.common.reward_scale import get_reward_unit
from simyard.controllers.learning.common.rollout_spec import RolloutSpec
from simyard.controllers.linear.approximators import build_encoder, resolve_bounds
from simyard.controllers.linear.encoder import FeatureEncoder
from simyard.controllers.policies.distributions import Categorical
from simyard.controllers.policies.network import Weights
from simyard.controllers.policies.policy import LINEAR_WEIGHTS_KEY
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError, RunError
from simyard.sims.common.seeding import SeedStream, derive_generator, derive_seed
from simyard.sims.mdp.finite import FiniteModel

_MAX_SAMPLES = 5_000_000
_MAX_BATCH_ENTRIES = 2 * 10**8
_MAX_COUPLED_WEIGHTS = 50_000
_COLLECTION_ROUNDS = 10
_OVERSHOOT_TOLERANCE = 0.1


class BatchLearner(InProcessLearner):
    """Each update collects more transitions, then iterates on all stored transitions."""

    _weights: Weights

    def __init__(
        self, settings: BatchSettings, rollout_spec: RolloutSpec, communicator: Communicator
    ) -> None:
        model_provider = rollout_spec.model_provider
        self._settings = settings
        self._rollout_spec = rollout_spec
        distribution = rollout_spec.policy_spec.actions
        assert isinstance(distribution, Categorical)
        self._distribution = distribution
        self._bounds = resolve_bounds(model_provider.source, rollout_spec.policy_spec, settings)
        self._model = (
            model_provider.get_transition_model("algo.samples=model")
            if settings.samples == "model"
            else None
        )
        self._batch: TransitionBatch | None = None
        self._initialize_weights(derive_seed(rollout_spec.seed, SeedStream.INITIAL_WEIGHTS))
        self._stepper = None if self._model else EnvStepper(model_provider.source, rollout_spec)
        self.max_update_steps = min(
            _MAX_SAMPLES,
            _MAX_BATCH_ENTRIES // (distribution.joint_action_count + self._entries_per_sample),
        )
        if (
            isinstance(self._model, FiniteModel)
            and len(self._model.continuation_probabilities) > self.max_update_steps
        ):
            raise InputError(
                f"A batch holds up to {self.max_update_steps:,} samples for this task, but the "
                f"model has {len(self._model.continuation_probabilities):,} outcomes. Use an "
                "exact method, or algo.samples=episodes."
            )
        self.min_update_count = 1 if self._model else _COLLECTION_ROUNDS
        self.max_timed_update_steps = (
            settings.get_default_steps(distribution.action_dim) // self.min_update_count
        )

    def update(self, quota: StepQuota, update_index: int, progress: float) -> UpdateResult:
        settings = self._settings
        new_batch = self._collect_batch(quota.steps, update_index)
        is_exhaustive = isinstance(self._model, FiniteModel)
        batch = (
            self._batch.append_batch(new_batch, self.max_update_steps) if self._batch else new_batch
        )
        self._batch = None if is_exhaustive else batch
        values = np.full(1, np.inf)
        change = np.inf
        iteration_count = 0
        for new_values in islice(
            self._iterate_weights(batch, batch.get_next_states()), settings.max_iterations
        ):
            change = np.abs(new_values - values).max()
            values = new_values
            iteration_count += 1
            if not np.isfinite(values).all():
                break
            if self.iteration_callback:
                self.iteration_callback()
            if change <= settings.tolerance * np.abs(values).max() / settings.effective_horizon:
                break
        _check_values_attainable(values, batch, settings.gamma)
        if quota.end_progress >= 1:
            check_episodes_terminate(settings.gamma, bool((batch.discounts == 0).any()))
        returns, successes = (
            self._stepper.pop_finished_episodes() if self._stepper else np.zeros((2, 0))
        )
        metrics = {"iterations": float(iteration_count)} | (
            {"change": float(change)} if iteration_count > 1 else {}
        )
        return UpdateResult(
            len(new_batch.action_indices), len(returns), returns, successes, metrics, is_exhaustive
        )

    def get_policy_weights(self) -> Weights:
        return dict(self._weights)

    def compute_values(self, points: Array, action_masks: Array | None) -> Array:
        return np.asarray(mask_q_values(self._compute_q_values(points), action_masks).max(axis=1))

    def get_state(self) -> Weights:
        return self.get_policy_weights()

    def restore_state(self, state: Weights, weights_only: bool) -> None:
        shapes = {name: array.shape for name, array in self._weights.items() if name != "offset"}
        if any(np.shape(state.get(name, ())) != shape for name, shape in shapes.items()):
            raise InputError("The checkpoint's features do not match this task's observations.")
        self._weights = dict(state)

    def has_replay_state(self) -> bool:
        return self._batch is not None

    def get_replay_state(self) -> Weights:
        return self._batch.to_arrays() if self._batch else {}

    def restore_replay_state(self, replay_state: Weights) -> None:
        self._batch = TransitionBatch.from_arrays(replay_state) if replay_state else None

    def close(self) -> None:
        if self._stepper:
            self._stepper.close()

    def _initialize_weights(self, seed: int) -> None:
        """Set the initial `_weights`, and `_entries_per_sample` for the batch size limit."""
        encoder = build_encoder(
            self._settings, self._bounds, self._distribution.joint_action_count, seed
        )
        self._weights = {
            LINEAR_WEIGHTS_KEY: np.zeros(
                (encoder.feature_count, self._distribution.joint_action_count)
            ),
            **encoder.to_arrays(),
        }
        self._entries_per_sample = encoder.max_active

    def _compute_q_values(self, points: Array) -> Array:
        """Return the Q-values at `points`, [n, num_actions]."""
        return FeatureEncoder.from_arrays(self._weights).compute_outputs(
            self._weights[LINEAR_WEIGHTS_KEY], points
        )

    @abstractmethod
    def _iterate_weights(self, batch: TransitionBatch, next_states: NextStates) -> Iterator[Array]:
        """Update the weights indefinitely, and yield the values of `next_states` each time."""

    def _collect_batch(self, sample_count: int, update_index: int) -> TransitionBatch:
        gamma = self._settings.gamma
        model = self._model
        rng = derive_generator(self._rollout_spec.seed, SeedStream.EXPLORATION, update_index)
        if isinstance(model, FiniteModel):
            return enumerate_transitions(model, gamma)
        if model:
            return sample_transitions(
                model, self._distribution, self._bounds, sample_count, gamma, rng
            )

        def select_actions(points: Array, action_masks: Array) -> Array:
            q_values = self._compute_q_values(points)
            is_exploring = rng.random((len(points), 1)) < (
                self._settings.epsilon if update_index else 1
            )
            scores = np.where(is_exploring, rng.random(q_values.shape), q_values)
            return np.asarray(mask_q_values(scores, action_masks).argmax(axis=1))

        assert self._stepper
        return collect_transitions(self._stepper, select_actions, sample_count, gamma)


class FittedQLearner(BatchLearner):
    """Repeatedly regresses Q(s, a) on the target r + gamma max Q(s', a')."""

    _settings: FittedQSettings

    def _iterate_weights(self, batch: TransitionBatch, next_states: NextStates) -> Iterator[Array]:
        # True values lie within these bounds, and bootstrapping would amplify an overshoot.
        value_bounds = batch.get_value_bounds(self._settings.gamma)
        fit = self._make_fit_function(batch, next_states)
        next_values = next_states.compute_max_values(self._compute_q_values(next_states.points))
        while True:
            next_values = next_states.compute_max_values(
                fit(batch.rewards + next_states.discounts @ next_values.clip(*value_bounds))
            )
            yield next_values

    def _make_fit_function(
        self, batch: TransitionBatch, next_states: NextStates
    ) -> Callable[[Array], Array]:
        """Return a function that fits the weights to targets and returns the next Q-values."""
        settings = self._settings
        encoder = FeatureEncoder.from_arrays(self._weights)
        next_features = encoder.compute_features(next_states.points)
        sqrt_weights = np.sqrt(batch.sample_weights)
        features = _build_state_action_features(
            encoder.compute_features(batch.points),
            batch.action_indices,
            self._distribution.joint_action_count,
        )
        features = sparse.csr_array(sparse.diags_array(sqrt_weights) @ features)
        features_transposed = sparse.csr_array(features.T)
        if settings.fitter == "average":  # A mean of each feature's targets, which cannot diverge
            feature_totals = np.maximum(features_transposed @ sqrt_weights, 1e-300)

            def fit_weights(old_weights: Array, targets: Array) -> Array:
                return np.asarray(features_transposed @ targets / feature_totals)
        elif settings.fitter == "least-squares":
            solve = _make_ridge_solver(features, features, features, settings.ridge)

            def fit_weights(old_weights: Array, targets: Array) -> Array:
                return solve(features_transposed @ targets, old_weights)
        else:
            from simyard.controllers.learning.batch.least_squares import LeastSquaresFitter

            fitter = LeastSquaresFitter.from_sparse_features(settings, features)
            # The fitter's tolerances are absolute, so it works in normalized units.
            reward_unit = get_reward_unit(np.abs(batch.rewards).max())

            def fit_weights(old_weights: Array, targets: Array) -> Array:
                return reward_unit * fitter(old_weights / reward_unit, targets / reward_unit)

        def fit_targets(targets: Array) -> Array:
            old_weights = self._weights[LINEAR_WEIGHTS_KEY]
            new_weights = fit_weights(old_weights.ravel(), sqrt_weights * targets).reshape(
                old_weights.shape
            )
            self._weights = self._weights | {LINEAR_WEIGHTS_KEY: new_weights}
            return np.asarray(next_features @ new_weights)

        return fit_targets


class LSPILearner(BatchLearner):
    """Policy iteration in which each evaluation solves Phi' (Phi - gamma Phi_next) w = Phi' r.

    Off-policy, this system can be ill-conditioned. So `residual` blends the left Phi toward
    Phi - gamma Phi_next, up to Bellman residual minimization (Johns, Petrik and Mahadevan 2009).
    """

    _settings: LSPISettings

    def _iterate_weights(self, batch: TransitionBatch, next_states: NextStates) -> Iterator[Array]:
        encoder = FeatureEncoder.from_arrays(self._weights)
        weights = self._weights[LINEAR_WEIGHTS_KEY]
        next_features = encoder.compute_features(next_states.points)
        num_actions = weights.shape[1]
        features = _build_state_action_features(
            encoder.compute_features(batch.points), batch.action_indices, num_actions
        )
        while True:
            greedy_actions = mask_q_values(
                next_features @ weights, next_states.action_masks
            ).argmax(axis=1)
            discounted_next_features = next_states.discounts @ _build_state_action_features(
                next_features, greedy_actions, num_actions
            )
            instruments = sparse.diags_array(batch.sample_weights) @ (
                features - self._settings.residual * discounted_next_features
            )
            solve = _make_ridge_solver(
                features, instruments, features - discounted_next_features, self._settings.ridge
            )
            weights = solve(instruments.T @ batch.rewards, 0 * weights.ravel()).reshape(
                weights.shape
            )
            self._weights = self._weights | {LINEAR_WEIGHTS_KEY: weights}
            yield next_states.compute_max_values(next_features @ weights)


def _check_values_attainable(values: Any, batch: TransitionBatch, gamma: float) -> None:
    """Raise `RunError` if `values` are out of range, even if the iteration converged or cycles."""
    check_values_bounded(values, np.abs(batch.rewards).max(), gamma)
    low, high = batch.get_value_bounds(gamma)
    excess = values - values.clip(low, high)
    if np.mean(np.abs(excess) > _OVERSHOOT_TOLERANCE * np.abs(values).max()) > _OVERSHOOT_TOLERANCE:
        raise RunError(
            f"The values diverged: they reach {values[np.abs(excess).argmax()]:.3g}, and the "
            f"rewards allow only {low:.3g} to {high:.3g}. Use more --steps, or aggregation; for "
            "fitted-q algo.fitter=average, and for lspi a higher algo.residual."
        )


def _build_state_action_features(features: Any, action_indices: Array, num_actions: int) -> Any:
    """Return [n, features * num_actions], with each row's features in its action's columns."""
    columns = features.indices * num_actions + action_indices.repeat(np.diff(features.indptr))
    shape = len(action_indices), features.shape[1] * num_actions
    return sparse.csr_array((features.data, columns, features.indptr), shape)


def _make_ridge_solver(
    features: Any, left: Any, right: Any, ridge: float
) -> Callable[[Array, Array], Array]:
    """Return `solve(b, w0)` for left' right w + ridge (w - w0) = b, on the columns in use."""
    used_columns = np.unique(features.indices[features.data != 0])
    if len(used_columns) > _MAX_COUPLED_WEIGHTS and features.nnz > features.shape[0]:
        raise InputError(
            f"The samples involve {len(used_columns):,} coupled weights; a direct solution allows "
            f"{_MAX_COUPLED_WEIGHTS:,}. Lower algo.cells, algo.tilings or algo.levels."
        )
    system = left[:, used_columns].T @ right[:, used_columns] + ridge * sparse.eye_array(
        len(used_columns)
    )
    factors = splu(sparse.csc_array(system))

    def solve(b: Array, old_weights: Array) -> Array:
        weights = old_weights.copy()
        weights[used_columns] = factors.solve((b + ridge * old_weights)[used_columns])
        return weights

    return solve
