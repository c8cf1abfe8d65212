"""The planners of the `switches` task. All use the grid model, with any low-level controller."""

import math
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from simyard.controllers.agent import Planner, TaskContext
from simyard.controllers.planners.belief.search import BeliefSearch
from simyard.controllers.planners.household.beliefs import SwitchesBeliefModel
from simyard.controllers.planners.household.value_table import SubsetValueTable
from simyard.sims.common.arrays import Array
from simyard.sims.common.settings import Settings
from simyard.sims.household.floor_plan import MOVE_OFFSETS, NO_INDEX, Command
from simyard.sims.household.model import SwitchesModel
from simyard.sims.household.state import SWITCH_REWARD, CommandStatus

_DEFAULT_EXPANSIONS = 30


class SwitchesPlanner(Planner[SwitchesModel]):
    reads: ClassVar[tuple[str, ...]] = ("place", "report", "belief")

    @classmethod
    def task_settings(cls, overrides: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**overrides, "view": "belief"}

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        self._switch_masks = 1 << np.arange(self.model.switch_count)
        self._env_states: dict[int, Any] = {}
        """The planner's state in each environment's current episode, by environment index."""

    def reset(self, seeds: Sequence[int]) -> None:
        self._env_states = {}

    def reset_envs(self, indices: Array) -> None:
        """Do nothing: `act` recognizes an episode's first observation."""

    def act(self, observations: Any) -> Array:
        cells = self.model.get_cell_indices(self.read(observations, "place")).tolist()
        for index in np.flatnonzero(
            self.read(observations, "report") == CommandStatus.NONE
        ).tolist():
            self._env_states.pop(index, None)
        rows = zip(cells, *(self.read(observations, key) for key in self.reads[2:]), strict=True)
        return np.array([self.select_action(index, *row) for index, row in enumerate(rows)])

    @abstractmethod
    def select_action(self, index: int, cell: int, *features: Array) -> int:
        """Return the command for environment `index`. `features` are the arrays of `reads[2:]`."""


class Patrol(SwitchesPlanner):
    """Follows the shortest tour of all switches, and turns off those that are on."""

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        self._tour_values = SubsetValueTable.for_shortest_tour(self.model)

    def select_action(self, index: int, cell: int, *features: Array) -> int:
        _, unvisited_bits = self._env_states.get(index, (cell, self._switch_masks.sum()))
        switch = self.model.grid.switch_indices[cell]
        is_on = switch != NO_INDEX and features[0][switch] > 0.5
        if switch != NO_INDEX and not is_on:
            unvisited_bits &= ~self._switch_masks[switch]
        self._env_states[index] = cell, unvisited_bits
        if is_on or not unvisited_bits:
            return Command.FLIP if is_on else Command.DONE
        return int(
            self._tour_values.compute_q_values(cell, np.array([unvisited_bits]))[
                : len(MOVE_OFFSETS)
            ].argmax()
        )

    def get_plan(self, index: int) -> list[int]:
        return self._tour_values.get_visit_order(*self._env_states[index])


class QMDP(SwitchesPlanner):
    """Acts as if the switch states become fully observed after the next command."""

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        self._values = SubsetValueTable.for_observed_task(self.model)

    def select_action(self, index: int, cell: int, *features: Array) -> int:
        belief = features[0].astype(float)
        subsets = np.array([(belief == 1) @ self._switch_masks])
        weights = np.ones(1)
        for switch in np.flatnonzero((belief > 0) & (belief < 1)):
            subsets = np.concatenate([subsets, subsets | self._switch_masks[switch]])
            weights = np.concatenate([weights * (1 - belief[switch]), weights * belief[switch]])
        self._env_states[index] = cell, (belief >= 0.5) @ self._switch_masks
        in_support = weights > 0
        return int(
            (
                self._values.compute_q_values(cell, subsets[in_support]) @ weights[in_support]
            ).argmax()
        )

    def get_plan(self, index: int) -> list[int]:
        return self._values.get_visit_order(*self._env_states[index])


class Optimal(QMDP):
    """The optimal fully observed policy, a privileged upper bound if the switches are hidden."""

    reads = ("place", "report", "switches")


class AEMS2Settings(Settings):
    expansions: int | None = Field(None, ge=1, le=100_000)
    """Node expansions per decision. Default: 30, or unlimited with algo.seconds."""
    seconds: float | None = Field(None, gt=0, le=10)
    """The time limit per decision. Results then depend on the machine."""
    caution: float = Field(10.0, ge=1, le=1000)
    """The factor by which the planner scales the penalty for a switch left on."""


class AEMS2(SwitchesPlanner):
    """Online belief tree search, which reuses the matching subtree after each step."""

    reads = ("place", "report", "belief", "readings")
    settings_class = AEMS2Settings

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        settings: AEMS2Settings = self.settings
        self._belief_model = SwitchesBeliefModel(self.model, settings.caution * SWITCH_REWARD)
        default_expansions = math.inf if settings.seconds else _DEFAULT_EXPANSIONS
        self._expansions = settings.expansions or default_expansions
        self._seconds = settings.seconds or math.inf

    def select_action(self, index: int, cell: int, *features: Array) -> int:
        # Pruning the previous tree counts toward the time limit.
        deadline = time.perf_counter() + self._seconds
        belief = np.array([cell, *features[0]], float)
        search, command = self._env_states.get(index, (None, None))
        # Physics can produce transitions that have zero probability in the grid model.
        if not (
            search
            and search.follow(command, self._belief_model.encode_observation(belief, features[1]))
            and np.allclose(search.belief, belief, rtol=1e-3, atol=1e-6)
        ):
            search = BeliefSearch(self._belief_model, belief)
        command = search.search(self._expansions, deadline - time.perf_counter())
        self._env_states[index] = search, command
        return int(command)

    def get_plan(self, index: int) -> list[int]:
        return self._belief_model.get_best_tour(self._env_states[index][0].belief)
