"""The compiled step shared by all TD and Monte Carlo methods, and its loop over a batch."""

from simyard.controllers.learning.common.observation_batch import ObservationBatch
from simyard.controllers.learning.td.action_selection import compute_value, select_action
from simyard.controllers.learning.td.state import (
    ScheduleValues,
    StepType,
    TDConfig,
    TDMethod,
    TDState,
    TraceType,
)
from simyard.controllers.learning.td.updates import (
    apply_n_step_updates,
    apply_td_update,
    apply_trace_update,
    compute_rms_td_error,
    copy_array,
    get_value_column,
)
from simyard.controllers.linear.encoder import FeatureEncoder, encode_point
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_inline, jit_internal, jit_kernel
from simyard.sims.jit.rng import sample_uniform


@jit_inline
def learn_and_act(
    config: TDConfig,
    encoder: FeatureEncoder,
    td_state: TDState,
    schedule: ScheduleValues,
    env_index: int,
    step_type: int,
    observation: tuple[Array, Array],
    reward: float,
    discount: float,
    has_extensions: bool | None,
) -> int:
    """Learn from the result of an environment's last action, and return its next action.

    `has_extensions` is None without traces, n-step returns and replay, so that Numba prunes those
    branches at compile time.
    """
    point, action_mask = observation
    learned, per_env, _, scratch = td_state
    env_record = per_env.records[env_index]
    is_off_policy = config.method == TDMethod.Q_LEARNING
    active_count = (
        0
        if step_type == StepType.TERMINATED
        else encode_point(encoder, point, scratch.indices, scratch.activations)
    )
    action = 0
    max_value = 0.0
    next_features = (scratch.indices, scratch.activations, active_count)
    if active_count and config.method != TDMethod.PREDICTION:
        action, max_value = select_action(
            config, learned, scratch, next_features, action_mask, schedule.exploration
        )
    action_value = compute_value(learned.weights, next_features, get_value_column(config, action))
    bootstrap_value = max_value if is_off_policy else action_value
    # Watkins's Q(lambda): rewards after an exploratory action do not evaluate the greedy policy.
    cuts_trace = step_type != StepType.MID or (is_off_policy and action_value < max_value)

    if step_type == StepType.FIRST:
        env_record.pending_count = 0
    else:
        statistics = td_state.learned.statistics[0]
        statistics.max_abs_reward = max(statistics.max_abs_reward, abs(reward))
        statistics.termination_count += step_type == StepType.TERMINATED
        reward = reward * config.reward_scale
        discount = discount * (step_type != StepType.TERMINATED)
        if has_extensions is not None:
            transition = reward, discount, bootstrap_value, cuts_trace
            _apply_multistep_and_replay(
                config, encoder, td_state, schedule, env_index, observation, transition
            )
        if config.n_step == 1 and not per_env.traces.shape[1]:
            features = (
                per_env.indices[env_index],
                per_env.activations[env_index],
                env_record.active_count,
            )
            column = get_value_column(config, env_record.action)
            apply_td_update(
                config,
                learned,
                schedule.learning_rate,
                features,
                column,
                reward + discount * bootstrap_value,
            )
            # Q-learning acts on the updated values, which matters if the state has not changed.
            if (
                is_off_policy
                and step_type == StepType.MID
                and next_features[0][0] == features[0][0]
            ):
                action = select_action(
                    config, learned, scratch, next_features, action_mask, schedule.exploration
                )[0]

    env_record.action = action
    env_record.active_count = active_count
    copy_array(scratch.indices, per_env.indices[env_index, :active_count])
    copy_array(scratch.activations, per_env.activations[env_index, :active_count])
    if has_extensions is not None:
        copy_array(point, per_env.points[env_index])
        env_record.trace_count = 0 if cuts_trace else env_record.trace_count
        env_record.centered_preference = 0.0
        if config.trace_type == TraceType.DUTCH:  # Excludes the updates of other environments.
            env_record.value_correction = (
                compute_value(learned.weights, next_features, get_value_column(config, action))
                - action_value
            )
        for candidate in range(per_env.log_prob_gradients.shape[1]):
            per_env.log_prob_gradients[env_index, candidate] = (
                candidate == action
            ) - scratch.scores[candidate]
            env_record.centered_preference += per_env.log_prob_gradients[
                env_index, candidate
            ] * compute_value(learned.weights, next_features, candidate)
    return action


@jit_inline
def _apply_multistep_and_replay(
    config: TDConfig,
    encoder: FeatureEncoder,
    td_state: TDState,
    schedule: ScheduleValues,
    env_index: int,
    observation: tuple[Array, Array],
    transition: tuple[float, float, float, bool],
) -> None:
    reward, discount, bootstrap_value, cuts_trace = transition
    per_env = td_state.per_env
    env_record = per_env.records[env_index]
    if per_env.traces.shape[1]:
        # The centered preference has mean 0 under the policy, so subtracting it gives the actor
        # the entropy gradient without biasing the critic.
        entropy_penalty = (
            env_record.centered_preference
            * schedule.exploration
            * compute_rms_td_error(td_state.learned.statistics[0])
        )
        apply_trace_update(
            config,
            td_state,
            schedule.learning_rate,
            env_index,
            reward - entropy_penalty + discount * bootstrap_value,
            discount,
        )
    elif config.n_step != 1:
        _store_step(
            per_env.pending_steps[env_index],
            env_record.pending_count,
            env_record.action,
            reward,
            discount,
        )
        copy_array(
            per_env.points[env_index], per_env.pending_points[env_index, env_record.pending_count]
        )
        env_record.pending_count += 1
        if cuts_trace or env_record.pending_count == per_env.pending_steps.shape[1]:
            ready_count = env_record.pending_count if cuts_trace or not config.n_step else 1
            apply_n_step_updates(
                config,
                encoder,
                td_state,
                schedule.learning_rate,
                env_index,
                ready_count,
                bootstrap_value,
            )
    if config.replays_per_step:
        _replay_transitions(
            config, encoder, td_state, schedule, env_index, observation, reward, discount
        )


@jit_kernel
def learn_and_act_batch(
    config: TDConfig,
    encoder: FeatureEncoder,
    td_state: TDState,
    schedule: ScheduleValues,
    step_types: Array,
    next_observations: ObservationBatch,
    observations: ObservationBatch,
    rewards: Array,
    durations: Array,
    actions: Array,
    has_extensions: bool | None,
) -> None:
    """Learn from one step of a batch of environments, and write the next actions to `actions`.

    `next_observations` are from before any reset. Where an episode has ended, `observations` holds
    the first observation of the next one.
    """
    for env_index in range(len(step_types)):
        discount = (
            config.gamma if durations[env_index] == 1 else config.gamma ** durations[env_index]
        )
        for is_reset in range(1 if step_types[env_index] < StepType.TRUNCATED else 2):
            step_type, batch = (
                (StepType.FIRST.value, observations)
                if is_reset
                else (step_types[env_index], next_observations)
            )
            observation = batch.points[env_index], batch.action_masks[env_index]
            actions[env_index] = learn_and_act(
                config,
                encoder,
                td_state,
                schedule,
                env_index,
                step_type,
                observation,
                rewards[env_index],
                discount,
                has_extensions,
            )


@jit_internal
def _replay_transitions(
    config: TDConfig,
    encoder: FeatureEncoder,
    td_state: TDState,
    schedule: ScheduleValues,
    env_index: int,
    observation: tuple[Array, Array],
    reward: float,
    discount: float,
) -> None:
    """Store this transition and replay random stored ones. SARSA resamples the next action."""
    replay_buffer = td_state.replay_buffer
    statistics = td_state.learned.statistics[0]
    indices = td_state.scratch.past_indices
    activations = td_state.scratch.past_activations
    index = statistics.replay_insert_count % len(replay_buffer.steps)
    _store_step(
        replay_buffer.steps, index, td_state.per_env.records[env_index].action, reward, discount
    )
    copy_array(td_state.per_env.points[env_index], replay_buffer.points[index])
    copy_array(observation[0], replay_buffer.next_points[index])
    copy_array(observation[1], replay_buffer.next_action_masks[index])
    statistics.replay_insert_count += 1
    for _ in range(config.replays_per_step):
        index = int(
            sample_uniform(statistics)
            * min(statistics.replay_insert_count, len(replay_buffer.steps))
        )
        stored_step = replay_buffer.steps[index]
        action_mask = replay_buffer.next_action_masks[index]
        bootstrap_value = 0.0
        if stored_step.discount:
            next_features = (
                indices,
                activations,
                encode_point(encoder, replay_buffer.next_points[index], indices, activations),
            )
            action, bootstrap_value = select_action(
                config,
                td_state.learned,
                td_state.scratch,
                next_features,
                action_mask,
                schedule.exploration,
            )
            if config.method == TDMethod.SARSA:
                bootstrap_value = compute_value(td_state.learned.weights, next_features, action)
        features = (
            indices,
            activations,
            encode_point(encoder, replay_buffer.points[index], indices, activations),
        )
        apply_td_update(
            config,
            td_state.learned,
            schedule.learning_rate,
            features,
            stored_step.action,
            stored_step.reward + stored_step.discount * bootstrap_value,
        )


@jit_inline
def _store_step(steps: Array, index: int, action: int, reward: float, discount: float) -> None:
    steps[index].action = action
    steps[index].reward = reward
    steps[index].discount = discount
