"""Job-shop dispatching, one operation at a time, and the features of each afterstate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from simyard.sims.afterstates import Afterstates, Candidates
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached, jit_inline, jit_kernel
from simyard.sims.operations.job_shop.instances import MAX_DURATION, MAX_JOBS, MAX_MACHINES

_MAX_TIME = MAX_DURATION * MAX_JOBS * MAX_MACHINES
_WORK_INFLATION_FACTORS = 1.0, 1.25, 1.5
_FEATURE_COUNT = 44


class JobShopState(NamedTuple):
    """A batch of partial schedules. Each array has a row for each environment."""

    machines: Array
    durations: Array
    scheduled_counts: Array
    """The number of scheduled operations of each job."""
    job_ready: Array
    machine_ready: Array

    @classmethod
    def from_observations(cls, get_value: Callable[[str], Array]) -> JobShopState:
        """Build the state from a function that returns the array of an observation key."""
        return cls(
            machines=get_value("machines"),
            durations=get_value("durations"),
            scheduled_counts=get_value("done"),
            job_ready=get_value("job_ready"),
            machine_ready=get_value("machine_ready"),
        )

    def to_observations(self) -> dict[str, Array]:
        return {
            "machines": self.machines,
            "durations": self.durations,
            "done": self.scheduled_counts,
            "job_ready": self.job_ready,
            "machine_ready": self.machine_ready,
        }


@dataclass(frozen=True)
class JobShopAfterstates(Afterstates):
    """The candidates are Giffler and Thompson's conflict set, which reaches every active schedule.

    The features are in units of the mean duration, and apply to instances of any size.
    """

    jobs: int
    machines: int
    size = _FEATURE_COUNT

    @property
    def space(self) -> spaces.Dict:
        shape = self.jobs, self.machines
        return spaces.Dict(
            {
                "machines": spaces.Box(0, max(self.machines - 1, 1), shape, np.int8),
                "durations": spaces.Box(0, MAX_DURATION, shape, np.float64),
                "done": spaces.Box(0, self.machines, shape[:1], np.int64),
                "job_ready": spaces.Box(0, _MAX_TIME, shape[:1], np.float64),
                "machine_ready": spaces.Box(0, _MAX_TIME, shape[1:], np.float64),
            }
        )

    def candidates(self, observations: Any) -> Candidates:
        return Candidates(
            *_enumerate_candidates(JobShopState.from_observations(observations.__getitem__))
        )

    def following(self, observations: Any, actions: Array) -> tuple[Any, Array]:
        machines, durations, *rest = JobShopState.from_observations(observations.__getitem__)
        state = JobShopState(machines, durations, *map(np.copy, rest))
        dispatch_operations(state, actions.copy(), *np.empty((2, len(actions))))
        return state.to_observations(), np.ones(1)


@jit_kernel
def dispatch_operations(
    state: JobShopState, jobs: Array, start_times: Array, idle_time: Array
) -> None:
    """Schedule the next operation of each environment's job at its earliest start time.

    A finished job in `jobs` is replaced by the next unfinished one. `idle_time` receives the idle
    time added, averaged over machines. For the last operation it includes the trailing idle time.
    """
    _, job_count, machine_count = state.machines.shape
    for env_index, job in enumerate(jobs):
        remaining = job_count * machine_count
        for scheduled_count in state.scheduled_counts[env_index]:
            remaining -= scheduled_count
        while remaining and state.scheduled_counts[env_index, job] == machine_count:
            job = (job + 1) % job_count
        jobs[env_index] = job
        start_times[env_index] = 0
        idle_time[env_index] = 0
        if remaining:
            start_times[env_index], idle_time[env_index] = _compute_start_and_idle(
                state, env_index, job, remaining == 1
            )
            operation = state.scheduled_counts[env_index, job]
            end = start_times[env_index] + state.durations[env_index, job, operation]
            state.job_ready[env_index, job] = end
            state.machine_ready[env_index, state.machines[env_index, job, operation]] = end
            state.scheduled_counts[env_index, job] += 1


@jit_inline
def _compute_start_and_idle(
    state: JobShopState, env_index: int, job: int, is_last: bool
) -> tuple[float, float]:
    ready = state.machine_ready[env_index]
    operation = state.scheduled_counts[env_index, job]
    machine = state.machines[env_index, job, operation]
    start = max(state.job_ready[env_index, job], ready[machine])
    idle_time = start - ready[machine]
    end = start + state.durations[env_index, job, operation]
    if is_last:
        makespan = end
        total = end - ready[machine]
        for ready_time in ready:
            makespan = max(makespan, ready_time)
            total += ready_time
        idle_time += len(ready) * makespan - total
    return start, idle_time / len(ready)


@jit_inline
def _encode_bounds(
    bounds: Array, base: float, mean_duration: float, out: Array, column: int
) -> int:
    """Write the maximum bound, and the log density of bounds near it at two kernel widths.

    Return the next free column.
    """
    max_bound = -np.inf
    narrow_density = 0.0
    wide_density = 0.0
    for bound in bounds:
        max_bound = max(max_bound, bound)
    for bound in bounds:
        gap = (max_bound - bound) / mean_duration
        narrow_density += max(1 - gap, 0) ** 2
        wide_density += max(1 - gap / 4, 0) ** 2
    out[column] = (max_bound - base) / mean_duration
    out[column + 1] = np.log(narrow_density)
    out[column + 2] = np.log(wide_density)
    return column + 3


@jit_cached
def _enumerate_candidates(state: JobShopState) -> tuple[Array, Array, Array, Array, Array]:
    num_envs, job_count, machine_count = state.machines.shape
    offsets = np.zeros(num_envs + 1, np.int64)
    actions = np.zeros(num_envs * job_count + 1, np.int64)
    for env_index in range(num_envs):
        earliest_finish = np.inf
        machine = -1
        earliest_job = 0
        end = offsets[env_index]
        for job in range(job_count):
            if state.scheduled_counts[env_index, job] < machine_count:
                finish = (
                    _compute_start_and_idle(state, env_index, job, False)[0]
                    + state.durations[env_index, job, state.scheduled_counts[env_index, job]]
                )
                if finish < earliest_finish:
                    earliest_finish = finish
                    machine = state.machines[env_index, job, state.scheduled_counts[env_index, job]]
                    earliest_job = job
        for job in range(job_count):
            if (
                state.scheduled_counts[env_index, job] < machine_count
                and state.machines[env_index, job, state.scheduled_counts[env_index, job]]
                == machine
            ):
                actions[end] = job
                end += job == earliest_job or state.job_ready[env_index, job] < earliest_finish
        offsets[env_index + 1] = max(end, offsets[env_index] + 1)
    features = np.zeros((offsets[-1], _FEATURE_COUNT), np.float32)
    rewards = np.zeros(offsets[-1])
    terminal = np.ones(offsets[-1], np.bool_)
    job_scratch = np.empty((3, job_count))
    machine_scratch = np.empty((6, machine_count))
    for env_index in range(num_envs):
        mean_duration = state.durations[env_index].mean()
        remaining = job_count * machine_count - state.scheduled_counts[env_index].sum()
        for row in range(offsets[env_index], offsets[env_index + 1] if remaining else 0):
            start, idle_time = _compute_start_and_idle(
                state, env_index, actions[row], remaining == 1
            )
            rewards[row] = -idle_time / mean_duration
            terminal[row] = remaining == 1
            _encode_features(
                state,
                env_index,
                actions[row],
                start,
                mean_duration,
                job_scratch,
                machine_scratch,
                features[row],
            )
            features[row, -3] = remaining / (job_count * machine_count)
            features[row, -2] = idle_time / mean_duration
            features[row, -1] = min(offsets[env_index + 1] - offsets[env_index], 5)
    return offsets, features, rewards, terminal, actions[: offsets[-1]]


@jit_inline
def _encode_features(
    state: JobShopState,
    env_index: int,
    selected_job: int,
    start: float,
    mean_duration: float,
    job_scratch: Array,
    machine_scratch: Array,
    out: Array,
) -> None:
    """Encode makespan lower bounds from each job and machine, then the selected operation."""
    machines = state.machines[env_index]
    durations = state.durations[env_index]
    scheduled_counts = state.scheduled_counts[env_index]
    job_count, machine_count = machines.shape
    operation = scheduled_counts[selected_job]
    machine = machines[selected_job, operation]
    end = start + durations[selected_job, operation]
    finish_times = job_scratch[0]
    remaining_work = job_scratch[1]
    job_bounds = job_scratch[2]
    ready = machine_scratch[0]
    loads = machine_scratch[1]
    heads = machine_scratch[2]
    tails = machine_scratch[3]
    queues = machine_scratch[4]
    machine_bounds = machine_scratch[5]
    for m in range(machine_count):
        ready[m] = end if m == machine else state.machine_ready[env_index, m]
        loads[m] = 0
        heads[m] = np.inf
        tails[m] = np.inf
        queues[m] = 0
    weighted_wait = competing_work = competing_bound = competing_wait = 0.0
    for job in range(job_count):
        first_operation = scheduled_counts[job] + (job == selected_job)
        work = 0.0
        time = ready_time = end if job == selected_job else state.job_ready[env_index, job]
        for later_operation in range(machine_count - 1, first_operation - 1, -1):
            tails[machines[job, later_operation]] = min(tails[machines[job, later_operation]], work)
            work += durations[job, later_operation]
        for later_operation in range(first_operation, machine_count):
            m = machines[job, later_operation]
            time = max(time, ready[machines[job, later_operation]])
            heads[m] = min(heads[m], time)
            loads[m] += durations[job, later_operation]
            queues[m] += durations[job, later_operation] * max(
                1 - (time - ready[m]) / (2 * mean_duration), 0
            )
            time += durations[job, later_operation]
        finish_times[job] = time
        remaining_work[job] = work
        weighted_wait += (time - ready_time - work) * work
        if (
            first_operation < machine_count
            and machines[job, first_operation] == machine
            and ready_time < end
        ):
            competing_work = max(competing_work, work)
            competing_bound = max(competing_bound, time)
            competing_wait += (end - max(ready_time, start)) * work
    base = total_load = idle_sum = weighted_idle = starvation = 0.0
    for m in range(machine_count):
        if heads[m] == np.inf:
            heads[m] = ready[m]
            tails[m] = 0
        base += (ready[m] + loads[m]) / machine_count
        total_load = total_load + loads[m] + 1e-9 * mean_duration
        idle_sum = idle_sum + heads[m] - ready[m]
        weighted_idle = weighted_idle + (heads[m] - ready[m]) * loads[m]
        starvation += max(1 - queues[m] / (2 * mean_duration), 0) * loads[m]
    column = 0
    mean_work = total_load / job_count
    for inflation in _WORK_INFLATION_FACTORS:
        for job in range(job_count):
            job_bounds[job] = finish_times[job] + (inflation - 1) * remaining_work[job]
        for m in range(machine_count):
            machine_bounds[m] = heads[m] + inflation * loads[m] + tails[m]
        column = _encode_bounds(
            job_bounds, base + (inflation - 1) * mean_work, mean_duration, out, column
        )
        column = _encode_bounds(
            machine_bounds,
            base + (inflation - 1) * total_load / machine_count,
            mean_duration,
            out,
            column,
        )
    latest_finish = mean_finish = work_variance = mean_tail = 0.0
    for job in range(job_count):
        latest_finish = max(latest_finish, finish_times[job])
        mean_finish += finish_times[job] / job_count
        work_variance += (remaining_work[job] - mean_work) ** 2 / job_count
    for tail in tails:
        mean_tail += tail / machine_count
    next_operation = min(operation + 1, machine_count - 1)
    next_machine = machines[selected_job, next_operation]
    second_next_machine = machines[selected_job, min(operation + 2, machine_count - 1)]
    has_next = operation + 1 < machine_count
    time_features = (
        mean_finish - base,
        np.sqrt(work_variance),
        idle_sum / machine_count,
        weighted_idle / total_load,
        weighted_wait / total_load,
        mean_tail,
        mean_work,
        starvation / total_load * mean_duration,
        end - start,
        remaining_work[selected_job] - mean_work,
        finish_times[selected_job] - latest_finish,
        (machine_count - 1 - operation) / machine_count * mean_duration,
        competing_work - remaining_work[selected_job] if competing_work else 0.0,
        competing_wait / (mean_work + mean_duration),
        max(competing_bound - latest_finish, -8 * mean_duration),
        heads[machine] + loads[machine] + tails[machine] - base,
        heads[machine] - end,
        queues[machine],
        has_next * durations[selected_job, next_operation],
        has_next * (ready[next_machine] - end),
        has_next * queues[next_machine],
        has_next * (ready[next_machine] + loads[next_machine] - base),
        (operation + 2 < machine_count)
        * (ready[second_next_machine] + queues[second_next_machine] - end),
    )
    for index, value in enumerate(time_features):
        out[column + index] = value / mean_duration
