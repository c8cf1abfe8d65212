"""The base class of worlds that are rendered as Matplotlib charts of the episode so far."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.world import Model, Outcome, TaskSettings, World

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_FRAMES = 40
_VIDEO_SECONDS = 10


@dataclass(frozen=True)
class ChartReplay:
    plot_episode: Callable[[Figure, list[Any], int], None]
    snapshots: list[Any]

    @property
    def fps(self) -> float:
        return max(min(len(self.snapshots), _MAX_FRAMES) / _VIDEO_SECONDS, 1)

    def chart(self) -> Figure:
        return self._make_figure(len(self.snapshots), "constrained")

    def render_frame(self) -> Array:
        return _rasterize_figure(self.chart())

    def frames(self) -> Iterator[Array]:
        """Yield frames in the final frame's layout, which keeps the axes fixed and saves time."""
        final_frame = _rasterize_figure(final_figure := self.chart())
        for snapshot_count in np.unique(
            np.linspace(1, len(self.snapshots), _MAX_FRAMES).astype(int)
        )[:-1]:
            figure = self._make_figure(int(snapshot_count), "none")
            for axes, final_axes in zip(figure.axes, final_figure.axes, strict=True):
                axes.set_position(final_axes.get_position(original=True))
            yield _rasterize_figure(figure)
        yield from (final_frame, final_frame)

    def _make_figure(self, snapshot_count: int, layout: Any) -> Figure:
        from matplotlib.figure import Figure

        figure = Figure((8, 4.8), layout=layout)
        self.plot_episode(figure, self.snapshots, snapshot_count)
        return figure


def _rasterize_figure(figure: Figure) -> Array:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas: Any = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


class ChartWorld[ModelT: Model = Any, SettingsT: TaskSettings = Any](World[ModelT, SettingsT]):
    def __init__(self, num_envs: int, model: ModelT) -> None:
        super().__init__(num_envs, model)
        self._snapshots: list[list[Any]] = []
        self._finished_snapshots: dict[int, list[Any]] = {}

    @abstractmethod
    def reset_state(self, indices: Array) -> None:
        """Start new episodes in the environments `indices`, as `World.begin` does."""

    @abstractmethod
    def compute_outcome(self) -> Outcome:
        """Return the outcome of the last command, as `World.conclude` does."""

    @abstractmethod
    def get_snapshot(self, index: int) -> Any:
        """Return a copy of the state that `plot_episode` needs from environment `index`."""

    @abstractmethod
    def plot_episode(self, figure: Figure, snapshots: list[Any], snapshot_count: int) -> None:
        """Plot the first `snapshot_count` snapshots. The rest are for fixing the axis limits."""

    def begin(self, indices: Array) -> None:
        self.reset_state(indices)
        for index in indices.tolist() if self._snapshots else ():
            self._finished_snapshots[index] = self._snapshots[index]
            self._snapshots[index] = [self.get_snapshot(index)]

    def conclude(self) -> Outcome:
        outcome = self.compute_outcome()
        for index, snapshots in enumerate(self._snapshots):
            snapshots.append(self.get_snapshot(index))
        return outcome

    def enable_rendering(self) -> None:
        self._snapshots = [[] for _ in range(self.count)]

    def draw(self, index: int, window: bool) -> Array:
        return ChartReplay(self.plot_episode, self._snapshots[index]).render_frame()

    def replay(self, index: int) -> ChartReplay:
        return ChartReplay(self.plot_episode, self._finished_snapshots[index])
