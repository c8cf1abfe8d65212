"""The behavior policies of DAgger, and of a run that imitates first. NumPy only."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from simyard.controllers.agent import SupportsOnlineLearning
from simyard.controllers.learning.common.experience import Experience
from simyard.controllers.learning.common.rollout_spec import (
    Actor,
    ActorFactory,
    RolloutSpec,
    StepOutcomes,
)
from simyard.controllers.learning.imitation.labels import check_actions, encode_actions
from simyard.controllers.learning.imitation.settings import DaggerSettings
from simyard.controllers.learning.imitation.teacher import make_teacher
from simyard.controllers.learning.rollout.policy_actor import PolicyActor
from simyard.controllers.policies.distributions import DiagonalGaussian
from simyard.controllers.policies.network import Weights
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.vector.env_batch import EnvBatch, Transition, wrap_user_errors

PROGRESS_KEY = "imitation_progress"
"""Among the weights of a learner that imitates: the fraction of its budget that it has used."""
LABEL_KEY = "label"


class DaggerActor(PolicyActor[DaggerSettings]):
    """Records the teacher's raw action as `label`, and the `mask` if the task has one."""

    def __init__(
        self,
        settings: DaggerSettings,
        rollout_spec: RolloutSpec,
        envs: EnvBatch,
        rngs: Sequence[np.random.Generator],
        *,
        teacher: Any,
    ) -> None:
        super().__init__(settings, rollout_spec, envs, rngs)
        with wrap_user_errors("while resetting the teacher"):
            self._teacher = make_teacher(teacher, self._sample_seeds(np.arange(envs.num_envs)))
        # Such a teacher would attribute the results of the policy's actions to its own.
        self._requires_control = isinstance(teacher, SupportsOnlineLearning)
        self._is_assisted = np.zeros(envs.num_envs, bool)

    @property
    def is_stateful(self) -> bool:
        return True

    def reset_envs(self, indices: Array) -> None:
        super().reset_envs(indices)
        self._is_assisted[indices] = False
        with wrap_user_errors("while resetting the teacher"):
            self._teacher.reset_envs(indices, self._sample_seeds(indices))

    def begin_rollout(self, weights: Weights, observation: Any, rollout_length: int) -> None:
        super().begin_rollout(weights, observation, rollout_length)
        uniforms = np.hstack([rng.random((rollout_length, self._shard_size)) for rng in self._rngs])
        progress = float(weights[PROGRESS_KEY])
        decay = self._settings.teacher_decay
        probability = 1 - progress / decay if progress < decay else 0
        self._uses_label = (uniforms < probability) | self._requires_control
        self._noise_std = self._settings.noise * (1 - progress)
        self._labels: list[Array] = []
        self._assisted_rows: list[Array] = []

    def select_actions(self, step_index: int) -> Array:
        super().select_actions(step_index)
        distribution = self._distribution
        raw_actions = self._raw_actions[-1]
        noise: Array | int = 0
        if isinstance(distribution, DiagonalGaussian):
            raw_actions = distribution.get_mode(self._outputs[-1], None)
            noise = self._noise_std * self._noise[step_index]
        labels = raw_actions.copy()
        if (indices := np.flatnonzero(~self._envs.resetting)).size:
            labels[indices] = self._query_teacher(indices)
        uses_label = self._uses_label[step_index]
        self._is_assisted |= uses_label
        self._assisted_rows.append(self._is_assisted.copy())
        self._labels.append(labels)
        self._raw_actions[-1] = np.where(uses_label[:, None], labels, raw_actions) + noise
        self._executed_actions = distribution.decode(self._raw_actions[-1])
        return self._executed_actions

    def observe(self, step_index: int, transition: Transition) -> None:
        super().observe(step_index, transition)
        with wrap_user_errors("in the teacher"):
            self._teacher.observe_transition(self._executed_actions, transition)

    def get_reported_ends(self, outcomes: StepOutcomes) -> Array:
        """Report no episode in which the teacher acted, since it does not measure the policy."""
        return np.asarray(super().get_reported_ends(outcomes) & ~np.array(self._assisted_rows))

    def _make_extras(self, action: Array) -> dict[str, Array]:
        extras = {"mask": np.array(self._masks)} if self._masks else {}
        return extras | {LABEL_KEY: np.array(self._labels)}

    def _query_teacher(self, indices: Array) -> Array:
        with wrap_user_errors(f"in the teacher, at step {self._envs.step_count + 1}"):
            actions = self._teacher.select_actions(self._observation, indices)
        if actions.shape != (len(indices), *self._distribution.shape):
            raise InputError(
                f"The teacher gave actions of shape {actions.shape[1:]}, where "
                f"{self._distribution.shape} is needed."
            )
        if not (is_valid := check_actions(self._distribution, actions)).all():
            raise InputError(
                f"The teacher gave the action {actions[is_valid.argmin()]}, which is not in "
                f"{self._envs.action_space}."
            )
        return encode_actions(self._distribution, actions)

    def _sample_seeds(self, indices: Array) -> list[int]:
        return [int(self._rngs[index // self._shard_size].integers(2**32)) for index in indices]


class ImitateFirstActor:
    """Acts as the imitation's actor while the weights ask for labels, and then as the other."""

    def __init__(
        self,
        imitation_factory: ActorFactory,
        reinforcement_factory: ActorFactory,
        rollout_spec: RolloutSpec,
        envs: EnvBatch,
        rngs: Sequence[np.random.Generator],
    ) -> None:
        self._imitation_actor = imitation_factory(rollout_spec, envs, rngs)
        self._reinforcement_actor = reinforcement_factory(rollout_spec, envs, rngs)
        self._actor: Actor = self._imitation_actor

    @property
    def is_stateful(self) -> bool:
        return self._actor.is_stateful

    def reset_envs(self, indices: Array) -> None:
        self._actor.reset_envs(indices)

    def get_warmup_actions(self, observation: Any) -> Array:
        return self._actor.get_warmup_actions(observation)

    def begin_rollout(self, weights: Weights, observation: Any, rollout_length: int) -> None:
        is_imitating = PROGRESS_KEY in weights
        self._actor = self._imitation_actor if is_imitating else self._reinforcement_actor
        self._actor.begin_rollout(weights, observation, rollout_length)

    def select_actions(self, step_index: int) -> Array:
        return self._actor.select_actions(step_index)

    def observe(self, step_index: int, transition: Transition) -> None:
        self._actor.observe(step_index, transition)

    def end_rollout(self, outcomes: StepOutcomes) -> Experience:
        return self._actor.end_rollout(outcomes)

    def get_reported_ends(self, outcomes: StepOutcomes) -> Array:
        return self._actor.get_reported_ends(outcomes)
