"""TD updates of linear weights (Sutton and Barto 2018, chapters 7 and 12).

Step sizes are divided by the squared norm of the features, so the learning rate is the fraction
of the TD error that one update removes.
"""

from typing import Any

from simyard.controllers.learning.td.action_selection import compute_value
from simyard.controllers.learning.td.state import (
    LearnedState,
    SparseFeatures,
    TDConfig,
    TDMethod,
    TDState,
    TraceType,
)
from simyard.controllers.linear.encoder import FeatureEncoder, encode_point
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_inline, jit_internal

_TRACE_DECAY_CUTOFF = 1e-4


@jit_inline
def get_value_column(config: TDConfig, action: int) -> int:
    """Return the weight column that holds the value of `action`, or of the state."""
    if config.method == TDMethod.PREDICTION:
        return 0
    return config.num_actions if config.method == TDMethod.ACTOR_CRITIC else action


@jit_inline
def apply_td_update(
    config: TDConfig,
    learned: LearnedState,
    learning_rate: float,
    features: SparseFeatures,
    column: int,
    target: float,
) -> None:
    """Move the value in `column` toward `target`, and keep the greedy action cache valid."""
    indices, activations, active_count = features
    td_error, squared_norm = _record_td_error(learned, features, column, target)
    for i in range(active_count):
        step_size = (
            _record_visit(config, learned, indices[i], column, activations[i])
            * learning_rate
            / squared_norm
        )
        learned.weights[indices[i], column] += step_size * td_error * activations[i]
        if len(learned.greedy_cache):
            cache_entry = learned.greedy_cache[indices[0]]
            row = learned.weights[indices[0]]
            if column == cache_entry.action:
                cache_entry.margin += step_size * td_error
            else:
                cache_entry.margin = min(cache_entry.margin, row[cache_entry.action] - row[column])


@jit_internal
def apply_n_step_updates(
    config: TDConfig,
    encoder: FeatureEncoder,
    td_state: TDState,
    learning_rate: float,
    env_index: int,
    step_count: int,
    bootstrap_value: float,
) -> None:
    """Update the oldest `step_count` pending steps of an environment, in order, and drop them."""
    env_record = td_state.per_env.records[env_index]
    steps = td_state.per_env.pending_steps[env_index]
    points = td_state.per_env.pending_points[env_index]
    indices = td_state.scratch.past_indices
    activations = td_state.scratch.past_activations
    for i in range(env_record.pending_count - 1, -1, -1):
        steps[i].target = bootstrap_value = steps[i].reward + steps[i].discount * bootstrap_value
    for i in range(step_count):
        features = indices, activations, encode_point(encoder, points[i], indices, activations)
        apply_td_update(
            config,
            td_state.learned,
            learning_rate,
            features,
            get_value_column(config, steps[i].action),
            steps[i].target,
        )
    env_record.pending_count -= step_count
    for i in range(env_record.pending_count):
        steps[i] = steps[i + step_count]
        copy_array(points[i + step_count], points[i])


@jit_inline
def apply_trace_update(
    config: TDConfig,
    td_state: TDState,
    learning_rate: float,
    env_index: int,
    target: float,
    discount: float,
) -> None:
    """Apply z = gamma lambda z + alpha gradient and w += delta z to the sparse eligibility traces.

    Dutch traces make this true online TD(lambda) (van Seijen et al. 2016).
    """
    per_env = td_state.per_env
    statistics = td_state.learned.statistics[0]
    gradient = td_state.scratch.gradient
    env_record = per_env.records[env_index]
    traces = per_env.traces[env_index]
    indices = per_env.indices[env_index]
    activations = per_env.activations[env_index]
    weights = td_state.learned.weights.reshape(-1)
    column_count = td_state.learned.weights.shape[1]
    column = get_value_column(config, env_record.action)
    td_error, squared_norm = _record_td_error(
        td_state.learned, (indices, activations, env_record.active_count), column, target
    )
    first_column = 0 if config.method == TDMethod.ACTOR_CRITIC else column
    # Dividing by the RMS TD error makes the actor's step size invariant to the reward scale.
    actor_step_scale = config.actor_rate / max(compute_rms_td_error(statistics), 1e-100)
    for i in range(env_record.active_count):
        gradient[indices[i] * column_count + column] += activations[i]
        for action in range(first_column, column):
            gradient[indices[i] * column_count + action] += (
                activations[i] * per_env.log_prob_gradients[env_index, action]
            )
    trace_dot_gradient = value_correction = 0.0
    if config.trace_type == TraceType.DUTCH:
        value_correction = env_record.value_correction
        for i in range(env_record.trace_count):
            trace_dot_gradient += traces[i].eligibility * gradient[traces[i].weight_index]
    kept_count = 0
    evicted_count = (
        env_record.trace_count + env_record.active_count * (column + 1 - first_column) - len(traces)
    )
    for i in range(env_record.trace_count):
        trace = traces[i]
        if gradient[trace.weight_index]:  # The next loop appends it again as a new trace.
            td_state.scratch.previous_traces[trace.weight_index] = trace.eligibility * (
                config.trace_type != TraceType.REPLACING
            )
        elif i >= evicted_count and trace.cumulative_decay > _TRACE_DECAY_CUTOFF:
            traces[kept_count] = trace
            kept_count += 1
    for i in range(env_record.active_count):
        step_size = (
            _record_visit(config, td_state.learned, indices[i], column, activations[i])
            * learning_rate
            / squared_norm
        )
        for weight_index in range(
            indices[i] * column_count + first_column, indices[i] * column_count + column + 1
        ):
            if gradient[weight_index]:
                scaled_gradient = (
                    step_size
                    * gradient[weight_index]
                    * (
                        1
                        if weight_index == indices[i] * column_count + column
                        else actor_step_scale
                    )
                )
                trace = traces[kept_count]
                kept_count += 1
                trace.weight_index = weight_index
                trace.cumulative_decay = 1.0
                trace.eligibility = (
                    td_state.scratch.previous_traces[weight_index]
                    + (1 - trace_dot_gradient) * scaled_gradient
                )
                weights[weight_index] -= value_correction * scaled_gradient
                gradient[weight_index] = td_state.scratch.previous_traces[weight_index] = 0.0
    env_record.trace_count = kept_count
    decay = discount * config.trace_decay
    for i in range(kept_count):
        trace = traces[i]
        weights[trace.weight_index] += (td_error + value_correction) * trace.eligibility
        trace.eligibility *= decay
        trace.cumulative_decay *= decay


@jit_inline
def compute_rms_td_error(statistics: Any) -> Any:
    return (statistics.squared_error_sum / max(statistics.error_count, 1.0)) ** 0.5


@jit_inline
def copy_array(source: Array, target: Array) -> None:
    """Copy element by element. Numba's slice assignment allocates, in case the arrays overlap."""
    for i in range(len(target)):
        target[i] = source[i]


@jit_inline
def _record_td_error(
    learned: LearnedState, features: SparseFeatures, column: int, target: float
) -> tuple[float, float]:
    """Add the TD error to the statistics, and return it with the features' squared norm."""
    indices, activations, active_count = features
    squared_norm = 0.0
    for i in range(active_count):
        squared_norm += activations[i] ** 2
    td_error = target - compute_value(learned.weights, features, column)
    statistics = learned.statistics[0]
    statistics.error_count += 1
    statistics.squared_error_sum += td_error**2
    for i in range(active_count if len(learned.feature_usage) else 0):
        learned.feature_usage[indices[i]] += activations[i]
        learned.feature_squared_errors[indices[i]] += activations[i] * td_error**2
    return td_error, squared_norm


@jit_inline
def _record_visit(
    config: TDConfig, learned: LearnedState, feature: int, column: int, activation: float
) -> Any:
    """Increment the weight's visit count, and return the resulting factor on the step size."""
    if not config.visit_exponent:
        return 1.0
    learned.visit_counts[feature, column] += abs(activation)
    visit_count = max(learned.visit_counts[feature, column], 1.0)
    if config.visit_exponent == 1:
        return 1 / visit_count
    root = visit_count**0.5
    return 1 / (root * root**0.5)
