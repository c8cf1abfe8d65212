"""The `broker` task. Each day all the capital is in cash (0) or in the stock (1)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from simyard.sims.afterstates import Afterstates, Candidates
from simyard.sims.common.arrays import Array, validate_discrete_actions
from simyard.sims.common.errors import InputError
from simyard.sims.jit.kernels import jit_kernel
from simyard.sims.operations.broker.prices import load_prices
from simyard.sims.operations.broker.settings import BrokerSettings
from simyard.sims.rendering.chart_world import ChartWorld
from simyard.sims.world import Model, Outcome

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SYNTHETIC_SOURCES = "sinusoid", "random-walk"
_SINUSOID_AMPLITUDE = 0.1
_SINUSOID_PERIOD_RANGE = (15, 40)
_VOLATILITY = 0.01
_MIN_DAYS = 10


@dataclass(frozen=True)
class BrokerAfterstates(Afterstates):
    """The most recent log returns, and the holding after the trade."""

    window: int
    commission: float

    @property
    def history(self) -> int:  # type: ignore[override]
        return self.window

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.window + 1

    @property
    def space(self) -> spaces.Dict:
        log_returns = spaces.Box(-1000, 1000, (self.window,), np.float32)
        return spaces.Dict({"changes": log_returns, "holding": spaces.Discrete(2)})

    def candidates(self, observations: Any) -> Candidates:
        log_returns, holding = (
            observations[key].repeat(2, axis=0) for key in ("changes", "holding")
        )
        actions = np.arange(len(holding)) % 2
        features = np.hstack([log_returns, actions[:, None]], dtype=np.float32)
        rewards = np.log1p(-self.commission) * (actions != holding)
        return Candidates(
            np.arange(0, len(actions) + 1, 2), features, rewards, actions < 0, actions
        )


class BrokerModel(Model[BrokerSettings]):
    gamma = 0.7
    afterstates: BrokerAfterstates

    def __init__(self, settings: BrokerSettings) -> None:
        super().__init__(settings)
        self.afterstates = BrokerAfterstates(settings.window, settings.commission)
        self.price_source = settings.prices.lower().replace("_", "-")
        self.price_history = None
        if self.price_source not in _SYNTHETIC_SOURCES:
            self.price_history = load_prices(settings.prices, settings.column)
            self.files["prices"] = self.price_history
            day_count = len(self.price_history.prices) - 1
            self.train_days = round(settings.split * day_count)
            """The number of daily returns that are available for training."""
            self.test_days = day_count - self.train_days
            if min(self.train_days - settings.window, self.test_days) < _MIN_DAYS:
                raise InputError(
                    f"{settings.prices} has {day_count + 1} prices. With this task.split and "
                    f"task.window, that leaves under {_MIN_DAYS} days for training or evaluation."
                )

    def get_notes(self) -> list[str]:
        if not self.price_history:
            return []
        return [
            f"Scores are for the last {self.test_days:,} days, after the {self.train_days:,} that "
            "are for training. This is one price path, so the intervals do not generalize."
        ]

    def check_trained_model(self, build_trained_model: Callable[[], Any]) -> None:
        if self.price_history and (trained_model := build_trained_model()).price_history:
            last_training_time = trained_model.price_history.timestamps[trained_model.train_days]
            test_times = self.price_history.timestamps[self.train_days + 1 :]
            if overlap_days := (test_times <= last_training_time).sum():
                raise InputError(
                    f"{overlap_days:,} of the {self.test_days:,} test days are no later than those "
                    "that this run trained on. Raise task.split, or give a file of later prices."
                )


class Broker(ChartWorld[BrokerModel, BrokerSettings]):
    """The reward is the change in log capital."""

    settings_class = BrokerSettings
    model_class = BrokerModel
    metrics = ("trades", "invested")
    period = 1.0

    def __init__(self, num_envs: int, model: BrokerModel) -> None:
        super().__init__(num_envs, model)
        self.action_space = spaces.Discrete(2)
        self.privileged = ("best",) if self.settings.foresight else ()
        privileged_spaces = dict.fromkeys(self.privileged, self.action_space)
        self.observation_space = spaces.Dict({**model.afterstates.space, **privileged_spaces})
        self._day, self._holding, self._trade_counts, self._invested_days = np.zeros(
            (4, num_envs), np.int64
        )
        self._rewards = np.zeros(num_envs)
        self._env_indices = np.arange(num_envs)
        self._is_training = False
        self._log_commission = np.log1p(-self.settings.commission)
        self._historical_returns = (
            np.diff(np.log(model.price_history.prices)) if model.price_history else np.zeros(0)
        )
        self._allocate_buffers(
            model.test_days if model.price_history else self.settings.episode_steps
        )

    def enable_training_mode(self, self_play: bool) -> None:
        self._is_training = True
        if len(self._historical_returns):
            self._allocate_buffers(
                min(self.settings.episode_steps, self.model.train_days - self.settings.window)
            )

    def reset_state(self, indices: Array) -> None:
        length = self._log_returns.shape[1]
        window = self.settings.window
        if len(self._historical_returns):
            start_days = np.full(len(indices), self.model.train_days - window)
            if self._is_training:
                start_days = self.uniform(indices, 0, self.model.train_days - length + 1).astype(
                    int
                )
            log_returns = self._historical_returns[start_days[:, None] + np.arange(length)]
        elif self.model.price_source == "sinusoid":
            periods = self.uniform(indices, *_SINUSOID_PERIOD_RANGE, 1)
            phases = self.uniform(indices, 0, 1, 1)
            log_returns = np.diff(
                np.log1p(
                    _SINUSOID_AMPLITUDE
                    * np.sin(2 * np.pi * (np.arange(length + 1) / periods + phases))
                )
            )
        else:
            log_returns = _VOLATILITY * self.normal(indices, length)
        self._log_returns[indices] = log_returns
        self._day[indices] = 0
        self._holding[indices] = 0
        self._trade_counts[indices] = 0
        self._invested_days[indices] = 0
        self._rewards[indices] = 0
        if self.settings.foresight:
            _solve_optimal_holdings(
                self._log_returns[:, window:], self._log_commission, indices, self._optimal_holdings
            )

    def apply(self, actions: Array) -> None:
        holding = validate_discrete_actions(actions, 2)
        day = np.minimum(self._day, self._episode_days - 1)
        log_return = self._log_returns[self._env_indices, self.settings.window + day]
        traded = holding != self._holding
        self._rewards = self._log_commission * traded + holding * log_return
        self._holding = holding
        self._day = day + 1
        self._trade_counts += traded
        self._invested_days += holding

    def compute_outcome(self) -> Outcome:
        truncated = self._day >= self._episode_days
        info = {"trades": self._trade_counts, "invested": self._invested_days / self._episode_days}
        return Outcome(self._rewards, np.zeros_like(truncated), truncated, info)

    def observe(self) -> Any:
        window_days = self._day[:, None] + np.arange(self.settings.window)[::-1]
        observations = {
            "changes": np.take_along_axis(self._log_returns, window_days, 1).astype(np.float32),
            "holding": self._holding,
        }
        return observations | dict.fromkeys(
            self.privileged, self._optimal_holdings[self._env_indices, self._day, self._holding]
        )

    def get_snapshot(self, index: int) -> Any:
        log_return = self._log_returns[index, self.settings.window + self._day[index] - 1] * (
            self._day[index] > 0
        )
        return log_return, self._rewards[index], self._holding[index]

    def plot_episode(self, figure: Figure, snapshots: list[Any], snapshot_count: int) -> None:
        price_axes, capital_axes = figure.subplots(2, sharex=True)
        table = np.array(snapshots)
        for axes, series, name in zip(
            (price_axes, capital_axes),
            np.exp(table[:, :2].cumsum(axis=0)).T,
            ("price", "capital"),
            strict=True,
        ):
            axes.plot(series[:snapshot_count])
            axes.set(ylim=(0.98 * series.min(), 1.02 * series.max()), ylabel=f"{name}, from 1")
        holdings = table[:snapshot_count, 2]
        price_axes.fill_between(
            range(snapshot_count),
            holdings,
            step="pre",
            color="C2",
            alpha=0.2,
            linewidth=0,
            transform=price_axes.get_xaxis_transform(),
        )
        price_axes.set_title("Green is where the stock is held", size=10)
        capital_axes.set(xlim=(0, len(snapshots)), xlabel="day")

    def _allocate_buffers(self, days: int) -> None:
        self._episode_days = days
        self._log_returns = np.zeros((self.count, self.settings.window + days))
        self._optimal_holdings = np.zeros((self.count, days + 1, 2), np.int64)


@jit_kernel
def _solve_optimal_holdings(
    log_returns: Array, log_commission: float, indices: Array, optimal_holdings: Array
) -> None:
    """Fill in the optimal next holding for each day and holding, by backward induction."""
    for env_index in indices:
        cash_value = stock_value = 0.0
        for day in range(log_returns.shape[1] - 1, -1, -1):
            stock_value += log_returns[env_index, day]
            optimal_holdings[env_index, day, 0] = stock_value + log_commission > cash_value
            optimal_holdings[env_index, day, 1] = stock_value >= cash_value + log_commission
            cash_value, stock_value = (
                max(cash_value, stock_value + log_commission),
                max(stock_value, cash_value + log_commission),
            )
