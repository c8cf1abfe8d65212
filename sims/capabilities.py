"""Optional protocols: the hooks that only some worlds, models and environments implement."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from simyard.sims.common.arrays import Array


@runtime_checkable
class SupportsSymmetries(Protocol):
    """A model whose positions have equivalent forms."""

    def get_symmetries(self) -> list[tuple[Array, Array]]:
        """Return an (observation permutation, action mapping) pair for each symmetry."""


@runtime_checkable
class SupportsTrainedModelCheck(Protocol):
    """A model with held-out data, which must not overlap the data that a run was trained on."""

    def check_trained_model(self, build_trained_model: Callable[[], Any], /) -> None:
        """Raise InputError if a run trained on that model cannot be evaluated fairly on this."""


@runtime_checkable
class SupportsPlantIdentity(Protocol):
    """A model whose settings select the plant, so that a learned controller may not fit it."""

    def get_plant_identity(self) -> tuple[str, str]:
        """Return the plant's name, and a digest that a learned controller must match."""

    def matches_plant(self, digest: str) -> bool:
        """Return whether a controller trained on the plant with `digest` may drive this one."""


@runtime_checkable
class SupportsCalibration(Protocol):
    """An abstract model whose settings can be measured in the physics simulation."""

    def compute_calibration_samples(
        self, episodes: Sequence[Mapping[str, Array]]
    ) -> dict[str, Array]:
        """Return samples of each setting, from the trajectories of `episodes`."""


@runtime_checkable
class SupportsResetOptions(Protocol):
    """A world whose episodes `reset(options=...)` can specify."""

    def begin_with_options(self, indices: Array, options: dict[str, Any]) -> None:
        """Start new episodes as `begin` does. Raise InputError for an invalid option."""


@runtime_checkable
class SupportsPlanOverlay(Protocol):
    """A world whose renderer can show a planner's plan."""

    def set_plan_overlay(self, index: int, plan: Any) -> None:
        """Set the plan behind the last command in environment `index`."""


@runtime_checkable
class SupportsBatchedFinalObservation(Protocol):
    """A same-step autoreset environment that can skip building `info["final_obs"]` row by row."""

    def disable_final_obs_info(self) -> None:
        """Stop filling `info["final_obs"]`, because the caller uses `get_final_observation`."""

    def get_final_observation(self) -> Any:
        """After a step that ended an episode, return the batch's observation before autoreset."""
