"""A per-axis Kalman filter that tracks the ball from delayed, noisy and missing detections."""

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.goalkeeper import pitch

REBOUND_VELOCITY_FACTORS = np.array([0.92, -0.9])
"""The factors on (vx, vy) of a typical wall rebound, measured some tenths of a second later."""
_PRIOR_MEAN = np.array([[1.25, 0], [-1.8, 0]])
_PRIOR_STD = np.array([[0.2, 0.3], [0.6, 1.3]])
_MEASUREMENT_STD = 0.002
_ACCELERATION_STD = np.array([1.0, 1.0])  # m/s^2, from the sliding friction of a spinning ball
_REBOUND_VELOCITY_STD = 0.1  # m/s


def predict_ball_motion(
    positions: Array, velocities: Array, seconds: Array | float
) -> tuple[Array, Array, Array]:
    """Return (positions, velocities, hit_wall) at constant velocity, with at most one rebound."""
    seconds = np.broadcast_to(seconds, len(positions))
    free_positions = positions + velocities * seconds[:, None]
    overshoot = (np.abs(free_positions[:, 1]) - pitch.WALL_Y) * (
        free_positions[:, 1] * velocities[:, 1] > 0
    )
    hit_wall = overshoot > 0
    seconds_after_hit = (
        np.minimum(overshoot / (np.abs(velocities[:, 1]) + 1e-9), seconds) * hit_wall
    )
    new_velocities = np.where(hit_wall[:, None], velocities * REBOUND_VELOCITY_FACTORS, velocities)
    return (
        free_positions + (new_velocities - velocities) * seconds_after_hit[:, None],
        new_velocities,
        hit_wall,
    )


class BallTracker:
    """State arrays are [num_envs, 2] for x and y, at the capture time of the newest frame."""

    def __init__(self, num_envs: int) -> None:
        self.positions, self.velocities = np.zeros((2, num_envs, 2))
        self._position_variance, self._velocity_variance, self._covariance = np.zeros(
            (3, num_envs, 2)
        )
        self.missed_frames = np.zeros(num_envs)
        """The number of frames since the last detection."""

    @property
    def lateral_velocity_std(self) -> Array:
        """The standard deviation of the y velocity, in m/s."""
        return np.asarray(np.sqrt(self._velocity_variance[:, 1]))

    def reset_state(self, indices: Array, latency: float) -> None:
        """Set the prior of a shot's initial state, propagated back by `latency` seconds."""
        position, velocity = _PRIOR_MEAN
        position_variance, velocity_variance = _PRIOR_STD**2
        self.positions[indices] = position - latency * velocity
        self.velocities[indices] = velocity
        self._position_variance[indices] = position_variance + latency**2 * velocity_variance
        self._covariance[indices] = -latency * velocity_variance
        self._velocity_variance[indices] = velocity_variance
        self.missed_frames[indices] = 0

    def step_filter(self, detections: Array) -> None:
        """Predict one frame ahead and update with `detections` [num_envs, 2], NaN if missing."""
        dt = pitch.FRAME_SECONDS
        process_variance = (_ACCELERATION_STD * pitch.FRAME_SECONDS) ** 2
        self.positions, self.velocities, hit_wall = predict_ball_motion(
            self.positions, self.velocities, dt
        )
        process_variance = process_variance + hit_wall[:, None] * _REBOUND_VELOCITY_STD**2
        self._position_variance += 2 * dt * self._covariance + dt**2 * (
            self._velocity_variance + process_variance / 3
        )
        self._covariance += dt * (self._velocity_variance + process_variance / 2)
        self._velocity_variance += process_variance
        self._covariance[hit_wall, 1] *= 0.5

        is_detected = ~np.isnan(detections)
        innovation = np.where(is_detected, detections - self.positions, 0)
        position_gain, velocity_gain = (
            is_detected * covariance / (self._position_variance + _MEASUREMENT_STD**2)
            for covariance in (self._position_variance, self._covariance)
        )
        self.positions += position_gain * innovation
        self.velocities += velocity_gain * innovation
        self._velocity_variance -= velocity_gain * self._covariance
        self._covariance *= 1 - position_gain
        self._position_variance *= 1 - position_gain
        self.missed_frames = np.where(is_detected[:, 0], 0, self.missed_frames + 1)
