"""The registry entry of a user's algorithm."""

from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from simyard.controllers.learning.common.algorithm import Algorithm
from simyard.controllers.learning.common.communicator import Communicator
from simyard.controllers.learning.common.learner import Learner
from simyard.controllers.learning.common.rollout_spec import ActorFactory, RolloutSpec
from simyard.controllers.learning.common.settings import AlgorithmSettings
from simyard.controllers.learning.plugins import learners
from simyard.controllers.learning.plugins.actor import CustomActor
from simyard.controllers.learning.plugins.base import (
    CustomAlgorithm,
    OffPolicyAlgorithm,
    OnPolicyAlgorithm,
)
from simyard.controllers.learning.plugins.settings import CustomSettings
from simyard.sims.common.errors import InputError


@dataclass(frozen=True, kw_only=True)
class CustomEntry(Algorithm):
    """It holds the class itself, since one from a script can be pickled but not imported."""

    algorithm_class: type[CustomAlgorithm]

    @classmethod
    def from_class(cls, algorithm_class: type[CustomAlgorithm]) -> CustomEntry:
        name = algorithm_class.__name__
        bases = OffPolicyAlgorithm, OnPolicyAlgorithm
        if not (base := next((x for x in bases if issubclass(algorithm_class, x)), None)):
            raise InputError(f"{name} must subclass OffPolicyAlgorithm or OnPolicyAlgorithm.")
        settings_class = algorithm_class.settings_class
        if base.settings_class not in getattr(settings_class, "__mro__", ()):
            raise InputError(f"{name}.settings_class must subclass {base.settings_class.__name__}.")
        for key, field in settings_class.model_fields.items():
            if field.is_required() or field.default_factory or key == "name":
                raise InputError(
                    f"{settings_class.__name__}.{key} is invalid: a setting needs a plain default, "
                    "and `name` is reserved."
                )
        return cls(
            summary=(algorithm_class.__doc__ or "").partition("\n")[0],
            settings_path=f"{settings_class.__module__}:{settings_class.__name__}",
            learner_path=f"{learners.__name__}:make_learner",
            actor_path=f"{CustomActor.__module__}:{CustomActor.__name__}",
            algorithm_class=algorithm_class,
        )

    @property
    def settings(self) -> type[AlgorithmSettings]:
        return self.algorithm_class.settings_class

    def make_actor_factory(self, settings: AlgorithmSettings) -> ActorFactory:
        return partial(CustomActor, self.algorithm_class, cast(CustomSettings, settings))

    def make_learner(
        self,
        settings: AlgorithmSettings,
        rollout_spec: RolloutSpec,
        communicator: Communicator,
        **options: Any,
    ) -> Learner[Any]:
        return learners.make_learner(self.algorithm_class, settings, rollout_spec, communicator)
