"""The grid plant, which samples the outcome of each command without physics."""

import numpy as np
from gymnasium.spaces import Discrete

from simyard.sims.common.arrays import Array, validate_discrete_actions
from simyard.sims.common.fields import Signal
from simyard.sims.household.floor_plan import CELL_SIZE, NO_INDEX, Command
from simyard.sims.household.model import FORWARD_OUTCOME, STALL_OUTCOME, GridDynamics, SwitchesModel
from simyard.sims.household.state import IDLE_SECONDS, STATE_DTYPE, CommandStatus
from simyard.sims.jit.kernels import jit_kernel
from simyard.sims.jit.rng import sample_uniform

COMMAND_SIGNALS = [Signal("command", "0 north, 1 south, 2 east, 3 west, 4 flip, 5 done")]


class GridPlant:
    def __init__(self, num_envs: int, model: SwitchesModel) -> None:
        self._grid = model.grid
        self.states = np.zeros(num_envs, STATE_DTYPE)
        self._command_seconds = model.settings.move_seconds, model.settings.flip_seconds
        self.action_space = Discrete(len(Command))

    def signals(self) -> list[Signal]:
        return COMMAND_SIGNALS

    def apply(self, commands: Array) -> None:
        _step_envs(
            self._grid,
            self.states,
            validate_discrete_actions(commands, len(Command)),
            *self._command_seconds,
        )


@jit_kernel
def _step_envs(
    grid: GridDynamics, states: Array, commands: Array, move_seconds: float, flip_seconds: float
) -> None:
    for index, command in enumerate(commands):
        state = states[index]
        seconds = IDLE_SECONDS
        succeeded = command == Command.DONE.value
        cell = state.cell
        if command < Command.FLIP.value and grid.next_cells[cell, command, FORWARD_OUTCOME] != cell:
            sample = sample_uniform(state)
            outcome = FORWARD_OUTCOME
            while outcome < STALL_OUTCOME and sample >= grid.outcome_probabilities[outcome]:
                sample -= grid.outcome_probabilities[outcome]
                outcome += 1
            state.cell = grid.next_cells[cell, command, outcome]
            seconds = move_seconds
            succeeded = outcome == FORWARD_OUTCOME
            state.distance_traveled += CELL_SIZE * (state.cell != cell)
            state.collision_count += outcome != STALL_OUTCOME and state.cell == cell
        elif command == Command.FLIP.value and grid.switch_indices[cell] != NO_INDEX:
            seconds = flip_seconds
            succeeded = sample_uniform(state) >= grid.flip_failure
            state.switch_bits ^= succeeded << grid.switch_indices[cell]
        state.last_command = command
        state.clock += seconds
        state.command_status = (
            CommandStatus.SUCCESS.value if succeeded else CommandStatus.FAILURE.value
        )
