"""Time-optimal rest-to-rest motion profiles under speed, acceleration and jerk limits.

This is the low-level controller. The dispatcher only selects stops, and the drive determines the
deadline for each selection. A flight is the motion between two stops. Units are m and s.
"""

import math
from dataclasses import dataclass

import numpy as np

from simyard.sims.common.arrays import Array


@dataclass(frozen=True)
class Drive:
    speed: float
    acceleration: float
    jerk: float = math.inf

    def compute_flight_time(self, distance: Array) -> Array:
        ramp_time, pulse_time, cruise_time = self._compute_phase_durations(distance)
        return np.asarray(2 * (ramp_time + pulse_time) + cruise_time)

    def compute_commit_time(self, distance: Array) -> Array:
        """Return the last time to select this stop: when its profile diverges from longer ones."""
        ramp_time, pulse_time, cruise_time = self._compute_phase_durations(distance)
        # A flight that only just reaches top speed has no cruise, but follows the longer ones.
        reaches_top_speed = distance >= self.speed * (ramp_time + pulse_time) * (1 - 1e-12)
        return np.where(reaches_top_speed, ramp_time + pulse_time + cruise_time, pulse_time)

    def compute_position(self, distance: Array, seconds: Array) -> Array:
        """Return the distance covered `seconds` into a flight of length `distance`."""
        ramp_time, pulse_time, cruise_time = self._compute_phase_durations(distance)
        seconds = np.clip(seconds, 0, self.compute_flight_time(distance))

        def compute_ramp_response(elapsed: Array) -> Array:
            """Return the displacement due to a unit acceleration that rises over `ramp_time`."""
            time_in_ramp = np.clip(elapsed, 0, ramp_time)
            time_after_ramp = np.maximum(elapsed - ramp_time, 0)
            return np.asarray(
                time_in_ramp**3 / np.maximum(6 * ramp_time, 1e-12)
                + time_after_ramp * (time_after_ramp + ramp_time) / 2
            )

        braking_start = ramp_time + pulse_time + cruise_time
        profile = (
            compute_ramp_response(seconds)
            - compute_ramp_response(seconds - pulse_time)
            - compute_ramp_response(seconds - braking_start)
            + compute_ramp_response(seconds - braking_start - pulse_time)
        )
        return np.asarray(distance * profile / np.maximum(pulse_time * braking_start, 1e-12))

    def _compute_phase_durations(self, distance: Array) -> tuple[Array, Array, Array]:
        """Return the durations of the jerk ramp, the pulse until acceleration falls, and cruise."""
        peak_acceleration = min(self.acceleration, math.sqrt(self.speed * self.jerk))
        ramp_time = np.minimum(peak_acceleration / self.jerk, np.cbrt(distance / (2 * self.jerk)))
        # Without cruising, distance = peak_acceleration * pulse_time * (pulse_time + ramp_time).
        uncapped_pulse_time = np.maximum(
            (np.sqrt(ramp_time**2 + 4 * distance / peak_acceleration) - ramp_time) / 2, 0
        )
        pulse_time = np.where(
            ramp_time < peak_acceleration / self.jerk,
            ramp_time,
            np.minimum(uncapped_pulse_time, self.speed / peak_acceleration),
        )
        cruise_time = np.where(
            uncapped_pulse_time > self.speed / peak_acceleration,
            distance / self.speed - pulse_time - ramp_time,
            0,
        )
        return ramp_time, pulse_time, np.maximum(cruise_time, 0)
