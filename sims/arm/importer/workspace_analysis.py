"""Derive what a robot file does not specify: collision pairs, the workspace and the control scales.

All are computed from one seeded sample of configurations, so the result is deterministic.
"""

from typing import NamedTuple

import numpy as np

from simyard.sims.arm.bodies import Bodies
from simyard.sims.arm.geometry.collision import compute_distances, fit_capsule, is_in_collision
from simyard.sims.arm.geometry.collision_pairs import select_collision_pairs
from simyard.sims.arm.geometry.meshes import ConvexPiece
from simyard.sims.arm.importer.inertia import compute_mass_scale, scale_bodies
from simyard.sims.arm.kinematics import (
    compute_joint_scales,
    compute_tool_kinematics,
    make_poses,
    solve_inverse_kinematics,
)
from simyard.sims.arm.robot import (
    CollisionShapes,
    JointDrives,
    KinematicChain,
    Tuning,
    Workspace,
)
from simyard.sims.arm.simulation.dynamics import (
    can_hold_pose,
    compute_dynamics,
    compute_gravity_efforts,
)
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError

_SAMPLE_COUNT = 3000
# Lengths are fractions of the reach. The goal box is in front of the base and above the floor.
_BOX_FORWARD_RANGE = 0.2, 0.865
_BOX_HALF_WIDTH = 0.545
_BOX_BOTTOM = 0.105
_BOX_HEIGHT = 0.77
_SAFETY_MARGIN = 0.06
_COVERAGE_MARGIN = 0.15  # The extra goal coverage that another side needs to be preferred to +x
_MAX_JOINT_LIMIT = 50.0  # Exceeds any real joint limit, and replaces infinite ones
_MAX_TOOL_SPEED = 1.8  # In multiples of the reach per second, at a command of 1
_MAX_JOINT_SPEED = 3.0  # rad/s, at a command of 1


class _HomeCandidate(NamedTuple):
    pose: Array
    box: tuple[Array, Array]
    coverage: float
    """The fraction of the box's goals that are reached from `pose`."""
    score: float


class WorkspaceAnalysis:
    def __init__(
        self,
        joint_names: list[str],
        chain: KinematicChain,
        bodies: Bodies,
        file_drives: JointDrives,
        body_pieces: list[list[ConvexPiece]],
        is_mass_estimated: Array,
        home_hint: Array | None,
    ) -> None:
        """The home position is near `home_hint` [joints], and goals are on the side it faces."""
        self._joint_names = joint_names
        self._chain = chain
        self.bodies = bodies
        self.notes: list[str] = []
        self._rng = np.random.default_rng(0)
        self._half_revolution = np.where(compute_joint_scales(chain, 0) > 0, np.pi, np.inf)
        limit_margin = 0.1 * np.minimum(chain.high - chain.low, 2 * self._half_revolution)
        is_zero_in_range = (chain.low + limit_margin <= 0) & (chain.high - limit_margin >= 0)
        midpoint = (
            chain.low.clip(-_MAX_JOINT_LIMIT, _MAX_JOINT_LIMIT)
            + chain.high.clip(-_MAX_JOINT_LIMIT, _MAX_JOINT_LIMIT)
        ) / 2
        self._neutral_pose = np.where(is_zero_in_range, 0, midpoint)
        self._home_hint = home_hint
        if home_hint is not None:
            self._neutral_pose = home_hint.clip(chain.low + limit_margin, chain.high - limit_margin)
        self._poses = self._rng.uniform(
            *self._get_range_around(self._neutral_pose), (_SAMPLE_COUNT, len(joint_names))
        )
        tool_poses, self._jacobians = compute_tool_kinematics(chain, self._poses)
        self._tool_positions = tool_poses[..., 3]
        radial_distances = np.linalg.norm(self._tool_positions[:, :2] - chain.pivots[0, :2], axis=1)
        self._reach = float(max(radial_distances.max(), np.ptp(self._tool_positions[:, 2]) / 2))
        if np.ptp(self._tool_positions, axis=0).max() < 0.01:
            raise InputError(
                f"the joints {', '.join(joint_names)} move the tool by less than 1 cm."
            )
        self.shapes, collision_notes = select_collision_pairs(
            chain,
            _build_collision_shapes(body_pieces),
            self._poses,
            reach=self._reach,
            max_distance=2 * _SAFETY_MARGIN * self._reach,
        )
        self.notes += collision_notes
        if is_mass_estimated.any():
            self.bodies = self._fit_estimated_masses(is_mass_estimated, file_drives.max_effort)
        self.drives = self._fill_missing_limits(file_drives)
        self._feasible_mask = self._is_feasible(self._poses)
        self._validate_feasibility()
        self.workspace = self._find_workspace()
        self.tuning = self._compute_tuning()

    def _get_range_around(self, pose: Array) -> tuple[Array, Array]:
        """Return each joint's range, limited to one revolution centered near `pose`."""
        chain = self._chain
        half_revolution = self._half_revolution
        span = np.where(np.isinf(half_revolution), chain.high - chain.low, 2 * half_revolution)
        low = np.maximum(chain.low, np.minimum(pose - half_revolution, chain.high - span))
        return low, np.minimum(chain.high, low + span)

    def _fit_estimated_masses(self, is_estimated: Array, effort_limits: Array) -> Bodies:
        """Scale the estimated masses down to what the file's effort limits can hold."""
        scale = compute_mass_scale(
            self._chain,
            self.bodies,
            is_estimated=is_estimated,
            effort_limits=effort_limits,
            poses=self._poses,
        )
        if scale < 1:
            self.notes.append(
                f"The estimated masses are scaled by {scale:.2g}, to fit the file's effort limits."
            )
        return scale_bodies(self.bodies, np.where(is_estimated, scale, 1.0))

    def _estimate_loads(
        self, poses: Array, drives: JointDrives, speed: Array
    ) -> tuple[Array, Array, Array]:
        """Return each joint's median inertia, peak gravity load and effort for moves at `speed`."""
        mass_matrices, gravity = compute_dynamics(self._chain, self.bodies, poses, 0 * poses)
        inertia = np.einsum("nii->ni", mass_matrices) + drives.armature
        gravity_load = np.abs(gravity).max(axis=0)
        motion_effort = (4 * inertia.max(axis=0) + drives.damping) * speed + 1.5 * drives.friction
        return np.median(inertia, axis=0), gravity_load, 1.2 * gravity_load + motion_effort

    def _fill_missing_limits(self, file_drives: JointDrives) -> JointDrives:
        speed = np.where(
            file_drives.max_speed > 0,
            file_drives.max_speed,
            2 * compute_joint_scales(self._chain, self._reach / 4),
        )
        required_effort = self._estimate_loads(
            self._poses, file_drives, np.minimum(speed, _MAX_JOINT_SPEED)
        )[2]
        effort = np.where(file_drives.max_effort > 0, file_drives.max_effort, 2 * required_effort)
        for quantity, specified, completed in (
            ("speed", file_drives.max_speed, speed),
            ("effort", file_drives.max_effort, effort),
        ):
            if assumed := [
                f"{self._joint_names[j]} {completed[j]:.3g}" for j in np.flatnonzero(specified <= 0)
            ]:
                self.notes.append(
                    f"Assumed {quantity} limits, where none is given: {', '.join(assumed)}."
                )
        return file_drives._replace(max_effort=effort, max_speed=speed)

    def _can_hold(self, poses: Array) -> Array:
        return can_hold_pose(self._chain, self.bodies, self.drives, poses)

    def _is_feasible(self, poses: Array) -> Array:
        return np.asarray(
            self._can_hold(poses).all(axis=1) & ~is_in_collision(self._chain, self.shapes, poses)
        )

    def _validate_feasibility(self) -> None:
        can_hold = self._can_hold(self._poses)
        if can_hold.all(axis=1).mean() < 0.2:
            joint = int(can_hold.mean(axis=0).argmin())
            gravity_efforts = compute_gravity_efforts(self._chain, self.bodies, self._poses)
            gravity_load = np.abs(gravity_efforts[:, joint]).max()
            raise InputError(
                f"joint {self._joint_names[joint]!r} cannot hold the arm up: its effort limit is "
                f"{self.drives.max_effort[joint]:g}, and gravity needs up to {gravity_load:.3g}."
            )
        if self._feasible_mask.mean() < 0.02:
            collision_fractions = (
                compute_distances(self._chain, self.shapes, self._poses, 1e-9) <= 0
            ).mean(axis=0)
            body = self.shapes.body_indices[self.shapes.pairs[collision_fractions.argmax(), 0]]
            name = self._joint_names[self._chain.dof_indices[max(body - 1, 0)]]
            raise InputError(f"nearly every pose is a collision, most often at joint {name!r}.")

    def _find_workspace(self) -> Workspace:
        singular_values = np.linalg.svd(self._jacobians[:, :3], compute_uv=False)
        has_goal_box = (
            singular_values.shape[1] == 3 and singular_values[:, 2].max() > 0.02 * self._reach
        )
        candidate = self._select_side() if has_goal_box else None
        if candidate:
            home_position = candidate.pose
            box = candidate.box
        else:
            # Prefer high manipulability, near the middle of the joint ranges.
            manipulability = singular_values[:, :2].prod(axis=1)
            posture_costs = self._compute_posture_cost(self._poses)
            scores = manipulability / (manipulability.max() + 1e-12) - 2 * posture_costs
            home_position = self._poses[np.where(self._feasible_mask, scores, -np.inf).argmax()]
            box = (
                self._tool_positions[self._feasible_mask].min(axis=0),
                self._tool_positions[self._feasible_mask].max(axis=0),
            )
        rounded = home_position.round(2).clip(self._chain.low, self._chain.high)
        home_position = rounded if self._is_feasible(rounded[None])[0] else home_position
        safety_margin = _SAFETY_MARGIN * self._reach
        sample = np.vstack([home_position, self._poses[self._feasible_mask][:500]])
        distances = compute_distances(self._chain, self.shapes, sample, 2 * safety_margin)
        # Pairs that are always close, as at a wrist, get a smaller margin.
        safety_margins = np.minimum(
            safety_margin, 0.5 * np.minimum(distances[0], np.median(distances, axis=0))
        )
        reach = np.array(self._reach)
        joint_range = self._get_range_around(home_position)
        return Workspace(
            reach,
            home_position,
            *joint_range,
            *box,
            np.array(candidate is not None),
            safety_margins,
        )

    def _select_side(self) -> _HomeCandidate | None:
        """Return the best candidate in front, unless another side has clearly higher coverage."""
        sides = [(1, 0), (0, 1), (0, -1), (-1, 0)]
        if self._home_hint is not None:
            tool_position = compute_tool_kinematics(self._chain, self._home_hint[None])[0][0, :2, 3]
            offset = tool_position - self._chain.pivots[0, :2]
            if np.linalg.norm(offset) > _BOX_FORWARD_RANGE[0] * self._reach:
                sides.sort(key=lambda side: -float(offset @ side))
        front_candidates, *other_sides = (
            self._find_home_candidates(*self._compute_goal_box(np.array(side))) for side in sides
        )
        min_coverage = max((x.coverage + _COVERAGE_MARGIN for x in front_candidates), default=0)
        side_candidates = [x for side in other_sides for x in side if x.coverage > min_coverage]
        return max(side_candidates or front_candidates, key=lambda x: x.score, default=None)

    def _compute_goal_box(self, forward: Array) -> tuple[Array, Array]:
        reach = self._reach
        positions = self._tool_positions[self._feasible_mask]
        corners = np.outer(_BOX_FORWARD_RANGE, forward) + np.outer(
            [-_BOX_HALF_WIDTH, _BOX_HALF_WIDTH], forward[::-1]
        )
        corners = self._chain.pivots[0, :2] + reach * corners
        lowest, highest = np.quantile(positions[:, 2], (0.01, 0.99))
        bottom = max(self.shapes.floor_height[0] + _BOX_BOTTOM * reach, lowest)
        low = np.maximum([*corners.min(axis=0), bottom], positions.min(axis=0))
        high = np.minimum(
            [*corners.max(axis=0), bottom + _BOX_HEIGHT * reach], positions.max(axis=0)
        )
        high[2] = min(high[2], highest)
        return low, high

    def _find_home_candidates(self, low: Array, high: Array) -> list[_HomeCandidate]:
        """Return IK solutions for the box's center, scored by free space and goal coverage."""
        if (low >= high).any():
            return []
        chain = self._chain
        reach = self._reach
        seeds = self._poses[self._feasible_mask][:128]
        center = make_poses(np.tile((low + high) / 2, (len(seeds), 1)))
        candidates = []
        # Redundant joints are gradually relaxed towards the neutral pose.
        for blend in (0, 0.1, 0.1, 0.2, 0.2, *[0.3] * 12):
            seeds = (1 - blend) * seeds + blend * self._neutral_pose
            seeds, solved = solve_inverse_kinematics(chain, center, seeds, reach)
            candidates.append(seeds[solved])
        poses = np.vstack([candidates[k] for k in (-1, 2, 0)])
        poses = poses[np.unique(poses.round(1), axis=0, return_index=True)[1]]
        poses = poses[self._is_feasible(poses)]
        free_fractions = self._compute_free_path_fraction(poses)
        scores = 1.5 * free_fractions - 0.5 * self._compute_posture_cost(poses)
        goals = make_poses(np.random.default_rng(0).uniform(low, high, (100, 3)))
        ranked = []
        for index in np.argsort(-scores)[:10]:
            reached, solved = solve_inverse_kinematics(
                chain, goals, np.tile(poses[index], (100, 1)), reach
            )
            if (coverage := (solved & self._is_feasible(reached)).mean()) > 0.15:
                ranked.append(
                    _HomeCandidate(poses[index], (low, high), coverage, scores[index] + coverage)
                )
        return ranked

    def _compute_free_path_fraction(self, poses: Array) -> Array:
        """Return the fraction of default starts with a collision-free line to each pose."""
        low, high = (bound[:, None] for bound in self._get_range_around(poses))
        fractions = np.random.default_rng(0).random((60, poses.shape[1]))
        offsets = (low + fractions * (high - low) - poses[:, None]) / 2
        waypoints = poses[:, None] + np.linspace(0.33, 1, 3)[:, None, None, None] * offsets
        blocked = is_in_collision(self._chain, self.shapes, waypoints.reshape(-1, poses.shape[1]))
        return np.asarray(1 - blocked.reshape(waypoints.shape[:3]).any(axis=0).mean(axis=1))

    def _compute_posture_cost(self, poses: Array) -> Array:
        low, high = self._get_range_around(self._neutral_pose)
        return np.asarray(np.square(2 * (poses - self._neutral_pose) / (high - low)).mean(axis=1))

    def _compute_tuning(self) -> Tuning:
        drives = self.drives
        workspace = self.workspace
        poses = self._poses[self._feasible_mask]
        moment_arms = np.linalg.norm(self._jacobians[:, :3], axis=1).max(axis=0) + 1e-9
        speed_cap = np.minimum(_MAX_TOOL_SPEED * self._reach / moment_arms, _MAX_JOINT_SPEED)
        cruise = np.minimum(
            drives.max_speed, np.minimum(speed_cap, 2 * (workspace.high - workspace.low))
        )
        inertia, gravity_load, _ = self._estimate_loads(poses, drives, cruise)
        # Use half of the spare effort, since the joints are dynamically coupled.
        spare_effort = (
            np.maximum(drives.max_effort - gravity_load - drives.friction, 0.15 * drives.max_effort)
            / 2
        )
        cruise = np.minimum(cruise, spare_effort / (inertia / 0.4 + drives.damping / 2))
        torque = np.minimum(drives.max_effort, self._estimate_loads(poses, drives, cruise)[2])
        return Tuning(cruise, np.minimum(spare_effort / inertia, 8 * cruise), torque, inertia)


def _build_collision_shapes(body_pieces: list[list[ConvexPiece]]) -> CollisionShapes:
    pieces = [(body_index, piece) for body_index, body in enumerate(body_pieces) for piece in body]
    capsules = [fit_capsule(piece.points) for _, piece in pieces]
    paddings = np.array([piece.padding for _, piece in pieces], float)
    # The floor is at z = 0, or below a base that extends lower. Capsule padding is ignored.
    base_bottom = min((piece.points[:, 2].min() for piece in body_pieces[0]), default=0)
    return CollisionShapes(
        np.vstack([piece.points for _, piece in pieces]),
        np.cumsum([0, *(len(piece.points) for _, piece in pieces)]),
        paddings,
        np.array([body_index for body_index, _ in pieces]),
        np.array([ends for ends, _ in capsules]),
        np.array([radius for _, radius in capsules]) + paddings,
        np.empty((0, 2), int),
        np.array([min(round(base_bottom, 2), 0.0)]),
    )
