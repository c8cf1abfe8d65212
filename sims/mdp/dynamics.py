"""A deterministic continuous-state model that can be stepped from any state."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from simyard.sims.common.arrays import Array


class Dynamics(ABC):
    """A model whose state is the environment's observation, and which takes its actions."""

    low: Array
    high: Array
    """Bounds of the state space, which may be infinite."""
    state_labels: Sequence[str] = ()
    """Name and unit of each state dimension."""
    default_cores: Sequence[Sequence[float]] = ()
    """Cores of a suitable fuzzy partition along each dimension, if one is known."""
    reward_range: tuple[float, float] | None = None
    differentiable = False
    """Whether `step` accepts `xp=jax.numpy`."""

    @abstractmethod
    def step(self, states: Any, actions: Any, xp: Any = np) -> tuple[Any, Any, Any]:
        """Return the next states, rewards and termination flags of a batch."""
