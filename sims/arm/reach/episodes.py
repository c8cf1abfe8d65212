"""Rejection sampling of the reaching task's start configurations, goals and obstacles."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from simyard.sims.arm.kinematics import make_poses
from simyard.sims.arm.model import ReachModel
from simyard.sims.arm.reach.reset_options import parse_reset_options
from simyard.sims.arm.simulation.dynamics import can_hold_pose
from simyard.sims.common.arrays import Array, Info
from simyard.sims.common.errors import InputError

_CANDIDATES_PER_ROUND = 3
# Fractions of the joint ranges, around the home position
_SURFACE_GOAL_SPREAD = 0.5
_ORIENTATION_SPREAD = 0.25
_OBSTACLE_RADIUS_RANGE = 0.05, 0.11  # Fractions of the arm's reach

ProposalFunction = Callable[[Array], tuple[Array, Array]]
"""Maps row indices to one candidate for each, and a mask of the valid candidates."""


class Episodes(NamedTuple):
    starts: Array
    """The joint positions, [n, joints]."""
    goals: Array
    """The tool poses, [n, 3, 4]."""
    spheres: Array
    """The obstacles' centers and radii, [n, obstacles, 4]."""


class EpisodeSampler:
    """Samples one episode for each environment in `indices`, using a world's `uniform`."""

    def __init__(self, model: ReachModel, uniform: Callable[..., Array], indices: Array) -> None:
        self._model = model
        self._uniform = uniform
        self._indices = indices

    def sample_episodes(self, options: Info) -> Episodes:
        """Sample whatever `options`, those of `reset`, does not specify."""
        model = self._model
        starts, goals = parse_reset_options(model, options, len(self._indices))
        if starts is None:
            starts = self._sample_by_rejection("start", self._propose_start)
        self._starts = starts
        if goals is None:
            self._goal_angles = self._sample_by_rejection("goal", self._propose_goal)
            goals = model.kinematics(self._goal_angles)[0]
        else:
            propose = partial(self._propose_goal_solution, goals)
            self._goal_angles = self._sample_by_rejection("pose for the reset's goal", propose, 100)
        spheres = np.empty((len(starts), model.settings.obstacles, 4))
        for index in range(model.settings.obstacles):
            propose = partial(self._propose_obstacle, index == 0)
            spheres[:, index] = self._sample_by_rejection("obstacle", propose)
        return Episodes(starts, goals, spheres)

    def _sample_by_rejection(
        self, quantity: str, propose: ProposalFunction, max_rounds: int = 2000
    ) -> Array:
        samples: dict[int, Array] = {}
        pending_rows = np.arange(len(self._indices))
        for self._round_index in range(max_rounds):
            candidates, is_valid = propose(pending_rows.repeat(_CANDIDATES_PER_ROUND))
            is_valid = is_valid.reshape(-1, _CANDIDATES_PER_ROUND)
            accepted = np.flatnonzero(is_valid.any(axis=1))
            first_valid = candidates[
                accepted * _CANDIDATES_PER_ROUND + is_valid[accepted].argmax(axis=1)
            ]
            samples |= dict(zip(pending_rows[accepted].tolist(), first_valid, strict=True))
            if not len(pending_rows := np.delete(pending_rows, accepted)):
                return np.array([samples[row] for row in range(len(samples))])
        raise InputError(f"No feasible {quantity} was found for {self._model.robot.name}.")

    def _sample_uniform(self, rows: Array, low: Array, high: Array) -> Array:
        indices = self._indices[rows[::_CANDIDATES_PER_ROUND]]
        return self._uniform(indices, low, high, _CANDIDATES_PER_ROUND, len(low)).reshape(
            len(rows), -1
        )

    def _is_feasible(self, angles: Array) -> Array:
        robot = self._model.robot
        is_collision_free = (self._model.clearance(angles, within=1e-6) > 0).all(axis=1)
        return np.asarray(
            is_collision_free
            & can_hold_pose(robot.chain, robot.bodies, robot.drives, angles).all(axis=1)
        )

    def _propose_start(self, rows: Array) -> tuple[Array, Array]:
        angles = self._sample_uniform(
            rows, *self._model.get_bounds_around_home(self._model.settings.start_spread)
        )
        return angles, self._is_feasible(angles)

    def _propose_goal(self, rows: Array) -> tuple[Array, Array]:
        """Propose goals, each represented by a configuration that reaches it."""
        model = self._model
        workspace = model.robot.workspace
        if not workspace.has_goal_box:
            angles = self._sample_uniform(rows, *model.get_bounds_around_home(_SURFACE_GOAL_SPREAD))
            return angles, self._is_feasible(angles)
        points = make_poses(self._sample_uniform(rows, workspace.goal_low, workspace.goal_high))
        starts = np.tile(workspace.home_position, (len(rows), 1))
        if model.settings.orientation:
            starts = self._sample_uniform(rows, *model.get_bounds_around_home(_ORIENTATION_SPREAD))
        angles, solved = model.inverse_kinematics(points, starts, position_only=True)
        return angles, solved & self._is_feasible(angles)

    def _propose_goal_solution(self, goals: Array, rows: Array) -> tuple[Array, Array]:
        guesses = self._sample_uniform(rows, *self._model.get_bounds_around_home(1.0))
        angles, solved = self._model.inverse_kinematics(goals[rows], guesses)
        return angles, solved & self._is_feasible(angles)

    def _propose_obstacle(self, is_blocking: bool, rows: Array) -> tuple[Array, Array]:
        """Propose spheres that are a safety margin clear of the start and goal configurations."""
        model = self._model
        workspace = model.robot.workspace
        starts = self._starts[rows]
        goal_angles = self._goal_angles[rows]
        samples = self._sample_uniform(rows, np.zeros(5), np.ones(5))
        radii = model.robot.reach * (
            _OBSTACLE_RADIUS_RANGE[0]
            + samples[:, 3:4] * (_OBSTACLE_RADIUS_RANGE[1] - _OBSTACLE_RADIUS_RANGE[0])
        )
        centers = workspace.goal_low + samples[:, :3] * (workspace.goal_high - workspace.goal_low)
        # A short path has no space for an obstacle, so only the first rounds try to block it.
        if is_blocking and self._round_index < 4:
            waypoints = starts + (0.3 + 0.4 * samples[:, 4:]) * (goal_angles - starts)
            centers = model.kinematics(waypoints)[0][..., 3] + radii * (samples[:, :3] - 0.5)
        spheres = np.hstack([centers, radii])
        is_clear = [
            model.clearance(angles, spheres[:, None])[:, -1] >= 1
            for angles in (starts, goal_angles)
        ]
        return spheres, is_clear[0] & is_clear[1]
