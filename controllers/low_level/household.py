"""The household robot's low-level controllers: drive to an adjacent cell, and press a switch."""

from itertools import count

import numpy as np
from gymnasium.spaces import Discrete

from simyard.controllers.controller import Controller
from simyard.controllers.low_level.frozen_policy import FrozenPolicy
from simyard.sims.common.arrays import Array, validate_discrete_actions
from simyard.sims.common.fields import Signal
from simyard.sims.household.drive_task import DriveTrackingAdapter, to_robot_frame
from simyard.sims.household.floor_plan import MOVE_OFFSETS, Command, grid_to_world
from simyard.sims.household.grid_plant import COMMAND_SIGNALS
from simyard.sims.household.simulation import geometry
from simyard.sims.household.simulation.plant import SwitchesPhysicsPlant
from simyard.sims.household.simulation.scene import CONTROL_PERIOD
from simyard.sims.household.state import IDLE_SECONDS, CommandStatus
from simyard.sims.world import Plant

_DRIVE_TIMEOUT_SECONDS = 6.0
_TURN_TIMEOUT_SECONDS = 3.0
_RAISE_SECONDS = 0.26
_STOW_SECONDS = 0.35
_POSITION_TOLERANCE = 0.05  # m
_SPEED_TOLERANCE = 0.15  # m/s
_HEADING_TOLERANCE = 0.03  # rad
_MAX_TURNING_SPEED = 0.05  # m/s. The base turns to face a switch only below this forward speed.
_TURN_GAIN = 6.0  # 1/s
_SPEED_GAIN = 3.5  # 1/s
_MAX_DRIVING_BEARING = 0.3  # rad
_PRESS_HEIGHT_OFFSET = 0.035  # m above or below the hinge
# The end effector's stroke extends beyond the localization error on both sides of the rocker.
_STANDOFF_DISTANCE = 0.08  # m
_MAX_PRESS_DEPTH = 0.07  # m
_PRESS_SPEED = 0.25  # m/s
_RETRACT_SPEED = 0.3  # m/s


class _SwitchesController[PlantT](Controller[PlantT]):
    """The command interface that both levels of simulation share."""

    command = "a move, a flip or done"

    def __init__(self, plant: PlantT) -> None:
        super().__init__(plant)
        self.command_space = Discrete(len(Command))

    def signals(self) -> list[Signal]:
        return COMMAND_SIGNALS


class GridController(_SwitchesController[Plant]):
    """Passes commands to the grid plant, which models the skills."""

    def carry_out(self, commands: Array) -> None:
        self.plant.apply(commands)


class Skills(_SwitchesController[SwitchesPhysicsPlant]):
    """Executes commands in physics, from the estimated pose. Override `steer` to change driving."""

    def __init__(self, plant: SwitchesPhysicsPlant) -> None:
        super().__init__(plant)
        self._floor_plan = plant.model.floor_plan
        self._switch_poses = geometry.compute_switch_poses(plant.model.floor_plan)

    def carry_out(self, commands: Array) -> None:
        commands = validate_discrete_actions(commands, len(Command))
        cells = self.plant.cells
        feasible = self._floor_plan.action_mask[cells, commands]
        statuses = np.where(feasible, CommandStatus.SUCCESS, CommandStatus.FAILURE)
        move_indices = np.flatnonzero(feasible & (commands < len(MOVE_OFFSETS)))
        flip_indices = np.flatnonzero(feasible & (commands == Command.FLIP))
        statuses[move_indices] = self._drive_to_cells(
            move_indices, self._floor_plan.neighbors[cells[move_indices], commands[move_indices]]
        )
        statuses[flip_indices] = self._press_switches(flip_indices)
        self._hold_still(np.flatnonzero(~feasible | (commands == Command.DONE)), IDLE_SECONDS)
        self.plant.set_command_results(commands, statuses)

    def steer(self, indices: Array, goals: Array) -> Array:
        """Return target speeds [len(indices), 2], in m/s and rad/s, toward `goals` in meters.

        The base turns toward its goal before it drives.
        """
        forward, left = to_robot_frame(self.plant.poses[indices], goals)
        # Reverse to a goal just behind the base, instead of turning around.
        is_reversing = (forward < 0) & (np.hypot(forward, left) < 2 * _POSITION_TOLERANCE)
        bearing = np.arctan2(
            np.where(is_reversing, -left, left), np.where(is_reversing, -forward, forward)
        )
        speed = (_SPEED_GAIN * forward).clip(-geometry.MAX_LINEAR_SPEED, geometry.MAX_LINEAR_SPEED)
        alignment = (2 - 2 * np.abs(bearing) / _MAX_DRIVING_BEARING).clip(0, 1)
        return np.column_stack([speed * alignment, _TURN_GAIN * bearing])

    def _drive_to_cells(self, indices: Array, target_cells: Array) -> Array:
        plant = self.plant
        goals = grid_to_world(self._floor_plan.cell_coordinates[target_cells])
        is_driving = np.ones(len(indices), bool)
        for _ in range(round(_DRIVE_TIMEOUT_SECONDS / CONTROL_PERIOD)):
            if not is_driving.any():
                break
            plant.step_motors(
                indices[is_driving], self.steer(indices[is_driving], goals[is_driving])
            )
            is_far = np.hypot(*(goals - plant.poses[indices, :2]).T) > _POSITION_TOLERANCE
            is_driving &= is_far | (np.abs(plant.speeds[indices, 0]) > _SPEED_TOLERANCE)
        statuses = np.where(
            plant.cells[indices] == target_cells, CommandStatus.SUCCESS, CommandStatus.FAILURE
        )
        return np.where(is_driving, CommandStatus.TIMEOUT, statuses)

    def _press_switches(self, indices: Array) -> Array:
        """Face the switch, press its rocker's raised half, stow the arm, and return statuses."""
        plant = self.plant
        hinge_positions = self._switch_poses[
            self._floor_plan.switch_indices[plant.cells[indices]], :2
        ]
        was_on = plant.is_switch_on[indices]
        is_turning = np.ones(len(indices), bool)
        heights = geometry.SWITCH_HEIGHT + np.where(
            was_on, -_PRESS_HEIGHT_OFFSET, _PRESS_HEIGHT_OFFSET
        )
        for _ in range(round(_TURN_TIMEOUT_SECONDS / CONTROL_PERIOD)):
            if not is_turning.any():
                break
            forward, left = to_robot_frame(plant.poses[indices], hinge_positions)
            bearing = np.arctan2(left, forward)
            # A turn saturates the two motors in opposite directions, leaving no torque to brake.
            is_rolling = np.abs(plant.speeds[indices, 0]) > _MAX_TURNING_SPEED
            speeds = np.column_stack([0 * bearing, np.where(is_rolling, 0, _TURN_GAIN * bearing)])
            plant.step_motors(indices[is_turning], speeds[is_turning])
            is_turning &= (np.abs(bearing) > _HEADING_TOLERANCE) | (
                np.abs(plant.speeds[indices, 1]) > 0.5
            )
        hinge_distances = to_robot_frame(plant.poses[indices], hinge_positions)[0]
        is_pressing = ~is_turning
        depths = np.full(len(indices), -_STANDOFF_DISTANCE)
        for seconds in count(0, CONTROL_PERIOD):
            depths += CONTROL_PERIOD * np.where(
                is_pressing, _PRESS_SPEED * (seconds > _RAISE_SECONDS), -_RETRACT_SPEED
            )
            # Retract in a straight line. Stowing at once could hook the rocker and pull the base.
            if not (is_active := is_pressing | (depths > -_STANDOFF_DISTANCE)).any():
                break
            tip_positions = np.column_stack([hinge_distances + depths, heights])[is_active]
            plant.step_motors(indices[is_active], np.zeros_like(tip_positions), tip_positions)
            is_pressing &= (plant.is_switch_on[indices] == was_on) & (depths < _MAX_PRESS_DEPTH)
        self._hold_still(indices, _STOW_SECONDS)
        statuses = np.where(
            plant.is_switch_on[indices] != was_on, CommandStatus.SUCCESS, CommandStatus.FAILURE
        )
        return np.where(is_turning, CommandStatus.TIMEOUT, statuses)

    def _hold_still(self, indices: Array, seconds: float) -> None:
        for _ in range(round(seconds / CONTROL_PERIOD) if len(indices) else 0):
            self.plant.step_motors(indices, np.zeros((len(indices), 2)))


class LearnedDrivingSkills(Skills):
    """Steers with a policy trained on `drive-track`."""

    def __init__(self, frozen_policy: FrozenPolicy, plant: SwitchesPhysicsPlant) -> None:
        super().__init__(plant)
        self._adapter = DriveTrackingAdapter(plant)
        self._policy = frozen_policy.bind_to_plant(self._adapter, plant.count)

    def begin(self, indices: Array) -> None:
        self._adapter.goals[indices] = self.plant.poses[indices, :2]
        self._policy.reset_state(indices)

    def steer(self, indices: Array, goals: Array) -> Array:
        self._adapter.goals[indices] = goals
        return self._adapter.actions_to_speeds(self._policy.act(indices))
