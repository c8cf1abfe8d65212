"""Afterstates of channel allocation: each channel that a cell could assign or release."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from simyard.sims.afterstates import Afterstates, Candidates
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached, jit_inline

REUSE_DISTANCE = 3
STATE_KEYS = "used", "blockers", "cell", "arriving"
_CELL_CLASS_COUNT = 3
_MAX_FREE_BIN = 10
_INTERFERER_BINS = 4
_FREE_OFFSET = 0
_INTERFERER_OFFSET = _CELL_CLASS_COUNT * (_MAX_FREE_BIN + 1)
_CALLS_OFFSET = _INTERFERER_OFFSET + _CELL_CLASS_COUNT * _INTERFERER_BINS
_PER_CELL_OFFSET = _CALLS_OFFSET + _CELL_CLASS_COUNT * 5


@dataclass(frozen=True)
class ChannelAfterstates(Afterstates):
    """Linear features of the network's state.

    Cells are classed by their number of neighbors. For each class, the features are histograms of
    free channels and of interferers on a channel, and sums over calls. The free and busy channel
    counts of each cell follow.
    """

    side: int
    channels: int

    @property
    def size(self) -> int:  # type: ignore[override]
        return _PER_CELL_OFFSET + 2 * self.side**2

    @property
    def space(self) -> spaces.Dict:
        shape = self.side**2, self.channels
        return spaces.Dict(
            {
                "used": spaces.Box(0, 1, shape, np.int8),
                "blockers": spaces.Box(0, 19, shape, np.int8),
                "cell": spaces.Discrete(shape[0]),
                "arriving": spaces.Discrete(2),
            }
        )

    @cached_property
    def coordinates(self) -> Array:
        """Axial coordinates of the hexagonal cells, [cells, 2]."""
        return np.indices((self.side, self.side)).reshape(2, -1).T

    @cached_property
    def interference(self) -> Array:
        """[cells, cells]: whether two cells cannot share a channel. The diagonal is true."""
        row_offsets, column_offsets = (self.coordinates[:, None] - self.coordinates).T
        return np.asarray(
            np.max(np.abs([row_offsets, column_offsets, row_offsets + column_offsets]), axis=0)
            < REUSE_DISTANCE
        )

    @cached_property
    def neighbors(self) -> Array:
        """[cells, 20]: the cells that interfere with each, itself included, padded with -1."""
        order = np.pad(np.argsort(~self.interference, kind="stable"), ((0, 0), (0, 20)))[:, :20]
        return np.where(np.arange(20) < self.interference.sum(axis=1, keepdims=True), order, -1)

    @cached_property
    def _cell_classes(self) -> Array:
        return np.asarray(np.digitize(self.interference.sum(axis=1), (14, 19)))

    def candidates(self, observations: Any) -> Candidates:
        state = (observations[key] for key in STATE_KEYS)
        offsets, features, actions = _enumerate_candidates(
            self.neighbors, self._cell_classes, *state
        )
        return Candidates(
            offsets, features, np.zeros(len(actions)), np.zeros(len(actions), bool), actions
        )


@jit_inline
def is_valid_channel(
    used: Array, interferers: Array, cell: int, arriving: int, channel: int
) -> bool:
    return interferers[cell, channel] == 0 if arriving else used[cell, channel] == 1  # type: ignore[no-any-return]


@jit_inline
def _accumulate_cell_features(
    features: Array, cell_classes: Array, cell: int, free_count: int, call_count: int, sign: int
) -> None:
    cell_class = cell_classes[cell]
    offset = _CALLS_OFFSET + 5 * cell_classes[cell]
    features[_FREE_OFFSET + cell_class * (_MAX_FREE_BIN + 1) + min(free_count, _MAX_FREE_BIN)] += (
        sign
    )
    features[offset] += sign * call_count
    features[offset + 1] += sign * call_count**2
    features[offset + 2] += sign * call_count * free_count
    features[offset + 3] += sign * call_count * (free_count == 0)
    features[offset + 4] += sign * call_count * (free_count == 1)
    features[_PER_CELL_OFFSET + cell] += sign * free_count
    features[_PER_CELL_OFFSET + len(cell_classes) + cell] += sign * call_count


@jit_cached
def _enumerate_candidates(
    neighbors: Array,
    cell_classes: Array,
    used: Array,
    interferers: Array,
    cells: Array,
    arriving: Array,
) -> tuple[Array, Array, Array]:
    num_envs, cell_count, channel_count = used.shape
    offsets = np.zeros(num_envs + 1, np.int64)
    actions = np.empty(num_envs * (channel_count + 1), np.int64)
    for env_index in range(num_envs):
        end = offsets[env_index]
        for channel in range(channel_count):
            actions[end] = channel
            end += is_valid_channel(
                used[env_index],
                interferers[env_index],
                cells[env_index],
                arriving[env_index],
                channel,
            )
        actions[end] = channel_count
        offsets[env_index + 1] = max(end, offsets[env_index] + 1)
    base_features = np.empty(_PER_CELL_OFFSET + 2 * cell_count, np.float32)
    features = np.empty((offsets[-1], len(base_features)), np.float32)
    free_counts = np.empty(cell_count, np.int64)
    call_counts = np.empty(cell_count, np.int64)
    for env_index in range(num_envs):
        base_features[:] = 0
        call_delta = 2 * arriving[env_index] - 1
        for cell in range(cell_count):
            # 16-bit counters are several times as fast.
            call_count = count_0 = count_1 = count_2 = count_3 = np.int16(0)
            for channel in range(channel_count):
                interferer_count = interferers[env_index, cell, channel]
                call_count = np.int16(call_count + used[env_index, cell, channel])
                count_0 = np.int16(count_0 + (interferer_count == 0))
                count_1 = np.int16(count_1 + (interferer_count == 1))
                count_2 = np.int16(count_2 + (interferer_count == 2))
                count_3 = np.int16(count_3 + (interferer_count == 3))
            free_counts[cell] = count_0
            call_counts[cell] = call_count
            for bin_index, bin_count in enumerate((count_0, count_1, count_2, count_3)):
                base_features[
                    _INTERFERER_OFFSET + _INTERFERER_BINS * cell_classes[cell] + bin_index
                ] += bin_count
            _accumulate_cell_features(
                base_features, cell_classes, cell, free_counts[cell], call_counts[cell], 1
            )
        for row in range(offsets[env_index], offsets[env_index + 1]):
            row_features = features[row]
            for column in range(len(base_features)):
                row_features[column] = base_features[column]
            for cell in neighbors[cells[env_index]]:
                if cell < 0 or actions[row] == channel_count:
                    break
                bin_index = interferers[env_index, cell, actions[row]]
                offset = _INTERFERER_OFFSET + _INTERFERER_BINS * cell_classes[cell]
                for changed_bin, sign in ((bin_index + 0, -1), (bin_index + call_delta, 1)):
                    if 0 <= changed_bin < _INTERFERER_BINS:
                        row_features[offset + changed_bin] += sign
                if bin_index == 0 or bin_index + call_delta == 0:
                    _accumulate_cell_features(
                        row_features, cell_classes, cell, free_counts[cell], call_counts[cell], -1
                    )
                    next_call_count = call_counts[cell] + call_delta * (cell == cells[env_index])
                    _accumulate_cell_features(
                        row_features,
                        cell_classes,
                        cell,
                        free_counts[cell] - call_delta,
                        next_call_count,
                        1,
                    )
    return offsets, features, actions[: offsets[-1]]
