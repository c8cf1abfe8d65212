"""Classical channel allocation policies."""

from abc import abstractmethod
from typing import Any

import numpy as np

from simyard.controllers.agent import Planner, TaskContext
from simyard.sims.common.arrays import Array
from simyard.sims.common.keys import ACTION_MASK_KEY

_CLUSTER_SIZE = 7


class _ChannelAllocator(Planner):
    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        network = self.model.afterstates
        self.channels = np.arange(network.channels)
        groups = network.coordinates @ (3, 1) % _CLUSTER_SIZE
        self.is_nominal = groups[:, None] == self.channels % _CLUSTER_SIZE
        """[cells, channels]: each cell's nominal channels, which no interfering cell shares."""

    @abstractmethod
    def compute_priorities(self, interferers: Array, cells: Array, arriving: Array) -> Array:
        """Return the priority of assigning or releasing each channel, [n, channels].

        A channel with priority -inf is never selected.
        """

    def act(self, observations: Any) -> Array:
        interferers, cells, arriving = (
            self.read(observations, key) for key in ("blockers", "cell", "arriving")
        )
        priorities = self.compute_priorities(interferers, cells, arriving[:, None] > 0)
        priorities = np.where(self.read(observations, ACTION_MASK_KEY)[:, :-1], priorities, -np.inf)
        return np.where(
            priorities.max(axis=1) > -np.inf, priorities.argmax(axis=1), len(self.channels)
        )


class FixedAllocation(_ChannelAllocator):
    """Each cell uses only its nominal channels."""

    def compute_priorities(self, interferers: Array, cells: Array, arriving: Array) -> Array:
        return np.where(self.is_nominal[cells], 0, -np.inf)


class ChannelBorrowing(_ChannelAllocator):
    """Borrowing with directional locking (Zhang and Yum 1989).

    A cell assigns its nominal channels from the lowest. Then it borrows the highest channel of the
    neighbor with the most free ones, which locks that channel only where it would interfere. When a
    call ends, it releases a borrowed channel if it has one, and otherwise its highest nominal one.
    """

    def compute_priorities(self, interferers: Array, cells: Array, arriving: Array) -> Array:
        is_free = interferers[np.arange(len(cells)), cells] == 0
        channel_count = len(self.channels)
        groups = self.channels % _CLUSTER_SIZE
        lendable_counts = 1.0 * is_free @ (groups[:, None] == groups)
        arrival_priorities = np.where(
            self.is_nominal[cells],
            channel_count * (channel_count + 2) - self.channels,
            channel_count * lendable_counts + self.channels,
        )
        return np.where(
            arriving,
            arrival_priorities,
            np.where(self.is_nominal[cells], self.channels, 2 * channel_count - self.channels),
        )


class MaxAvailability(_ChannelAllocator):
    """Maximizes the free channels over all cells (Sivarajan, McEliece and Ketchum 1990)."""

    def compute_priorities(self, interferers: Array, cells: Array, arriving: Array) -> Array:
        neighbors = self.model.afterstates.neighbors[cells]
        neighbor_interferers = interferers[np.arange(len(cells))[:, None], neighbors]
        affected_cell_counts = (
            (neighbor_interferers == ~arriving[..., None]) & (neighbors >= 0)[..., None]
        ).sum(axis=1)
        return np.asarray(np.where(arriving, -affected_cell_counts, affected_cell_counts))
