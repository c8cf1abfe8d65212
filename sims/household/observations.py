"""The observations of the `switches` task."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from simyard.sims.common.arrays import Array
from simyard.sims.common.keys import ACTION_MASK_KEY
from simyard.sims.household.floor_plan import MOVE_OFFSETS, Command
from simyard.sims.household.model import SwitchesModel
from simyard.sims.household.settings import MAX_MAP_SIZE
from simyard.sims.jit.kernels import jit_kernel

PENDING_THRESHOLD = 0.005
"""A switch is pending if P(on) exceeds this. Below it, another step is rarely worth its cost."""
_TARGET_COUNT = 2
_TARGET_FEATURE_COUNT = len(MOVE_OFFSETS) + 2
_COMMAND_COUNT = len(Command)


class ObservationBuffers(NamedTuple):
    """The observation arrays, each [num_envs, width]."""

    grid_position: Array
    command_status: Array
    readings: Array
    belief: Array
    switch_states: Array
    pending_scores: Array
    """Near 1 for a pending switch, and falling to 0 around `PENDING_THRESHOLD`."""
    target_features: Array
    """For each of the nearest pending switches: the moves toward it, its proximity and P(on)."""
    action_mask: Array

    def to_dict(self) -> dict[str, Array]:
        """Return the arrays under their public observation keys."""
        return {
            "place": self.grid_position,
            "report": self.command_status,
            "readings": self.readings,
            "belief": self.belief,
            "switches": self.switch_states,
            "doubts": self.pending_scores,
            "leads": self.target_features,
            ACTION_MASK_KEY: self.action_mask,
        }


class ObservationBuilder:
    def __init__(self, num_envs: int, model: SwitchesModel) -> None:
        floor_plan = model.floor_plan
        switch_count = model.switch_count
        self._tabular = model.settings.is_tabular
        widths = 2, 1, *[switch_count] * 4, _TARGET_COUNT * _TARGET_FEATURE_COUNT
        arrays = (np.zeros((num_envs, width), np.float32) for width in widths)
        self.buffers = ObservationBuffers(*arrays, np.zeros((num_envs, len(Command)), np.int8))  # type: ignore[call-arg]
        moves_closer = (
            floor_plan.switch_distances[floor_plan.neighbors] < floor_plan.switch_distances[:, None]
        )
        navigation_features = np.dstack(
            [moves_closer.transpose(0, 2, 1), 3 / (3 + floor_plan.switch_distances)]
        ).astype(np.float32)
        self._lookup_tables = (
            floor_plan.cell_coordinates - 1,
            floor_plan.action_mask,
            floor_plan.switch_distances.argsort(kind="stable"),
            np.ascontiguousarray(navigation_features),
        )
        self._tabular_observations = np.zeros((num_envs, 2), np.int64)
        subspaces: dict[str, spaces.Space[Any]] = {
            name: spaces.Box(-1, MAX_MAP_SIZE, buffer.shape[1:], np.float32)
            for name, buffer in self.buffers.to_dict().items()
        }
        if self._tabular:
            subspaces = {
                "observation": spaces.MultiDiscrete(
                    [len(floor_plan.cell_coordinates), 2**switch_count]
                )
            }
        self.observation_space = spaces.Dict(
            subspaces | {ACTION_MASK_KEY: spaces.MultiBinary(len(Command))}
        )

    def update_buffers(self, states: Array, beliefs: Array, indices: Array) -> None:
        _fill_observations(
            *self._lookup_tables, states, beliefs, indices, self.buffers, self._tabular_observations
        )

    def get_observations(self) -> dict[str, Any]:
        if self._tabular:
            return {
                "observation": self._tabular_observations,
                ACTION_MASK_KEY: self.buffers.action_mask,
            }
        return self.buffers.to_dict()


@jit_kernel
def _fill_observations(
    cell_coordinates: Array,
    action_mask: Array,
    switches_by_distance: Array,
    navigation_features: Array,
    states: Array,
    beliefs: Array,
    indices: Array,
    buffers: ObservationBuffers,
    tabular_observations: Array,
) -> None:
    for env_index in indices:
        cell = states[env_index].cell
        switch_bits = states[env_index].switch_bits
        pending_bits = 0
        buffers.grid_position[env_index, 0] = cell_coordinates[cell, 0]
        buffers.grid_position[env_index, 1] = cell_coordinates[cell, 1]
        buffers.command_status[env_index, 0] = states[env_index].command_status
        for command in range(_COMMAND_COUNT):
            buffers.action_mask[env_index, command] = action_mask[cell, command]
        for switch in range(beliefs.shape[1]):
            belief = np.float32(beliefs[env_index, switch])
            buffers.belief[env_index, switch] = belief
            buffers.switch_states[env_index, switch] = switch_bits >> switch & 1
            buffers.pending_scores[env_index, switch] = belief / (
                belief + np.float32(PENDING_THRESHOLD)
            )
            pending_bits |= int(belief > PENDING_THRESHOLD) << switch
        tabular_observations[env_index, 0] = cell
        tabular_observations[env_index, 1] = pending_bits
        offset = 0
        for rank in range(beliefs.shape[1]):
            switch = switches_by_distance[cell, rank]
            if pending_bits >> switch & 1:
                for feature in range(_TARGET_FEATURE_COUNT - 1):
                    buffers.target_features[env_index, offset + feature] = navigation_features[
                        cell, switch, feature
                    ]
                buffers.target_features[env_index, offset + _TARGET_FEATURE_COUNT - 1] = (
                    buffers.belief[env_index, switch]
                )
                offset += _TARGET_FEATURE_COUNT
                if offset == _TARGET_COUNT * _TARGET_FEATURE_COUNT:
                    break
        for feature in range(offset, _TARGET_COUNT * _TARGET_FEATURE_COUNT):
            buffers.target_features[env_index, feature] = 0
