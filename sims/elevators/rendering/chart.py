"""A space-time diagram of the cars, above a histogram of the episode's waits."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from simyard.sims.elevators.rendering.episode import ElevatorEpisode
from simyard.sims.rendering.palette import CATEGORICAL_COLORS

_TIME_SAMPLE_COUNT = 6000


def plot_episode(episode: ElevatorEpisode) -> Figure:
    figure = Figure(figsize=(12, 8), layout="constrained")
    trajectory_axes, histogram_axes = figure.subplots(2, height_ratios=(2, 1))
    passengers = episode.passengers
    settings = episode.model.settings
    start, end = episode.clip_interval
    visible = passengers[(passengers["boarding_time"] > start) & (passengers["arrival_time"] < end)]
    wait_intervals = (
        visible["origin"] + 1,
        visible["arrival_time"] / 60,
        visible["boarding_time"] / 60,
    )
    trajectory_axes.hlines(
        *wait_intervals, color="black", alpha=0.15, linewidth=5, label="people waiting"
    )
    times = np.linspace(start, end, _TIME_SAMPLE_COUNT)
    for car_index in range(settings.cars):
        color = np.divide(CATEGORICAL_COLORS[car_index % len(CATEGORICAL_COLORS)], 255)
        label = f"car {car_index + 1}" if settings.cars <= len(CATEGORICAL_COLORS) else None
        trajectory_axes.plot(
            times / 60, episode.get_car_positions(car_index, times) + 1, color=color, label=label
        )
    trajectory_axes.set(xlim=(start / 60, end / 60), xlabel="minute", ylabel="floor")
    trajectory_axes.set_title(f"The cars, under the {settings.rules} rules")
    trajectory_axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    trajectory_axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)

    waits = passengers["boarding_time"] - passengers["arrival_time"]
    histogram_axes.hist(
        waits, 40, range=(0, max(waits.max(), 1)), color="#9aa7b8", edgecolor="white"
    )
    statistics = {"mean": (waits.mean(), "-"), "95th percentile": (np.percentile(waits, 95), "--")}
    for name, (value, style) in statistics.items():
        histogram_axes.axvline(value, color="black", linestyle=style, label=f"{name} {value:.1f} s")
    histogram_axes.set(xlabel="wait, s", ylabel="passengers", title=f"All {len(waits):,} waits")
    histogram_axes.legend(frameon=False)
    return figure
