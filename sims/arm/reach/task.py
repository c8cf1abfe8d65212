"""The reaching task: episode sampling, observations and the success criterion."""

import math
from functools import reduce
from types import MappingProxyType
from typing import Any

import numpy as np
from gymnasium.spaces import Dict

from simyard.sims.arm.geometry.path_collision import check_segment, compute_motion_bounds
from simyard.sims.arm.model import ReachModel
from simyard.sims.arm.plant import ALL_ROWS, ANGLE_UNIT, SPEED_UNIT, ArmPlant, JointState, Rows
from simyard.sims.arm.reach.avoidance import compute_avoidance_steps
from simyard.sims.arm.reach.episodes import Episodes, EpisodeSampler
from simyard.sims.arm.reach.feature_kernels import COARSE_SATURATION
from simyard.sims.arm.reach.features import FeatureExtractor, ReachFeatures
from simyard.sims.arm.reach.reward import COLLISION_PENALTY, ShapedReward
from simyard.sims.arm.reach.sensors import JointSensors
from simyard.sims.arm.settings import ReachSettings
from simyard.sims.common.arrays import Array, Info
from simyard.sims.common.fields import ObservationLayout
from simyard.sims.rendering.scene_world import SceneWorld
from simyard.sims.world import Outcome

_COLLISION_CHECKS_PER_PERIOD = 6
DIRECTION_SATURATION = 4.0  # In tolerances
_GOAL_FIELDS = ("goal", "goal_axes", "error", "direction", "fine", "pull")


class ArmReach(SceneWorld[ReachModel, ReachSettings, ArmPlant]):
    """Move the end effector to a goal and hold it there, without collisions."""

    settings_class = ReachSettings
    model_class = ReachModel
    renderer_class = "simyard.sims.arm.reach.renderer:ReachRenderer"
    units = MappingProxyType(
        {"angles": ANGLE_UNIT, "speeds": SPEED_UNIT, "tool_velocity": "m/s"}
        | {"room": "safety margins"}
        | dict.fromkeys(("tool", "goal", "obstacles", "achieved_goal", "desired_goal"), "m")
        | dict.fromkeys(("goal_axes", "direction", "fine", "pull", "escape"), "none")
        | {"error": "m, and then rad"}
    )
    fields: ObservationLayout

    def __init__(self, num_envs: int, model: ReachModel) -> None:
        super().__init__(num_envs, model)
        self.plant = ArmPlant(num_envs, model)
        self.period = model.period
        self.robot = model.robot
        self.metrics = ("distance", "collision", *(["angle"] if self.settings.orientation else []))
        self.episode_steps = round(model.episode_seconds / model.period)
        self.fields = ObservationLayout(self.get_field_sizes())
        self.observation_space = self.fields.make_space()
        if self.settings.sparse:
            point = ObservationLayout({"point": 3}).make_space()
            parts = {"observation": self.fields.make_space(), "achieved_goal": point}
            self.observation_space = Dict({**parts, "desired_goal": point})
        self.goals = np.zeros((num_envs, 3, 4))
        self.spheres = np.zeros((num_envs, self.settings.obstacles, 4))
        self.has_collided = np.zeros(num_envs, bool)
        self._sensors = JointSensors(self)
        self._observations = np.zeros((num_envs, self.fields.size), np.float32)
        self._previous_angles = self.plant.joints.angles.copy()
        self._previous_clock = np.zeros(num_envs)
        self._reward = ShapedReward(num_envs, model)
        self._feature_extractor = FeatureExtractor(model)
        self._motion_bounds = compute_motion_bounds(self.robot.chain, self.robot.shapes)

    def get_field_sizes(self) -> dict[str, int]:
        """Return the observation's fields in order. docs/arm-reach.md defines them."""
        settings = self.settings
        joint_count = len(self.robot.joints)
        error_size = 6 if settings.orientation else 3
        kinematic_size = 0 if settings.features == "raw" else joint_count
        sizes = {
            "angles": joint_count,
            "speeds": joint_count,
            "tool": 3,
            "tool_velocity": 3,
            "room": 3,
            "goal": 3,
            "goal_axes": 6 if settings.orientation else 0,
            "error": error_size,
            "direction": 0 if kinematic_size else error_size,
            "fine": kinematic_size,
            "pull": kinematic_size,
            "obstacles": 4 * settings.obstacles,
            "escape": joint_count + 1 if settings.obstacles else 0,
        }
        return sizes | dict.fromkeys(_GOAL_FIELDS if settings.sparse else (), 0)

    def compute_fields(self, rows: Rows, features: ReachFeatures) -> dict[str, Array]:
        """Return the value of each field in the environments `rows`, from sensed `features`."""
        goals = self.goals[rows]
        fields = {
            "angles": features.joints.angles,
            "speeds": features.joints.speeds,
            "tool": features.tool_position,
            "tool_velocity": features.velocity,
            "room": features.clearances,
            "goal": goals[..., 3],
            "error": features.pose_error[:, : 6 if self.settings.orientation else 3],
            "fine": features.fine_command,
            "pull": features.coarse_command,
        }
        if "direction" in self.fields.slices:
            fields["direction"] = self._compute_direction_field(fields["error"])
        if self.settings.orientation:
            fields["goal_axes"] = goals[..., :2].transpose(0, 2, 1)
        if self.settings.obstacles:
            fields["obstacles"] = spheres = self.spheres[rows]
            fields["escape"] = self._compute_escape_field(features.joints.angles, spheres)
            if self.settings.avoidance and "pull" in self.fields.slices:
                fields |= self._compute_avoidance_commands(features, spheres)
        return fields

    def compute_reward_terms(self, features: ReachFeatures) -> dict[str, Array]:
        """Return the terms of the reward for one period, from the true `features`."""
        if not self.settings.sparse:
            return self._reward.compute_terms(features)
        # The speed penalty is independent of the goal, and teaches the policy to stop.
        return {
            "goal": self.compute_reward(features.tool_position, self.goals[..., 3], None),
            "motion": -0.3 * features.speed / (3 * self.model.still_speed + features.speed),
        }

    def is_solved(self, features: ReachFeatures) -> Array:
        """Return whether each row of `features` meets the success criterion."""
        return features.is_at_goal(self.model)

    def sample_episodes(self, indices: Array, options: Info) -> Episodes:
        """Return the starts, goals and obstacles of `indices`, given the options of `reset`."""
        return EpisodeSampler(self.model, self.uniform, indices).sample_episodes(options)

    def begin(self, indices: Array) -> None:
        self.begin_with_options(indices, {})

    def begin_with_options(self, indices: Array, options: Info) -> None:
        episodes = self.sample_episodes(indices, options)
        self.goals[indices] = episodes.goals
        self.spheres[indices] = episodes.spheres
        self.plant.reset_state(indices, episodes.starts, self.uniform)
        self._previous_angles[indices] = episodes.starts
        self._previous_clock[indices] = 0
        self.has_collided[indices] = False
        self._reward.reset_state(indices)
        self._sensors.reset_state(indices, self.plant.joints)
        self._update_sensed_observations(indices)

    def conclude(self) -> Outcome:
        model = self.model
        joints = self.plant.joints
        features = self._feature_extractor.compute_features(joints, self.goals, self.spheres)
        collided = self._check_collisions(features)
        self.has_collided = collided.copy()
        duration = self.seconds_to_periods(self.plant.clock - self._previous_clock)
        self._previous_angles = joints.angles.copy()
        self._previous_clock = self.plant.clock.copy()
        truncated = self._previous_clock > model.episode_seconds - self.period / 2
        reward = reduce(np.add, self.compute_reward_terms(features).values()) * duration
        if np.count_nonzero(collided):
            truncated &= ~collided
            reward[collided] = -COLLISION_PENALTY
        success = truncated & self.is_solved(features) if np.count_nonzero(truncated) else truncated
        info = {
            "success": success,
            "distance": features.distance,
            "collision": collided,
            "duration": duration,
        }
        if model.orientation_weight:
            info["angle"] = features.angle
        if self._sensors.is_exact:
            fields = self.compute_fields(ALL_ROWS, features)
            self._observations = self.fields.concatenate_fields(fields)
        else:
            self._sensors.record_state(joints, duration * self.period)
            self._update_sensed_observations(np.arange(self.count))
        return Outcome(reward, collided, truncated, info)

    def observe(self) -> Any:
        if not self.settings.sparse:
            return self._observations
        points = self.fields.read_field(self._observations, "tool"), self.goals[..., 3]
        achieved, desired = (point.astype(np.float32) for point in points)
        return {
            "achieved_goal": achieved,
            "desired_goal": desired,
            "observation": self._observations,
        }

    def upstream(self) -> list[str]:
        return [
            "The arm's kinematics and collision distances, from which sims/arm/reach/task.py "
            "computes every field but angles, speeds, the goal and the obstacles."
        ]

    def compute_reward(self, achieved_goal: Array, desired_goal: Array, info: Any) -> Array:
        """Return the sparse reward, following Gymnasium's goal-conditioned interface."""
        distance = np.linalg.norm(achieved_goal - desired_goal, axis=-1)
        return np.asarray(distance < self.model.tolerance, float)

    def compute_features(self, rows: Rows, joints: JointState) -> ReachFeatures:
        """Compute the features of the environments `rows`, whose joint state is `joints`."""
        return self._feature_extractor.compute_features(
            joints, self.goals[rows], self.spheres[rows]
        )

    def close(self) -> None:
        self.plant.close()
        super().close()

    def _check_collisions(self, features: ReachFeatures) -> Array:
        """Check the final pose, and each motion segment at evenly spaced poses."""
        collided: Array = features.min_clearance <= 0
        starts = self._previous_angles
        for ends, seconds in self.plant.motion_segments:
            check_count = math.ceil(_COLLISION_CHECKS_PER_PERIOD * seconds / self.period - 1e-9)
            check_segment(
                self.robot.chain,
                self.robot.shapes,
                self._motion_bounds,
                self.spheres,
                starts,
                ends,
                check_count,
                features.joints.angles,
                features.free_distance.copy(),
                collided,
            )
            starts = ends
        self.plant.motion_segments.clear()
        return collided

    def _update_sensed_observations(self, indices: Array) -> None:
        features = self.compute_features(indices, self._sensors.read_state(indices))
        fields = self.compute_fields(indices, features)
        self._observations[indices] = self.fields.concatenate_fields(fields)

    def _compute_direction_field(self, error: Array) -> Array:
        """Return `error` saturated at a few tolerances. Normalized, it is tiny near the goal."""
        error = error * np.repeat([1, self.model.orientation_weight], 3)[: error.shape[1]]
        length = np.linalg.norm(error, axis=1, keepdims=True)
        return np.asarray(error / np.hypot(DIRECTION_SATURATION * self.model.tolerance, length))

    def _compute_avoidance_commands(
        self, features: ReachFeatures, spheres: Array
    ) -> dict[str, Array]:
        robot = self.robot
        steps = compute_avoidance_steps(
            robot.chain,
            robot.shapes,
            self.model.joint_scales,
            robot.reach,
            features.joints.angles,
            features.joint_steps.copy(),
            spheres,
        )
        commands = steps / (robot.tuning.cruise * self.period)
        largest = np.abs(commands).max(axis=1, keepdims=True)
        return {
            "fine": commands / np.hypot(1, largest),
            "pull": commands / np.hypot(COARSE_SATURATION, largest),
        }

    def _compute_escape_field(self, angles: Array, spheres: Array) -> Array:
        """Return the nearest obstacle's proximity, and its finite difference for each joint."""
        num_envs, joint_count = angles.shape
        perturbations = 0.02 * np.vstack(
            [0 * self.model.joint_scales, np.diag(self.model.joint_scales)]
        )
        poses = (angles[:, None] + perturbations).reshape(-1, joint_count)
        distances = self.model.estimate_obstacle_distances(
            poses, spheres.repeat(joint_count + 1, axis=0)
        ).reshape(num_envs, -1)
        proximity = np.exp(-np.maximum(distances, 0) / (0.1 * self.robot.reach))
        return np.column_stack([proximity[:, 0], 5 * (proximity[:, :1] - proximity[:, 1:])])
