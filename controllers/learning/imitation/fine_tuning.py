"""Reinforcement learning that starts from a clone, or from a policy of another algorithm."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from simyard.controllers.agent import Agent
from simyard.controllers.learning.common.communicator import Communicator
from simyard.controllers.learning.common.experience import Experience
from simyard.controllers.learning.common.fine_tuning_settings import FineTuningSettings
from simyard.controllers.learning.common.jax_learner import JaxLearner
from simyard.controllers.learning.common.learner import Learner, UpdateResult
from simyard.controllers.learning.common.rollout_spec import RolloutSpec
from simyard.controllers.learning.imitation.actor import (
    LABEL_KEY,
    PROGRESS_KEY,
    DaggerActor,
)
from simyard.controllers.learning.imitation.learner import DaggerLearner
from simyard.controllers.learning.imitation.settings import DaggerSettings
from simyard.controllers.learning.rollout.collector import Collector
from simyard.controllers.policies.network import Weights
from simyard.sims.common.errors import InputError

_NORMALIZER_KEYS = ("samples", "mean", "variance", "is_float64")
_FROZEN_SAMPLE_COUNT = 1e15  # So that no rollout moves the normalizer under the policy
_MAX_IMITATION_FRACTION = 0.5
_MAX_WARMUP_FRACTION = 0.25
_CLONE_PREFIX = "clone."
# Each counter's checkpoint key
_IMITATION_PROGRESS = "fine_tuning.imitation_progress"
_START_PROGRESS = "fine_tuning.start_progress"
_WARMUP_PROGRESS = "fine_tuning.warmup_progress"


class FineTuningLearner(Learner[Experience]):
    """Trains `clone` on labeled rollouts, then the critic of `learner`, and then all of `learner`.

    `learner` always holds the current policy. Without a `clone`, it starts with the warm-up.
    """

    def __init__(
        self, settings: FineTuningSettings, learner: JaxLearner, clone: DaggerLearner | None
    ) -> None:
        self._settings = settings
        self._learner = learner
        self._clone = clone
        self._counters = {
            _IMITATION_PROGRESS: 0.0 if clone else 1.0,
            _START_PROGRESS: 0.0,
            _WARMUP_PROGRESS: 0.0,
        }

    def update(self, experience: Experience, update_index: int, progress: float) -> UpdateResult:
        # Labeled rollouts that were in flight still arrive after the imitation's budget is used.
        if LABEL_KEY in experience.extras:
            return self._imitate(experience, update_index, progress)
        return self._reinforce(experience, update_index, progress)

    def get_policy_weights(self) -> Weights:
        weights = self._learner.get_policy_weights()
        if clone := self._get_active_clone():
            weights[PROGRESS_KEY] = clone.get_policy_weights()[PROGRESS_KEY]
        return weights

    def get_state(self) -> Weights:
        counters = {key: np.array(value) for key, value in self._counters.items()}
        clone_state = self._clone.get_state() if self._clone else {}
        return self._learner.get_state() | counters | _add_prefix(clone_state)

    def restore_state(self, state: Weights, weights_only: bool) -> None:
        self._learner.restore_state(state, weights_only)
        if weights_only:
            if self._clone:
                load_actor(self._clone, state)
            return
        if not self._counters.keys() <= state.keys():
            raise InputError("The checkpoint is not of a fine-tuning run, as its settings are.")
        self._counters = {key: float(state[key]) for key in self._counters}
        if self._clone:
            self._clone.restore_state(_remove_prefix(state), weights_only)

    def has_replay_state(self) -> bool:
        return (self._get_active_clone() or self._learner).has_replay_state()

    def get_replay_state(self) -> Weights:
        clone = self._get_active_clone()
        return _add_prefix(clone.get_replay_state()) if clone else self._learner.get_replay_state()

    def restore_replay_state(self, replay_state: Weights) -> None:
        # The dataset's file outlives the imitation, unless a replay buffer replaces it.
        dataset = _remove_prefix(replay_state)
        if clone := self._get_active_clone():
            clone.restore_replay_state(dataset)
        elif not dataset:
            self._learner.restore_replay_state(replay_state)

    def _get_active_clone(self) -> DaggerLearner | None:
        return self._clone if self._counters[_IMITATION_PROGRESS] < 1 else None

    def _imitate(self, experience: Experience, update_index: int, progress: float) -> UpdateResult:
        assert self._clone
        assert self._settings.imitation_steps
        step_count = update_index * self._learner.batch_size
        imitation_progress = min(
            max(
                self._counters[_IMITATION_PROGRESS],
                step_count / self._settings.imitation_steps,
                progress / _MAX_IMITATION_FRACTION,
            ),
            1,
        )
        result = self._clone.update(experience, update_index, imitation_progress)
        load_actor(self._learner, self._clone.get_state(), freeze_normalizer=True)
        self._counters |= {_IMITATION_PROGRESS: imitation_progress, _START_PROGRESS: progress}
        return result

    def _reinforce(
        self, experience: Experience, update_index: int, progress: float
    ) -> UpdateResult:
        settings = self._settings
        # A raised budget lowers `progress`.
        start_progress = min(self._counters[_START_PROGRESS], progress)
        warmup_progress = max(
            self._counters[_WARMUP_PROGRESS] if settings.critic_warmup else 1,
            (progress - start_progress) / _MAX_WARMUP_FRACTION,
        )
        self._learner.actor_rate = (settings.actor_rate or 1) if warmup_progress >= 1 else 0
        result = self._learner.update(
            experience, update_index, (progress - start_progress) / (1 - start_progress or 1)
        )
        warmup_progress += self._learner.batch_size / (settings.critic_warmup or 1)
        self._counters |= {
            _START_PROGRESS: start_progress,
            _WARMUP_PROGRESS: min(warmup_progress, 1),
        }
        return result


def load_actor(learner: Learner[Any], state: Weights, freeze_normalizer: bool = False) -> None:
    """Replace the policy's network and normalizer in `learner` by those of another's `state`."""
    arrays = {key: state[key] for key in get_actor_keys(state)}
    if freeze_normalizer:
        arrays["samples"] = np.array(_FROZEN_SAMPLE_COUNT)
    learner.restore_state(learner.get_state() | arrays, weights_only=True)


def get_actor_keys(state: Weights) -> list[str]:
    return [key for key in state if key.startswith("actor.actor/") or key in _NORMALIZER_KEYS]


def distill_policy(
    policy: Agent,
    settings: DaggerSettings,
    rollout_spec: RolloutSpec,
    *,
    step_count: int,
    ignored_features: Sequence[int],
) -> Weights:
    """Return the state of a clone of `policy` with the architecture of `rollout_spec`."""
    rollout_spec = replace(
        rollout_spec,
        rollout_length=settings.horizon,
        actor_factory=partial(DaggerActor, settings, teacher=policy),
    )
    learner = DaggerLearner(
        settings, rollout_spec, Communicator(), ignored_features=ignored_features
    )
    update_count = -(-step_count // learner.batch_size)
    source = rollout_spec.model_provider.source
    rollout_spec = replace(rollout_spec, shard_size=source.shard_size or 1)
    with closing(Collector(source, rollout_spec, range(rollout_spec.num_envs))) as collector:
        for update_index in range(update_count):
            experience = collector.collect_fragment(learner.get_policy_weights()).experience
            learner.update(experience, update_index, update_index / update_count)
    return learner.get_state()


def _add_prefix(arrays: Weights) -> Weights:
    return {_CLONE_PREFIX + key: array for key, array in arrays.items()}


def _remove_prefix(arrays: Weights) -> Weights:
    """Return the clone's arrays."""
    return {
        key.removeprefix(_CLONE_PREFIX): array
        for key, array in arrays.items()
        if key.startswith(_CLONE_PREFIX)
    }
