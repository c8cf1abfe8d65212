"""Regulation tasks: drive the state to zero and hold it there."""

from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Box
from pydantic import Field

from simyard.sims.classic import regulators
from simyard.sims.classic.regulators import RegulatorDynamics
from simyard.sims.common.arrays import Array
from simyard.sims.common.fields import ObservationLayout, Signal, make_signals
from simyard.sims.world import Model, Outcome, TaskSettings, World

_HOLD_FRACTION = 0.2  # Final fraction of an episode that must stay within the tolerance.


class RegulationSettings(TaskSettings):
    dynamics_class: ClassVar[type[RegulatorDynamics]]
    initial_angle: ClassVar[float] = 0.0

    start_spread: float = Field(1.0, ge=0, le=1)
    """Episodes start at rest, with each angle within this fraction of pi of 0."""
    episode_steps: int = Field(100, ge=1, le=10**6)
    """Steps per episode."""
    tolerance: float = Field(0.1, gt=0)
    """Success requires all angles within this many radians for the last fifth of the episode."""


class PendulumSettings(RegulationSettings):
    dynamics_class = regulators.PendulumDynamics
    initial_angle = np.pi

    start_spread: float = Field(0.0, ge=0, le=1)
    """Episodes start at rest, within this fraction of pi of the hanging position."""
    episode_steps: int = Field(400, ge=1, le=10**6)
    """Steps per episode."""
    tolerance: float = Field(0.5, gt=0)
    """Success requires staying within this many radians of upright for the episode's last fifth."""


class DCMotorSettings(RegulationSettings):
    dynamics_class = regulators.DCMotorDynamics


class TwoLinkSettings(RegulationSettings):
    dynamics_class = regulators.TwoLinkDynamics

    physics: bool = True
    """Simulate the arm in PyBullet. If false, use the analytic dynamics that planners use."""


class RegulationModel(Model):
    process: RegulatorDynamics

    def __init__(self, settings: RegulationSettings) -> None:
        super().__init__(settings)
        self.process = settings.dynamics_class()
        self.gamma = self.process.gamma


class RegulationWorld(World[RegulationModel]):
    model_class = RegulationModel
    metrics = ("discounted_return", "error")
    joint_prefixes: tuple[str, ...] = ("",)
    units = MappingProxyType({"angle": "rad", "speed": "rad/s"})

    def __init__(self, num_envs: int, model: RegulationModel) -> None:
        super().__init__(num_envs, model)
        self._dynamics = dynamics = model.process
        self.period = dynamics.period
        self.episode_steps = self.settings.episode_steps
        self.fields = ObservationLayout(dict.fromkeys(self.units, 1))
        self.observation_space = Box(
            dynamics.low.astype(np.float32), dynamics.high.astype(np.float32)
        )
        self.action_space = Box(-1, 1, dynamics.input_limits.shape, np.float32)
        self._states = np.zeros((num_envs, len(dynamics.low)))
        self._step_counts, self._steps_within_tolerance = np.zeros((2, num_envs), int)
        self._rewards, self._discounted_returns = np.zeros((2, num_envs))

    def begin(self, indices: Array) -> None:
        spread = np.pi * self.settings.start_spread
        angles = self.settings.initial_angle + self.uniform(
            indices, -spread, spread, len(self.joint_prefixes)
        )
        self._states[indices] = self._dynamics.make_bounded_states(np, angles, 0 * angles)
        self._step_counts[indices] = 0
        self._steps_within_tolerance[indices] = 0
        self._discounted_returns[indices] = 0

    def signals(self) -> list[Signal]:
        names = (f"{prefix}input" for prefix in self.joint_prefixes)
        return make_signals(names, self._dynamics.input_unit, self._dynamics.input_limits)

    def apply(self, actions: Array) -> None:
        self._states, self._rewards, _ = self._dynamics.step(self._states, actions)

    def conclude(self) -> Outcome:
        self._discounted_returns += self._dynamics.gamma**self._step_counts * self._rewards
        self._step_counts += 1
        error = np.abs(self._states[:, ::2]).max(axis=1)
        self._steps_within_tolerance = (self._steps_within_tolerance + 1) * (
            error <= self.settings.tolerance
        )
        truncated = self._step_counts >= self.episode_steps
        success = self._steps_within_tolerance >= _HOLD_FRACTION * self.episode_steps
        info = {"success": success, "discounted_return": self._discounted_returns, "error": error}
        return Outcome(self._rewards, np.zeros_like(truncated), truncated, info)

    def observe(self) -> Array:
        return self._states.astype(np.float32)

    def draw(self, index: int, window: bool) -> Array:
        from simyard.sims.classic.renderer import render_links

        angles = self._states[index, ::2]
        angle_text = ", ".join(f"{angle:+.2f}" for angle in angles)
        return render_links(
            angles, f"{self._step_counts[index] * self.period:.2f} s   {angle_text} rad"
        )


class Pendulum(RegulationWorld):
    settings_class = PendulumSettings


class DCMotor(RegulationWorld):
    settings_class = DCMotorSettings


class TwoLink(RegulationWorld):
    settings_class = TwoLinkSettings
    joint_prefixes = ("shoulder_", "elbow_")
    units = MappingProxyType(
        {
            prefix + name: unit
            for prefix in joint_prefixes
            for name, unit in RegulationWorld.units.items()
        }
    )

    def __init__(self, num_envs: int, model: RegulationModel) -> None:
        super().__init__(num_envs, model)
        self._arm_plant: Any = None
        if self.settings.physics:
            from simyard.sims.arm.model import ArmModel
            from simyard.sims.arm.plant import ArmPlant
            from simyard.sims.arm.settings import ArmSettings

            self._arm_plant = ArmPlant(num_envs, ArmModel(ArmSettings.parse({"robot": "two-link"})))

    def begin(self, indices: Array) -> None:
        super().begin(indices)
        if self._arm_plant:
            self._arm_plant.reset_state(indices, self._states[indices, ::2], self.uniform)

    def apply(self, actions: Array) -> None:
        if not self._arm_plant:
            return super().apply(actions)
        torques = actions * self._dynamics.input_limits
        self._rewards = self._dynamics.compute_reward(self._states, torques)
        self._arm_plant.apply_torques(torques, self.period)
        self._arm_plant.motion_segments.clear()
        self._states = self._dynamics.make_bounded_states(np, *self._arm_plant.joints)
        return None

    def close(self) -> None:
        if self._arm_plant:
            self._arm_plant.close()
