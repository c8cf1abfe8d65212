"""Access to a task's transition model: a finite model, continuous dynamics, or neither."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from simyard.sims.common.errors import IncompatibleTaskError
from simyard.sims.vector.env_batch import EnvSource, wrap_user_errors
from simyard.sims.world import Model

if TYPE_CHECKING:
    from simyard.sims.mdp.dynamics import Dynamics
    from simyard.sims.mdp.finite import FiniteModel


class ModelProvider:
    """Finds the transition model lazily. `method_name` names the caller in error messages."""

    def __init__(self, task_name: str, source: EnvSource, model: Model | None) -> None:
        self._task_name = task_name
        self.source = source
        self.model = model

    def get_transition_model(self, method_name: str) -> FiniteModel | Dynamics:
        if isinstance(self._model_or_reason, str):
            raise IncompatibleTaskError(
                f"{method_name} needs a model of the task, and {self._task_name} "
                f"{self._model_or_reason}. Valid choices: model-free methods, such as "
                "q-learning, sarsa, fitted-q and ppo."
            )
        return self._model_or_reason

    def get_finite_model(self, method_name: str) -> FiniteModel:
        from simyard.sims.mdp.finite import FiniteModel

        if not isinstance(model := self.get_transition_model(method_name), FiniteModel):
            raise IncompatibleTaskError(
                f"{method_name} needs a finite state space, and that of {self._task_name} is "
                "continuous. "
                "Valid choices: fuzzy-q-iteration, fitted-q, lspi, or any learner."
            )
        return model

    def get_dynamics(self, method_name: str) -> Dynamics:
        from simyard.sims.mdp.dynamics import Dynamics

        if not isinstance(model := self.get_transition_model(method_name), Dynamics):
            raise IncompatibleTaskError(
                f"{method_name} needs continuous states, and {self._task_name} is finite. "
                "Valid choices: value-iteration and the other exact methods, or optimistic."
            )
        return model

    def get_or_none(self, getter: Callable[[str], Any]) -> Any:
        """Return the result of `get_finite_model` or `get_dynamics`, or None if unavailable."""
        with suppress(IncompatibleTaskError):
            return getter("")
        return None

    def get_equivalent_finite_model(self) -> FiniteModel | None:
        """Return a finite model that is known to behave like the environment, if there is one."""
        from simyard.sims.mdp.gymnasium_models import is_toy_text

        trusted = self.model or self._inspect_env(is_toy_text)
        return self.get_or_none(self.get_finite_model) if trusted else None

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_model_or_reason"}

    @cached_property
    def _model_or_reason(self) -> FiniteModel | Dynamics | str:
        if self.source.make_history:
            return "has none under task.history"
        if not self.model:
            from simyard.sims.mdp.gymnasium_models import extract_model

            model: FiniteModel | Dynamics | str = self._inspect_env(
                lambda env: extract_model(env, self.source)
            )
            return model
        settings = self.model.settings
        if self.model.process is None:
            return self.model.no_process_reason
        if settings.history or settings.controller.lower() != type(settings)().controller:
            return "has none under task.history or a controller"
        return self.model.process

    def _inspect_env(self, inspect: Callable[[Any], Any]) -> Any:
        """Call `inspect` on one environment, or on None if the source is natively vectorized."""
        with (
            wrap_user_errors(f"while reading the model of {self._task_name}"),
            closing(self.source.make_envs(self.source.shard_size or 1)) as batch,
        ):
            return inspect(getattr(batch, "envs", [None])[0])
