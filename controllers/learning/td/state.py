"""The configuration and the preallocated state arrays of the TD kernel."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from simyard.sims.common.arrays import Array

SparseFeatures = tuple[Array, Array, int]
"""Feature indices, their activations, and the number of active features."""


class TDMethod(IntEnum):
    Q_LEARNING = 0
    SARSA = 1
    ACTOR_CRITIC = 2
    PREDICTION = 3


class TraceType(IntEnum):
    REPLACING = 0
    ACCUMULATING = 1
    DUTCH = 2


class StepType(IntEnum):
    """The position of an observation in its episode."""

    FIRST = 0
    MID = 1
    TRUNCATED = 2
    TERMINATED = 3


class TDConfig(NamedTuple):
    method: int
    num_actions: int
    gamma: float
    reward_scale: float
    trace_decay: float
    trace_type: int
    n_step: int
    """The number of rewards in a target. 0 selects the whole episode (Monte Carlo)."""
    replays_per_step: int
    uses_softmax: bool
    visit_exponent: float
    """The step size is divided by a weight's visit count raised to this power."""
    actor_rate: float


class ScheduleValues(NamedTuple):
    """The values of the step size and exploration schedules at one point of training."""

    learning_rate: float
    exploration: float
    """Epsilon, the softmax temperature, or the actor's entropy coefficient."""


ENV_RECORD_DTYPE = np.dtype(
    [
        ("action", np.int64),
        ("active_count", np.int64),  # Active features of the last observation
        ("trace_count", np.int64),
        ("pending_count", np.int64),  # Steps that await an n-step or Monte Carlo target
        ("value_correction", np.float64),  # Q - Q_old of true online TD(lambda)
        ("centered_preference", np.float64),  # The action's preference minus the policy's mean
    ]
)
STATISTICS_DTYPE = np.dtype(
    [
        ("seed", np.uint64),  # The state of the random number generator
        ("replay_insert_count", np.int64),
        ("error_count", np.float64),
        ("squared_error_sum", np.float64),
        ("max_abs_reward", np.float64),
        ("termination_count", np.float64),
        ("cached_normal", np.float64),  # The unused sample of the polar method, or 0
    ]
)
STEP_DTYPE = np.dtype(
    [("action", np.int64)] + [(name, np.float64) for name in ("reward", "discount", "target")]
)
GREEDY_CACHE_DTYPE = np.dtype([("action", np.int64), ("margin", np.float64)])
"""A cell's greedy action and a lower bound on its action gap. A margin <= 0 marks it as stale."""
TRACE_DTYPE = np.dtype(
    [("weight_index", np.int64), ("eligibility", np.float64), ("cumulative_decay", np.float64)]
)


class LearnedState(NamedTuple):
    weights: Array
    """[features, columns]: one column per action, then one for the state value, if any."""
    visit_counts: Array
    """Shaped like `weights`. This and the next two arrays are empty unless they are needed."""
    feature_usage: Array
    """[features]: the sum of each feature's activations."""
    feature_squared_errors: Array
    """[features]: the sum of squared TD errors, weighted by activation."""
    greedy_cache: Array
    """[features] of `GREEDY_CACHE_DTYPE`, for tables so wide that the argmax dominates a step."""
    statistics: Array
    """[1] of `STATISTICS_DTYPE`."""


class PerEnvState(NamedTuple):
    """The state of the current episodes. Every array has one row per environment."""

    records: Array
    """[num_envs] of `ENV_RECORD_DTYPE`."""
    points: Array
    indices: Array
    activations: Array
    """The last observation that was acted on, and its sparse features."""
    log_prob_gradients: Array
    """The gradient of the last action's log probability with respect to each preference."""
    traces: Array
    pending_steps: Array
    pending_points: Array
    """The steps that await their n-step or Monte Carlo targets, and their observations."""


class ReplayBuffer(NamedTuple):
    """A ring buffer of transitions."""

    steps: Array
    points: Array
    next_points: Array
    next_action_masks: Array


class ScratchBuffers(NamedTuple):
    indices: Array
    activations: Array
    past_indices: Array
    past_activations: Array
    scores: Array
    gradient: Array
    previous_traces: Array
    """One entry per weight. Like `gradient`, all zeros between steps."""
    exploration_actions: Array
    """Action indices, each repeated in proportion to its exploration probability."""


class TDState(NamedTuple):
    learned: LearnedState
    per_env: PerEnvState
    replay_buffer: ReplayBuffer
    scratch: ScratchBuffers
