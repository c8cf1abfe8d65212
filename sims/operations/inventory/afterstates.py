"""Afterstates of the inventory task: the stock after each candidate order and shipment."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from scipy.special import ndtr

from simyard.sims.afterstates import Afterstates, Candidates
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached, jit_inline

PRODUCTION_CAPACITY = 100
WAREHOUSE_CAPACITY = 1000
STORE_CAPACITY = 100
STORAGE_COST = 3.0
LOST_SALE_COST = 60.0
WAIT_PROBABILITY = 0.8
_MAX_DEMAND = 400
_CANDIDATE_ORDERS = np.array([0, 40, 60, 80, 100])
_CANDIDATE_LEVELS = np.array([0, 8, 12, 16, 20, 24, 28, 32, 38, 46])


class InventoryState(NamedTuple):
    """Pipelines: the stock on hand, then what arrives in 1, 2, ... days. The last is sent today."""

    warehouse: Array
    """[num_envs, warehouse_delay + 1]."""
    stores: Array
    """[num_envs, stores, store_delay + 1]."""

    @classmethod
    def from_observations(cls, observations: Any) -> InventoryState:
        return cls(warehouse=observations["warehouse"], stores=observations["stores"])

    def to_observations(self) -> dict[str, Array]:
        return {"warehouse": self.warehouse, "stores": self.stores}


@dataclass(frozen=True)
class InventoryAfterstates(Afterstates):
    """The stock after the order is placed and the stores' shipments have left."""

    stores: int
    store_delay: int
    warehouse_delay: int
    demand_mean: float
    demand_deviation: float

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.warehouse_delay + 3 * self.store_delay + 6

    @property
    def space(self) -> spaces.Dict:
        warehouse = spaces.Box(0, WAREHOUSE_CAPACITY, (self.warehouse_delay + 1,), np.int64)
        stores = spaces.Box(0, STORE_CAPACITY, (self.stores, self.store_delay + 1), np.int64)
        return spaces.Dict({"warehouse": warehouse, "stores": stores})

    @cached_property
    def demand_cdf(self) -> Array:
        """The probability that a store's daily demand is at most 0, 1, 2, ..."""
        return np.asarray(
            ndtr((np.arange(_MAX_DEMAND) + 0.5 - self.demand_mean) / self.demand_deviation)
        )

    @cached_property
    def _expected_shortages(self) -> Array:
        """The expected unmet demand, indexed by [days ahead, units delivered by then]."""
        daily_pmf = cumulative_pmf = np.diff(self.demand_cdf, prepend=0)
        rows = []
        for _ in range(self.store_delay + 1):
            expected_shortage = (1 - cumulative_pmf.cumsum())[::-1].cumsum()[::-1]
            rows.append(expected_shortage[: STORE_CAPACITY + 1])
            cumulative_pmf = np.convolve(cumulative_pmf, daily_pmf)
        return np.array(rows)

    def candidates(self, observations: Any) -> Candidates:
        state = InventoryState.from_observations(observations)
        offsets, features, rewards, actions = _enumerate_candidates(
            state, self._expected_shortages, self.size
        )
        return Candidates(offsets, features, rewards, np.zeros(len(rewards), bool), actions)


@jit_inline
def allocate_shipments(positions: Array, level: int, available: int, shipments: Array) -> int:
    """Fill `shipments` to raise each store's position to `level`, and return their total.

    If fewer units are `available`, the lowest positions are raised first.
    """
    low = 0
    high = level
    while low < high:
        middle = (low + high + 1) // 2
        required = 0
        for position in positions:
            required += max(middle - position, 0)
        low, high = (middle, high) if required <= available else (low, middle - 1)
    shipped = 0
    for store, position in enumerate(positions):
        shipments[store] = max(low - position, 0)
        shipped += shipments[store]
    for store, position in enumerate(positions):
        extra = low < level and position <= low and shipped < available
        shipments[store] += extra
        shipped += extra
    return shipped


@jit_inline
def sum_integers(values: Array) -> int:
    total = 0
    for value in values:
        total += value
    return total


@jit_cached
def _enumerate_candidates(
    state: InventoryState, expected_shortages: Array, feature_count: int
) -> tuple[Array, Array, Array, Array]:
    """Encode, for each day ahead, the stores' total position, its spread and expected shortage."""
    num_envs, store_count, pipeline_length = state.stores.shape
    max_rows = num_envs * len(_CANDIDATE_LEVELS) * len(_CANDIDATE_ORDERS)
    row_count = 0
    offsets = np.zeros(num_envs + 1, np.int64)
    features = np.empty((max_rows, feature_count), np.float32)
    rewards = np.empty(max_rows)
    actions = np.empty((max_rows, 2), np.int64)
    positions = np.empty(store_count, np.int64)
    shipments = np.empty(store_count, np.int64)
    row_features = np.empty(feature_count, np.float32)
    for env_index in range(num_envs):
        warehouse = state.warehouse[env_index]
        positions[:] = 0
        previously_shipped = -1
        for day in range(pipeline_length - 1):
            positions += state.stores[env_index, :, day]
            _encode_store_features(positions, expected_shortages[day], row_features, 3 * day)
        for level in _CANDIDATE_LEVELS:
            shipped = allocate_shipments(positions, level, warehouse[0], shipments)
            if shipped == previously_shipped:
                continue
            shipments += positions
            _encode_store_features(
                shipments,
                expected_shortages[pipeline_length - 1],
                row_features,
                3 * pipeline_length - 3,
            )
            warehouse_position = warehouse[0] - shipped
            previously_shipped = shipped
            on_hand = warehouse_position + sum_integers(state.stores[env_index, :, 0])
            for day in range(len(warehouse) - 1):
                row_features[3 * pipeline_length + day] = warehouse_position
                warehouse_position += warehouse[day + 1]
            for order in _CANDIDATE_ORDERS:
                accepted_order = min(order, WAREHOUSE_CAPACITY - warehouse_position)
                row_features[-3] = warehouse_position + accepted_order
                row_features[-2] = np.exp((shipped - warehouse[0]) / 30)
                row_features[-1] = (
                    warehouse_position + accepted_order + row_features[3 * pipeline_length - 3]
                )
                for column in range(feature_count):
                    features[row_count, column] = row_features[column]
                actions[row_count, 0] = order
                actions[row_count, 1] = level
                rewards[row_count] = -STORAGE_COST * on_hand
                row_count += 1
        offsets[env_index + 1] = row_count
    return offsets, features[:row_count], rewards[:row_count], actions[:row_count]


@jit_inline
def _encode_store_features(
    positions: Array, expected_shortages: Array, features: Array, offset: int
) -> None:
    total = 0
    square_sum = 0
    shortage = 0.0
    for position in positions:
        total = total + position
        square_sum = square_sum + position**2
        shortage = shortage + expected_shortages[min(position, STORE_CAPACITY)]
    features[offset] = total
    features[offset + 2] = shortage
    features[offset + 1] = np.sqrt(max(square_sum - total**2 / len(positions), 0))
