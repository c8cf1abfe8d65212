"""The PyBullet plants: velocity-controlled motors, encoders and noisy localization."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from simyard.sims.common.arrays import Array, validate_float_array
from simyard.sims.household.floor_plan import NO_INDEX, FloorPlan, grid_to_world
from simyard.sims.household.model import SwitchesModel
from simyard.sims.household.simulation import geometry
from simyard.sims.household.simulation.scene import CONTROL_PERIOD, PhysicsScene, make_rest_state
from simyard.sims.household.state import STATE_DTYPE

_DRIFT_SECONDS = 3.0  # The correlation time of the localization error.
_ERROR_AUTOCORRELATION = math.exp(-CONTROL_PERIOD / _DRIFT_SECONDS)
_SPEED_LIMITS = (
    geometry.MAX_LINEAR_SPEED,
    geometry.MAX_ANGULAR_SPEED,
    geometry.MAX_JOINT_SPEED,
    geometry.MAX_JOINT_SPEED,
)


class MobileRobotPlant:
    """A batch of differential-drive robots, on an empty floor if `floor_plan` is None."""

    def __init__(self, num_envs: int, noise: float, floor_plan: FloorPlan | None = None) -> None:
        self.count = num_envs
        self.states = np.zeros(num_envs, STATE_DTYPE)
        self.poses = np.zeros((num_envs, 3))
        """[num_envs, 3]: the estimated x, y and heading."""
        self.speeds = np.zeros((num_envs, 2))
        """[num_envs, 2]: forward speed in m/s and yaw rate in rad/s, from the wheel encoders."""
        self.joint_angles = np.zeros((num_envs, 2))
        """[num_envs, 2]: the shoulder and elbow angles."""
        self.true_poses = np.zeros((num_envs, 3))
        self._scene = PhysicsScene(floor_plan)
        self._noise = noise
        self._pose_errors = np.zeros((num_envs, 3))
        self._robot_states = [make_rest_state(0, 0, 0)] * num_envs
        self._rngs = np.random.default_rng().spawn(num_envs)
        self._in_contact = np.zeros(num_envs, bool)

    def reset_robot(self, index: int, position: Iterable[float], rng: np.random.Generator) -> None:
        """Place a robot at `position` with a random heading. Only a reset teleports a robot."""
        self.true_poses[index] = pose = *position, rng.uniform(-np.pi, np.pi)
        self._robot_states[index] = make_rest_state(*pose)
        self._rngs[index] = rng
        self._pose_errors[index] = self._noise * rng.standard_normal(3)
        self.poses[index] = self.true_poses[index] + self._pose_errors[index]
        self.speeds[index] = 0
        self.joint_angles[index] = geometry.STOWED_ARM_ANGLES
        self._in_contact[index] = False

    def step_motors(
        self, indices: Array, speeds: Array, tip_positions: Array | None = None
    ) -> None:
        """Simulate the environments in `indices` for 0.05 s. The others do not advance.

        `speeds` [len(indices), 2] are target speeds in m/s and rad/s. `tip_positions` are end
        effector targets, forward of the axle and above the floor. If None, the arms are stowed.
        """
        speeds = validate_float_array(speeds, (len(indices), 2), "speeds")
        angles = geometry.STOWED_ARM_ANGLES
        if tip_positions is not None:
            angles = geometry.solve_arm_ik(
                validate_float_array(tip_positions, speeds.shape, "tip_positions")
            )
        target_speeds = np.hstack(
            [speeds, 0.7 * (angles - self.joint_angles[indices]) / CONTROL_PERIOD]
        )
        linear_speed, angular_speed, *joint_speeds = target_speeds.clip(
            np.negative(_SPEED_LIMITS), _SPEED_LIMITS
        ).T
        wheel_speeds = (
            (linear_speed + side * geometry.HALF_TRACK_WIDTH * angular_speed)
            / geometry.WHEEL_RADIUS
            for side in (-1, 1)
        )
        motor_speeds = np.column_stack([*wheel_speeds, *joint_speeds]).tolist()
        measurements = np.array(
            list(map(self._step_and_measure, indices.tolist(), motor_speeds, strict=True))
        )
        poses = measurements[:, :3]
        left, right = measurements[:, 3:5].T
        in_contact = measurements[:, 7] > 0
        states = self.states
        states["clock"][indices] += CONTROL_PERIOD
        states["distance_traveled"][indices] += np.hypot(*(poses - self.true_poses[indices]).T[:2])
        states["collision_count"][indices] += in_contact & ~self._in_contact[indices]
        noise_scale = self._noise * math.sqrt(1 - _ERROR_AUTOCORRELATION**2)
        errors = self._pose_errors[indices] = (
            _ERROR_AUTOCORRELATION * self._pose_errors[indices] + noise_scale * measurements[:, 8:]
        )
        self.true_poses[indices] = poses
        self.poses[indices] = poses + errors
        self.speeds[indices, 0] = geometry.WHEEL_RADIUS * (left + right) / 2
        self.speeds[indices, 1] = (
            geometry.WHEEL_RADIUS * (right - left) / (2 * geometry.HALF_TRACK_WIDTH)
        )
        self.joint_angles[indices] = measurements[:, 5:7]
        self._in_contact[indices] = in_contact

    def close(self) -> None:
        self._scene.close()

    def _step_and_measure(self, index: int, motor_speeds: list[float]) -> tuple[float, ...]:
        in_contact = self._step_scene(index, motor_speeds)
        (x, y, _), (i, j, k, w), _, _, angles, joint_speeds = self._robot_states[index]
        heading = math.atan2(2 * (w * k + i * j), 1 - 2 * (j * j + k * k))
        noise = self._rngs[index].standard_normal(3).tolist()
        return (
            x,
            y,
            heading,
            *joint_speeds[0],
            *joint_speeds[1],
            *angles[2],
            *angles[3],
            in_contact,
            *noise,
        )

    def _step_scene(self, index: int, motor_speeds: list[float]) -> bool:
        result = self._scene.step(
            self._robot_states[index], motor_speeds, NO_INDEX, (geometry.ROCKER_LIMIT_ANGLE, 0)
        )
        self._robot_states[index], _, in_contact = result
        return in_contact


class SwitchesPhysicsPlant(MobileRobotPlant):
    """A controller calls `step_motors` repeatedly, then `set_command_results`, for each command."""

    def __init__(self, num_envs: int, model: SwitchesModel) -> None:
        super().__init__(num_envs, model.settings.noise, model.floor_plan)
        self.model = model
        self._floor_plan = model.floor_plan
        self._rocker_states = np.zeros((num_envs, model.switch_count + 1, 2))
        """Each rocker's angle and speed. The last entry is a dummy for cells without a switch."""
        self._trajectories: list[list[Array]] = []

    @property
    def cells(self) -> Array:
        return self.states["cell"]

    @property
    def is_switch_on(self) -> Array:
        """Whether the top of the rocker in each robot's cell is pressed in, which means on."""
        return np.asarray(
            self._rocker_states[range(self.count), self._floor_plan.switch_indices[self.cells], 0]
            > 0
        )

    def reset_state(self, indices: Array, rngs: Sequence[np.random.Generator]) -> None:
        is_on = (
            self.states["switch_bits"][indices, None] >> np.arange(self.model.switch_count + 1) & 1
        )
        self._rocker_states[indices] = (
            geometry.ROCKER_LIMIT_ANGLE * (2 * is_on - 1)[..., None] * (1, 0)
        )
        for index in indices.tolist():
            self.reset_robot(
                index,
                grid_to_world(self._floor_plan.cell_coordinates[self._floor_plan.start_cell]),
                rngs[index],
            )
        self._record_samples(indices)

    def step_motors(
        self, indices: Array, speeds: Array, tip_positions: Array | None = None
    ) -> None:
        super().step_motors(indices, speeds, tip_positions)
        cells = self._floor_plan.world_to_cells(self.true_poses[indices, :2])
        self.cells[indices] = np.where(cells == NO_INDEX, self.cells[indices], cells)
        is_on = self._rocker_states[indices, :-1, 0] > 0
        self.states["switch_bits"][indices] = is_on @ (1 << np.arange(self.model.switch_count))
        self._record_samples(indices)

    def set_command_results(self, commands: Array, statuses: Array) -> None:
        """Store each environment's last command and its `CommandStatus`."""
        self.states["last_command"] = commands
        self.states["command_status"] = statuses

    def enable_recording(self) -> None:
        self._trajectories = [[] for _ in range(self.count)]

    def pop_trajectory(self, index: int) -> list[Array]:
        """Return the samples since the last call: time, pose, joint angles and rocker angles."""
        trajectory = self._trajectories[index]
        self._trajectories[index] = []
        return trajectory

    def _record_samples(self, indices: Array) -> None:
        for index in indices if self._trajectories else ():
            parts = (
                self.true_poses[index],
                self.joint_angles[index],
                self._rocker_states[index, :-1, 0],
            )
            self._trajectories[index].append(np.hstack([self.states["clock"][index], *parts]))

    def _step_scene(self, index: int, motor_speeds: list[float]) -> bool:
        switch = self._floor_plan.switch_indices[self.states["cell"][index]]
        rocker_state = self._rocker_states[index, switch]
        result = self._scene.step(
            self._robot_states[index], motor_speeds, switch, rocker_state.tolist()
        )
        self._robot_states[index], rocker_state[:], in_contact = result
        return in_contact
