"""Recognizing images among observations, and sizing a convolutional encoder for each."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

_MIN_SIDE = 5
_MIN_PICTURE_SIDE = 16  # A smaller matrix, or unbounded array, is more likely a table of features.
_MAX_GRID_SIDE = 20  # Up to this size each pixel is taken to be a cell, as on a board.
_MAX_CHANNELS = 128
_MAX_OUTPUT_CELLS = 64


class ConvLayer(NamedTuple):
    kernel: int
    stride: int
    """Either 1, without padding, or `kernel`, with zeros after the last row and column."""
    channels: int

    def get_output_side(self, side: int) -> int:
        return side - self.kernel + 1 if self.stride == 1 else -(-side // self.kernel)


@dataclass(frozen=True)
class ImageSpec:
    """The layout of an image leaf, and its encoder's layers."""

    frames: int
    height: int
    width: int
    frame_channels: int
    channels_first: bool
    scale: float | None
    """The factor that maps pixels into [-1, 1]. If None, they become sign(x) log(1 + |x|)."""
    layers: tuple[ConvLayer, ...]
    dtype: str = "float32"
    """The type in which an exported graph takes the image: bool, uint8 or float32."""

    @classmethod
    def from_space(cls, space: spaces.Box | spaces.MultiBinary) -> ImageSpec | None:
        """Return the spec of HW, HWC or CHW arrays, or of stacks of the latter two, or None."""
        shape = tuple(map(int, space.shape))
        if not (2 <= len(shape) <= 4 and all(shape)):
            return None
        is_box = isinstance(space, spaces.Box)
        low, high = (float(space.low.min()), float(space.high.max())) if is_box else (0.0, 1.0)  # type: ignore[union-attr]
        if len(shape) == 2:
            # Tables of flags or of scaled features also span 0 to 1, but are rarely square.
            upper_bounds = (1, 255) if shape[0] == shape[1] else (255,)
            has_pixel_range = space.dtype == np.uint8 or (low == 0 and high in upper_bounds)
            if min(shape) < _MIN_PICTURE_SIDE or not has_pixel_range:
                return None
            shape = *shape, 1
        first, middle, last = shape[-3:]
        channels_first = first != middle and (middle == last or first < last)
        height, width, channels = (middle, last, first) if channels_first else shape[-3:]
        frames = math.prod(shape[:-3])
        bound = max(-low, high)
        min_side = _MIN_SIDE if bound <= 255 else _MIN_PICTURE_SIDE
        if min(height, width) < min_side or frames * channels > _MAX_CHANNELS:
            return None
        is_grid = max(height, width) <= _MAX_GRID_SIDE
        # A grid of small codes often declares 0 to 255, so its bounds do not give its scale.
        scale = 1 / bound if 0 < bound <= (1 if is_grid else 255) else None
        layers = _choose_layers(height, width, is_grid)
        dtype = str(space.dtype) if space.dtype in (np.bool_, np.uint8) else "float32"
        return cls(frames, height, width, channels, channels_first, scale, layers, dtype)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> ImageSpec:
        layers = tuple(ConvLayer(x["kernel"], x["stride"], x["channels"]) for x in data["layers"])
        return cls(
            frames=data["frames"],
            height=data["height"],
            width=data["width"],
            frame_channels=data["frame_channels"],
            channels_first=data["channels_first"],
            scale=data["scale"],
            layers=layers,
            dtype=data.get("dtype", "float32"),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "frames": self.frames,
            "height": self.height,
            "width": self.width,
            "frame_channels": self.frame_channels,
            "channels_first": self.channels_first,
            "scale": self.scale,
            "dtype": self.dtype,
            "layers": [
                {"kernel": kernel, "stride": stride, "channels": channels}
                for kernel, stride, channels in self.layers
            ],
        }

    @property
    def shape(self) -> tuple[int, int, int]:
        """The height, width and channels of a result of `convert_pixels`."""
        return self.height, self.width, self.frames * self.frame_channels

    def convert_pixels(self, xp: Any, pixels: Any) -> Any:
        """Return a batch as scaled float32 [batch, *shape], with frames as groups of channels."""
        if self.channels_first:
            planes = xp.reshape(pixels, (-1, self.shape[2], self.height * self.width))
            pixels = xp.transpose(planes, (0, 2, 1))
        elif self.frames > 1:
            shape = -1, self.frames, self.height * self.width, self.frame_channels
            pixels = xp.transpose(xp.reshape(pixels, shape), (0, 2, 1, 3))
        x = xp.astype(xp.reshape(pixels, (-1, *self.shape)), np.float32)
        return xp.sign(x) * xp.log1p(xp.abs(x)) if self.scale is None else x * self.scale


def _choose_layers(height: int, width: int, is_grid: bool) -> tuple[ConvLayer, ...]:
    """Overlapping kernels suit a grid's neighbors. On a picture they cost too much for a CPU."""
    layers = [ConvLayer(3, 1, 16) if is_grid else ConvLayer(4, 4, 16)]
    while True:
        height, width = map(layers[-1].get_output_side, (height, width))
        if height * width <= _MAX_OUTPUT_CELLS and (is_grid or len(layers) > 1):
            return tuple(layers)
        kernel = 3 if height % 3 == width % 3 == 0 and height * width > 256 else 2
        layers.append(ConvLayer(kernel, kernel, 32))
