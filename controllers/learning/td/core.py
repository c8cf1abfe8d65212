"""The state of a linear TD learner and its kernel calls, independent of any environment."""

import numpy as np

from simyard.controllers.learning.common.observation_batch import ObservationBatch
from simyard.controllers.learning.td.kernel import learn_and_act_batch
from simyard.controllers.learning.td.settings import TDSettings
from simyard.controllers.learning.td.state import (
    ENV_RECORD_DTYPE,
    GREEDY_CACHE_DTYPE,
    STATISTICS_DTYPE,
    STEP_DTYPE,
    TRACE_DTYPE,
    LearnedState,
    PerEnvState,
    ReplayBuffer,
    ScheduleValues,
    ScratchBuffers,
    StepType,
    TDConfig,
    TDMethod,
    TDState,
    TraceType,
)
from simyard.controllers.linear.encoder import EncoderKind, FeatureEncoder
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError

_MAX_TRACES = 2**14
_MAX_PENDING_STEPS = 2**14
_GREEDY_CACHE_ACTION_THRESHOLD = 8
_MAX_BYTES = 4 * 2**30


def get_column_count(method: TDMethod, num_actions: int) -> int:
    """Return the number of weight columns: one per action, one for the state value, or both."""
    return {TDMethod.PREDICTION: 1, TDMethod.ACTOR_CRITIC: num_actions + 1}.get(method, num_actions)


class TDCore:
    def __init__(
        self,
        settings: TDSettings,
        encoder: FeatureEncoder,
        num_actions: int,
        num_envs: int,
        has_action_mask: bool,
        seed: int,
        exploration_counts: Array | None = None,
        reward_delay: int = 0,
    ) -> None:
        self.encoder = encoder
        self._settings = settings
        method = settings.method
        options = settings.model_dump()
        self.config = config = TDConfig(
            method=int(method),
            num_actions=num_actions,
            gamma=settings.gamma,
            reward_scale=settings.gamma**reward_delay,
            trace_decay=options.get("trace_decay", 0.0),
            trace_type=int(TraceType[options.get("traces", "accumulating").upper()]),
            n_step=options.get("n_step", settings.default_n_step),
            replays_per_step=options.get("replays", 0),
            uses_softmax=options.get("exploration") == "softmax" or method is TDMethod.ACTOR_CRITIC,
            visit_exponent={"visits": 0.75, "average": 1.0}.get(settings.rate_schedule, 0.0),
            actor_rate=options.get("actor_rate", 0.0),
        )
        column_count = get_column_count(method, num_actions)
        observation_dim = len(encoder.low)
        has_actor = method is TDMethod.ACTOR_CRITIC
        uses_traces = has_actor or config.trace_decay > 0
        self.has_extensions = (
            True if uses_traces or config.n_step != 1 or config.replays_per_step else None
        )
        new_traces_per_step = encoder.max_active * (column_count if has_actor else 1)
        trace_capacity = uses_traces * (
            min(encoder.feature_count * column_count, _MAX_TRACES) + new_traces_per_step
        )
        pending_capacity = config.n_step or _MAX_PENDING_STEPS
        replay_capacity = options.get("replay", 0) * bool(config.replays_per_step)
        byte_count = num_envs * (
            24 * trace_capacity + (32 + 8 * observation_dim) * pending_capacity
        ) + replay_capacity * (32 + 16 * observation_dim + num_actions * has_action_mask)
        if byte_count > _MAX_BYTES:
            raise InputError(
                f"The learner would need {byte_count / 2**30:.0f} GB of memory; the limit is 4 GB. "
                "Lower --envs or algo.replay."
            )
        weights = np.zeros((encoder.feature_count, column_count))
        # Features sum to 1, except for polynomials, whose first feature is the constant 1.
        constant_features = slice(1 if encoder.kind == EncoderKind.POLYNOMIAL else None)
        weights[constant_features, num_actions * has_actor :] = settings.initial_value
        feature_statistics = np.zeros(
            (2, encoder.feature_count * (encoder.kind in (EncoderKind.TREE, EncoderKind.KANERVA)))
        )
        visit_counts = np.zeros((encoder.feature_count * bool(config.visit_exponent), column_count))
        is_wide_table = (
            encoder.max_active == 1
            and num_actions > _GREEDY_CACHE_ACTION_THRESHOLD
            and not (uses_traces or config.uses_softmax or has_action_mask)
        )
        greedy_cache = np.zeros(
            encoder.feature_count * (is_wide_table and method is not TDMethod.PREDICTION),
            GREEDY_CACHE_DTYPE,
        )
        statistics = np.zeros(1, STATISTICS_DTYPE)
        statistics["seed"] = seed
        self.td_state = TDState(
            LearnedState(
                weights,
                visit_counts,
                feature_statistics[0],
                feature_statistics[1],
                greedy_cache,
                statistics,
            ),
            PerEnvState(
                np.zeros(num_envs, ENV_RECORD_DTYPE),
                np.zeros((num_envs, observation_dim)),
                np.zeros((num_envs, encoder.max_active), np.int64),
                np.zeros((num_envs, encoder.max_active)),
                np.zeros((num_envs, num_actions * has_actor)),
                np.zeros((num_envs, trace_capacity), TRACE_DTYPE),
                np.zeros((num_envs, pending_capacity), STEP_DTYPE),
                np.zeros((num_envs, pending_capacity, observation_dim)),
            ),
            ReplayBuffer(
                np.zeros(replay_capacity, STEP_DTYPE),
                np.zeros((replay_capacity, observation_dim)),
                np.zeros((replay_capacity, observation_dim)),
                np.zeros((replay_capacity, num_actions * has_action_mask), bool),
            ),
            ScratchBuffers(
                *encoder.allocate_buffers(),
                *encoder.allocate_buffers(),
                np.zeros(num_actions),
                np.zeros(weights.size * uses_traces),
                np.zeros(weights.size * uses_traces),
                np.arange(num_actions).repeat(
                    1 if exploration_counts is None else exploration_counts
                ),
            ),
        )

    def evaluate_schedules(self, progress: float) -> ScheduleValues:
        return ScheduleValues(*self._settings.evaluate_schedules(progress))

    def start_episodes(self, schedule: ScheduleValues, observations: ObservationBatch) -> Array:
        """Return the actions for the first observations of a batch of episodes."""
        zeros = np.zeros(len(observations.points))
        return self.learn_and_act(
            schedule, np.full(len(zeros), StepType.FIRST), observations, observations, zeros, zeros
        )

    def learn_and_act(
        self,
        schedule: ScheduleValues,
        step_types: Array,
        next_observations: ObservationBatch,
        observations: ObservationBatch,
        rewards: Array,
        durations: Array,
    ) -> Array:
        """Learn from one step of a batch of environments, and return the next actions."""
        actions = np.empty(len(step_types), int)
        transition = (
            step_types,
            next_observations,
            observations,
            np.array(rewards, float),
            np.array(durations, float),
        )
        learn_and_act_batch(
            self.config,
            self.encoder,
            self.td_state,
            schedule,
            *transition,
            actions,
            self.has_extensions,
        )
        return actions
