"""Non-delay dispatching rules for the job shop. Ties go to the lowest job index."""

from abc import abstractmethod
from typing import Any

import numpy as np

from simyard.controllers.agent import Planner
from simyard.sims.common.arrays import Array
from simyard.sims.operations.job_shop.afterstates import JobShopState


class _NonDelayRule(Planner):
    """Chooses among the operations with the earliest possible start time."""

    @abstractmethod
    def compute_costs(self, state: JobShopState, next_operations: Array) -> Array:
        """Return each job's cost, [n, jobs], given its next operation's index. The lowest wins."""

    def act(self, observations: Any) -> Array:
        state = JobShopState.from_observations(lambda key: self.read(observations, key))
        machine_count = state.machines.shape[2]
        next_operations = np.minimum(state.scheduled_counts, machine_count - 1)[..., None]
        machines = np.take_along_axis(state.machines, next_operations, 2)[..., 0]
        start_times = np.maximum(
            state.job_ready, np.take_along_axis(state.machine_ready, machines, 1)
        )
        start_times[state.scheduled_counts == machine_count] = np.inf
        is_earliest = start_times == start_times.min(axis=1, keepdims=True)
        return np.asarray(
            np.where(is_earliest, self.compute_costs(state, next_operations), np.inf).argmin(axis=1)
        )


class SPT(_NonDelayRule):
    """Shortest processing time: the job whose next operation is shortest."""

    def compute_costs(self, state: JobShopState, next_operations: Array) -> Array:
        return np.take_along_axis(state.durations, next_operations, 2)[..., 0]


class MWKR(_NonDelayRule):
    """Most work remaining: the job with the largest remaining processing time."""

    def compute_costs(self, state: JobShopState, next_operations: Array) -> Array:
        return -np.sum(
            state.durations, axis=2, where=np.arange(state.durations.shape[2]) >= next_operations
        )


class FIFO(_NonDelayRule):
    """First in, first out: the job that has waited longest."""

    def compute_costs(self, state: JobShopState, next_operations: Array) -> Array:
        return state.job_ready
