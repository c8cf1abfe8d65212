"""The reward constants, and the per-environment state that the task shares with either plant."""

from enum import IntEnum

import numpy as np

SWITCH_REWARD = 10.0
"""The reward for turning a switch off, and the penalty for turning one on or leaving it on."""
COMMAND_COST = 0.1
IDLE_SECONDS = 0.5
"""The duration of `done` and of an infeasible command."""


class CommandStatus(IntEnum):
    NONE = 0
    SUCCESS = 1
    FAILURE = 2
    TIMEOUT = 3


STATE_DTYPE = np.dtype(
    [
        ("seed", np.uint64),
        ("cell", np.int32),
        ("switch_bits", np.int32),  # Bit i is set if switch i is on.
        ("last_command", np.int32),
        ("command_status", np.int32),
        ("collision_count", np.int32),
        ("previous_switch_bits", np.int32),
        ("step_count", np.int32),
        ("wrong_flip_count", np.int32),
        ("clock", float),
        ("distance_traveled", float),
        ("command_start_time", float),
    ]
)
"""In a step, the task updates `previous_switch_bits`, `step_count`, `wrong_flip_count` and
`command_start_time`. The plant updates the other fields.
"""
