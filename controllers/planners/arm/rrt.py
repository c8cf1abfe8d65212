"""Reaching around obstacles: plan a collision-free path, parameterize it in time, and track it."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from simyard.controllers.low_level.joint_space import JOINT_SPEEDS
from simyard.controllers.planners.arm.ik import FEEDBACK_GAIN, ArmPlanner
from simyard.controllers.planners.arm.path_planning import (
    ConfigurationSpace,
    plan_rrt_connect,
    shortcut_path,
    smooth_path,
)
from simyard.sims.common.arrays import Array

# The LaTeX in toppra's docstrings raises SyntaxWarning, unless its bytecode is precompiled.
with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
    from toppra import SplineInterpolator
    from toppra.algorithm import TOPPRA
    from toppra.constraint import JointAccelerationConstraint, JointVelocityConstraint

# In safety margins: one that allows for tracking error, then a fallback
_MIN_CLEARANCES = (0.4, 0.15)
_RESOLUTION = 0.025  # rad
_LIMIT_FRACTION = 0.85  # The remainder is reserved for feedback.
_MAX_GOAL_COUNT = 8
_MAX_ATTEMPTS = 4


class RRT(ArmPlanner):
    """Plans once, at the start of the episode. If no path is found, the arm holds its position."""

    commands = (JOINT_SPEEDS,)

    def reset(self, seeds: Sequence[int]) -> None:
        super().reset(seeds)
        self._trajectories: list[Array] = []
        self._step_index = 0

    def act(self, observations: Any) -> Array:
        angles = self.read(observations, "angles")
        if not self._trajectories:
            problems = self.read_problems(observations)
            self._trajectories = [self.plan_trajectory(*problem) for problem in problems]
        current_waypoints, next_waypoints = (
            np.array(
                [trajectory[min(step, len(trajectory) - 1)] for trajectory in self._trajectories]
            )
            for step in (self._step_index, self._step_index + 1)
        )
        self._step_index += 1
        joint_steps = (
            next_waypoints - current_waypoints + FEEDBACK_GAIN * (current_waypoints - angles)
        )
        return np.asarray(joint_steps / (self.model.period * self.model.robot.tuning.cruise)).clip(
            -1, 1
        )

    def plan_trajectory(
        self, start: Array, goal: Array, spheres: Array, rng: np.random.Generator
    ) -> Array:
        """Return the angles [steps, joints] at each control period, from `start` to `goal`."""
        model = self.model
        best_trajectory = None
        for attempt in range(_MAX_ATTEMPTS):
            targets = self.find_ik_solutions(start, goal, spheres, rng)[:_MAX_GOAL_COUNT]
            if not len(targets):
                continue
            use_fallback = best_trajectory is None and attempt > 0
            space = self._make_configuration_space(
                start, targets, spheres, _MIN_CLEARANCES[1 if use_fallback else 0]
            )
            targets = targets[space.is_free(targets)]
            direct_targets = (
                target
                for target in targets
                if space.is_free(space.interpolate_segment(start, target)).all()
            )
            path = next((np.array([start, target]) for target in direct_targets), None)
            if path is None and (path := plan_rrt_connect(space, start, targets, rng)) is None:
                continue
            path = shortcut_path(space, path, rng)
            trajectory = self._parameterize_time(
                smooth_path(space, path, len(space.interpolate_path(path)) // 2 + 3)
            )
            if best_trajectory is None or len(trajectory) < len(best_trajectory):
                best_trajectory = trajectory
            if len(best_trajectory) * model.period < 0.75 * model.episode_seconds:
                break
        return start[None] if best_trajectory is None else best_trajectory

    def _make_configuration_space(
        self, start: Array, targets: Array, spheres: Array, margin: float
    ) -> ConfigurationSpace:
        """Require a clearance of `margin`, or less for pairs that are closer at either endpoint."""
        endpoint_clearances = self.compute_clearance(np.vstack([start, targets[:1]]), spheres)
        min_clearances = np.minimum(margin, 0.9 * endpoint_clearances.min(axis=0))

        def is_free(angles: Array) -> Array:
            return np.asarray(
                (self.compute_clearance(angles, spheres, margin) >= min_clearances).all(axis=1)
            )

        workspace = self.model.robot.workspace
        return ConfigurationSpace(
            workspace.low, workspace.high, is_free, _RESOLUTION * self.model.joint_scales
        )

    def _parameterize_time(self, points: Array) -> Array:
        """Apply time-optimal path parameterization (TOPP-RA, Pham and Pham 2018)."""
        tuning = self.model.robot.tuning
        if np.abs((points[-1] - points[0]) / self.model.joint_scales).max() < _RESOLUTION:
            return points[[0, -1]]
        constraints = [
            JointVelocityConstraint(_LIMIT_FRACTION * tuning.cruise),
            JointAccelerationConstraint(_LIMIT_FRACTION * tuning.acceleration),
        ]
        path = SplineInterpolator(np.linspace(0, 1, len(points)), points)
        grid = np.linspace(0, 1, max(2 * len(points), 50))
        trajectory = TOPPRA(
            constraints, path, gridpoints=grid, parametrizer="ParametrizeConstAccel"
        ).compute_trajectory()
        return np.vstack(
            [trajectory(np.arange(0, trajectory.duration, self.model.period)), points[-1]]
        )
