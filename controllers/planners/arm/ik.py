"""Reaching by inverse kinematics: solve for the goal, and move there linearly in joint space."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from simyard.controllers.agent import Planner
from simyard.controllers.low_level.joint_space import JOINT_SPEEDS
from simyard.controllers.low_level.operational_space import TOOL_SPEEDS, get_twist_scale
from simyard.sims.arm.kinematics import compute_pose_errors, make_poses
from simyard.sims.arm.model import ReachModel
from simyard.sims.arm.simulation.dynamics import can_hold_pose
from simyard.sims.common.arrays import Array

# The fraction of the error that one command removes. A higher gain would oscillate under latency.
FEEDBACK_GAIN = 0.3
_SEEDS_PER_ROUND = 24
_MAX_ROUNDS = 8
_PREFERRED_CLEARANCE = 0.5  # In safety margins
_PATH_CHECK_COUNT = 40
_LABEL_PATH_FRACTIONS = 0.25, 0.5, 0.75, 1.0


class ArmPlanner(Planner[ReachModel]):
    reads = ("angles", "goal", "goal_axes", "obstacles")

    def read_goal_poses(self, observations: Any) -> Array:
        goals = make_poses(self.read(observations, "goal"))
        if self.model.settings.orientation:
            x, y = np.split(self.read(observations, "goal_axes"), 2, axis=1)
            goals[..., :3] = np.stack([x, y, np.cross(x, y)], axis=2)
        return goals

    def read_obstacles(self, observations: Any) -> Array:
        num_envs = len(self.read(observations, "angles"))
        if not self.model.settings.obstacles:
            return np.empty((num_envs, 0, 4))
        return self.read(observations, "obstacles").reshape(num_envs, -1, 4)

    def read_problems(self, observations: Any) -> Iterator[tuple[Any, ...]]:
        """Return each episode's start angles, goal pose, obstacle spheres and random generator."""
        starts = self.read(observations, "angles")
        goals = self.read_goal_poses(observations)
        return zip(starts, goals, self.read_obstacles(observations), self.generators, strict=True)

    def compute_clearance(self, angles: Array, spheres: Array, within: float = 1.0) -> Array:
        """Return the clearances of `angles` [n, joints] among one episode's `spheres`."""
        batched_spheres = np.broadcast_to(spheres, (len(angles), *spheres.shape))
        return self.model.clearance(angles, batched_spheres, within)

    def find_ik_solutions(
        self, start: Array, goal: Array, spheres: Array, rng: np.random.Generator
    ) -> Array:
        """Return collision-free IK solutions, sorted by travel time plus a clearance penalty."""
        robot = self.model.robot
        solutions = np.empty((0, len(start)))
        for attempt in range(_MAX_ROUNDS):
            bounds = self.model.get_bounds_around_home(min(0.5 + 0.1 * attempt, 1))
            seeds = np.vstack(
                [
                    start,
                    robot.workspace.home_position,
                    rng.uniform(*bounds, (_SEEDS_PER_ROUND, len(start))),
                ]
            )
            poses, solved = self.model.inverse_kinematics(np.tile(goal, (len(seeds), 1, 1)), seeds)
            solved &= can_hold_pose(robot.chain, robot.bodies, robot.drives, poses).all(axis=1)
            solutions = np.vstack([solutions, poses[solved]])
            clearances = self.compute_clearance(solutions, spheres).min(axis=1, initial=np.inf)
            if (clearances > _PREFERRED_CLEARANCE).sum() >= 2:
                break
        seconds = np.abs((solutions - start) / robot.tuning.cruise).max(axis=1, initial=0)
        cost = seconds + 4 * self.model.time_scale * np.maximum(
            _PREFERRED_CLEARANCE - clearances, 0
        )
        return np.asarray(
            solutions[clearances > 0][np.argsort(cost[clearances > 0], kind="stable")]
        )

    def compute_linear_commands(self, angles: Array, targets: Array) -> Array:
        """Return commands for a straight line in joint space, limited by the braking distance."""
        tuning = self.model.robot.tuning
        error = targets - angles
        speeds = FEEDBACK_GAIN / self.model.period * error
        max_speeds = np.minimum(tuning.cruise, np.sqrt(tuning.acceleration * np.abs(error)) + 1e-9)
        speed_ratio = np.abs(speeds / max_speeds).max(axis=1, keepdims=True)
        return np.asarray(speeds / np.maximum(speed_ratio, 1) / tuning.cruise)


class InverseKinematics(ArmPlanner):
    """Prefers an IK solution with a collision-free straight path, but plans no detour."""

    commands = (JOINT_SPEEDS, TOOL_SPEEDS)

    def reset(self, seeds: Sequence[int]) -> None:
        super().reset(seeds)
        self._targets: Array | None = None
        self._goals: Array | None = None

    def act(self, observations: Any) -> Array:
        model = self.model
        angles = self.read(observations, "angles")
        if self.task_context.command == TOOL_SPEEDS:
            twist_scale = get_twist_scale(model)
            errors = compute_pose_errors(
                self.read_goal_poses(observations), model.kinematics(angles)[0]
            )
            commands = FEEDBACK_GAIN / model.period * errors[:, : len(twist_scale)] / twist_scale
            return np.asarray(commands / np.abs(commands).max(axis=1, keepdims=True).clip(1))
        goals = self.read_goal_poses(observations)
        if self._targets is None:
            problems = self.read_problems(observations)
            self._targets = np.array([self._select_target(*problem) for problem in problems])
        elif len(indices := np.flatnonzero((goals != self._goals).any(axis=(1, 2)))):
            # A subclass of the task has moved these goals.
            spheres = self.read_obstacles(observations)
            targets, is_clear = model.inverse_kinematics(goals[indices], self._targets[indices])
            is_clear &= (model.clearance(targets, spheres[indices], 0.1) > 0.05).all(axis=1)
            self._targets[indices] = targets
            for index in indices[~is_clear]:
                self._targets[index] = self._select_target(
                    angles[index], goals[index], spheres[index], self.generators[index]
                )
        self._goals = goals
        return self.compute_linear_commands(angles, self._targets)

    def label_actions(self, observations: Any) -> Array:
        """Return commands towards the solution nearest to the current pose, where that is clear.

        `act` keeps to a solution that it chose at random, which a clone could not infer.
        """
        if self.task_context.command == TOOL_SPEEDS:
            return self.act(observations)
        angles = self.read(observations, "angles")
        goals = self.read_goal_poses(observations)
        spheres = self.read_obstacles(observations)
        targets, is_clear = self.model.inverse_kinematics(goals, angles)
        for fraction in _LABEL_PATH_FRACTIONS:
            poses = angles + fraction * (targets - angles)
            is_clear &= (self.model.clearance(poses, spheres, 0.1) > 0.05).all(axis=1)
        if self._targets is None:
            self._targets = np.full_like(angles, np.nan)
        for index in np.flatnonzero(~is_clear & np.isnan(self._targets[:, 0])):
            self._targets[index] = self._select_target(
                angles[index], goals[index], spheres[index], self.generators[index]
            )
        targets[~is_clear] = self._targets[~is_clear]
        return self.compute_linear_commands(angles, targets)

    def reset_envs(self, indices: Array) -> None:
        if self._targets is not None:
            self._targets[indices] = np.nan

    def _select_target(
        self, start: Array, goal: Array, spheres: Array, rng: np.random.Generator
    ) -> Array:
        poses = self.find_ik_solutions(start, goal, spheres, rng)
        for pose in poses:
            if (
                self.compute_clearance(
                    np.linspace(start, pose, _PATH_CHECK_COUNT)[1:], spheres, 0.1
                )
                > 0.05
            ).all():
                return np.asarray(pose)
        return np.asarray(poses[0]) if len(poses) else start
