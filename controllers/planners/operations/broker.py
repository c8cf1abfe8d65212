"""The broker's two baselines, and its upper bound."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from simyard.controllers.agent import Planner
from simyard.sims.common.arrays import Array


class Cash(Planner):
    """Never buys the stock."""

    reads = ("holding",)
    holding = 0

    def act(self, observations: Any) -> Array:
        return np.full_like(self.read(observations, "holding"), self.holding)


class BuyAndHold(Cash):
    """Buys the stock on the first day and never sells."""

    holding = 1


class Foresight(Planner):
    """Knows all future prices, and trades only where the gain covers the commission."""

    reads = ("best",)

    @classmethod
    def task_settings(cls, overrides: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**overrides, "foresight": True}

    def act(self, observations: Any) -> Array:
        return self.read(observations, "best")
