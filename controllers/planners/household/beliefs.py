"""The belief model of the `switches` task. A belief is [cell, P(on) of each switch...]."""

from typing import NamedTuple

import numpy as np

from simyard.controllers.planners.belief.search import LOWER, PROBABILITY, REWARD, UPPER, Branches
from simyard.controllers.planners.household.value_table import SubsetValueTable
from simyard.sims.common.arrays import Array
from simyard.sims.household.floor_plan import NO_INDEX, Command
from simyard.sims.household.model import FORWARD_OUTCOME, GridDynamics, SwitchesModel
from simyard.sims.household.sensor import UNINFORMATIVE_ACCURACY, compute_posterior
from simyard.sims.household.state import COMMAND_COST, SWITCH_REWARD
from simyard.sims.jit.kernels import jit_cached, jit_inline, jit_kernel


class BoundTables(NamedTuple):
    """The value tables behind the bounds, and three scratch buffers of length 2**switch_count."""

    mdp_values: Array
    tour_values: Array
    switch_reward: float
    penalty: float
    subsets: Array
    weights: Array
    gains: Array


class SwitchesBeliefModel:
    """A `BeliefModel` whose upper bound is the expected value of the fully observed MDP.

    The lower bound is the value of the best fixed tour, which visits a subset of the switches and
    turns off those that are on.
    """

    gamma = 1.0

    def __init__(self, model: SwitchesModel, penalty: float = SWITCH_REWARD) -> None:
        mdp_values = SubsetValueTable.for_observed_task(model, penalty)
        self._tour_values = SubsetValueTable.for_shortest_tour(model)
        self._grid = model.grid
        subset_count = 2**model.switch_count
        scratch_buffers = (
            np.zeros(subset_count, np.int64),
            np.zeros(subset_count),
            np.zeros(subset_count),
        )
        self._bound_tables = BoundTables(
            mdp_values.table,
            self._tour_values.table,
            mdp_values.switch_reward,
            penalty,
            *scratch_buffers,
        )

    def __setstate__(self, state: dict[str, object]) -> None:
        """Copy the scratch buffers, because Ray deserializes arrays as read-only."""
        vars(self).update(state)
        tables = self._bound_tables
        self._bound_tables = tables._replace(
            subsets=tables.subsets.copy(), weights=tables.weights.copy(), gains=tables.gains.copy()
        )

    def branches(self, belief: Array) -> Branches:
        return Branches(*_compute_branches(self._grid, self._bound_tables, belief))

    def encode_observation(self, belief: Array, readings: Array) -> int:
        """Return the observation ID that led to `belief`. Known switches ignore `readings`."""
        probabilities = belief[1:]
        reading_bits = (probabilities == 1) | ((probabilities > 0) & (readings > 0))
        return int(belief[0]) << len(reading_bits) | int(
            reading_bits @ (1 << np.arange(len(reading_bits)))
        )

    def get_best_tour(self, belief: Array) -> list[int]:
        """Return the switches of the lower bound's tour, in visiting order."""
        return self._tour_values.get_visit_order(
            int(belief[0]), _compute_bounds(self._bound_tables, belief)[2]
        )


@jit_kernel
def _compute_bounds(tables: BoundTables, belief: Array) -> tuple[float, float, int]:
    """Return the lower bound, the upper bound, and the bitmask of the lower bound's tour."""
    subsets = tables.subsets
    weights = tables.weights
    gains = tables.gains
    cell = int(belief[0])
    subset_count = 1
    expected_penalty = 0.0
    subsets[0] = 0
    weights[0] = 1.0
    gains[0] = 0.0
    for switch in range(len(belief) - 1):
        probability = belief[1 + switch]
        if probability > 0:
            expected_penalty += tables.penalty * probability
            gain = probability * (tables.switch_reward + tables.penalty)
            bit = 1 << switch
            for index in range(subset_count):
                subsets[subset_count + index] = subsets[index] | bit
                gains[subset_count + index] = gains[index] + gain
                weights[subset_count + index] = weights[index] * probability
                weights[index] *= 1 - probability
            subset_count *= 2
    lower = -np.inf
    upper = 0.0
    best_subset = 0
    for index in range(subset_count):
        upper += weights[index] * tables.mdp_values[cell, subsets[index]]
        value = gains[index] + tables.tour_values[cell, subsets[index]]
        if value > lower:
            lower = value
            best_subset = subsets[index]
    return lower - expected_penalty, max(upper, lower - expected_penalty), best_subset


@jit_inline
def _count_uncertain_readings(grid: GridDynamics, belief: Array, cell: int) -> int:
    count = 0
    for switch in range(len(belief) - 1):
        count += (
            grid.sensor_accuracy[cell, switch] > UNINFORMATIVE_ACCURACY
            and 0 < belief[1 + switch] < 1
        )
    return count


@jit_inline
def _apply_readings(grid: GridDynamics, belief: Array, reading_pattern: int) -> tuple[float, int]:
    """Update `belief` in place. Return the probability of the readings and the observation ID.

    `reading_pattern` has one bit for each uncertain switch that is read from the belief's cell.
    """
    cell = int(belief[0])
    probability = 1.0
    reading_bits = 0
    for switch in range(len(belief) - 1):
        accuracy = grid.sensor_accuracy[cell, switch]
        reads_on = belief[1 + switch] == 1
        if accuracy > UNINFORMATIVE_ACCURACY and 0 < belief[1 + switch] < 1:
            reads_on = reading_pattern & 1 == 1
            reading_pattern >>= 1
            belief[1 + switch], evidence = compute_posterior(belief[1 + switch], accuracy, reads_on)
            probability *= evidence
        reading_bits |= reads_on << switch
    return probability, cell << (len(belief) - 1) | reading_bits


@jit_cached
def _compute_branches(
    grid: GridDynamics, tables: BoundTables, belief: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the four arrays of `Branches` for `belief`."""
    cell = int(belief[0])
    move_count = grid.next_cells.shape[1]
    # The successors in a cell do not depend on the move that led there, so each is computed once.
    # They form groups: one for each move's destination, one for `cell`, and one for `cell` flipped.
    group_cells = np.empty(move_count + 1, np.int64)
    group_offsets = np.zeros(move_count + 3, np.int64)
    for group in range(move_count + 1):
        group_cells[group] = (
            grid.next_cells[cell, group, FORWARD_OUTCOME] if group < move_count else cell
        )
        is_new = group == move_count or group_cells[group] != cell
        group_offsets[group + 1] = group_offsets[group] + (
            is_new << _count_uncertain_readings(grid, belief, group_cells[group])
        )
    switch = grid.switch_indices[cell]
    stay_count = group_offsets[move_count + 1] - group_offsets[move_count]
    group_offsets[move_count + 2] = group_offsets[move_count + 1] + stay_count * (
        switch != NO_INDEX
    )
    successors = np.empty((group_offsets[-1], len(belief)))
    successor_statistics = np.empty((group_offsets[-1], 4))
    successor_observations = np.empty(group_offsets[-1], np.int64)
    for group in range(move_count + 2):
        for successor in range(group_offsets[group], group_offsets[group + 1]):
            for column, value in enumerate(belief):
                successors[successor, column] = value
            successors[successor, 0] = group_cells[min(group, move_count)]
            if group > move_count:
                successors[successor, 1 + switch] = 1 - belief[1 + switch]
            probability, observation = _apply_readings(
                grid, successors[successor], successor - group_offsets[group]
            )
            lower, upper, _ = _compute_bounds(tables, successors[successor])
            successor_observations[successor] = observation
            successor_statistics[successor, PROBABILITY] = probability
            successor_statistics[successor, LOWER] = lower
            successor_statistics[successor, UPPER] = upper

    max_rows = (move_count + 1) * group_offsets[-1] + 1
    actions = np.empty(max_rows, np.int64)
    observations = np.empty(max_rows, np.int64)
    statistics = np.zeros((max_rows, 4))
    beliefs = np.empty((max_rows, len(belief)))
    row_count = 0
    for action in range(move_count + 1):
        for group in range(move_count + 2):
            probability = 0.0
            reward = -COMMAND_COST
            if action < move_count and group_cells[action] != cell and group <= move_count:
                for outcome, outcome_probability in enumerate(grid.outcome_probabilities):
                    probability += outcome_probability * (
                        grid.next_cells[cell, action, outcome] == group_cells[group]
                    )
            elif action == move_count and switch != NO_INDEX and group >= move_count:
                probability = grid.flip_failure if group == move_count else 1 - grid.flip_failure
                reward += (group > move_count) * SWITCH_REWARD * (2 * belief[1 + switch] - 1)
            for successor in range(
                group_offsets[group], group_offsets[group + 1] if probability > 0 else 0
            ):
                actions[row_count] = action
                observations[row_count] = successor_observations[successor]
                statistics[row_count, PROBABILITY] = (
                    probability * successor_statistics[successor, PROBABILITY]
                )
                statistics[row_count, REWARD] = reward
                statistics[row_count, LOWER] = successor_statistics[successor, LOWER]
                statistics[row_count, UPPER] = successor_statistics[successor, UPPER]
                for column, value in enumerate(successors[successor]):
                    beliefs[row_count, column] = value
                row_count += 1
    actions[row_count] = Command.DONE.value
    observations[row_count] = NO_INDEX
    statistics[row_count, PROBABILITY] = 1
    statistics[row_count, REWARD] = -COMMAND_COST - tables.penalty * belief[1:].sum()
    row_count += 1
    return (
        actions[:row_count],
        observations[:row_count],
        statistics[:row_count].copy(),
        beliefs[:row_count].copy(),
    )
