"""An antialiased canvas for 2D video frames."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from simyard.sims.common.arrays import Array
from simyard.sims.rendering.palette import BACKGROUND_COLOR, TEXT_COLOR

FRAME_WIDTH = 560
_CAPTION_HEIGHT = 36
_SUPERSAMPLING = 2


class Canvas:
    """A captioned image, antialiased by supersampling. Coordinates are in output pixels."""

    def __init__(self, height: float, caption: str) -> None:
        scale = _SUPERSAMPLING
        size = FRAME_WIDTH * scale, (2 * round(height / 2) + _CAPTION_HEIGHT) * scale
        self._image = Image.new("RGB", size, BACKGROUND_COLOR)
        self._draw = ImageDraw.Draw(self._image)
        font = ImageFont.load_default(16 * scale)
        caption_position = 12 * scale, size[1] - _CAPTION_HEIGHT * scale / 2
        self._draw.text(caption_position, caption, TEXT_COLOR, font, "lm")

    def draw_line(self, points: Array, color: tuple[int, ...], width: float) -> None:
        coordinates = (_SUPERSAMPLING * points).ravel().tolist()
        self._draw.line(coordinates, color, round(_SUPERSAMPLING * width), "curve")

    def draw_circle(self, center: Array, radius: float, color: tuple[int, ...]) -> None:
        self._draw.circle((_SUPERSAMPLING * center).tolist(), _SUPERSAMPLING * radius, color)

    def draw_rectangle(self, corner: Array, opposite_corner: Array, color: tuple[int, ...]) -> None:
        corners = _SUPERSAMPLING * np.sort([corner, opposite_corner], axis=0)
        self._draw.rectangle(corners.ravel().tolist(), color)

    def to_array(self) -> Array:
        """Return the downsampled RGB image, [height, width, 3]."""
        return np.asarray(self._image.reduce(_SUPERSAMPLING))
