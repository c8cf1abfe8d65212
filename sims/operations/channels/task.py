"""Dynamic channel allocation in a cellular network (Singh and Bertsekas 1997)."""

from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array

from simyard.sims.common.arrays import Array, validate_discrete_actions
from simyard.sims.common.keys import ACTION_MASK_KEY
from simyard.sims.jit.kernels import jit_kernel
from simyard.sims.jit.rng import sample_uniform
from simyard.sims.operations.channels.afterstates import (
    STATE_KEYS,
    ChannelAfterstates,
    is_valid_channel,
)
from simyard.sims.operations.channels.settings import ChannelSettings
from simyard.sims.operations.continuing_task import ContinuingTask
from simyard.sims.world import Model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MEAN_CALL_MINUTES = 3.0
_WARM_UP_MINUTES = 4 * MEAN_CALL_MINUTES


class ChannelModel(Model[ChannelSettings]):
    afterstates: ChannelAfterstates

    def __init__(self, settings: ChannelSettings) -> None:
        super().__init__(settings)
        self.afterstates = ChannelAfterstates(settings.side, settings.channels)
        # The discount is per minute. In heavier traffic an action's effect decays sooner. The
        # exponent is fitted to the best horizons at 150, 200 and 350 calls an hour.
        load = settings.calls / 60 * MEAN_CALL_MINUTES / (settings.channels / 7)
        self.gamma = float(np.exp(-max(load**2.5 / 0.6, 1 / MEAN_CALL_MINUTES)))


class Channels(ContinuingTask[ChannelModel, ChannelSettings]):
    """A step is the arrival or the end of a call in one cell. Each blocked call costs 1.

    On an arrival the action is a free channel, and any other action blocks the call. On an end it
    is the channel that the cell releases, whose call is reassigned to the vacated channel.
    """

    settings_class = ChannelSettings
    model_class = ChannelModel
    metrics = ("blocking",)
    allows_zero_duration = True

    def __init__(self, num_envs: int, model: ChannelModel) -> None:
        settings = model.settings
        space = model.afterstates.space
        super().__init__(
            num_envs, model, ("offered", "blocked"), _WARM_UP_MINUTES, settings.minutes
        )
        self.action_space = spaces.Discrete(settings.channels + 1)
        self.observation_space = spaces.Dict(
            {**space, ACTION_MASK_KEY: spaces.MultiBinary(settings.channels + 1)}
        )
        self._state: Any = create_empty_array(self.observation_space, num_envs)
        self._call_counts = np.zeros((num_envs, settings.side**2), np.int64)

    def reset_to_empty(self, indices: Array) -> None:
        for array in (*self._state.values(), self._call_counts):
            array[indices] = 0
        self._state["arriving"][indices] = self._state[ACTION_MASK_KEY][indices] = 1
        self._state["cell"][indices] = self.uniform(indices, 0, self._call_counts.shape[1])

    def apply(self, actions: Array) -> None:
        used, interferers, cell, arriving, masks = (
            self._state[key] for key in (*STATE_KEYS, ACTION_MASK_KEY)
        )
        neighbors = self.model.afterstates.neighbors
        arrival_rate = self.settings.calls / 60
        actions = validate_discrete_actions(actions, self.settings.channels + 1)
        _step_kernel(
            neighbors,
            arrival_rate,
            self.records,
            self._call_counts,
            used,
            interferers,
            cell,
            arriving,
            masks,
            actions,
        )

    def compute_metrics(self, elapsed_time: Array) -> dict[str, Array]:
        return {"blocking": self.records["blocked"] / np.maximum(self.records["offered"], 1)}

    def observe(self) -> Any:
        return self._state

    def get_snapshot(self, index: int) -> Any:
        record = self.records[index]
        is_full = self._state["blockers"][index].all(axis=1)
        return (
            record["clock"],
            record["blocked"] / max(record["offered"], 1),
            self._call_counts[index].astype(np.int16),
            is_full,
        )

    def plot_episode(self, figure: Figure, snapshots: list[Any], snapshot_count: int) -> None:
        from matplotlib import colormaps
        from matplotlib.patches import RegularPolygon

        map_axes, blocking_axes = figure.subplots(2, height_ratios=(5, 2))
        *_, call_counts, is_full = snapshots[snapshot_count - 1]
        centers = self.model.afterstates.coordinates @ np.array([(0.5, -(0.75**0.5)), (1, 0)])
        for center, call_count, cell_is_full in zip(
            centers.tolist(), call_counts, is_full, strict=True
        ):
            color = colormaps["Reds" if cell_is_full else "Blues"](
                0.1 + 2.5 * call_count / self.settings.channels
            )
            map_axes.add_patch(RegularPolygon(center, 6, radius=0.56, color=color))
            map_axes.text(
                *center,
                str(call_count),
                ha="center",
                va="center",
                size=63 / max(self.settings.side, 6),
            )
        map_axes.set(aspect=1, title="Calls in each cell. Red ones have no channel free.")
        map_axes.autoscale()
        map_axes.axis("off")
        blocking_history = np.array(
            [snapshot[:2] for snapshot in snapshots[: snapshot_count : len(snapshots) // 1000 + 1]]
        )
        blocking_axes.plot(*blocking_history[blocking_history[:, 0] > _WARM_UP_MINUTES].T)
        y_max = max(2 * snapshots[-1][1], 0.01)
        blocking_axes.set(
            xlim=(0, max(snapshots[-1][0], 1e-3)),
            ylim=(0, y_max),
            xlabel="minute",
            ylabel="blocked so far",
        )


@jit_kernel
def _step_kernel(
    neighbors: Array,
    arrival_rate: float,
    records: Array,
    call_counts: Array,
    used: Array,
    interferers: Array,
    cells: Array,
    arriving: Array,
    masks: Array,
    actions: Array,
) -> None:
    _, cell_count, channel_count = used.shape
    for env_index, record in enumerate(records):
        cell = cells[env_index]
        channel = actions[env_index]
        call_delta = 2 * arriving[env_index] - 1
        while call_delta < 0 and not masks[env_index, channel]:
            channel = (channel + 1) % channel_count
        record.offered += call_delta > 0
        previously_blocked = record.blocked
        if channel < channel_count and masks[env_index, channel]:
            used[env_index, cell, channel] += call_delta
            call_counts[env_index, cell] += call_delta
            for neighbor in neighbors[cell]:
                if neighbor >= 0:
                    interferers[env_index, neighbor, channel] += call_delta
        else:
            record.blocked += 1
        call_count = 0
        valid_channel_count = 0
        record.duration = 0.0
        for cell in range(cell_count):
            call_count += call_counts[env_index, cell]
        event_rate = cell_count * arrival_rate + call_count / MEAN_CALL_MINUTES
        # A call that finds no free channel is blocked without a decision, and so is not a step.
        while not valid_channel_count:
            record.duration -= np.log1p(-sample_uniform(record)) / event_rate
            sample = sample_uniform(record) * event_rate / arrival_rate
            arriving[env_index] = sample < cell_count
            cell = int(sample) if sample < cell_count else 0
            call_index = min(
                int((sample - cell_count) * arrival_rate * MEAN_CALL_MINUTES), call_count - 1
            )
            while not arriving[env_index] and call_index >= call_counts[env_index, cell]:
                call_index -= call_counts[env_index, cell]
                cell += 1
            for channel in range(channel_count):
                masks[env_index, channel] = is_valid_channel(
                    used[env_index], interferers[env_index], cell, arriving[env_index], channel
                )
                valid_channel_count += masks[env_index, channel]
            record.offered += not valid_channel_count
            record.blocked += not valid_channel_count
        cells[env_index] = cell
        masks[env_index, channel_count] = arriving[env_index]
        record.reward = previously_blocked - record.blocked
