"""The video frames and the chart of a recorded episode."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.elevators.rendering.episode import ElevatorEpisode

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FRAME_SECONDS = 0.5
_MAX_FRAMES = 1200


class ElevatorReplay(ElevatorEpisode):
    fps = 20.0

    def frames(self) -> Iterator[Array]:
        """Return RGB frames at ten times real time, or faster if the clip is long."""
        from simyard.sims.elevators.rendering.renderer import ElevatorRenderer

        start, end = self.clip_interval
        renderer = ElevatorRenderer(self)
        frame_count = min(int((end - start) / _FRAME_SECONDS) + 2, _MAX_FRAMES)
        return map(renderer.render_frame, np.linspace(start, end, frame_count).tolist())

    def chart(self) -> Figure:
        from simyard.sims.elevators.rendering.chart import plot_episode

        return plot_episode(self)
