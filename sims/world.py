"""The base classes of a task: its settings, its static model and its batched simulation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, cast

import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorEnv
from pydantic import Field

from simyard.sims.common.arrays import Array, Info
from simyard.sims.common.fields import ObservationLayout
from simyard.sims.common.file_settings import FileContent
from simyard.sims.common.settings import Settings

if TYPE_CHECKING:
    from simyard.sims.afterstates import Afterstates
    from simyard.sims.mdp.dynamics import Dynamics
    from simyard.sims.mdp.finite import FiniteModel

AnyVectorEnv = VectorEnv[Any, Any, Any]
StepResult = tuple[Any, Array, Array, Array, Info]


class TaskSettings(Settings):
    """The base class of a world's `task.*` settings. A field's docstring is its help text."""

    agent_keys: ClassVar[tuple[str, ...]] = ("controller", "history")
    """The settings that configure the agent. The rest define the task."""
    reported_keys: ClassVar[tuple[str, ...]] = ()
    """The settings that every result includes, because its metrics depend heavily on them."""

    controller: str = "direct"
    """The low-level controller: a name, module:Class, or the run of a learned one."""
    history: int = Field(0, ge=0, le=64)
    """How many earlier observations, with their commands, are added to each observation."""


class Plant(Protocol):
    """The machine that a controller drives, for a batch of environments."""

    @property
    def action_space(self) -> Space[Any]:
        """The raw action of one environment."""

    def apply(self, actions: Array, /) -> None:
        """Advance every environment by one period, under its raw action."""


class Model[SettingsT: TaskSettings = Any]:
    """The static description of a world. It is built once, and is immutable.

    Controllers and model-based agents receive the model, and never the live world.
    """

    gamma: float | None = None
    """The default `algo.gamma`, if the task defines a discount factor."""
    process: FiniteModel | Dynamics | None = None
    """The transition and reward model for solvers and planners, if there is one."""
    no_process_reason = "has none with these settings"
    """Completes the error message that is shown when `process` is None."""
    afterstates: Afterstates | None = None
    """The immediate, deterministic effect of each action, if the task can enumerate them."""

    def __init__(self, settings: SettingsT) -> None:
        self.settings = settings
        self.files: dict[str, FileContent] = {}
        """The content of each setting that names a user's file. A run stores a copy."""

    def get_notes(self) -> list[str]:
        """Return messages for the user about the choices that were made automatically."""
        return []

    def describe_ignored_settings(self, keys: Sequence[str], reason: str) -> list[str]:
        """Return a note for each setting in `keys` that differs from its default."""
        field_infos = type(self.settings).model_fields
        changed = (key for key in keys if getattr(self.settings, key) != field_infos[key].default)
        return [f"task.{key} has no effect {reason}." for key in changed]


class Outcome(NamedTuple):
    """The result of one command, with one entry per environment."""

    reward: Array
    terminated: Array
    truncated: Array
    info: Info
    """Arrays of `success`, the world's `metrics`, and `duration` if commands vary in length."""


class EpisodeReplay(Protocol):
    """A recording of a finished episode."""

    @property
    def fps(self) -> float: ...

    def frames(self) -> Iterator[Array]:
        """Yield RGB frames, evenly spaced in time."""

    def chart(self) -> Any:
        """Return a Matplotlib figure of the episode."""


class World[ModelT: Model = Any, SettingsT: TaskSettings = Any, PlantT = Any](ABC):
    """A batch of environments: a `plant` that a controller drives, and a task defined on it.

    A simple world is its own `Plant`. Each environment samples from its own entry of `generators`,
    so an episode depends only on its seed and actions. The type parameters are optional, and so
    are the protocols of `sims.capabilities`.
    """

    settings_class: ClassVar[type[TaskSettings]] = TaskSettings
    """The class of its `task.*` settings, which are available as `self.settings`."""
    model_class: ClassVar[type[Model]] = Model
    """The class of `self.model`, the static description that planners also receive."""
    metrics: tuple[str, ...] = ()
    """The info keys that are reported as episode metrics, read at the last step."""

    observation_space: Space[Any]
    """The space of one environment's observation."""
    fields: ObservationLayout | None = None
    """The named slices of a flat observation, for `Planner.read`."""
    units: ClassVar[Mapping[str, str]] = {}
    """The unit of each field or Dict observation key, which is written to exported policies."""
    privileged: tuple[str, ...] = ()
    """The keys of a Dict observation that no real sensor could measure."""
    critic_only: tuple[str, ...] = ()
    """The keys of a Dict observation that critics and teachers read, and trained policies never."""
    period: float = 0.05
    """The nominal duration of a command, in seconds."""
    allows_zero_duration = False
    """Whether long sequences of commands with zero duration are valid."""
    episode_steps = 0
    """The typical episode length, if any, which training uses to stagger the initial episodes."""

    def __init__(self, count: int, model: ModelT) -> None:
        self.count = count
        self.model = model
        self.settings: SettingsT = model.settings
        self.generators = np.random.default_rng().spawn(count)
        self.plant = cast("PlantT", self)

    @abstractmethod
    def begin(self, indices: Array) -> None:
        """Start new episodes in the environments `indices`."""

    @abstractmethod
    def conclude(self) -> Outcome:
        """Return the reward, done flags and info for the plant's motion since the last call."""

    @abstractmethod
    def observe(self) -> Any:
        """Return every environment's observation, in newly allocated arrays."""

    def upstream(self) -> list[str]:
        """Describe the processing between sensors and observation, which an export omits."""
        return []

    def draw(self, index: int, window: bool) -> Array | None:
        """Return an RGB frame of environment `index`, or None if it is shown in a `window`."""
        return None

    def enable_training_mode(self, self_play: bool) -> None:  # noqa: B027
        """Called before the first episode, if the episodes are for training."""

    def enable_rendering(self) -> None:  # noqa: B027
        """Called before the first episode, if frames will be rendered."""

    def replay(self, index: int) -> EpisodeReplay | None:
        """Return the last finished episode, if command durations vary too much to be frames."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release the simulator's resources."""

    def seconds_to_periods(self, seconds: Array) -> Array:
        """Return `seconds` in periods, rounded to remove a clock's accumulated float error."""
        return np.asarray(np.rint(seconds * (1e9 / self.period)) / 1e9)

    def uniform(self, indices: Array, low: Any, high: Any, *shape: int) -> Array:
        """Return uniform samples [len(indices), *shape], from each environment's generator."""
        unit_samples = np.array([self.generators[index].random(shape) for index in indices])
        return np.asarray(low + unit_samples.reshape(len(indices), *shape) * (high - low))

    def normal(self, indices: Array, *shape: int) -> Array:
        """Return standard normal samples [len(indices), *shape]."""
        return np.array([self.generators[index].standard_normal(shape) for index in indices])
