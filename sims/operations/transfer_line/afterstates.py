"""Afterstates of the transfer line: its state after each joint action of the machines."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from simyard.sims.afterstates import Afterstates, Candidates
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached, jit_inline

WEAR_LEVELS = 5
IN_MAINTENANCE = WEAR_LEVELS
FAILED = WEAR_LEVELS + 1
"""A machine's condition is its wear level, from 0, or one of these two values."""
_BUFFER_THRESHOLDS = 6
_FEATURES_PER_MACHINE = FAILED + 1 + _BUFFER_THRESHOLDS + 2


class MachineAction(IntEnum):
    IDLE = 0
    PRODUCE = 1
    MAINTAIN = 2


@dataclass(frozen=True)
class TransferLineAfterstates(Afterstates):
    """The line after the actions are applied, and before wear, failures and demand are sampled."""

    machines: int
    capacity: int

    @property
    def size(self) -> int:  # type: ignore[override]
        return _FEATURES_PER_MACHINE * self.machines

    @property
    def space(self) -> spaces.Dict:
        sizes = {"conditions": FAILED + 1, "buffers": self.capacity + 1}
        return spaces.Dict(
            {key: spaces.MultiDiscrete([size] * self.machines) for key, size in sizes.items()}
        )

    @cached_property
    def _joint_actions(self) -> Array:
        return np.ascontiguousarray(
            np.indices([len(MachineAction)] * self.machines).reshape(self.machines, -1).T
        )

    def candidates(self, observations: Any) -> Candidates:
        state = observations["conditions"], observations["buffers"]
        offsets, features, total_stock, action_indices = _enumerate_candidates(
            *state, self.capacity, self._joint_actions
        )
        return Candidates(
            offsets,
            features,
            -total_stock,
            np.zeros(len(total_stock), bool),
            self._joint_actions[action_indices],
        )


@jit_inline
def _can_produce(conditions: Array, buffers: Array, capacity: int, machine: int) -> bool:
    has_input = machine == 0 or buffers[machine - 1] > 0
    return conditions[machine] < IN_MAINTENANCE and has_input and buffers[machine] < capacity  # type: ignore[no-any-return]


@jit_inline
def apply_actions(conditions: Array, buffers: Array, capacity: int, actions: Array) -> int:
    """Apply all actions simultaneously, so that a part advances by one machine in a period.

    Return a bit mask of the machines that produced.
    """
    working_bits = 0
    for machine, action in enumerate(actions):
        working_bits |= (
            action == MachineAction.PRODUCE.value
            and _can_produce(conditions, buffers, capacity, machine)
        ) << machine
    for machine, action in enumerate(actions):
        buffers[machine] += (working_bits >> machine & 1) - (working_bits >> machine + 1 & 1)
        if action == MachineAction.MAINTAIN.value and conditions[machine] < IN_MAINTENANCE:
            conditions[machine] = IN_MAINTENANCE
    return working_bits


@jit_cached
def _enumerate_candidates(
    conditions: Array, buffers: Array, capacity: int, joint_actions: Array
) -> tuple[Array, Array, Array, Array]:
    """List the joint actions that are feasible for every machine and maintain no unworn one."""
    num_envs, machine_count = buffers.shape
    offsets = np.zeros(num_envs + 1, np.int64)
    action_indices = np.empty(num_envs * len(joint_actions), np.int64)
    for env_index in range(num_envs):
        offsets[env_index + 1] = offsets[env_index]
        for action_index in range(len(joint_actions)):
            is_valid = True
            for machine in range(machine_count):
                if joint_actions[action_index, machine] == MachineAction.PRODUCE.value:
                    is_valid &= _can_produce(
                        conditions[env_index], buffers[env_index], capacity, machine
                    )
                elif joint_actions[action_index, machine] == MachineAction.MAINTAIN.value:
                    is_valid &= 0 < conditions[env_index, machine] < IN_MAINTENANCE
            action_indices[offsets[env_index + 1]] = action_index
            offsets[env_index + 1] += is_valid
    features = np.zeros((offsets[-1], machine_count * _FEATURES_PER_MACHINE), np.float32)
    total_stock = np.zeros(offsets[-1])
    next_conditions = np.empty(machine_count, np.int64)
    next_buffers = np.empty(machine_count, np.int64)
    for env_index in range(num_envs):
        for row in range(offsets[env_index], offsets[env_index + 1]):
            for machine in range(machine_count):
                next_conditions[machine] = conditions[env_index, machine]
                next_buffers[machine] = buffers[env_index, machine]
            working_bits = apply_actions(
                next_conditions, next_buffers, capacity, joint_actions[action_indices[row]]
            )
            for machine in range(machine_count):
                offset = machine * _FEATURES_PER_MACHINE
                total_stock[row] += next_buffers[machine]
                features[row, offset] = working_bits >> machine & 1
                features[row, offset + 1] = next_buffers[machine] / 4
                for threshold in range(_BUFFER_THRESHOLDS):
                    features[row, offset + 2 + threshold] = next_buffers[machine] > threshold
                features[row, offset + 2 + _BUFFER_THRESHOLDS + next_conditions[machine]] = 1
    return offsets, features, total_stock, action_indices[: offsets[-1]]
