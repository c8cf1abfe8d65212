"""The compiled loop that trains a TD or Monte Carlo method in a finite model."""

from typing import Any, NamedTuple

import numpy as np

from simyard.controllers.learning.common.observation_batch import ObservationBatch
from simyard.controllers.learning.td.kernel import learn_and_act
from simyard.controllers.learning.td.state import (
    ScheduleValues,
    StepType,
    TDConfig,
    TDMethod,
    TDState,
)
from simyard.controllers.linear.encoder import FeatureEncoder
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_inline, jit_kernel
from simyard.sims.jit.rng import sample_uniform
from simyard.sims.mdp.finite import Termination, TransitionTable, sample_transition

EPISODE_DTYPE = np.dtype(
    [("state_index", np.int64), ("step_count", np.int64), ("total_reward", np.float64)]
)


class ModelSimulation(NamedTuple):
    """A finite model and the state of the episodes that are simulated in it."""

    table: TransitionTable
    observations: ObservationBatch
    initial_state_cdf: Array
    """[states]: the cumulative distribution of the initial state."""
    max_episode_steps: int
    reward_noise_std: float
    behavior_cdf: Array
    """[states, actions]: the behavior policy's cumulative probabilities, for prediction."""
    episodes: Array
    """[num_envs] of `EPISODE_DTYPE`. A `state_index` of -1 requests a reset."""
    returns: Array
    successes: Array
    """Like `returns`, a ring buffer over the most recently finished episodes."""


@jit_kernel
def train_on_model(
    config: TDConfig,
    encoder: FeatureEncoder,
    td_state: TDState,
    simulation: ModelSimulation,
    steps: int,
    start_schedule: ScheduleValues,
    end_schedule: ScheduleValues,
    has_extensions: bool | None,
) -> int:
    """Train for `steps` steps in a finite model, and return the number of finished episodes."""
    # A literal 0 would make Numba compile a second specialization of `learn_and_act`.
    steps_taken = episode_count = env_index = 0 * steps
    statistics = td_state.learned.statistics[0]
    while steps_taken < steps:
        episode = simulation.episodes[env_index]
        reward = 0.0
        step_type = StepType.FIRST.value
        if episode.state_index < 0:
            state = _sample_from_cdf(simulation.initial_state_cdf, sample_uniform(statistics))
            episode.step_count = 0
            episode.total_reward = 0.0
        else:
            action = td_state.per_env.records[env_index].action
            if config.method == TDMethod.PREDICTION:
                action = _sample_from_cdf(
                    simulation.behavior_cdf[episode.state_index], sample_uniform(statistics)
                )
            state, reward, ending = sample_transition(
                simulation.table, episode.state_index, action, sample_uniform(statistics)
            )
            if simulation.reward_noise_std:
                reward += simulation.reward_noise_std * _sample_normal(statistics)
            episode.step_count += 1
            episode.total_reward += reward
            steps_taken += 1
            step_type = (
                StepType.TRUNCATED.value
                if episode.step_count >= simulation.max_episode_steps
                else StepType.MID.value
            )
            step_type = StepType.TERMINATED.value if ending else step_type
            if step_type != StepType.MID:
                index = episode_count & (len(simulation.returns) - 1)
                episode_count += 1
                simulation.returns[index] = episode.total_reward
                simulation.successes[index] = ending == Termination.SUCCESS
        progress = steps_taken * (1 / steps)
        schedule = ScheduleValues(
            start_schedule.learning_rate
            + progress * (end_schedule.learning_rate - start_schedule.learning_rate),
            start_schedule.exploration
            + progress * (end_schedule.exploration - start_schedule.exploration),
        )
        observation = (
            simulation.observations.points[state],
            simulation.observations.action_masks[state],
        )
        learn_and_act(
            config,
            encoder,
            td_state,
            schedule,
            env_index,
            step_type,
            observation,
            reward,
            config.gamma,
            has_extensions,
        )
        episode.state_index = state if step_type < StepType.TRUNCATED else -1
        env_index = env_index + 1 if env_index + 1 < len(simulation.episodes) else 0
    return episode_count


@jit_inline
def _sample_from_cdf(cdf: Array, uniform_sample: float) -> int:
    """Invert `cdf` by branchless binary search, since random input defeats branch prediction."""
    index = 0
    length = len(cdf)
    uniform_sample = uniform_sample * cdf[-1]
    while length > 1:
        half = length // 2
        index = index + half * (cdf[index + half - 1] <= uniform_sample)
        length -= half
    return index


@jit_inline
def _sample_normal(statistics: Any) -> Any:
    """Return a standard normal sample by Marsaglia's polar method, which generates pairs."""
    sample = statistics.cached_normal
    statistics.cached_normal = 0.0
    while not sample:
        x = 2 * sample_uniform(statistics) - 1
        y = 2 * sample_uniform(statistics) - 1
        if 0 < x * x + y * y < 1:
            scale = np.sqrt(-2 * np.log(x * x + y * y) / (x * x + y * y))
            sample = x * scale
            statistics.cached_normal = y * scale
    return sample
