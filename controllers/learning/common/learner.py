"""The interface between a learning algorithm and the trainer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import numpy as np

from simyard.controllers.policies.network import Weights
from simyard.sims.common.arrays import Array


class UpdateResult(NamedTuple):
    steps: int
    episodes: int = 0
    returns: Array = np.zeros(0)
    successes: Array = np.zeros(0)
    """Like `returns`, for the latest episodes that the learner itself ran in the update."""
    metrics: Mapping[str, float] = {}
    finished: bool = False
    """Whether training is complete, regardless of the remaining budget."""


class Learner[Data](ABC):
    """It is built from its settings, the `RolloutSpec` and a `Communicator`.

    `Data` is `Experience` if the algorithm has an actor. Otherwise it is a `StepQuota`, and the
    learner steps its own environments or model.
    """

    updates_in_place: ClassVar[bool] = False
    """Whether a failed update may corrupt the state, so that the trainer must keep a copy."""

    @abstractmethod
    def update(self, data: Data, update_index: int, progress: float, /) -> UpdateResult:
        """Run one update, at the fraction `progress` of the budget.

        With several learners, `data` is this one's shard, and the new weights equal those of a
        single learner trained on all shards.
        """

    @abstractmethod
    def get_policy_weights(self) -> Weights:
        """Return the weights of a `Policy`, with any that the actor explores by."""

    @abstractmethod
    def get_state(self) -> Weights:
        """Return the arrays that are needed to resume training. No update may modify them."""

    @abstractmethod
    def restore_state(self, state: Weights, weights_only: bool) -> None:
        """Restore the result of `get_state`. `weights_only` keeps the initial optimizer state."""

    def has_replay_state(self) -> bool:
        """Return whether `get_replay_state` has any arrays, without copying them."""
        return False

    def get_replay_state(self) -> Weights:
        """Return the stored experience, which is too large to include in every checkpoint."""
        return {}

    def restore_replay_state(self, replay_state: Weights) -> None:  # noqa: B027
        """Restore the result of `get_replay_state`."""

    def close(self) -> None:  # noqa: B027
        """Close any environments that the learner owns."""
