"""The interface by which `EnvBatch` adds `task.history` to a third-party environment."""

from collections.abc import Callable
from typing import Any, Protocol

from gymnasium import Space

from simyard.sims.common.arrays import Array


class History(Protocol):
    """The recent observations and actions of a batch of environments."""

    def reset_envs(self, indices: Array, observations: Any) -> None: ...

    def record_step(self, observations: Any, actions: Array) -> None: ...

    def append_history(self, observations: Any) -> Any: ...


type HistoryFactory = Callable[[int, Space[Any], Space[Any]], tuple[History, Space[Any]]]
"""Maps `num_envs` and the observation and action spaces to a history and its observation space."""
