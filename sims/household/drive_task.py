"""The `drive-track` task, which trains a low-level policy to drive to a nearby goal and stop."""

from types import MappingProxyType

import numpy as np
from gymnasium.spaces import Box
from pydantic import Field

from simyard.sims.common.arrays import Array
from simyard.sims.common.fields import ObservationLayout, Signal
from simyard.sims.household.floor_plan import CELL_SIZE
from simyard.sims.household.simulation import geometry
from simyard.sims.household.simulation.plant import MobileRobotPlant
from simyard.sims.household.simulation.scene import CONTROL_PERIOD
from simyard.sims.world import Model, Outcome, TaskSettings, World

_STEPS_PER_GOAL = 50
_EPISODE_STEPS = 100
_ACTION_SCALE = np.array([geometry.MAX_LINEAR_SPEED, geometry.MAX_ANGULAR_SPEED])


def to_robot_frame(poses: Array, positions: Array) -> tuple[Array, Array]:
    """Return the forward and leftward coordinates of `positions` [n, 2] relative to `poses`."""
    east, north = (positions - poses[:, :2]).T
    heading = poses[:, 2]
    cos, sin = np.cos(heading), np.sin(heading)
    return cos * east + sin * north, cos * north - sin * east


class DriveTrackingAdapter:
    """The driving policy's observations and actions, shared by training and inference."""

    def __init__(self, plant: MobileRobotPlant) -> None:
        self._plant = plant
        self.goals = np.zeros((plant.count, 2))
        self.action_space = Box(-1, 1, (2,), np.float32)
        self.fields = ObservationLayout({"speeds": 2, "goal": 2, "skew": 1})

    def observe(self) -> Array:
        forward, left = to_robot_frame(self._plant.poses, self.goals)
        goal = np.arcsinh(10 * np.column_stack([forward, left]))
        skew = forward * left / (forward**2 + left**2 + 0.03**2)
        return self.fields.concatenate_fields(
            {"speeds": self._plant.speeds, "goal": goal, "skew": skew}
        )

    def signals(self) -> list[Signal]:
        return [
            Signal("speed", "m/s", geometry.MAX_LINEAR_SPEED),
            Signal("turn", "rad/s", geometry.MAX_ANGULAR_SPEED),
        ]

    def actions_to_speeds(self, actions: Array) -> Array:
        return np.asarray(actions * _ACTION_SCALE)

    def apply(self, actions: Array) -> None:
        self._plant.step_motors(np.arange(len(actions)), self.actions_to_speeds(actions))


class DriveTrackSettings(TaskSettings):
    noise: float = Field(0.02, ge=0, le=0.2)
    """Standard deviation of the localization error, in meters and radians."""


class DriveTrack(World[Model, DriveTrackSettings, DriveTrackingAdapter]):
    settings_class = DriveTrackSettings
    metrics = ("error",)
    units = MappingProxyType(
        {
            "speeds": "m/s and rad/s",
            "goal": "asinh(10 * the forward and leftward offsets in m)",
            "skew": "half the sine of twice its bearing",
        }
    )
    period = CONTROL_PERIOD
    episode_steps = _EPISODE_STEPS

    def __init__(self, num_envs: int, model: Model) -> None:
        super().__init__(num_envs, model)
        self._robot_plant = MobileRobotPlant(num_envs, model.settings.noise)
        self.plant = DriveTrackingAdapter(self._robot_plant)
        self.fields = self.plant.fields
        self.observation_space = self.fields.make_space()
        self._step_counts = np.zeros(num_envs, int)

    def begin(self, indices: Array) -> None:
        for index in indices.tolist():
            self._robot_plant.reset_robot(index, (0, 0), self.generators[index])
        self._step_counts[indices] = 0
        self._sample_goals(indices)

    def conclude(self) -> Outcome:
        self._step_counts += 1
        forward, left = to_robot_frame(self._robot_plant.poses, self.plant.goals)
        error = np.hypot(forward, left)
        speed = np.abs(self._robot_plant.speeds[:, 0])
        # Penalize motion perpendicular to the line to the goal, which would hit a door frame.
        lateral_speed = speed * np.abs(left) / (error + 0.03)
        reward = 1 - np.arcsinh(20 * error) / 3 - 3 * lateral_speed
        truncated = self._step_counts >= _EPISODE_STEPS
        self._sample_goals(np.flatnonzero((self._step_counts % _STEPS_PER_GOAL == 0) & ~truncated))
        return Outcome(reward, np.zeros_like(truncated), truncated, {"error": error})

    def observe(self) -> Array:
        return self.plant.observe()

    def upstream(self) -> list[str]:
        return ["The planner that sets the goal, and the localization."]

    def close(self) -> None:
        self._robot_plant.close()

    def _sample_goals(self, indices: Array) -> None:
        distance, bearing = self.uniform(
            indices, (0, -np.pi), np.array((1.3 * CELL_SIZE, np.pi)), 2
        ).T
        offsets = distance[:, None] * np.column_stack([np.cos(bearing), np.sin(bearing)])
        self.plant.goals[indices] = self._robot_plant.poses[indices, :2] + offsets
