"""The overhead camera: frame rendering and ball detection.

PyBullet renders the static background once. The keeper and the ball are ray-cast into a copy for
each frame, which is many times faster than rendering the whole scene with PyBullet.
"""

import math
from contextlib import closing
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from simyard.sims.common.arrays import Array
from simyard.sims.goalkeeper import pitch
from simyard.sims.jit.kernels import jit_cached
from simyard.sims.jit.vec3 import ZERO, Vec3, add_scaled, dot, get_row, rotate
from simyard.sims.rendering.camera import PinholeCamera
from simyard.sims.rendering.scene import SceneRenderer

OVERHEAD_CAMERA = PinholeCamera(
    (128, 80), eye=(0.4, 0, 1.5), target=(0.62, 0, 0), fov_degrees=38, up=(0, 1, 0)
)
_NOISE_BUFFER_FRAMES = 8  # Each frame's noise is a slice of a precomputed buffer of this length.
_BALL_SUPERSAMPLING = 3  # Rays per pixel along each axis
# Bounds on the threshold of red minus green over 2x2 pixels, which is 5 noise standard deviations.
_DETECTION_THRESHOLD_RANGE = 120, 300
_CENTROID_RADIUS = 3
BACKGROUND_COLOR = (60, 66, 74)


class CameraGeometry(NamedTuple):
    eye: Array
    pixel_to_ray: Array
    """Maps (column, row, 1) to the ray direction through that image point."""
    ray_to_pixel: Array
    """The inverse of `pixel_to_ray`."""


class CameraSensor:
    """`frames` is uint8, [num_envs, 3, rows, columns]."""

    def __init__(self, num_envs: int, noise_std: float) -> None:
        self._background = _render_background()
        self._threshold = int(np.clip(5 * 8**0.5 * 255 * noise_std, *_DETECTION_THRESHOLD_RANGE))
        self._noise_buffer = make_noise_buffer(noise_std, self._background.size)
        pixel_to_ray = OVERHEAD_CAMERA.get_ray_matrix()
        self._geometry = CameraGeometry(
            np.array([OVERHEAD_CAMERA.eye], float), pixel_to_ray, np.linalg.inv(pixel_to_ray)
        )
        self.frames = np.zeros((num_envs, *self._background.shape), np.uint8)

    def capture_frames(
        self, indices: Array, ball_positions: Array, keeper_positions: Array, noise_fractions: Array
    ) -> None:
        """Render `frames[indices]`. `noise_fractions`, in [0, 1), selects each frame's noise."""
        noise_offsets = (
            noise_fractions * (len(self._noise_buffer) - self._background.size)
        ).astype(int)
        ball_positions = np.ascontiguousarray(ball_positions)
        keeper_positions = np.ascontiguousarray(keeper_positions)
        _render_frames(
            self.frames,
            indices,
            self._background,
            self._geometry,
            ball_positions,
            keeper_positions,
            self._noise_buffer,
            noise_offsets,
        )

    def locate_ball(self, indices: Array) -> Array:
        """Return the ball's (x, y) in m from `frames[indices]`; NaN where it is not detected."""
        pixels = _detect_ball(self.frames, indices, self._threshold)
        pixel_to_ray = self._geometry.pixel_to_ray
        rays = (pixel_to_ray[:, :2] * pixels[:, None]).sum(axis=2) + pixel_to_ray[:, 2]
        eye = self._geometry.eye
        return np.asarray((eye + rays * (pitch.BALL_RADIUS - eye[:, 2:]) / rays[:, 2:])[:, :2])


def make_noise_buffer(noise_std: float, frame_size: int) -> Array:
    """Return int16 pixel noise, of which each frame of `frame_size` values takes a slice."""
    noise = np.random.default_rng(0).normal(0, 255 * noise_std, _NOISE_BUFFER_FRAMES * frame_size)
    return noise.round().astype(np.int16)


@cache
def _render_background() -> Array:
    with closing(SceneRenderer(OVERHEAD_CAMERA, window=False)) as renderer:
        pitch.create_pitch_visuals(renderer.client)
        image = Image.new("RGB", OVERHEAD_CAMERA.size, BACKGROUND_COLOR)
        renderer.render_onto(image, supersampling=3)
    return np.ascontiguousarray(np.asarray(image).transpose(2, 0, 1))


@jit_cached
def _render_frames(
    frames: Array,
    indices: Array,
    background: Array,
    geometry: CameraGeometry,
    ball_positions: Array,
    keeper_positions: Array,
    noise_buffer: Array,
    noise_offsets: Array,
) -> None:
    flat_background = background.reshape(-1)
    for k in range(len(indices)):
        frame = frames[indices[k]]
        values = frame.reshape(-1)
        noise = noise_buffer[noise_offsets[k] :]
        for pixel in range(len(values)):
            values[pixel] = flat_background[pixel]
        _draw_bodies(
            frame,
            geometry,
            get_row(ball_positions, k),
            (pitch.KEEPER_X, keeper_positions[k], pitch.KEEPER_HALF_EXTENTS[2]),
        )
        for pixel in range(len(values)):
            values[pixel] = min(
                max(np.int16(values[pixel] + noise[pixel]), np.int16(0)), np.int16(255)
            )


@jit_cached
def _draw_bodies(frame: Array, geometry: CameraGeometry, ball: Vec3, keeper: Vec3) -> None:
    """Draw the keeper, and then the ball where the keeper does not occlude it."""
    eye = get_row(geometry.eye, 0)
    for is_ball in (False, True):
        center, radius = (
            (ball, pitch.BALL_RADIUS) if is_ball else (keeper, 1.4 * pitch.KEEPER_HALF_EXTENTS[1])
        )
        color, supersampling = (
            (pitch.BALL_COLOR, _BALL_SUPERSAMPLING) if is_ball else (pitch.KEEPER_COLOR, 1)
        )
        u, v, depth = rotate(geometry.ray_to_pixel, add_scaled(center, eye, -1.0))
        if depth < 0.1:
            continue
        pixel_radius = (
            1.2
            * radius
            / depth
            / math.hypot(geometry.pixel_to_ray[0, 1], geometry.pixel_to_ray[1, 1])
        )
        for r in range(
            max(int(v / depth - pixel_radius), 0),
            min(int(v / depth + pixel_radius) + 1, frame.shape[1]),
        ):
            for c in range(
                max(int(u / depth - pixel_radius), 0),
                min(int(u / depth + pixel_radius) + 1, frame.shape[2]),
            ):
                coverage = intensity = 0.0
                for sample in range(supersampling * supersampling):
                    column_offset = (sample % supersampling + 0.5) / supersampling
                    row_offset = (sample // supersampling + 0.5) / supersampling
                    ray = rotate(geometry.pixel_to_ray, (c + column_offset, r + row_offset, 1.0))
                    keeper_depth = _intersect_keeper(add_scaled(keeper, eye, -1.0), ray)
                    brightness = (
                        _shade_ball(add_scaled(ball, eye, -1.0), ray, keeper_depth)
                        if is_ball
                        else 0.9 * (keeper_depth < math.inf)
                    )
                    coverage = coverage + (brightness > 0) / supersampling**2
                    intensity = intensity + brightness / supersampling**2
                for channel in range(3):
                    background = (1 - coverage) * frame[channel, r, c]
                    frame[channel, r, c] = background + 255 * intensity * color[channel]


@jit_cached
def _intersect_keeper(center: Vec3, ray: Vec3) -> float:
    """Return the ray parameter at which `ray` hits the keeper's box, or infinity for a miss."""
    t_entry, t_exit = -math.inf, math.inf
    for axis in range(3):
        inverse_direction = 1 / (ray[axis] + 1e-12)
        half_span = pitch.KEEPER_HALF_EXTENTS[axis] * abs(inverse_direction)
        t_entry = max(t_entry, center[axis] * inverse_direction - half_span)
        t_exit = min(t_exit, center[axis] * inverse_direction + half_span)
    return t_entry if t_entry <= t_exit else math.inf


@jit_cached
def _shade_ball(center: Vec3, ray: Vec3, keeper_depth: float) -> float:
    """Return the ball's brightness under an overhead light, or 0 if missed or occluded."""
    t_closest = dot(center, ray) / dot(ray, ray)
    closest_offset = add_scaled(add_scaled(ZERO, ray, t_closest), center, -1.0)
    half_chord_squared = pitch.BALL_RADIUS**2 - dot(closest_offset, closest_offset)
    if half_chord_squared <= 0:
        return 0.0
    t_hit = t_closest - math.sqrt(half_chord_squared / dot(ray, ray))
    normal_z = (t_hit * ray[2] - center[2]) / pitch.BALL_RADIUS
    return 0.6 + 0.4 * max(normal_z, 0.0) if t_hit < keeper_depth else 0.0


@jit_cached
def _detect_ball(frames: Array, indices: Array, threshold: int) -> Array:
    """Return the (column, row) centroid of the reddest blob, [n, 2]. Only the ball is orange."""
    _, _, rows, columns = frames.shape
    centroids = np.full((len(indices), 2), np.nan)
    redness = np.empty(columns, np.int16)
    for k in range(len(indices)):
        red, green = frames[indices[k], 0], frames[indices[k], 1]
        # Sum over 2x2 pixels, so that one noisy pixel does not exceed the threshold.
        peak_redness, peak_row, peak_column = threshold, -1, -1
        for r in range(rows - 1):
            row_max = np.int16(-999)
            for c in range(columns):
                redness[c] = (
                    np.int16(red[r, c])
                    + np.int16(red[r + 1, c])
                    - np.int16(green[r, c])
                    - np.int16(green[r + 1, c])
                )
                row_max = max(row_max, redness[c])
            if 2 * row_max > peak_redness:
                for c in range(columns - 1):
                    if redness[c] + redness[c + 1] > peak_redness:
                        peak_redness, peak_row, peak_column = redness[c] + redness[c + 1], r, c
        if peak_row < 0:
            continue
        weight_sum = column_moment = row_moment = 0.0
        for r in range(
            max(peak_row - _CENTROID_RADIUS + 1, 0), min(peak_row + _CENTROID_RADIUS + 1, rows)
        ):
            for c in range(
                max(peak_column - _CENTROID_RADIUS + 1, 0),
                min(peak_column + _CENTROID_RADIUS + 1, columns),
            ):
                weight = max(float(red[r, c]) - float(green[r, c]) - 5.0, 0.0)
                weight_sum += weight
                column_moment += weight * (c + 0.5)
                row_moment += weight * (r + 0.5)
        centroids[k, 0], centroids[k, 1] = column_moment / weight_sum, row_moment / weight_sum
    return centroids
