"""The observation space and the video inset of the tasks with `task.sensing=pixels`."""

from collections.abc import Iterable, Mapping

import numpy as np
from gymnasium.spaces import Box, Dict
from PIL import Image

from simyard.sims.common.arrays import Array
from simyard.sims.common.fields import OBSERVATION_BOUND

_INSET_MARGIN = 10  # Pixels
_INSET_HEIGHT = 120


def make_sensor_space(observations: Mapping[str, Array]) -> Dict:
    """Return the space of one row of `observations`, whose arrays are uint8 or float32."""
    return Dict(
        {
            key: Box(0, 255, rows.shape[1:], np.uint8)
            if rows.dtype == np.uint8
            else Box(-OBSERVATION_BOUND, OBSERVATION_BOUND, rows.shape[1:], np.float32)
            for key, rows in observations.items()
        }
    )


def paste_insets(image: Image.Image, frames: Iterable[Array]) -> None:
    """Paste enlarged RGB `frames` along the bottom of `image`, from the left."""
    left = _INSET_MARGIN
    for frame in frames:
        size = frame.shape[1] * _INSET_HEIGHT // len(frame), _INSET_HEIGHT
        inset = Image.fromarray(frame).resize(size, Image.Resampling.NEAREST)
        image.paste(inset, (left, image.height - _INSET_HEIGHT - _INSET_MARGIN))
        left += inset.width + _INSET_MARGIN
