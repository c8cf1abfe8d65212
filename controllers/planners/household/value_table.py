"""Exact values of the fully observed task, for every cell and subset of the switches."""

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.household.floor_plan import MOVE_OFFSETS, NO_INDEX, Command
from simyard.sims.household.model import FORWARD_OUTCOME, STALL_OUTCOME, GridDynamics, SwitchesModel
from simyard.sims.household.state import COMMAND_COST, SWITCH_REWARD
from simyard.sims.jit.kernels import jit_inline, jit_kernel

_TOLERANCE = 1e-6


class SubsetValueTable:
    """Clearing a switch earns `switch_reward`. Stopping costs `penalty` per remaining switch.

    The set of switches only shrinks, so each set is solved after its subsets, which is much
    faster than solving the whole MDP at once.
    """

    def __init__(self, model: SwitchesModel, switch_reward: float, penalty: float) -> None:
        self._grid = model.grid
        self._floor_plan = model.floor_plan
        self.switch_reward = switch_reward
        self._penalty = penalty
        subset_values = np.empty(
            (2**model.switch_count, len(model.floor_plan.cell_coordinates)), np.float32
        )
        cells_by_distance = np.ascontiguousarray(
            model.floor_plan.switch_distances.argsort(axis=0).T
        )
        lookup_tables = (
            model.grid,
            model.floor_plan.switch_cells,
            cells_by_distance,
            model.floor_plan.switch_distances,
        )
        _solve_subsets(
            *lookup_tables,
            switch_reward,
            penalty,
            subset_values,
            *np.empty((2, subset_values.shape[1])),
        )
        self.table = np.ascontiguousarray(subset_values.T)
        """[cells, subsets]: the state values. A subset is a bitmask of switches."""

    @classmethod
    def for_observed_task(
        cls, model: SwitchesModel, penalty: float = SWITCH_REWARD
    ) -> SubsetValueTable:
        """Return the task's optimal values. A subset holds the switches that are on."""
        return cls(model, SWITCH_REWARD - COMMAND_COST / (1 - model.grid.flip_failure), penalty)

    @classmethod
    def for_shortest_tour(cls, model: SwitchesModel) -> SubsetValueTable:
        """Return the negative expected cost of the shortest tour of each subset."""
        return cls(model, 0.0, 1e9)

    def compute_q_values(self, cell: int, subsets: Array) -> Array:
        """Return the Q-values, [commands, subsets]. An infeasible command has value -inf."""
        grid = self._grid
        table = self.table
        switch = grid.switch_indices[cell]
        q_values = np.full((len(Command), len(subsets)), -np.inf)
        q_values[: len(MOVE_OFFSETS)] = (
            grid.outcome_probabilities @ table[grid.next_cells[cell, :, :, None], subsets]
        )
        if switch != NO_INDEX:
            flip_values = (
                np.where(subsets >> switch & 1, SWITCH_REWARD, -SWITCH_REWARD)
                + table[cell, subsets ^ 1 << switch]
            )
            q_values[Command.FLIP] = flip_values + grid.flip_failure * (
                table[cell, subsets] - flip_values
            )
        q_values[Command.DONE] = -self._penalty * np.bitwise_count(subsets)
        q_values[~self._floor_plan.action_mask[cell]] = -np.inf
        return np.asarray(q_values - COMMAND_COST)

    def get_visit_order(self, cell: int, subset: int) -> list[int]:
        """Return the switches of `subset` in the order visited from `cell` if no move slips."""
        floor_plan = self._floor_plan
        order = []
        while remaining := [
            switch for switch in range(len(floor_plan.switch_cells)) if subset >> switch & 1
        ]:
            cost = (
                COMMAND_COST
                * floor_plan.switch_distances[cell, remaining]
                / self._grid.outcome_probabilities[FORWARD_OUTCOME]
            )
            order.append(
                remaining[(self.table[floor_plan.switch_cells[remaining], subset] - cost).argmax()]
            )
            cell = floor_plan.switch_cells[order[-1]]
            subset = subset ^ 1 << order[-1]
        return order


@jit_inline
def _compute_best_move_value(grid: GridDynamics, values: Array, cell: int) -> float:
    """Return the best Q-value over the moves, with self-transitions solved in closed form."""
    best_value = -np.inf
    for move in range(grid.next_cells.shape[1]):
        total = -COMMAND_COST
        exit_probability = 0.0
        for outcome in range(STALL_OUTCOME):
            next_cell = grid.next_cells[cell, move, outcome]
            probability = grid.outcome_probabilities[outcome] * (next_cell != cell)
            total += probability * values[next_cell]
            exit_probability += probability
        if exit_probability > 0:
            best_value = max(best_value, total / exit_probability)
    return best_value


@jit_kernel
def _solve_subsets(
    grid: GridDynamics,
    switch_cells: Array,
    cells_by_distance: Array,
    switch_distances: Array,
    switch_reward: float,
    penalty: float,
    subset_values: Array,
    values: Array,
    stop_values: Array,
) -> None:
    """Run Gauss-Seidel sweeps outward from each switch in turn, from shortest-path estimates."""
    for subset in range(len(subset_values)):
        subset_size = 0
        for switch in range(len(switch_cells)):
            subset_size += subset >> switch & 1
        values[:] = stop_values[:] = -penalty * subset_size - COMMAND_COST
        for switch, switch_cell in enumerate(switch_cells):
            if subset >> switch & 1:
                stop_values[switch_cell] = value_at_switch = (
                    switch_reward + subset_values[subset ^ 1 << switch, switch_cell]
                )
                for cell in range(len(values)):
                    estimate = (
                        value_at_switch
                        - COMMAND_COST
                        / grid.outcome_probabilities[FORWARD_OUTCOME]
                        * switch_distances[cell, switch]
                    )
                    values[cell] = max(values[cell], estimate)
        converged = subset == 0
        switch = 0
        while not converged:
            switch = (switch + 1) % len(switch_cells)
            if subset >> switch & 1:
                residual = 0.0
                for cell in cells_by_distance[switch]:
                    value = max(stop_values[cell], _compute_best_move_value(grid, values, cell))
                    residual = max(residual, abs(value - values[cell]))
                    values[cell] = value
                converged = residual < _TOLERANCE
        for cell, value in enumerate(values):
            subset_values[subset, cell] = value
