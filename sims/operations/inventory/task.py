"""Two-echelon retailer inventory management (Van Roy, Bertsekas, Lee and Tsitsiklis 1997)."""

from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array

from simyard.sims.common.arrays import Array, validate_discrete_actions
from simyard.sims.jit.kernels import jit_inline, jit_kernel
from simyard.sims.jit.rng import sample_uniform
from simyard.sims.operations.continuing_task import ContinuingTask
from simyard.sims.operations.inventory.afterstates import (
    LOST_SALE_COST,
    PRODUCTION_CAPACITY,
    STORAGE_COST,
    STORE_CAPACITY,
    WAIT_PROBABILITY,
    WAREHOUSE_CAPACITY,
    InventoryAfterstates,
    InventoryState,
    allocate_shipments,
    sum_integers,
)
from simyard.sims.operations.inventory.settings import InventorySettings
from simyard.sims.world import Model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CASES = {1: (2, 2, 5.0, 14.0), 2: (3, 5, 0.0, 20.0)}
_WARM_UP_DAYS = 50
_MIN_TRAINING_DAYS = 1000  # Longer than a tuning trial of order-up-to, which must not truncate.


class InventoryModel(Model[InventorySettings]):
    afterstates: InventoryAfterstates

    def __init__(self, settings: InventorySettings) -> None:
        super().__init__(settings)
        overrides = (
            settings.store_delay,
            settings.warehouse_delay,
            settings.demand_mean,
            settings.demand_deviation,
        )
        parameters: list[Any] = [
            default if override is None else override
            for default, override in zip(_CASES[settings.case], overrides, strict=True)
        ]
        self.afterstates = InventoryAfterstates(settings.stores, *parameters)


class Inventory(ContinuingTask[InventoryModel, InventorySettings]):
    """An action is the warehouse's order quantity and the stores' order-up-to level."""

    settings_class = InventorySettings
    model_class = InventoryModel
    metrics = ("cost", "stock", "lost_sales")
    period = 1.0
    _is_training = False

    def __init__(self, num_envs: int, model: InventoryModel) -> None:
        super().__init__(
            num_envs, model, ("stock", "lost"), _WARM_UP_DAYS, model.settings.episode_steps
        )
        self.action_space = spaces.MultiDiscrete([PRODUCTION_CAPACITY + 1, STORE_CAPACITY + 1])
        self.observation_space = space = model.afterstates.space
        self._state = InventoryState.from_observations(create_empty_array(space, num_envs))

    def enable_training_mode(self, self_play: bool) -> None:
        """Randomize episode lengths, so that some environment has always just been reset.

        A learner that forgets the empty initial state may order nothing there, and never leave it.
        """
        self._is_training = True

    def reset_to_empty(self, indices: Array) -> None:
        self._state.warehouse[indices] = self._state.stores[indices] = 0
        if self._is_training:
            extra_days = self.records["seed"][indices] % _MIN_TRAINING_DAYS
            self._end_times[indices] = _MIN_TRAINING_DAYS + extra_days

    def apply(self, actions: Array) -> None:
        demand_cdf = self.model.afterstates.demand_cdf
        scratch = np.empty((2, self.settings.stores), np.int64)
        _step_kernel(
            demand_cdf,
            self.records,
            self._state,
            validate_discrete_actions(actions, PRODUCTION_CAPACITY + 1),
            *scratch,
        )

    def compute_metrics(self, elapsed_time: Array) -> dict[str, Array]:
        stock = self.records["stock"] / elapsed_time
        lost = self.records["lost"] / elapsed_time
        return {
            "cost": STORAGE_COST * stock + LOST_SALE_COST * lost,
            "stock": stock,
            "lost_sales": lost,
        }

    def observe(self) -> Any:
        return self._state.to_observations()

    def get_snapshot(self, index: int) -> Any:
        warehouse, stores = (pipeline[index] for pipeline in self._state)
        return warehouse[0], stores[:, 0].sum(), -self.records["reward"][index]

    def plot_episode(self, figure: Figure, snapshots: list[Any], snapshot_count: int) -> None:
        stock_axes, cost_axes = figure.subplots(2, sharex=True)
        table = np.array(snapshots)
        stock_axes.plot(
            table[:snapshot_count, :2], linewidth=0.8, label=["warehouse", "all stores"]
        )
        stock_axes.set(ylim=(0, 1.25 * table[:, :2].max() + 1), ylabel="units on hand")
        stock_axes.legend(ncols=2, loc="upper left", frameon=False)
        cost_axes.plot(table[:snapshot_count, 2], "C3", linewidth=0.8)
        cost_axes.set(
            xlim=(0, len(snapshots)),
            ylim=(0, 1.05 * table[:, 2].max() + 1),
            xlabel="day",
            ylabel="cost",
        )


@jit_kernel
def _step_kernel(
    demand_cdf: Array,
    records: Array,
    state: InventoryState,
    actions: Array,
    positions: Array,
    shipments: Array,
) -> None:
    for env_index, record in enumerate(records):
        warehouse = state.warehouse[env_index]
        stores = state.stores[env_index]
        for store in range(len(stores)):
            positions[store] = sum_integers(stores[store])
        warehouse[0] -= allocate_shipments(
            positions, actions[env_index, 1], warehouse[0], shipments
        )
        warehouse[-1] = min(actions[env_index, 0], WAREHOUSE_CAPACITY - sum_integers(warehouse))
        on_hand = warehouse[0] + sum_integers(stores[:, 0])
        unserved = 0
        waiting = 0
        for store in range(len(stores)):
            sample = sample_uniform(record)
            demand = 0
            while demand < len(demand_cdf) and sample >= demand_cdf[demand]:
                demand += 1
            sold = min(demand, stores[store, 0])
            stores[store, 0] -= sold
            stores[store, -1] = shipments[store]
            unserved += demand - sold
            _advance_pipeline(stores[store])
        # Waiting is sampled from a separate stream, so that all agents see the same demands.
        sample_uniform(record)
        demand_seed = record.seed
        record.seed = ~record.seed
        for _ in range(unserved):
            waiting += sample_uniform(record) < WAIT_PROBABILITY
        record.seed = demand_seed
        delivered = min(waiting, warehouse[0])
        warehouse[0] -= delivered
        lost = unserved - delivered
        _advance_pipeline(warehouse)
        record.stock += on_hand
        record.lost += lost
        record.reward = -STORAGE_COST * on_hand - LOST_SALE_COST * lost
        record.duration = 1


@jit_inline
def _advance_pipeline(pipeline: Array) -> None:
    pipeline[0] += pipeline[1]
    for day in range(1, len(pipeline) - 1):
        pipeline[day] = pipeline[day + 1]
    pipeline[-1] = 0
