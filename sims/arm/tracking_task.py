"""The training task for a learned controller: track random velocity commands with torques."""

from types import MappingProxyType

import numpy as np

from simyard.sims.arm.model import ArmModel
from simyard.sims.arm.plant import ANGLE_UNIT, SPEED_UNIT, ArmPlant
from simyard.sims.arm.reference_trajectory import ReferenceTrajectory
from simyard.sims.arm.settings import ArmSettings
from simyard.sims.common.arrays import Array
from simyard.sims.common.fields import ObservationLayout, Signal
from simyard.sims.world import Outcome, World

_STEPS_PER_COMMAND = 5
_EPISODE_STEPS = 100
_COMMAND_CHANGE_PROBABILITY = 0.25
# Angle errors are normalized by the travel in this time at cruise speed.
_ERROR_SCALE_SECONDS = 0.01


class ArmTrackingAdapter:
    """A learned controller's observations and actions, shared by training and inference."""

    def __init__(self, plant: ArmPlant) -> None:
        self._plant = plant
        self._model = plant.model
        self.action_space = plant.action_space
        self.reference = ReferenceTrajectory(plant.count, plant.model)
        names = ("angles", "speeds", "angle_error", "speed_error", "acceleration", "momentum")
        self.fields = ObservationLayout(dict.fromkeys(names, len(plant.model.joint_scales)))

    def compute_errors(self) -> tuple[Array, Array]:
        """Return the angle and speed tracking errors [n, joints], normalized by cruise speed."""
        angles, speeds = self._plant.joints
        cruise = self._model.robot.tuning.cruise
        angle_error = (self.reference.angles - angles) / (cruise * _ERROR_SCALE_SECONDS)
        return angle_error, (self.reference.speeds - speeds) / cruise

    def observe(self) -> Array:
        """Return observations. Two fields use the mass matrix, as coaxial joints are coupled."""
        angle_error, speed_error = self.compute_errors()
        tuning = self._model.robot.tuning
        mass_matrices = self._model.dynamics(*self._plant.joints)[0]
        accelerations = (
            self.reference.accelerations,
            (speed_error + 0.2 * angle_error) * tuning.cruise / 0.02,
        )
        normalized_torques = [
            (mass_matrices * acceleration[:, None]).sum(axis=2) / tuning.torque
            for acceleration in accelerations
        ]
        parts = {
            "angles": self._plant.joints.angles,
            "speeds": self._plant.joints.speeds,
            "angle_error": np.arcsinh(angle_error),
            "speed_error": np.arcsinh(10 * speed_error),
            "acceleration": normalized_torques[0],
            "momentum": np.arcsinh(normalized_torques[1]),
        }
        return self.fields.concatenate_fields(parts)

    def signals(self) -> list[Signal]:
        return self._plant.signals()

    def apply(self, actions: Array, seconds: float = ArmModel.period) -> None:
        """Add `actions` to the gravity compensation torques, as most torque-controlled arms do."""
        angles = self._plant.joints.angles
        tuning = self._model.robot.tuning
        gravity = self._model.dynamics(angles, 0 * angles)[1]
        self._plant.apply_torques(gravity + actions * tuning.torque, seconds)
        self.reference.advance(seconds)


class ArmTrack(World[ArmModel[ArmSettings], ArmSettings, ArmTrackingAdapter]):
    """Track random joint velocity commands. Collisions are left to the planner, and not checked."""

    settings_class = ArmSettings
    model_class = ArmModel
    metrics = ("error",)
    units = MappingProxyType(
        {"angles": ANGLE_UNIT, "speeds": SPEED_UNIT, "acceleration": "normalized torque"}
        | dict.fromkeys(("angle_error", "speed_error", "momentum"), "none: asinh of a ratio")
    )
    episode_steps = _EPISODE_STEPS

    def __init__(self, num_envs: int, model: ArmModel) -> None:
        super().__init__(num_envs, model)
        self._arm_plant = ArmPlant(num_envs, model)
        self.period = model.period
        self.plant = ArmTrackingAdapter(self._arm_plant)
        self.fields = self.plant.fields
        self.observation_space = self.fields.make_space()
        self._commands = np.zeros(
            (num_envs, _EPISODE_STEPS // _STEPS_PER_COMMAND, len(model.joint_scales))
        )
        self._step_counts = np.zeros(num_envs, int)
        self._squared_error_sums = np.zeros(num_envs)

    def begin(self, indices: Array) -> None:
        low, high = self.model.get_bounds_around_home(0.7)
        shape = self._commands.shape[1:]
        self._arm_plant.reset_state(
            indices, self.uniform(indices, low, high, shape[1]), self.uniform
        )
        self.plant.reference.reset_state(indices, self._arm_plant.joints)
        # Commands are piecewise constant and mostly small, as a planner's are near the goal.
        targets = (
            self.uniform(indices, -1, 1, *shape) * self.uniform(indices, 0, 1, shape[0], 1) ** 2
        )
        changes = self.uniform(indices, 0, 1, shape[0]) < _COMMAND_CHANGE_PROBABILITY
        last_change = np.maximum.accumulate(changes * np.arange(shape[0]), axis=1)
        self._commands[indices] = np.take_along_axis(targets, last_change[..., None], axis=1)
        self._step_counts[indices] = self._squared_error_sums[indices] = 0
        self._apply_next_command(indices)

    def conclude(self) -> Outcome:
        self._step_counts += 1
        self._arm_plant.motion_segments.clear()
        angle_error, speed_error = self.plant.compute_errors()
        costs = np.arcsinh(np.abs(angle_error)) + np.arcsinh(10 * np.abs(speed_error))
        reward = 1 - 0.25 * costs.mean(axis=1)
        stacked_angles = np.vstack([self.plant.reference.angles, self._arm_plant.joints.angles])
        reference_positions, tool_positions = np.split(
            self.model.kinematics(stacked_angles)[0][..., 3], 2
        )
        self._squared_error_sums += np.square(reference_positions - tool_positions).sum(axis=1)
        truncated = self._step_counts >= _EPISODE_STEPS
        self._apply_next_command(
            np.flatnonzero((self._step_counts % _STEPS_PER_COMMAND == 0) & ~truncated)
        )
        info = {"error": np.sqrt(self._squared_error_sums / self._step_counts)}
        return Outcome(reward, np.zeros_like(truncated), truncated, info)

    def observe(self) -> Array:
        return self.plant.observe()

    def upstream(self) -> list[str]:
        return [
            "The reference trajectory and the mass matrix, from which sims/arm/tracking_task.py "
            "computes every field but angles and speeds.",
            "Gravity compensation, whose torques are added to the action's.",
        ]

    def close(self) -> None:
        self._arm_plant.close()

    def _apply_next_command(self, indices: Array) -> None:
        commands = self._commands[indices, self._step_counts[indices] // _STEPS_PER_COMMAND]
        seconds = _STEPS_PER_COMMAND * self.period
        self.plant.reference.set_command(commands, seconds, self._arm_plant.joints, indices)
