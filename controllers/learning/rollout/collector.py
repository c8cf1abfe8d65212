"""Collecting rollouts of an actor in a batch of environments. NumPy only."""

import time
from contextlib import closing
from typing import NamedTuple

import numpy as np

from simyard.controllers.controlled_env import ControlledVectorEnv
from simyard.controllers.learning.common.experience import Experience
from simyard.controllers.learning.common.rollout_spec import RolloutSpec, StepOutcomes
from simyard.controllers.policies.network import Weights
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError, RunError
from simyard.sims.common.seeding import SeedStream, derive_generator, derive_seed
from simyard.sims.vector.env_batch import EnvBatch, EnvSource

_MIN_STAGGER_STRIDE = 10  # Steps between staggered episodes, since batched resets are cheaper


class Fragment(NamedTuple):
    """One collector's rollout with one set of weights."""

    experience: Experience
    returns: Array
    """[steps, num_envs]: an episode's return at its last step, and NaN elsewhere."""
    successes: Array
    """Laid out like `returns`, for environments that report success."""
    timings: dict[str, float]
    """Seconds, extrapolated to the full rollout length if the fragment is shorter."""


class Collector:
    """Seeds and noise depend on global environment indices, so results ignore the worker split."""

    def __init__(
        self, source: EnvSource, rollout_spec: RolloutSpec, indices: range, generation: int = 0
    ) -> None:
        """A replacement collector has a higher `generation`, and so samples new episodes."""
        self._rollout_spec = rollout_spec
        self._envs = EnvBatch(source, len(indices), indices.start)
        seed = rollout_spec.seed
        first_update = rollout_spec.first_update
        seed_keys = (first_update, generation) if generation else (first_update,)
        rngs = [
            derive_generator(seed, SeedStream.EXPLORATION, *seed_keys, index)
            for index in indices[:: rollout_spec.shard_size]
        ]
        assert rollout_spec.actor_factory
        self._actor = rollout_spec.actor_factory(rollout_spec, self._envs, rngs)
        self._observation = self._envs.reset(
            [derive_seed(seed, SeedStream.TRAINING_ENVS, *seed_keys, index) for index in indices]
        )
        self._running_return = np.zeros(len(indices))
        # Staggered episodes' returns are not reported.
        self._is_staggered = np.zeros(len(indices), bool)
        if source.shard_size is None and isinstance(
            env := self._envs.first_env, ControlledVectorEnv
        ):
            self._is_staggered = env.stagger_episodes(
                np.array(indices), max(rollout_spec.rollout_length, _MIN_STAGGER_STRIDE)
            )
            # A world compiles in its first step. Count that as startup, not as training time.
            with closing(EnvBatch(source, 1, indices.start)) as warmup_envs:
                warmup_envs.step(self._actor.get_warmup_actions(warmup_envs.reset([0])))

    def collect_fragment(self, weights: Weights, rollout_length: int | None = None) -> Fragment:
        try:
            return self._run_rollout(weights, rollout_length or self._rollout_spec.rollout_length)
        except InputError as error:
            raise RunError(
                f"At step {self._envs.step_count} of the environments: {error}"
            ) from None

    def close(self) -> None:
        self._envs.close()

    def _run_rollout(self, weights: Weights, rollout_length: int) -> Fragment:
        start_time = time.perf_counter()
        simulation_seconds = 0.0
        actor = self._actor
        shape = (rollout_length, self._envs.num_envs)
        reward, successes = np.empty((2, *shape))
        duration = np.empty(shape, np.float32)
        terminated, truncated, valid = np.empty((3, *shape), bool)
        actor.begin_rollout(weights, self._observation, rollout_length)
        is_stateful = actor.is_stateful
        for t in range(rollout_length):
            actions = actor.select_actions(t)
            step_start_time = time.perf_counter()
            transition = self._envs.step(actions)
            simulation_seconds += time.perf_counter() - step_start_time
            self._observation = transition.observation
            actor.observe(t, transition)
            if is_stateful and (indices := self._envs.find_episode_starts(transition)).size:
                actor.reset_envs(indices)
            reward[t] = transition.reward
            duration[t] = transition.duration
            valid[t] = transition.valid
            terminated[t] = transition.terminated
            truncated[t] = transition.truncated
            successes[t] = transition.episode_metrics["success"]

        with np.errstate(over="ignore"):  # The learner reports a reward that overflows.
            float32_reward = reward.astype(np.float32)
        outcomes = StepOutcomes(
            reward=float32_reward,
            duration=duration,
            terminated=terminated,
            truncated=truncated,
            valid=valid,
            discontinuity=np.zeros(shape, bool),
        )
        experience = actor.end_rollout(outcomes)
        is_reported = actor.get_reported_ends(outcomes)
        returns = self._compute_episode_returns(reward * valid, terminated | truncated)
        returns[~is_reported] = np.nan
        act_seconds = time.perf_counter() - start_time - simulation_seconds
        scale = self._rollout_spec.rollout_length / rollout_length
        timings = {
            "simulate_seconds": simulation_seconds * scale,
            "act_seconds": act_seconds * scale,
        }
        return Fragment(experience, returns, np.where(is_reported, successes, np.nan), timings)

    def _compute_episode_returns(self, reward: Array, done: Array) -> Array:
        cumulative_rewards = self._running_return + reward.cumsum(axis=0)
        returns = np.full(reward.shape, np.nan)
        completed_returns = np.zeros(reward.shape[1])
        for t in np.flatnonzero(done.any(axis=1)):
            ended = done[t]
            returns[t] = np.where(
                ended & ~self._is_staggered, cumulative_rewards[t] - completed_returns, np.nan
            )
            self._is_staggered &= ~ended
            completed_returns[ended] = cumulative_rewards[t, ended]
        self._running_return = cumulative_rewards[-1] - completed_returns
        return returns
