"""The `SensorGraph` of arm-reach: its observation fields, and the servo's limits."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from simyard.controllers.controlled_env import ControlledVectorEnv
from simyard.controllers.low_level.joint_space import JOINT_SPEEDS
from simyard.controllers.policies.onnx.arm_kinematics import (
    build_damped_least_squares,
    build_rotation_error,
    build_tool_kinematics,
    get_position,
    to_float32,
)
from simyard.controllers.policies.onnx.graph_builder import SymbolicTensor
from simyard.controllers.policies.policy import StandalonePolicy
from simyard.sims.arm.plant import ANGLE_UNIT, SPEED_UNIT
from simyard.sims.arm.reach.feature_kernels import COARSE_SATURATION
from simyard.sims.arm.reach.task import DIRECTION_SATURATION, ArmReach
from simyard.sims.arm.reference_trajectory import limit_to_braking_speeds
from simyard.sims.common.arrays import Array, tree_map
from simyard.sims.common.errors import InputError
from simyard.sims.common.fields import OBSERVATION_BOUND

_SAMPLE_STEPS = 20


class ArmReachSensorGraph:
    def __init__(self, env: ControlledVectorEnv, policy: StandalonePolicy) -> None:
        assert isinstance(env.world, ArmReach)
        self._env = env
        self._policy = policy
        self._world = env.world
        self._model = env.world.model
        self._robot = env.world.robot
        settings = self._model.settings
        if settings.obstacles:
            raise InputError("--sensors needs task.obstacles=0: the graph has no obstacle input.")
        if settings.history:
            raise InputError("--sensors needs task.history=0: the graph has no state.")
        if env.controller.command != JOINT_SPEEDS:
            raise InputError(
                f"--sensors needs a policy that commands {JOINT_SPEEDS}, but with task.controller="
                f"{settings.controller} it commands {env.controller.command}."
            )
        if "room" in self._world.fields.slices and self._reads_clearances():
            raise InputError(
                "This policy reads the field `room`, the collision clearances, which no sensor "
                "gives. Train a new run, with `room` in algo.critic_only as by default."
            )

    def get_datasheet(self) -> dict[str, Any]:
        model = self._model
        robot = self._robot
        chain = robot.chain
        workspace = robot.workspace
        is_oriented = model.settings.orientation
        joint_count = len(robot.joints)
        goal_unit = "m, and then the tool's x and y axes" if is_oriented else "m"
        start_low, start_high = model.get_bounds_around_home(model.settings.start_spread)
        max_speed = np.minimum(robot.tuning.cruise, robot.drives.max_speed)
        return {
            "inputs": [
                _describe_signal("joint_positions", joint_count, ANGLE_UNIT),
                _describe_signal("joint_velocities", joint_count, SPEED_UNIT),
                _describe_signal("goal", 9 if is_oriented else 3, goal_unit),
            ],
            "outputs": [
                _describe_signal("joint_position_targets", joint_count, ANGLE_UNIT)
                | _describe_bounds(chain.low, chain.high),
                _describe_signal("joint_velocity_targets", joint_count, SPEED_UNIT)
                | _describe_bounds(-max_speed, max_speed),
            ],
            "outside": ["The joints' own position or velocity loops, and any collision checking."],
            "joint_names": robot.joints,
            "tool": {"name": robot.tool, "pose_at_zero": chain.tool_pose.tolist()},
            "start_range": _describe_bounds(start_low, start_high),
            "goal_range": _describe_bounds(workspace.goal_low, workspace.goal_high),
            "success": {
                "seconds": model.episode_seconds,
                "tolerance": model.tolerance,
                "angle_tolerance": model.settings.angle_tolerance if is_oriented else None,
                "still_speed": model.still_speed,
            },
        }

    def build_observation(
        self, inputs: Sequence[SymbolicTensor]
    ) -> dict[tuple[str | int, ...], SymbolicTensor]:
        fields = self._build_fields(*(tensor.apply_op("Unsqueeze", [1]) for tensor in inputs))
        layout = self._world.fields
        if unknown_fields := [name for name in layout if name not in fields]:
            raise InputError(f"--sensors cannot compute the observation fields {unknown_fields}.")
        columns = inputs[0].graph.add_node("Concat", *(fields[name] for name in layout), axis=2)
        observation = columns.apply_op("Clip", -OBSERVATION_BOUND, OBSERVATION_BOUND)
        return {
            (): observation,
            ("observation",): observation,
            ("achieved_goal",): fields["tool"],
            ("desired_goal",): fields["goal"],
        }

    def build_outputs(
        self, inputs: Sequence[SymbolicTensor], action: SymbolicTensor
    ) -> list[SymbolicTensor]:
        """Apply `limit_to_braking_speeds` and the speed limits, and integrate over one period."""
        robot = self._robot
        period = self._model.period
        angles = inputs[0]
        speeds = action * to_float32(robot.tuning.cruise)
        distance = self._build_limit_distance(angles, speeds)
        max_speed = angles.graph.add_node(
            "Min",
            distance / max(3 * period, 0.15),
            (distance * to_float32(robot.tuning.acceleration)).apply_op("Sqrt"),
            to_float32(robot.drives.max_speed),
        )
        speeds = speeds.apply_op("Min", max_speed).apply_op("Max", max_speed.apply_op("Neg"))
        targets = (angles + speeds * period).apply_op("Max", to_float32(robot.chain.low))
        return [targets.apply_op("Min", to_float32(robot.chain.high)), speeds]

    def sample_signals(self) -> tuple[list[Array], list[Array]]:
        world = self._world
        robot = self._robot
        period = self._model.period
        observations = self._env.reset(seed=0)[0]
        samples = []
        for _ in range(_SAMPLE_STEPS):
            angles = world.fields.read_field(observations, "angles")
            speeds = world.fields.read_field(observations, "speeds")
            goal_columns = [3, 0, 1] if world.settings.orientation else [3]
            goals = world.goals.mT[:, goal_columns].reshape(len(angles), -1)
            actions = self._policy.act(observations)
            setpoints = limit_to_braking_speeds(
                self._model, angles, actions * robot.tuning.cruise, period
            ).clip(-robot.drives.max_speed, robot.drives.max_speed)
            targets = (angles + setpoints * period).clip(robot.chain.low, robot.chain.high)
            samples.append((angles, speeds, goals, targets, setpoints))
            observations = self._env.step(actions)[0]
        signals = [to_float32(np.concatenate(column)) for column in zip(*samples, strict=True)]
        return signals[:3], signals[3:]

    def _reads_clearances(self) -> bool:
        observations = self._env.reset(seed=0)[0]
        changed = tree_map(np.copy, observations)
        flat = changed["observation"] if isinstance(changed, Mapping) else changed
        flat[:, self._world.fields.slices["room"]] = 0
        return not np.array_equal(self._policy.act(observations), self._policy.act(changed))

    def _build_fields(
        self, angles: SymbolicTensor, speeds: SymbolicTensor, goal: SymbolicTensor
    ) -> dict[str, SymbolicTensor]:
        """Return the fields of `ArmReach.compute_fields`, each [batch, 1, size]."""
        pose, jacobian = build_tool_kinematics(self._robot.chain, angles)
        linear_jacobian = jacobian.gather(range(3), axis=2)
        tool = get_position(pose)
        goal_position = goal.gather(range(3), axis=2)
        translation = goal_position - tool
        fields = {
            "angles": angles,
            "speeds": speeds,
            "tool": tool,
            "tool_velocity": speeds @ linear_jacobian,
            "room": tool * 0,  # The policy ignores it.
            "goal": goal_position,
            "error": translation,
        }
        if self._model.settings.orientation:
            fields["goal_axes"] = goal.gather(range(3, 9), axis=2)
            rotation = build_rotation_error(fields["goal_axes"], pose)
            fields["error"] = angles.graph.add_node("Concat", translation, rotation, axis=2)
        else:
            jacobian = linear_jacobian
        if "direction" in self._world.fields.slices:
            weights = np.repeat([1, self._model.orientation_weight], 3)
            error = fields["error"] * to_float32(weights[: 6 if weights[3] else 3])
            saturation = DIRECTION_SATURATION * self._model.tolerance
            squared_length = error.apply_op("ReduceSumSquare", axes=[2])
            fields["direction"] = error / (squared_length + saturation**2).apply_op("Sqrt")
        else:
            steps = self._build_joint_steps(angles, jacobian, fields["error"], translation)
            commands = steps / to_float32(self._robot.tuning.cruise * self._model.period)
            largest_square = (commands * commands).apply_op("ReduceMax", axes=[2])
            for name, saturation in (("fine", 1.0), ("pull", COARSE_SATURATION)):
                fields[name] = commands / (largest_square + saturation**2).apply_op("Sqrt")
        return fields

    def _build_joint_steps(
        self,
        angles: SymbolicTensor,
        jacobian: SymbolicTensor,
        error: SymbolicTensor,
        translation: SymbolicTensor,
    ) -> SymbolicTensor:
        """Return `ReachFeatures.joint_steps`, as in `feature_kernels`."""
        robot = self._robot
        scales = self._model.joint_scales
        damping = np.full(3, 0.1 * robot.reach)
        if orientation_weight := self._model.orientation_weight:
            damping = np.append(damping, damping / orientation_weight)
        squared_distance = translation.apply_op("ReduceSumSquare", axes=[2])
        posture_weight = (squared_distance / (0.3 * robot.reach) ** 2).apply_op("Tanh")
        home_position = to_float32(robot.workspace.home_position)
        posture_steps = posture_weight * angles.graph.add_node("Sub", home_position, angles)
        weights = angles.graph.add_node("Identity", to_float32(scales**2))
        steps = build_damped_least_squares(jacobian, error, weights, damping)
        proximity = self._build_limit_distance(angles, steps) / to_float32(0.4 * scales)
        weights = weights * proximity.apply_op("Min", 1.0)
        residual = error - posture_steps @ jacobian
        return posture_steps + build_damped_least_squares(jacobian, residual, weights, damping)

    def _build_limit_distance(
        self, angles: SymbolicTensor, directions: SymbolicTensor
    ) -> SymbolicTensor:
        """Return each joint's distance, at least 0, to the limit that it moves towards."""
        chain = self._robot.chain
        to_high = angles.graph.add_node("Sub", to_float32(chain.high), angles)
        to_low = angles - to_float32(chain.low)
        distance = directions.apply_op("Greater", 0.0).apply_op("Where", to_high, to_low)
        return distance.apply_op("Relu")


def _describe_signal(name: str, size: int, unit: str) -> dict[str, Any]:
    return {"name": name, "shape": [size], "type": "float32", "unit": unit}


def _describe_bounds(low: Array, high: Array) -> dict[str, Any]:
    """An infinite bound becomes None, since JSON has no infinity."""
    return {
        key: [value if np.isfinite(value) else None for value in bounds.tolist()]
        for key, bounds in (("low", low), ("high", high))
    }
