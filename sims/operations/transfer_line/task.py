"""A transfer line of machines that wear and fail, and must meet demand with little inventory."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces

from simyard.sims.common.arrays import Array, validate_discrete_actions
from simyard.sims.jit.kernels import jit_kernel
from simyard.sims.jit.rng import sample_uniform
from simyard.sims.operations.continuing_task import ContinuingTask
from simyard.sims.operations.transfer_line.afterstates import (
    FAILED,
    IN_MAINTENANCE,
    WEAR_LEVELS,
    MachineAction,
    TransferLineAfterstates,
    apply_actions,
)
from simyard.sims.operations.transfer_line.settings import TransferLineSettings
from simyard.sims.world import Model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WARM_UP_PERIODS = 200


class LineParameters(NamedTuple):
    capacity: int
    demand_probability: float
    lost_sale_cost: float
    wear_probability: float
    base_failure_probability: float
    mean_repair_periods: float
    mean_maintenance_periods: float


class TransferLineModel(Model[TransferLineSettings]):
    def __init__(self, settings: TransferLineSettings) -> None:
        super().__init__(settings)
        self.afterstates = TransferLineAfterstates(settings.machines, settings.capacity)


class TransferLine(ContinuingTask[TransferLineModel, TransferLineSettings]):
    """An infeasible action leaves its machine idle."""

    settings_class = TransferLineSettings
    model_class = TransferLineModel
    metrics = ("cost", "stock", "demand_met", "failures")
    period = 1.0

    def __init__(self, num_envs: int, model: TransferLineModel) -> None:
        settings = model.settings
        counter_names = ("stock", "demanded", "lost", "failures")
        super().__init__(num_envs, model, counter_names, _WARM_UP_PERIODS, settings.episode_steps)
        self.action_space = spaces.MultiDiscrete([len(MachineAction)] * settings.machines)
        self.observation_space = model.afterstates.space  # type: ignore[union-attr]
        self._parameters = LineParameters(
            capacity=settings.capacity,
            demand_probability=settings.demand,
            lost_sale_cost=settings.lost_cost,
            wear_probability=settings.wear,
            base_failure_probability=settings.hazard,
            mean_repair_periods=settings.repair,
            mean_maintenance_periods=settings.maintenance,
        )
        self._conditions, self._buffers = np.zeros((2, num_envs, settings.machines), np.int64)

    def reset_to_empty(self, indices: Array) -> None:
        self._conditions[indices] = self._buffers[indices] = 0

    def apply(self, actions: Array) -> None:
        validated_actions = validate_discrete_actions(actions, len(MachineAction))
        _step_kernel(
            self._parameters, self.records, self._conditions, self._buffers, validated_actions
        )

    def compute_metrics(self, elapsed_time: Array) -> dict[str, Array]:
        records = self.records
        return {
            "cost": (records["stock"] + self._parameters.lost_sale_cost * records["lost"])
            / elapsed_time,
            "stock": records["stock"] / elapsed_time,
            "demand_met": 1 - records["lost"] / np.maximum(records["demanded"], 1),
            "failures": records["failures"],
        }

    def observe(self) -> Any:
        return {"conditions": self._conditions, "buffers": self._buffers}

    def get_snapshot(self, index: int) -> Any:
        return np.array([self._conditions[index], self._buffers[index]])

    def plot_episode(self, figure: Figure, snapshots: list[Any], snapshot_count: int) -> None:
        from matplotlib import colormaps, colors

        stock_axes, condition_axes = figure.subplots(2, sharex=True, height_ratios=(2, 1))
        table = np.array(snapshots)
        conditions, buffers = table[:snapshot_count].transpose(1, 2, 0)
        labels = [f"after machine {machine + 1}" for machine in range(len(buffers))]
        stock_axes.stackplot(range(snapshot_count), buffers, labels=labels, step="mid", linewidth=0)
        stock_axes.set(ylim=(0, 1.25 * table[:, 1].sum(axis=1).max() + 1), ylabel="parts in stock")
        stock_axes.legend(ncols=3, loc="upper left", frameon=False)
        colormap = colors.ListedColormap(
            [*colormaps["Greys"](np.linspace(0.05, 0.7, WEAR_LEVELS)), "C0", "C3"]
        )
        extent = -0.5, snapshot_count - 0.5, len(buffers) + 0.5, 0.5
        condition_axes.imshow(
            conditions,
            colormap,
            vmin=0,
            vmax=FAILED,
            extent=extent,
            aspect="auto",
            interpolation="none",
        )
        condition_axes.set(
            xlim=(0, len(snapshots)),
            xlabel="period",
            ylabel="machine",
            yticks=range(1, len(buffers) + 1),
        )
        condition_axes.set_title("Grey is wear, blue maintenance, and red a failure", size=10)


@jit_kernel
def _step_kernel(
    parameters: LineParameters, records: Array, conditions: Array, buffers: Array, actions: Array
) -> None:
    for env_index, record in enumerate(records):
        working_bits = apply_actions(
            conditions[env_index], buffers[env_index], parameters.capacity, actions[env_index]
        )
        stock = 0
        for machine, condition in enumerate(conditions[env_index]):
            sample = sample_uniform(record)
            stock += buffers[env_index, machine]
            if condition >= IN_MAINTENANCE:
                mean_downtime = (
                    parameters.mean_repair_periods
                    if condition == FAILED
                    else parameters.mean_maintenance_periods
                )
                conditions[env_index, machine] *= sample * mean_downtime >= 1
            elif working_bits >> machine & 1:
                failure_probability = parameters.base_failure_probability * 3**condition
                if sample < failure_probability:
                    conditions[env_index, machine] = FAILED
                    record.failures += 1
                elif (
                    sample
                    < failure_probability + (1 - failure_probability) * parameters.wear_probability
                ):
                    conditions[env_index, machine] = min(condition + 1, WEAR_LEVELS - 1)
        demanded = sample_uniform(record) < parameters.demand_probability
        lost = demanded and buffers[env_index, -1] == 0
        buffers[env_index, -1] -= demanded and not lost
        record.stock += stock
        record.demanded += demanded
        record.lost += lost
        record.reward = -stock - parameters.lost_sale_cost * lost
        record.duration = 1
