"""The base class of continuing tasks, which are scored over a fixed time after a warm-up."""

from abc import abstractmethod
from typing import Any

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.jit.rng import seed_streams
from simyard.sims.rendering.chart_world import ChartWorld
from simyard.sims.world import Model, Outcome, TaskSettings

_TRAINING_LENGTH_FACTOR = 20


def _make_counter_dtype(*counter_names: str) -> np.dtype[Any]:
    """Return the dtype of one environment's record.

    The step kernel sets `reward` and `duration`, and increments the counters.
    """
    names = "clock", "reward", "duration", *counter_names
    return np.dtype([("seed", np.uint64)] + [(name, float) for name in names])


class ContinuingTask[ModelT: Model, SettingsT: TaskSettings = Any](ChartWorld[ModelT, SettingsT]):
    def __init__(
        self,
        num_envs: int,
        model: Any,
        counter_names: tuple[str, ...],
        warm_up_time: float,
        scored_time: float,
    ) -> None:
        super().__init__(num_envs, model)
        self.records = np.zeros(num_envs, _make_counter_dtype(*counter_names))
        self._counter_names = list(counter_names)
        self._warm_up_time = warm_up_time
        self._end_times = np.full(num_envs, warm_up_time + scored_time, float)
        self._counter_start_times = np.zeros(num_envs)
        """The time at which each environment's counters were last reset."""

    @abstractmethod
    def reset_to_empty(self, indices: Array) -> None:
        """Reset these environments to their initial state."""

    @abstractmethod
    def compute_metrics(self, elapsed_time: Array) -> dict[str, Array]:
        """Return the `metrics`, from the counters accumulated over `elapsed_time`."""

    def enable_training_mode(self, self_play: bool) -> None:
        """Lengthen the episodes, so that few samples come from the unscored warm-up."""
        self._end_times *= _TRAINING_LENGTH_FACTOR

    def reset_state(self, indices: Array) -> None:
        self.records[indices] = 0
        self._counter_start_times[indices] = 0
        seed_streams(self.records, indices, self.generators)
        self.reset_to_empty(indices)

    def compute_outcome(self) -> Outcome:
        records = self.records
        records["clock"] += records["duration"]
        truncated = records["clock"] >= self._end_times
        info = {"duration": records["duration"]}
        if (in_warm_up := (records["clock"] <= self._warm_up_time) & ~truncated).any():
            records[self._counter_names][in_warm_up] = 0
            self._counter_start_times[in_warm_up] = records["clock"][in_warm_up]
        if truncated.any():
            info |= self.compute_metrics(
                np.maximum(records["clock"] - self._counter_start_times, 1e-9)
            )
        return Outcome(records["reward"], np.zeros_like(truncated), truncated, info)
