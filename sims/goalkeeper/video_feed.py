"""The frames that the keeper's policy receives with `task.sensing=pixels`."""

from collections.abc import Sequence

import numpy as np

from simyard.sims.arm.geometry.meshes import sample_sphere_directions
from simyard.sims.common.arrays import Array
from simyard.sims.goalkeeper import pitch
from simyard.sims.goalkeeper.camera import BACKGROUND_COLOR, make_noise_buffer
from simyard.sims.goalkeeper.settings import KeeperSettings
from simyard.sims.jit.kernels import jit_kernel
from simyard.sims.rendering.camera import PinholeCamera
from simyard.sims.rendering.camera_rig import CameraRig, Part, RigCamera, RigSpec
from simyard.sims.rendering.meshes import make_box_mesh, make_polytope_mesh

CAMERA = PinholeCamera((64, 40), (0.6, 0, 1.5), (0.67, 0, 0), fov_degrees=33, up=(0, 1, 0))
STACK_OFFSETS = np.array([0, 2, 5])
"""The delivered frames in an observation, counted back from the newest."""
_CAMERA_JITTER = 0.01  # m
_BALL_DIRECTION_COUNT = 40


def make_rig_spec() -> RigSpec:
    """Body 0 is the ball, and body 1 is the keeper."""

    def to_rgb(color: Sequence[float]) -> tuple[float, ...]:
        return tuple(255 * value for value in color)

    ball = make_polytope_mesh(pitch.BALL_RADIUS * sample_sphere_directions(_BALL_DIRECTION_COUNT))
    keeper = make_box_mesh(pitch.KEEPER_HALF_EXTENTS)
    static_parts = []
    for color, center, half_extents in pitch.get_pitch_boxes():
        mesh = make_box_mesh(half_extents)
        mesh.vertices[:] += center
        static_parts.append(Part(mesh, to_rgb(color)))
    return RigSpec(
        cameras={"camera": RigCamera(CAMERA, _CAMERA_JITTER)},
        parts=[Part(ball, to_rgb(pitch.BALL_COLOR)), Part(keeper, to_rgb(pitch.KEEPER_COLOR), 1)],
        background_color=BACKGROUND_COLOR,
        static_parts=static_parts,
    )


class VideoFeed:
    """A camera with noise, latency and dropped frames.

    A frame's number counts the captures since its episode began. It is -1 for the black frame
    that stands in until the first one is delivered.
    """

    def __init__(self, count: int, spec: RigSpec, settings: KeeperSettings) -> None:
        self.rig = CameraRig(count, spec, settings.appearance_spread)
        self._settings = settings
        shape = *CAMERA.size[::-1], 3
        self._noise_buffer = make_noise_buffer(settings.noise, int(np.prod(shape)))
        # A ring of the frames that were not dropped, in transit or delivered, and a black one.
        self._capacity = settings.delay + STACK_OFFSETS[-1] + 1
        self._frames = np.zeros((count, self._capacity + 1, *shape), np.uint8)
        self._frame_numbers = np.full((count, self._capacity + 1), -1)
        self._capture_counts = np.zeros(count, int)
        self._stored_counts = np.zeros(count, int)

    def reset_envs(self, indices: Array, generators: Sequence[np.random.Generator]) -> None:
        self.rig.randomize_appearance(indices, generators)
        self._frame_numbers[indices] = -1
        self._capture_counts[indices] = 0
        self._stored_counts[indices] = 0

    def capture_frames(
        self, indices: Array, ball_positions: Array, keeper_positions: Array, samples: Array
    ) -> None:
        """`samples` [n, 2], uniform in [0, 1), select each frame's noise and whether it is lost."""
        self._capture_counts[indices] += 1
        is_kept = samples[:, 1] >= self._settings.dropped
        indices = indices[is_kept]
        body_frames = np.tile(np.eye(3, 4), (len(indices), 2, 1, 1))
        body_frames[:, 0, :, 3] = ball_positions[is_kept]
        body_frames[:, 1, :, 3] = pitch.KEEPER_X, 0, pitch.KEEPER_HALF_EXTENTS[2]
        body_frames[:, 1, 1, 3] = keeper_positions[is_kept]
        images = self.rig.render_images(indices, body_frames)["camera"]
        frame_size = self._frames[0, 0].size
        offsets = (samples[is_kept, 0] * (len(self._noise_buffer) - frame_size)).astype(int)
        _add_noise(images.reshape(-1, frame_size), self._noise_buffer, offsets)
        slots = self._stored_counts[indices] % self._capacity
        self._frames[indices, slots] = images
        self._frame_numbers[indices, slots] = self._capture_counts[indices] - 1
        self._stored_counts[indices] += 1

    def get_frames(self) -> tuple[Array, Array]:
        """Return the stacks [n, 3, rows, columns, 3], and each frame's age in seconds [n, 3]."""
        current_numbers = self._capture_counts[:, None] - 1
        is_in_transit = self._frame_numbers > np.maximum(current_numbers - self._settings.delay, -1)
        delivered_counts = (self._stored_counts - is_in_transit.sum(axis=1))[:, None]
        slots = np.maximum(delivered_counts - 1 - STACK_OFFSETS, 0) % self._capacity
        slots = np.where(delivered_counts > 0, slots, self._capacity)
        rows = np.arange(len(slots))[:, None]
        ages = (current_numbers - self._frame_numbers[rows, slots]) * pitch.FRAME_SECONDS
        return self._frames[rows, slots], ages.astype(np.float32)


@jit_kernel
def _add_noise(images: Array, noise_buffer: Array, offsets: Array) -> None:
    for k in range(len(images)):
        values = images[k]
        noise = noise_buffer[offsets[k] :]
        for i in range(len(values)):
            values[i] = min(max(np.int16(values[i] + noise[i]), np.int16(0)), np.int16(255))
