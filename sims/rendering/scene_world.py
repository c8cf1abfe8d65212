"""The base class of worlds that are rendered as a 3D scene."""

from pkgutil import resolve_name
from typing import Any, ClassVar

from simyard.sims.common.arrays import Array
from simyard.sims.world import Model, Plant, TaskSettings, World


class SceneWorld[ModelT: Model, SettingsT: TaskSettings, PlantT: Plant](
    World[ModelT, SettingsT, PlantT]
):
    renderer_class: ClassVar[str]
    """A "module:Class" path, imported on first use, so that headless runs do not load it."""
    _renderer: Any = None

    def draw(self, index: int, window: bool) -> Array | None:
        self._renderer = self._renderer or resolve_name(self.renderer_class)(self, window)
        frame: Array | None = self._renderer.render_frame(index)
        return frame

    def close(self) -> None:
        if self._renderer:
            self._renderer.close()
            self._renderer = None
