"""An algorithm's registry entry: the settings, learner and actor that its directory supplies."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from simyard.controllers.learning.common.communicator import Communicator
    from simyard.controllers.learning.common.learner import Learner
    from simyard.controllers.learning.common.rollout_spec import ActorFactory, RolloutSpec
    from simyard.controllers.learning.common.settings import AlgorithmSettings


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """It holds import paths, so that only the learner's process imports JAX."""

    summary: str
    settings_path: str
    learner_path: str
    actor_path: str | None = None
    """None if the learner steps its own environments or model, in the driver's process."""

    @property
    def settings(self) -> type[AlgorithmSettings]:
        settings_class: type[AlgorithmSettings] = resolve_name(self.settings_path)
        return settings_class

    @property
    def is_in_process(self) -> bool:
        return self.actor_path is None

    def make_actor_factory(self, settings: AlgorithmSettings) -> ActorFactory | None:
        return partial(resolve_name(self.actor_path), settings) if self.actor_path else None

    def make_learner(
        self,
        settings: AlgorithmSettings,
        rollout_spec: RolloutSpec,
        communicator: Communicator,
        **options: Any,
    ) -> Learner[Any]:
        factory: Callable[..., Learner[Any]] = resolve_name(self.learner_path)
        return factory(settings, rollout_spec, communicator, **options)
