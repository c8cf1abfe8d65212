"""The goalkeeper task: shot sampling, observations, the reward and the success criterion."""

from types import MappingProxyType
from typing import Any

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.common.fields import ObservationLayout
from simyard.sims.common.keys import STATE_KEY
from simyard.sims.goalkeeper import pitch
from simyard.sims.goalkeeper.ball_tracker import BallTracker, predict_ball_motion
from simyard.sims.goalkeeper.camera import CameraSensor
from simyard.sims.goalkeeper.plant import KeeperPhysics, KeeperPlant
from simyard.sims.goalkeeper.settings import KeeperSettings
from simyard.sims.goalkeeper.video_feed import VideoFeed, make_rig_spec
from simyard.sims.rendering.pixel_sensing import make_sensor_space
from simyard.sims.rendering.scene_world import SceneWorld
from simyard.sims.world import Model, Outcome

_SHOT_X = 1.3
_MAX_SHOT_ANGLE = np.radians(48)
_MAX_SPIN_NOISE = 30.0
_CLEARANCE_DISTANCE = 0.1
_MAX_EPISODE_SECONDS = 3.0
_ENCODER_FIELDS = "keeper", "keeper_speed"
_BALL_FIELDS = {"ball": 2, "ball_velocity": 2, "arrival": 1, "heading": 1, "lead": 1}


class KeeperModel(Model[KeeperSettings]):
    def __init__(self, settings: KeeperSettings) -> None:
        super().__init__(settings)
        self.rig_spec = make_rig_spec() if settings.sensing == "pixels" else None

    def get_notes(self) -> list[str]:
        camera_keys = ("delay", "dropped", "noise") if self.settings.sensing == "state" else ()
        pixel_keys = () if self.rig_spec else ("appearance_spread",)
        return [
            *self.describe_ignored_settings(camera_keys, "without task.sensing=camera"),
            *self.describe_ignored_settings(pixel_keys, "without task.sensing=pixels"),
        ]


class Goalkeeper(SceneWorld[KeeperModel, KeeperSettings, KeeperPlant]):
    """An episode is one shot. The goal is as wide as the pitch, so every shot is on target."""

    settings_class = KeeperSettings
    model_class = KeeperModel
    metrics = ("miss",)
    period = pitch.FRAME_SECONDS
    renderer_class = "simyard.sims.goalkeeper.renderer:GoalkeeperRenderer"
    units = MappingProxyType(
        dict.fromkeys(("keeper", "ball", "heading"), "m")
        | dict.fromkeys(("keeper_speed", "ball_velocity", "doubt"), "m/s")
        | {"arrival": "s", "lead": "tanh(10 * (heading - keeper))", "missed": "frames"}
        | {"camera": "RGB from 0 to 255, the newest frame first", "frame_ages": "s"}
    )
    fields: ObservationLayout

    def __init__(self, num_envs: int, model: KeeperModel) -> None:
        super().__init__(num_envs, model)
        settings = self.settings
        self.physics = KeeperPhysics(num_envs)
        self.plant = KeeperPlant(num_envs, model, self.physics)
        uses_camera = settings.sensing == "camera"
        sizes = {"keeper": 1, "keeper_speed": 1, **_BALL_FIELDS, "doubt": 1, "missed": 1}
        self.fields = ObservationLayout(sizes, privileged=() if uses_camera else _BALL_FIELDS)
        self.camera = CameraSensor(num_envs, settings.noise) if uses_camera else None
        self._tracker = BallTracker(num_envs)
        self._latency = settings.delay * self.period
        # The delay line of detections that feeds the tracker, newest first.
        self.detections = np.zeros((num_envs, settings.delay + 1, 2))
        self.scored, self.saved = np.zeros((2, num_envs), bool)
        self._miss_distances, self._previous_clock = np.zeros((2, num_envs))
        self._previous_offsets = np.zeros((num_envs, 2))
        self.observation_space = self.fields.make_space()
        self.video_feed = VideoFeed(num_envs, model.rig_spec, settings) if model.rig_spec else None
        if self.video_feed:
            self.critic_only = (STATE_KEY,)
            self.observation_space = make_sensor_space(self.observe())

    def begin(self, indices: Array) -> None:
        start_y, speed_sample, angle_sample, spin_y, spin_x, spin_z, keeper_start = self.uniform(
            indices, -1, 1, 7
        ).T
        speed = self.settings.shot_speed * (0.75 + 0.25 * speed_sample)
        angle = _MAX_SHOT_ANGLE * np.sign(angle_sample) * np.abs(angle_sample) ** 0.5
        ball_states = np.zeros((len(indices), 3, 3))
        ball_states[:, 0] = _SHOT_X, 0, pitch.BALL_RADIUS
        ball_states[:, 0, 1] = 0.85 * pitch.WALL_Y * start_y
        ball_states[:, 1, 0] = -speed * np.cos(angle)
        ball_states[:, 1, 1] = speed * np.sin(angle)
        # Rolling, plus noise. Spin about the other axes curves the shot, and skews a rebound.
        ball_states[:, 2, :2] = ball_states[:, 1, 1::-1] * (-1, 1) / pitch.BALL_RADIUS
        ball_states[:, 2] += _MAX_SPIN_NOISE * np.column_stack([spin_x, spin_y / 2, spin_z])
        self.physics.ball_states[indices] = ball_states
        self.plant.reset_state(indices, 0.25 * pitch.MAX_POSITION * keeper_start)
        self._miss_distances[indices] = np.nan
        self._previous_clock[indices] = 0
        self._previous_offsets[indices] = _compute_ball_offsets(
            ball_states[:, 0], self.plant.positions[indices]
        )
        self.scored[indices] = self.saved[indices] = False
        self._tracker.reset_state(indices, self._latency)
        self.detections[indices] = np.nan
        if self.video_feed:
            self.video_feed.reset_envs(indices, self.generators)
        self._sense_ball(indices, ball_states[:, 0], self.plant.positions[indices])

    def conclude(self) -> Outcome:
        if self.plant.seconds_into_frame:
            raise ValueError("a command must last a whole number of the camera's frames, of 1/30 s")
        (x, _, _), (velocity_x, _, _), (_, spin_y, _) = self.physics.ball_states.transpose(1, 2, 0)
        duration = self.seconds_to_periods(self.plant.clock - self._previous_clock)
        self._previous_clock = self.plant.clock.copy()
        self.scored = x < -pitch.BALL_RADIUS
        # Topspin may bring a blocked ball back, so test its velocity once it rolls without slip.
        is_receding = (5 * velocity_x + 2 * pitch.BALL_RADIUS * spin_y) / 7 > 0
        cleared = is_receding & (x > pitch.CONTACT_X + _CLEARANCE_DISTANCE)
        self.saved = ~self.scored & (cleared | (self._previous_clock > _MAX_EPISODE_SECONDS))
        terminated = self.scored | self.saved

        pending = np.isnan(self._miss_distances)
        for ball_positions, keeper_positions in self.physics.frame_states:
            self._update_miss_distances(ball_positions, keeper_positions)
            self.detections[:, 1:] = self.detections[:, :-1]
            self._sense_ball(np.arange(self.count), ball_positions, keeper_positions)
            self._tracker.step_filter(self.detections[:, -1])
        self.physics.frame_states.clear()
        arrived = pending & ~np.isnan(self._miss_distances)
        effort = np.square(self.plant.speeds / pitch.MAX_SPEED) * duration
        # The miss-distance penalty shapes the otherwise binary reward for a save.
        reward = (
            self.saved - np.where(arrived, np.tanh(5 * self._miss_distances), 0) - 0.002 * effort
        )
        info = {
            "success": self.saved,
            "miss": np.nan_to_num(self._miss_distances),
            "duration": duration,
        }
        return Outcome(reward, terminated, np.zeros_like(terminated), info)

    def observe(self) -> Any:
        """Return the observations, whose fields docs/goalkeeper.md defines."""
        tracker = self._tracker
        keeper_positions = self.plant.positions
        if self.camera:
            positions, velocities, _ = predict_ball_motion(
                tracker.positions, tracker.velocities, self._latency
            )
        else:
            positions = self.physics.ball_states[:, 0, :2]
            velocities = self.physics.ball_states[:, 1, :2]
        arrival = ((positions[:, 0] - pitch.CONTACT_X) / np.maximum(-velocities[:, 0], 0.3)).clip(
            0, 1.5
        )
        heading = positions[:, 1] + arrival * velocities[:, 1]
        values_by_field = {
            "keeper": keeper_positions,
            "keeper_speed": self.plant.speeds,
            "ball": positions,
            "ball_velocity": velocities,
            "arrival": arrival,
            "heading": heading,
            "lead": np.tanh(10 * (heading - keeper_positions)),
            "doubt": tracker.lateral_velocity_std * bool(self.camera),
            "missed": tracker.missed_frames * bool(self.camera),
        }
        state = self.fields.concatenate_fields(values_by_field)
        if not self.video_feed:
            return state
        frames, ages = self.video_feed.get_frames()
        encoders = {name: state[:, self.fields.slices[name]].copy() for name in _ENCODER_FIELDS}
        return {"camera": frames, "frame_ages": ages, **encoders, STATE_KEY: state}

    def upstream(self) -> list[str]:
        if self.video_feed:
            return ["The stack of the newest frame, and those delivered 2 and 5 frames before it."]
        tracker = "The camera's ball detector and the Kalman tracker, which give the ball's state."
        derived = "The fields arrival, heading and lead, which sims/goalkeeper/task.py derives."
        return [tracker, derived] if self.camera else [derived]

    def close(self) -> None:
        self.physics.close()
        super().close()

    def _update_miss_distances(self, ball_positions: Array, keeper_positions: Array) -> None:
        """Record the miss distance of each ball that has just reached its keeper or rebounded."""
        offsets = _compute_ball_offsets(ball_positions, keeper_positions)
        previous = self._previous_offsets
        arrived = np.isnan(self._miss_distances) & (
            (offsets[:, 0] <= 0) | (offsets[:, 0] > previous[:, 0])
        )
        fraction = previous[:, 0] / np.maximum(previous[:, 0] - offsets[:, 0], 1e-9)
        crossing = previous[:, 1] + fraction.clip(0, 1) * (offsets[:, 1] - previous[:, 1])
        self._miss_distances = np.where(arrived, np.abs(crossing), self._miss_distances)
        self._previous_offsets = offsets

    def _sense_ball(self, indices: Array, ball_positions: Array, keeper_positions: Array) -> None:
        if self.video_feed:
            samples = self.uniform(indices, 0, 1, 2)
            self.video_feed.capture_frames(indices, ball_positions, keeper_positions, samples)
        elif self.camera:
            noise_fractions, dropout_samples = self.uniform(indices, 0, 1, 2).T
            self.camera.capture_frames(indices, ball_positions, keeper_positions, noise_fractions)
            is_delivered = dropout_samples[:, None] >= self.settings.dropped
            self.detections[indices, 0] = np.where(
                is_delivered, self.camera.locate_ball(indices), np.nan
            )


def _compute_ball_offsets(ball_positions: Array, keeper_positions: Array) -> Array:
    """Return each ball's (x, y) offset from contact with the center of its keeper's face."""
    return np.column_stack(
        [ball_positions[:, 0] - pitch.CONTACT_X, ball_positions[:, 1] - keeper_positions]
    )
