"""Base-stock policies for the transfer line and for the warehouse with its stores."""

from abc import abstractmethod
from typing import Any

import numpy as np

from simyard.controllers.planners.operations.tuned_rule import TunedRule
from simyard.sims.common.arrays import Array
from simyard.sims.operations.inventory.afterstates import PRODUCTION_CAPACITY, STORE_CAPACITY
from simyard.sims.operations.transfer_line.afterstates import MachineAction


class _TransferLineRule(TunedRule):
    """The first level is the wear threshold for maintenance. 5 disables maintenance."""

    trial_steps = 1000

    @abstractmethod
    def get_production_mask(self, levels: Array, buffers: Array) -> Array:
        """Return which machines may produce, [n, machines]."""

    def compute_actions(self, levels: Array, observations: Any) -> Array:
        needs_maintenance = self.read(observations, "conditions") >= np.maximum(levels[:, :1], 1)
        may_produce = self.get_production_mask(levels[:, 1:], self.read(observations, "buffers"))
        return np.where(
            needs_maintenance, MachineAction.MAINTAIN, may_produce * MachineAction.PRODUCE
        )


class Kanban(_TransferLineRule):
    """A machine produces while its output buffer holds fewer parts than it has kanban cards."""

    levels_description = "the wear threshold for maintenance, and each buffer's card count"

    def get_initial_search_point(self) -> tuple[list[int], list[int]]:
        machine_count = self.model.settings.machines
        return [1, *[2] * (machine_count - 1), 4], [1] * (machine_count + 1)

    def get_production_mask(self, levels: Array, buffers: Array) -> Array:
        return buffers < levels


class CONWIP(_TransferLineRule):
    """Constant work in process: a part is released while the line holds fewer than a limit."""

    levels_description = "the wear threshold for maintenance, and the work-in-process limit"

    def get_initial_search_point(self) -> tuple[list[int], list[int]]:
        return [1, 2 * self.model.settings.machines], [1, 2]

    def get_production_mask(self, levels: Array, buffers: Array) -> Array:
        is_below_limit = buffers.sum(axis=1, keepdims=True) < levels
        return np.asarray(is_below_limit | (np.arange(buffers.shape[1]) > 0))


class OrderUpTo(TunedRule):
    """Raises the stores' inventory positions to one level, and the warehouse's to another."""

    levels_description = "the order-up-to levels of the warehouse and of the stores"
    trial_steps = 600

    def get_initial_search_point(self) -> tuple[list[int], list[int]]:
        return [384, 24], [64, 8]

    def compute_actions(self, levels: Array, observations: Any) -> Array:
        warehouse, stores = (self.read(observations, key) for key in ("warehouse", "stores"))
        level = np.broadcast_to(levels[:, 1].clip(0, STORE_CAPACITY), len(stores))
        store_demand = np.maximum(level[:, None] - np.einsum("nsd->ns", stores), 0).sum(axis=1)
        warehouse_position = warehouse.sum(axis=1) - np.minimum(store_demand, warehouse[:, 0])
        return np.column_stack(
            [(levels[:, 0] - warehouse_position).clip(0, PRODUCTION_CAPACITY), level]
        )
