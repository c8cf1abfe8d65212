"""Binding a registry entry to what a run learns from: a teacher, demonstrations or a policy."""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from simyard.controllers.agent import Agent
from simyard.controllers.learning.common.algorithm import Algorithm
from simyard.controllers.learning.common.communicator import Communicator
from simyard.controllers.learning.common.fine_tuning_settings import FineTuningSettings
from simyard.controllers.learning.common.learner import Learner
from simyard.controllers.learning.common.rollout_spec import ActorFactory, RolloutSpec
from simyard.controllers.learning.common.settings import AlgorithmSettings
from simyard.controllers.learning.imitation.actor import DaggerActor, ImitateFirstActor
from simyard.controllers.learning.imitation.labels import Examples
from simyard.controllers.learning.imitation.settings import DaggerSettings
from simyard.controllers.policies.network import Weights

if TYPE_CHECKING:
    from simyard.controllers.learning.common.jax_learner import JaxLearner


@dataclass(frozen=True, kw_only=True)
class ImitatingAlgorithm(Algorithm):
    """An algorithm that clones, or that fine-tunes a clone."""

    dagger_settings: DaggerSettings
    """For the whole run, for its first phase, or for distilling `initial_policy`."""
    ignored_features: tuple[int, ...]
    teacher: Agent | None = None
    examples: Examples | None = field(default=None, repr=False)
    initial_state: Weights | None = field(default=None, repr=False)
    """The state of another algorithm's learner, whose policy has this run's architecture."""
    initial_policy: Agent | None = None
    """Another algorithm's policy with a different architecture."""
    distillation_steps: int = 0

    def make_actor_factory(self, settings: AlgorithmSettings) -> ActorFactory | None:
        factory = super().make_actor_factory(settings)
        if self.teacher is None or factory is None:
            return factory
        dagger_factory = partial(DaggerActor, self.dagger_settings, teacher=self.teacher)
        if isinstance(settings, FineTuningSettings):
            return partial(ImitateFirstActor, dagger_factory, factory)
        return dagger_factory

    def make_learner(
        self,
        settings: AlgorithmSettings,
        rollout_spec: RolloutSpec,
        communicator: Communicator,
        **options: Any,
    ) -> Learner[Any]:
        from simyard.controllers.learning.imitation import fine_tuning
        from simyard.controllers.learning.imitation.learner import DaggerLearner

        is_fine_tuning = isinstance(settings, FineTuningSettings)
        if not is_fine_tuning:
            options["ignored_features"] = self.ignored_features
        if self.examples:
            options["examples"] = self.examples
        learner = super().make_learner(settings, rollout_spec, communicator, **options)
        initial_state = self.initial_state
        if self.initial_policy:
            initial_state = fine_tuning.distill_policy(
                self.initial_policy,
                self.dagger_settings,
                rollout_spec,
                step_count=self.distillation_steps,
                # A trained policy may need the features that a planner's clone must not read.
                ignored_features=() if is_fine_tuning else self.ignored_features,
            )
        if initial_state:
            fine_tuning.load_actor(learner, initial_state, freeze_normalizer=is_fine_tuning)
        if not isinstance(settings, FineTuningSettings):
            return learner
        clone = None
        if self.teacher:
            clone = DaggerLearner(
                self.dagger_settings,
                rollout_spec,
                communicator,
                ignored_features=self.ignored_features,
            )
            if initial_state:
                fine_tuning.load_actor(clone, initial_state)
        return fine_tuning.FineTuningLearner(settings, cast("JaxLearner", learner), clone)
