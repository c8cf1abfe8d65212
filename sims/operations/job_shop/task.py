"""The `job-shop` task. A step schedules one operation."""

from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array

from simyard.sims.common.arrays import Array, validate_discrete_actions
from simyard.sims.common.keys import ACTION_MASK_KEY
from simyard.sims.operations.job_shop.afterstates import (
    JobShopAfterstates,
    JobShopState,
    dispatch_operations,
)
from simyard.sims.operations.job_shop.instances import JobShopInstance, load_instance
from simyard.sims.operations.job_shop.settings import JobShopSettings
from simyard.sims.rendering.chart_world import ChartWorld
from simyard.sims.world import Model, Outcome

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class JobShopModel(Model[JobShopSettings]):
    gamma = 1.0
    afterstates: JobShopAfterstates

    def __init__(self, settings: JobShopSettings) -> None:
        super().__init__(settings)
        self.instance = (
            None if settings.instance.lower() == "random" else load_instance(settings.instance)
        )
        if self.instance:
            self.files["instance"] = self.instance
        shape = (
            self.instance.machines.shape if self.instance else (settings.jobs, settings.machines)
        )
        self.afterstates = JobShopAfterstates(*shape)

    def get_notes(self) -> list[str]:
        keys = ("jobs", "machines") if self.instance else ()
        return self.describe_ignored_settings(keys, "without task.instance=random")


class JobShop(ChartWorld[JobShopModel, JobShopSettings]):
    """The return is the negated mean idle time of the machines, in units of the mean duration."""

    settings_class = JobShopSettings
    model_class = JobShopModel
    metrics = ("makespan",)
    allows_zero_duration = True

    def __init__(self, num_envs: int, model: JobShopModel) -> None:
        super().__init__(num_envs, model)
        space = model.afterstates.space
        job_count = model.afterstates.jobs
        self.action_space = spaces.Discrete(job_count)
        self.observation_space = spaces.Dict(
            {**space, ACTION_MASK_KEY: spaces.MultiBinary(job_count)}
        )
        arrays: Any = create_empty_array(space, num_envs)
        self._state = JobShopState.from_observations(arrays.__getitem__)
        self.start_times = np.zeros_like(self._state.durations)
        self._idle_times, self._mean_durations = np.zeros((2, num_envs))
        self.episode_steps = self.start_times[0].size

    def reset_state(self, indices: Array) -> None:
        state = self._state
        shape = self.start_times.shape[1:]
        for array in state:
            array[indices] = 0
        if self.model.instance:
            state.machines[indices], state.durations[indices] = self.model.instance
        else:
            state.machines[indices] = self.uniform(indices, 0, 1, *shape).argsort()
            state.durations[indices] = np.floor(self.uniform(indices, 1, 100, *shape))
        self.start_times[indices] = np.nan
        self._mean_durations[indices] = state.durations[indices].mean(axis=(1, 2))

    def apply(self, actions: Array) -> None:
        jobs = validate_discrete_actions(actions, self.start_times.shape[1])
        start_times = np.empty(self.count)
        active = np.flatnonzero(~self._is_complete())
        dispatch_operations(self._state, jobs, start_times, self._idle_times)
        self.start_times[
            active, jobs[active], self._state.scheduled_counts[active, jobs[active]] - 1
        ] = start_times[active]

    def compute_outcome(self) -> Outcome:
        terminated = self._is_complete()
        makespans = self._state.machine_ready.max(axis=1)
        for env_index in np.flatnonzero(terminated).tolist():
            makespans[env_index] = self._get_instance(env_index).compute_makespan(
                self.start_times[env_index]
            )
        return Outcome(
            -self._idle_times / self._mean_durations,
            terminated,
            np.zeros_like(terminated),
            {"makespan": makespans},
        )

    def observe(self) -> Any:
        mask = (self._state.scheduled_counts < self.start_times.shape[2]).astype(np.int8)
        return self._state.to_observations() | {ACTION_MASK_KEY: mask}

    def get_snapshot(self, index: int) -> Any:
        """An episode's snapshots share one copy of its instance and of its growing schedule."""
        scheduled_counts = self._state.scheduled_counts[index].copy()
        if not scheduled_counts.any():
            return scheduled_counts, *map(
                np.copy, (*self._get_instance(index), self.start_times[index])
            )
        _, *shared = self._snapshots[index][0]
        shared[-1][...] = self.start_times[index]
        return scheduled_counts, *shared

    def plot_episode(self, figure: Figure, snapshots: list[Any], snapshot_count: int) -> None:
        from matplotlib import colormaps

        axes = figure.subplots()
        scheduled_counts, machines, durations, start_times = snapshots[snapshot_count - 1]
        jobs, operations = np.nonzero(np.arange(start_times.shape[1]) < scheduled_counts[:, None])
        end_times = np.nan_to_num(start_times + durations)
        scheduled = (jobs, operations)
        colors = colormaps["tab20"](jobs % 20)
        if len(jobs):
            axes.barh(
                machines[scheduled],
                durations[scheduled],
                left=start_times[scheduled],
                color=colors,
                edgecolor="white",
                linewidth=0.3,
            )
        title = f"A colour for each job. It ends at {end_times[scheduled].max(initial=0):g}."
        axes.set(
            xlim=(0, max(end_times.max(), 1)),
            ylim=(start_times.shape[1] - 0.4, -0.6),
            xlabel="time",
            ylabel="machine",
            title=title,
        )
        axes.locator_params("y", integer=True)

    def _is_complete(self) -> Array:
        return np.asarray(self._state.scheduled_counts.sum(axis=1) == self.episode_steps)

    def _get_instance(self, env_index: int) -> JobShopInstance:
        return JobShopInstance(self._state.machines[env_index], self._state.durations[env_index])
