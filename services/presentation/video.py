"""Video encoding with ffmpeg."""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np

from simyard.controllers.learning.common.fork_warnings import suppress_fork_warnings
from simyard.sims.common.errors import RunError

VIDEO_FORMATS: dict[str, dict[str, Any]] = {
    ".mp4": {
        "codec": "libx264",
        "macro_block_size": 2,
        "output_params": [
            *("-preset", "superfast", "-crf", "21", "-movflags", "+faststart"),
            # One thread keeps up with rendering, and costs less than several.
            *("-threads", "1", "-sws_flags", "fast_bilinear"),
        ],
    },
    ".gif": {
        "codec": "gif",
        "pix_fmt_out": "pal8",
        "macro_block_size": 1,
        "output_params": ["-vf", "split[a][b];[a]palettegen[p];[b][p]paletteuse=dither=none"],
    },
}


def encode_video(frames: Iterator[Any], fps: float, path: Path) -> None:
    first_frame = next(frames)
    options = {"fps": fps, "quality": None, "ffmpeg_log_level": "error"}
    # An absolute path cannot be parsed by ffmpeg as an option or a protocol.
    writer = imageio_ffmpeg.write_frames(
        str(path.absolute()),
        first_frame.shape[1::-1],
        **options,
        **VIDEO_FORMATS[path.suffix.lower()],
    )
    with closing(writer), suppress_fork_warnings():
        writer.send(None)
        for frame in chain([first_frame], frames):
            writer.send(np.ascontiguousarray(frame[..., :3], np.uint8))
    if not path.stat().st_size:
        raise RunError(f"ffmpeg could not encode the {path.suffix} video in {path.parent}.")
