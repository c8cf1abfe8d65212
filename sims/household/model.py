"""The grid model of the `switches` task, which the planners use."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.household.floor_plan import (
    COMMAND_NAMES,
    MOVE_OFFSETS,
    NO_INDEX,
    Command,
    FloorPlan,
)
from simyard.sims.household.maps import WALL
from simyard.sims.household.sensor import compute_sensor_accuracy
from simyard.sims.household.settings import SwitchesSettings
from simyard.sims.household.state import COMMAND_COST, SWITCH_REWARD, CommandStatus
from simyard.sims.mdp.finite import FiniteModel, Termination, check_model_size
from simyard.sims.world import Model

_SLIP_MOVES = np.array([(2, 3), (2, 3), (0, 1), (0, 1)])
_DIAGONAL_OFFSETS = np.array([(-1, -1), (-1, 1), (1, -1), (1, 1)])
_SLOW_PLANNING_STATE_COUNT = 4_000_000
FORWARD_OUTCOME = 0
STALL_OUTCOME = 3


class GridDynamics(NamedTuple):
    next_cells: Array
    """[cells, moves, 4]: the next cell for each outcome: forward, the two slips, and stall."""
    outcome_probabilities: Array
    """[4]: the probability of each outcome."""
    switch_indices: Array
    sensor_accuracy: Array
    flip_failure: float


class SwitchesModel(Model[SwitchesSettings]):
    gamma = 1.0
    no_process_reason = "has one only with task.observed=true and task.view=table"

    def __init__(self, settings: SwitchesSettings) -> None:
        super().__init__(settings)
        self.floor_plan = floor_plan = FloorPlan.from_settings(settings)
        if floor_plan.text_map.name != "task.plan":
            self.files["plan"] = floor_plan.text_map
        neighbors = floor_plan.neighbors
        cells = np.arange(len(floor_plan.cell_coordinates))[:, None, None]
        next_cells = np.dstack(
            [neighbors, neighbors[:, _SLIP_MOVES], cells.repeat(len(MOVE_OFFSETS), axis=1)]
        )
        slip = settings.slip
        stall = settings.stall
        accuracy = compute_sensor_accuracy(floor_plan, settings.sensor_range)
        self.grid = GridDynamics(
            next_cells=np.where(floor_plan.move_mask[..., None], next_cells, cells),
            outcome_probabilities=np.array([1 - slip - stall, slip / 2, slip / 2, stall]),
            switch_indices=floor_plan.switch_indices,
            sensor_accuracy=np.ones_like(accuracy) if settings.observed else accuracy,
            flip_failure=settings.flip_failure,
        )
        self.switch_count = len(floor_plan.switch_cells)
        self.expected_tour_steps = (
            self._compute_greedy_tour_length() / self.grid.outcome_probabilities[FORWARD_OUTCOME]
        )
        self.expected_tour_steps += self.switch_count / (1 - settings.flip_failure)
        self.max_episode_steps = settings.episode_steps or round(3 * self.expected_tour_steps) + 50

    @cached_property
    def process(self) -> FiniteModel | None:  # type: ignore[override]
        """The fully observed MDP. A state is (cell, bitmask of the switches that are on)."""
        from simyard.sims.mdp.tabulation import build_from_outcomes

        if not (self.settings.observed and self.settings.is_tabular):
            return None
        floor_plan = self.floor_plan
        grid = self.grid
        subset_count = 2**self.switch_count
        # Building the model needs memory for ten copies of each entry.
        check_model_size(10 * grid.next_cells.size * subset_count)
        coordinates = np.indices((len(floor_plan.cell_coordinates), subset_count)).reshape(2, -1).T
        cell, switch_bits = coordinates.T
        states = np.arange(len(coordinates))
        on_count = np.bitwise_count(switch_bits)
        move_states, move_actions = (
            indices[:, None] for indices in np.nonzero(floor_plan.move_mask[cell])
        )
        move_next_states = (
            grid.next_cells[cell[move_states], move_actions][:, 0] * subset_count
            + switch_bits[move_states]
        )
        flip_states = states[floor_plan.switch_indices[cell] >= 0]
        flip_bits = 1 << floor_plan.switch_indices[cell[flip_states]]
        flip_rewards = (
            np.where(switch_bits[flip_states] & flip_bits, SWITCH_REWARD, -SWITCH_REWARD)
            - COMMAND_COST
        )
        terminations = np.where(switch_bits, Termination.TERMINATED, Termination.SUCCESS)
        outcome_groups: list[Any] = [
            (
                move_states,
                move_actions,
                move_next_states,
                grid.outcome_probabilities,
                -COMMAND_COST,
                0,
            ),
            (
                flip_states,
                Command.FLIP,
                flip_states ^ flip_bits,
                1 - grid.flip_failure,
                flip_rewards,
                0,
            ),
            (flip_states, Command.FLIP, flip_states, grid.flip_failure, -COMMAND_COST, 0),
            (
                states,
                Command.DONE,
                states,
                1,
                -SWITCH_REWARD * on_count - COMMAND_COST,
                terminations,
            ),
        ]
        left_on = self.settings.left_on
        return build_from_outcomes(
            coordinates.tolist(),
            list(COMMAND_NAMES),
            outcome_groups,
            gamma=self.gamma,
            start_weights=(cell == floor_plan.start_cell)
            * left_on**on_count
            * (1 - left_on) ** (self.switch_count - on_count),
            max_episode_steps=self.max_episode_steps,
            coordinates=coordinates,
        )

    def get_notes(self) -> list[str]:
        floor_plan = self.floor_plan
        is_random = str(self.settings.plan).lower() == "random"
        unused_keys = () if is_random else ("plan_seed", "plan_size", "switches")
        notes = self.describe_ignored_settings(unused_keys, "without task.plan=random")
        for coordinate, move_mask in zip(
            floor_plan.cell_coordinates[floor_plan.switch_cells],
            floor_plan.move_mask[floor_plan.switch_cells],
            strict=True,
        ):
            walls = floor_plan.symbols[tuple((coordinate + MOVE_OFFSETS).T)] == WALL
            diagonals = (
                floor_plan.cell_indices[tuple((coordinate + _DIAGONAL_OFFSETS).T)] != NO_INDEX
            )
            if walls.sum() == move_mask.sum() == 2 and walls[0] == walls[1] and diagonals.any():
                message = "this switch is a gap in its wall. Put it on the floor beside the wall"
                notes.append(str(floor_plan.text_map.make_error(message, coordinate - 1)))
        state_count = len(floor_plan.cell_coordinates) << self.switch_count
        if state_count > _SLOW_PLANNING_STATE_COUNT // (10 if self.settings.is_tabular else 1):
            notes.append(
                f"The floor plan has {state_count:,} states, so planning may take minutes to start."
            )
        return notes

    def compute_calibration_samples(
        self, episodes: Sequence[Mapping[str, Array]]
    ) -> dict[str, Array]:
        def get_column(name: str) -> Array:
            return np.concatenate([episode[name] for episode in episodes])

        commands = get_column("action")
        seconds = get_column("duration")
        cells = self.get_cell_indices(get_column("observation.place"))
        next_cells = self.get_cell_indices(get_column("next_observation.place"))
        is_move = commands < len(MOVE_OFFSETS)
        is_flip = commands == Command.FLIP
        arrived = (
            next_cells[is_move] == self.floor_plan.neighbors[cells[is_move], commands[is_move]]
        )
        stalled = (next_cells == cells)[is_move]
        return {
            "slip": ~arrived & ~stalled,
            "stall": stalled,
            "flip_failure": get_column("next_observation.report")[is_flip, 0]
            != CommandStatus.SUCCESS,
            "move_seconds": seconds[is_move],
            "flip_seconds": seconds[is_flip],
        }

    def get_cell_indices(self, positions: Array) -> Array:
        """Return the cell indices for `place` observations: zero-based (row, column), [n, 2]."""
        return np.asarray(self.floor_plan.cell_indices[tuple(positions.astype(int).T + 1)])

    def _compute_greedy_tour_length(self) -> int:
        """Return the number of moves in the nearest-neighbor tour of all switches."""
        cell = self.floor_plan.start_cell
        unvisited = set(range(self.switch_count))
        length = 0
        while unvisited:
            distance, nearest = min(
                (self.floor_plan.switch_distances[cell, switch], switch) for switch in unvisited
            )
            cell = self.floor_plan.switch_cells[nearest]
            unvisited = unvisited - {nearest}
            length += int(distance)
        return length
