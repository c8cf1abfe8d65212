"""Q-learning, SARSA, actor-critic, Monte Carlo and TD prediction, on a model or an environment."""

from typing import Any

import numpy as np

from simyard.controllers.agent import Agent
from simyard.controllers.learning.common.communicator import Communicator
from simyard.controllers.learning.common.env_stepper import EnvStepper
from simyard.controllers.learning.common.in_process import (
    InProcessLearner,
    StepQuota,
    check_episodes_terminate,
    check_values_bounded,
)
from simyard.controllers.learning.common.learner import UpdateResult
from simyard.controllers.learning.common.observation_batch import ObservationBatch
from simyard.controllers.learning.common.rollout_spec import RolloutSpec
from simyard.controllers.learning.td.core import TDCore, get_column_count
from simyard.controllers.learning.td.model_kernel import (
    EPISODE_DTYPE,
    ModelSimulation,
    train_on_model,
)
from simyard.controllers.learning.td.settings import TDSettings
from simyard.controllers.learning.td.state import ScheduleValues, StepType, TDMethod
from simyard.controllers.linear.adaptation import move_prototypes, split_cells
from simyard.controllers.linear.approximators import build_encoder, resolve_bounds
from simyard.controllers.linear.encoder import EncoderKind, FeatureEncoder
from simyard.controllers.policies.distributions import Categorical
from simyard.controllers.policies.network import Weights
from simyard.controllers.policies.policy import LINEAR_WEIGHTS_KEY
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.common.seeding import SeedStream, derive_generator, derive_seed
from simyard.sims.mdp.finite import FiniteModel, Termination

_STORED_STATISTICS = ("error_count", "squared_error_sum", "max_abs_reward", "termination_count")
"""The fields of `STATISTICS_DTYPE` in a checkpoint's "tallies" array, in their stored order."""
_RECENT_EPISODE_COUNT = 128  # Must be a power of 2.
# Features are frozen after this fraction of the budget, so weights can converge.
_ADAPTATION_END_PROGRESS = 0.6


class TDLearner(InProcessLearner):
    """For prediction, `behavior_policy` is an agent, or [states, actions] on a finite model."""

    def __init__(
        self,
        settings: TDSettings,
        rollout_spec: RolloutSpec,
        communicator: Communicator,
        behavior_policy: Any = None,
    ) -> None:
        self._settings = settings
        self._rollout_spec = rollout_spec
        model_provider = rollout_spec.model_provider
        distribution = rollout_spec.policy_spec.actions
        assert isinstance(distribution, Categorical)
        model = (
            model_provider.get_finite_model("")
            if isinstance(behavior_policy, np.ndarray)
            else model_provider.get_equivalent_finite_model()
        )
        bounds = resolve_bounds(model_provider.source, rollout_spec.policy_spec, settings)
        encoder_seed = derive_seed(rollout_spec.seed, SeedStream.INITIAL_WEIGHTS)
        encoder = build_encoder(
            settings,
            bounds,
            get_column_count(settings.method, distribution.joint_action_count),
            encoder_seed,
        )
        seed = derive_seed(rollout_spec.seed, SeedStream.EXPLORATION, rollout_spec.first_update)
        has_action_mask = (
            model.action_mask is not None
            if model
            else rollout_spec.policy_spec.observations.has_mask
        )
        model_arguments = (model.exploration_weights, model.reward_delay) if model else ()
        self._core = TDCore(
            settings,
            encoder,
            distribution.joint_action_count,
            rollout_spec.num_envs,
            has_action_mask,
            seed,
            *model_arguments,
        )
        self._simulation = (
            _make_simulation(model, rollout_spec.num_envs, behavior_policy) if model else None
        )
        self._stepper = None if model else EnvStepper(model_provider.source, rollout_spec)
        self._behavior_agent: Agent | None = None if model else behavior_policy
        self._action_indices: Array | None = None
        self._has_success_outcomes = bool(
            model and (model.table.terminations == Termination.SUCCESS).any()
        )
        self.max_update_steps = 1_000_000 if model else 8192
        schedule = self._core.evaluate_schedules(0)
        self._run_steps(0, schedule, schedule)  # Compiles the kernel during startup.

    def update(self, quota: StepQuota, update_index: int, progress: float) -> UpdateResult:
        core = self._core
        statistics = self._core.td_state.learned.statistics[0]
        initial_error_count = statistics["error_count"]
        initial_error_sum = statistics["squared_error_sum"]
        start_schedule = core.evaluate_schedules(progress)
        end_schedule = core.evaluate_schedules(quota.end_progress)
        result = self._run_steps(quota.steps, start_schedule, end_schedule)
        max_abs_reward = float(statistics["max_abs_reward"])
        values = core.td_state.learned.weights[:, self._value_columns]
        check_values_bounded(
            values, max_abs_reward, self._settings.gamma, self._settings.initial_value
        )
        if quota.end_progress >= 1:
            check_episodes_terminate(self._settings.gamma, statistics["termination_count"] > 0)
        if quota.end_progress < _ADAPTATION_END_PROGRESS:
            self._adapt_features(update_index)
        error_count = statistics["error_count"] - initial_error_count
        error_sum = statistics["squared_error_sum"] - initial_error_sum
        rms_error = np.sqrt(error_sum / max(error_count, 1))
        metrics = {"td_error": float(rms_error), "learning_rate": end_schedule.learning_rate}
        return result._replace(metrics=metrics | {"exploration": end_schedule.exploration})

    def get_policy_weights(self) -> Weights:
        weights = self._core.td_state.learned.weights[:, : self._core.config.num_actions]
        return {LINEAR_WEIGHTS_KEY: weights.copy(), **self._core.encoder.to_arrays()}

    def compute_values(self, points: Array, action_masks: Array | None) -> Array:
        values = self._core.encoder.compute_outputs(self._core.td_state.learned.weights, points)[
            :, self._value_columns
        ]
        is_masked = action_masks is not None and values.shape == action_masks.shape
        is_allowed: Any = action_masks if is_masked else True
        return np.asarray(values.max(axis=1, initial=-np.inf, where=is_allowed))

    def get_state(self) -> Weights:
        learned = self._core.td_state.learned
        return {
            "weights": learned.weights.copy(),
            "visits": learned.visit_counts.copy(),
            "use": learned.feature_usage.copy(),
            "unrest": learned.feature_squared_errors.copy(),
            **self._core.encoder.to_arrays(),
            "tallies": np.array([learned.statistics[0][name] for name in _STORED_STATISTICS]),
        }

    def restore_state(self, state: Weights, weights_only: bool) -> None:
        learned = self._core.td_state.learned
        if state["weights"].shape != learned.weights.shape:
            raise InputError("The checkpoint's features do not match this task's observations.")
        self._core.encoder = FeatureEncoder.from_arrays(state)
        learned.weights[...] = state["weights"]
        if not weights_only:
            learned.visit_counts[...] = state["visits"]
            learned.feature_usage[...] = state["use"]
            learned.feature_squared_errors[...] = state["unrest"]
        for name, value in zip(_STORED_STATISTICS, state["tallies"], strict=True):
            learned.statistics[name] = value

    def close(self) -> None:
        if self._stepper:
            self._stepper.close()

    @property
    def _value_columns(self) -> slice:
        """The weight columns that hold values, as opposed to an actor's preferences."""
        return slice(-1 if self._settings.method is TDMethod.ACTOR_CRITIC else 0, None)

    def _run_steps(
        self, steps: int, start_schedule: ScheduleValues, end_schedule: ScheduleValues
    ) -> UpdateResult:
        core = self._core
        simulation = self._simulation
        stepper = self._stepper
        if simulation:
            episode_count = train_on_model(
                core.config,
                core.encoder,
                core.td_state,
                simulation,
                steps,
                start_schedule,
                end_schedule,
                core.has_extensions,
            )
            recent_indices = (
                np.arange(max(episode_count - _RECENT_EPISODE_COUNT, 0), episode_count)
                % _RECENT_EPISODE_COUNT
            )
            successes = (
                simulation.successes[recent_indices] if self._has_success_outcomes else np.zeros(0)
            )
            return UpdateResult(steps, episode_count, simulation.returns[recent_indices], successes)
        assert stepper
        # The warm-up call's actions are discarded, since a checkpoint may be restored after it.
        if not steps or self._action_indices is None:
            self._action_indices = core.start_episodes(start_schedule, stepper.observation_batch)
            if self._behavior_agent:
                self._behavior_agent.reset(range(self._rollout_spec.num_envs))
            self._action_indices = self._action_indices if steps else None
        steps_taken = 0
        while steps_taken < steps and self._action_indices is not None:
            if self._behavior_agent:
                transition, next_observations = stepper.step_envs(
                    np.asarray(self._behavior_agent.act(stepper.observation))
                )
            else:
                transition, next_observations = stepper.step_discrete(self._action_indices)
            step_types = np.where(
                transition.terminated,
                StepType.TERMINATED.value,
                StepType.MID.value + transition.truncated,
            )
            self._action_indices = core.learn_and_act(
                start_schedule,
                step_types * transition.valid,
                next_observations,
                stepper.observation_batch,
                transition.reward,
                transition.duration,
            )
            steps_taken += int(transition.valid.sum())
        returns, successes = stepper.pop_finished_episodes()
        return UpdateResult(steps_taken, len(returns), returns, successes)

    def _adapt_features(self, update_index: int) -> None:
        """Split tree cells or move Kanerva prototypes, and initialize the new features."""
        encoder = self._core.encoder
        learned = self._core.td_state.learned
        settings = self._settings
        if encoder.kind == EncoderKind.TREE:
            source_features, target_features = split_cells(
                encoder,
                learned.feature_usage
                if settings.refine == "visits"
                else learned.feature_squared_errors,
            )
        elif encoder.kind == EncoderKind.KANERVA and settings.movable:
            rng = derive_generator(self._rollout_spec.seed, SeedStream.MINIBATCHES, update_index)
            source_features, target_features = move_prototypes(encoder, learned.feature_usage, rng)
        else:
            return
        learned.weights[target_features] = learned.weights[source_features]
        for statistic in (learned.feature_usage, learned.feature_squared_errors):
            statistic[target_features] = statistic[source_features] = statistic[source_features] / 2
            statistic *= 0.8
        if len(learned.greedy_cache):
            learned.greedy_cache[target_features] = learned.greedy_cache[source_features]
        if len(learned.visit_counts):
            learned.visit_counts[target_features] = 0


def _make_simulation(
    model: FiniteModel, num_envs: int, behavior_policy: Array | None
) -> ModelSimulation:
    episodes = np.zeros(num_envs, EPISODE_DTYPE)
    episodes["state_index"] = -1
    action_masks = (
        np.zeros((len(model.states), 0), bool) if model.action_mask is None else model.action_mask
    )
    return ModelSimulation(
        model.table,
        ObservationBatch(np.ascontiguousarray(model.state_vectors, float), action_masks),
        model.initial_distribution.cumsum(),
        model.max_episode_steps,
        float(model.reward_noise_std),
        np.zeros((0, 0)) if behavior_policy is None else behavior_policy.cumsum(axis=1),
        episodes,
        np.zeros(_RECENT_EPISODE_COUNT),
        np.zeros(_RECENT_EPISODE_COUNT),
    )
