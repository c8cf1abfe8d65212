"""The base class of learners that step their own environments or model."""

from collections.abc import Callable
from typing import NamedTuple

from simyard.controllers.learning.common.learner import Learner
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import RunError

_DIVERGENCE_FACTOR = 1000
_UNDISCOUNTED_HORIZON = 10_000


class StepQuota(NamedTuple):
    """The part of the budget that one update may use."""

    steps: int
    end_progress: float
    """The fraction of the budget that is used at the end of the update."""


class InProcessLearner(Learner[StepQuota]):
    updates_in_place = True
    max_update_steps: int
    """The maximum number of steps in one update."""
    max_timed_update_steps = 2**62
    """A further limit on the steps in one update, if the budget is given only in seconds."""
    min_update_count = 100
    """The minimum number of updates into which a step budget is divided."""
    iteration_callback: Callable[[], None] | None = None
    """Called after each iteration within an update."""

    def compute_values(self, points: Array, action_masks: Array | None) -> Array:
        """Return the estimated value of each state. Solvers do not implement this."""
        raise NotImplementedError


def check_values_bounded(
    values: Array, max_abs_reward: float, gamma: float, initial_value: float = 0
) -> None:
    """Raise `RunError` if `values` far exceed the true bound, `max_abs_reward` / (1 - gamma)."""
    limit = _DIVERGENCE_FACTOR * max(
        max_abs_reward / (1 - gamma or 1 / _UNDISCOUNTED_HORIZON), abs(initial_value)
    )
    if not (max_abs_value := max(values.max(), -values.min())) <= limit:
        raise RunError(
            f"The values diverged: one reached {max_abs_value:.3g}, although no reward exceeded "
            f"{max_abs_reward:.3g}. Lower algo.learning_rate or algo.gamma, learn on-policy "
            "(sarsa), or use an averaging approximator (table, aggregation)."
        )


def check_episodes_terminate(gamma: float, any_terminated: bool) -> None:
    """At the end of training, raise `RunError` if `gamma` is 1 and no episode terminated."""
    if gamma == 1 and not any_terminated:
        raise RunError(
            "No episode ended except by its time limit, so with gamma 1 the values diverge. "
            "Set algo.gamma below 1, or raise --steps."
        )
