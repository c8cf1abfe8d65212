"""Joint-space arm controllers. A command is each joint's speed, as a fraction of cruise speed."""

import math
from abc import abstractmethod

import numpy as np

from simyard.controllers.controller import Controller
from simyard.controllers.low_level.frozen_policy import FrozenPolicy
from simyard.sims.arm.model import ArmModel
from simyard.sims.arm.plant import SPEED_UNIT, ArmPlant
from simyard.sims.arm.reference_trajectory import ReferenceTrajectory, limit_to_braking_speeds
from simyard.sims.arm.tracking_task import ArmTrackingAdapter
from simyard.sims.common.arrays import Array
from simyard.sims.common.fields import Signal, make_signals

JOINT_SPEEDS = "joint speeds"
MAX_TICK_SECONDS = 0.005  # The longest zero-order hold of a classical controller's torques
BANDWIDTH = 40.0  # rad/s, critically damped
# A load of `tuning.torque` deflects a PID joint by this time at cruise speed.
_COMPLIANCE_SECONDS = 0.02


class JointController(Controller[ArmPlant]):
    command = JOINT_SPEEDS

    def __init__(self, plant: ArmPlant) -> None:
        super().__init__(plant)
        self.model = plant.model
        self.command_space = plant.action_space

    def signals(self) -> list[Signal]:
        robot = self.model.robot
        return make_signals(robot.joints, SPEED_UNIT, robot.tuning.cruise)


class VelocityServo(JointController):
    """Sends velocity setpoints to the joint motors, which track them within their effort limits."""

    def carry_out(self, commands: Array) -> None:
        model = self.model
        target_speeds = commands * model.robot.tuning.cruise
        setpoints = limit_to_braking_speeds(
            model, self.plant.joints.angles, target_speeds, model.period
        )
        self.plant.drive_speeds(setpoints, model.period)


class TrajectoryTracker(JointController):
    """Integrates commands into a reference trajectory, and tracks it at the inner-loop rate."""

    def __init__(self, plant: ArmPlant, tick_seconds: float = MAX_TICK_SECONDS) -> None:
        super().__init__(plant)
        self.reference = ReferenceTrajectory(plant.count, plant.model)
        self.tick_count, self.tick_seconds = split_period(plant.model.period, tick_seconds)

    def begin(self, indices: Array) -> None:
        self.reference.reset_state(indices, self.plant.joints)

    def carry_out(self, commands: Array) -> None:
        self.reference.set_command(commands, self.model.period, self.plant.joints, slice(None))
        for _ in range(self.tick_count):
            self.step_tick()

    @abstractmethod
    def step_tick(self) -> None:
        """Drive the plant for one tick, and advance the reference."""


class ComputedTorque(TrajectoryTracker):
    """Feedback linearization: each joint's error becomes a critically damped oscillator."""

    def step_tick(self) -> None:
        angles, speeds = self.plant.joints
        reference = self.reference
        angle_error = reference.angles - angles
        speed_error = reference.speeds - speeds
        feedback = BANDWIDTH**2 * angle_error + 2 * BANDWIDTH * speed_error
        dynamics = self.model.dynamics(angles, speeds)
        accelerations = reference.accelerations + feedback
        torques = compute_inverse_dynamics(
            self.model, *dynamics, speeds, accelerations, self.tick_seconds
        )
        self.plant.apply_torques(torques, self.tick_seconds)
        reference.advance(self.tick_seconds)


class PID(TrajectoryTracker):
    """A PID loop on each joint, with gravity compensation."""

    def __init__(self, plant: ArmPlant) -> None:
        super().__init__(plant)
        tuning = self.model.robot.tuning
        min_kp = tuning.torque / (_COMPLIANCE_SECONDS * tuning.cruise)
        self.kp = np.maximum(BANDWIDTH**2 * tuning.inertia, min_kp)
        self.kd = 2 * self.kp / BANDWIDTH
        self.ki = self.kp * BANDWIDTH / 10
        self._integral_term = np.zeros((plant.count, len(min_kp)))

    def begin(self, indices: Array) -> None:
        super().begin(indices)
        self._integral_term[indices] = 0

    def step_tick(self) -> None:
        angles, speeds = self.plant.joints
        reference = self.reference
        tick_seconds = self.tick_seconds
        reference.advance(tick_seconds)
        error = reference.angles - angles - speeds * tick_seconds
        anti_windup_limit = self.model.robot.tuning.torque / 2
        self._integral_term = (self._integral_term + self.ki * error * tick_seconds).clip(
            -anti_windup_limit, anti_windup_limit
        )
        feedback = self.kp * error + self.kd * (reference.speeds - speeds) + self._integral_term
        # An explicit loop with these gains would need a kilohertz rate. Stable PD (Tan, Liu and
        # Turk 2011) evaluates the errors at the end of the tick, and gives the same motion here.
        mass_matrices, gravity = self.model.dynamics(angles, 0 * speeds)
        mass_matrices += np.diag(self.model.robot.drives.damping * tick_seconds)
        implicit_matrices = mass_matrices + np.diag(
            self.kd * tick_seconds + self.kp * tick_seconds**2
        )
        feedback_torques = mass_matrices @ np.linalg.solve(implicit_matrices, feedback[..., None])
        self.plant.apply_torques(gravity + feedback_torques[..., 0], tick_seconds)


class LearnedTorqueController(TrajectoryTracker):
    """Tracks the reference with a frozen policy that was trained on arm-track."""

    def __init__(self, frozen_policy: FrozenPolicy, plant: ArmPlant) -> None:
        super().__init__(plant, ArmModel.period)
        self._adapter = ArmTrackingAdapter(plant)
        self.reference = self._adapter.reference
        self._policy = frozen_policy.bind_to_plant(self._adapter, plant.count)

    def begin(self, indices: Array) -> None:
        super().begin(indices)
        self._policy.reset_state(indices)

    def step_tick(self) -> None:
        self._adapter.apply(self._policy.act(), self.tick_seconds)


def split_period(period: float, max_tick_seconds: float) -> tuple[int, float]:
    """Return the count and length of the fewest equal ticks of at most `max_tick_seconds`."""
    tick_count = math.ceil(period / max_tick_seconds - 1e-9)
    return tick_count, period / tick_count


def compute_inverse_dynamics(
    model: ArmModel,
    mass_matrices: Array,
    bias: Array,
    speeds: Array,
    accelerations: Array,
    tick_seconds: float,
) -> Array:
    """Return the torques that produce `accelerations` over a tick, with friction compensation."""
    drives = model.robot.drives
    next_speeds = speeds + accelerations * tick_seconds
    passive_efforts = drives.damping * next_speeds + drives.friction * np.tanh(
        1000 * next_speeds / model.joint_scales
    )
    return np.asarray((mass_matrices * accelerations[:, None]).sum(axis=2) + bias + passive_efforts)
