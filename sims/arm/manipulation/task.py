"""The manipulation tasks. A subclass may change their goals, reward terms or observations."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from simyard.sims.arm.manipulation.features import NO_OBJECT, Assignment, Features, compute_features
from simyard.sims.arm.manipulation.model import (
    ManipulationModel,
    PickModel,
    PushModel,
    StackModel,
)
from simyard.sims.arm.manipulation.observation import (
    ENCODER_FIELDS,
    UNITS,
    compute_fields,
    compute_push_fields,
)
from simyard.sims.arm.manipulation.plant import ManipulationPlant
from simyard.sims.arm.manipulation.reward import compute_grasp_terms, compute_push_terms
from simyard.sims.arm.manipulation.settings import (
    ManipulationSettings,
    PickSettings,
    StackSettings,
)
from simyard.sims.arm.plant import ALL_ROWS, Rows
from simyard.sims.common.arrays import Array, Info, clip_array
from simyard.sims.common.errors import InputError
from simyard.sims.common.fields import ObservationLayout
from simyard.sims.common.keys import STATE_KEY
from simyard.sims.rendering.camera_rig import CameraRig
from simyard.sims.rendering.pixel_sensing import make_sensor_space
from simyard.sims.rendering.scene_world import SceneWorld
from simyard.sims.scene.kinematics import SceneKinematics
from simyard.sims.scene.rotations import make_yaw_quaternions
from simyard.sims.world import Outcome

_START_NOISE = 0.05  # rad
_SUCCESS_REWARD = 0.2
_TABLE_GOAL_FRACTION = 0.3
_MAX_SAMPLING_ATTEMPTS = 2000
_STACK_STILL_FRACTION = 0.2  # Of `still_speed`: 1 cm/s, so that a toppling stack does not count
# Fractions of a block's width
_BLOCK_SEPARATION = 2.25
_STACK_OFFSET_TOLERANCE = 0.5
_STACK_HEIGHT_TOLERANCE = 0.125


class Episodes(NamedTuple):
    starts: Array
    """The arm's joint positions, [n, joints]."""
    goals: Array
    """[n, 3]."""
    object_poses: Array
    """[n, objects, 7]: positions, and quaternions (w, x, y, z)."""


class ManipulationWorld[ModelT: ManipulationModel = Any, SettingsT: ManipulationSettings = Any](
    SceneWorld[ModelT, SettingsT, ManipulationPlant]
):
    """Objects on a table, each episode of a fixed length, scored as it ends."""

    renderer_class = "simyard.sims.arm.manipulation.renderer:ManipulationRenderer"
    units = UNITS
    metrics: tuple[str, ...] = ("distance", "time")
    fields: ObservationLayout
    has_goal_command = True
    """Whether the goal is commanded, and so an input with pixels, and not an object's position."""

    def __init__(self, count: int, model: ModelT) -> None:
        super().__init__(count, model)
        self.plant = ManipulationPlant(count, model)
        self.period = model.period
        self.episode_steps = model.episode_steps
        self.goals = np.zeros((count, 3))
        """Where the object's center should be. A subclass may move it in `get_assignment`."""
        self._concluded_steps = np.zeros(count, int)
        self._solved_steps = np.zeros(count, int)
        self._was_solved = np.zeros(count, bool)
        self.update_features()
        self.fields = ObservationLayout(self.get_field_sizes())
        self.observation_space = self.fields.make_space()
        self._camera_rig = None
        if model.rig_spec:
            self._camera_rig = CameraRig(count, model.rig_spec, self.settings.appearance_spread)
            self._kinematics = SceneKinematics(model.scene_spec)
            self._images = self.render_camera_images(self.plant.all_indices)
            self._has_stale_images = np.zeros(count, bool)
            self.critic_only = (STATE_KEY,)
            self.fields.privileged = frozenset(self.fields) - {*ENCODER_FIELDS}
            self.observation_space = make_sensor_space(self.observe())

    def begin(self, indices: Array) -> None:
        self._randomize_parameters(indices)
        episodes = self.sample_episodes(indices, {})
        self.plant.scene.state.object_poses[indices] = episodes.object_poses
        self.goals[indices] = episodes.goals
        self.plant.reset_state(indices, episodes.starts)
        self._concluded_steps[indices] = 0
        self._was_solved[indices] = False
        if self._camera_rig:
            self._camera_rig.randomize_appearance(indices, self.generators)
            self._has_stale_images[indices] = True
        self.update_features()

    def conclude(self) -> Outcome:
        steps = self.plant.step_counts.copy()
        duration = steps - self._concluded_steps
        self._concluded_steps = steps.copy()
        if self._camera_rig:
            self._has_stale_images[:] = True
        self.update_features()
        is_solved = self.is_solved(self.features)
        self._solved_steps = np.where(is_solved & self._was_solved, self._solved_steps, steps)
        self._was_solved = is_solved.copy()
        reward = (
            sum(self.compute_reward_terms(self.features).values()) + _SUCCESS_REWARD * is_solved
        )
        truncated = steps >= self.episode_steps
        info = {
            "success": is_solved & truncated,
            "distance": np.linalg.norm(self.features.carry, axis=1),
            "time": self._solved_steps * self.period,
            "duration": duration.astype(float),
        }
        if report := self.plant.skill_report:
            info |= {
                "skill_succeeded": report.succeeded,
                "skill_failed": report.failed,
                "skill_seconds": report.seconds,
            }
        return Outcome(reward * duration, np.zeros(self.count, bool), truncated, info)

    def observe(self) -> Any:
        state = self.fields.concatenate_fields(self.compute_fields(ALL_ROWS, self.features))
        if not self._camera_rig:
            return state
        indices = np.flatnonzero(self._has_stale_images)
        for name, images in self.render_camera_images(indices).items():
            self._images[name][indices] = images
        self._has_stale_images[:] = False
        slices = self.fields.slices
        sensors = {name: state[:, slices[name]] for name in ENCODER_FIELDS if name in slices}
        if self.has_goal_command:
            goal_offsets = self.assignment.targets - self.plant.tool_poses[..., 3]
            sensors["goal_offset"] = goal_offsets.astype(np.float32)
        return {key: rows.copy() for key, rows in (self._images | sensors).items()} | {
            STATE_KEY: state
        }

    def render_camera_images(self, indices: Array) -> dict[str, Array]:
        """Return each camera's images of `indices`, or none without `task.sensing=pixels`."""
        if not self._camera_rig:
            return {}
        frames = self._kinematics.compute_body_frames(self.plant.scene, indices)
        return self._camera_rig.render_images(indices, frames, self.plant.tool_poses[indices])

    def upstream(self) -> list[str]:
        if self._camera_rig:
            return ["The arm's forward kinematics, which give tool, tool_yaw, gap and goal_offset."]
        return [
            "The objects' poses, the fingers' contacts and the arm's kinematics, from which "
            "sims/arm/manipulation/observation.py computes every field but angles and speeds."
        ]

    def set_frame_callback(self, callback: Callable[[], None]) -> None:
        """Call `callback` between the periods of each skill in environment 0, for a video."""

        def notify_within_command(indices: Array) -> None:
            if indices[0] == 0 and self.plant.step_counts[0] > self._concluded_steps[0]:
                self.update_features()
                callback()

        self.plant.before_period = notify_within_command

    def close(self) -> None:
        self.plant.scene.close()
        super().close()

    def sample_episodes(self, indices: Array, options: Info) -> Episodes:
        """Return the starts, goals and object poses of `indices`. `options` is empty."""
        model = self.model
        poses = self.plant.scene.state.object_poses
        poses[indices, :, :3] = self.sample_object_positions(indices)
        yaws = self.uniform(indices, -np.pi, np.pi, model.object_count)
        poses[indices, :, 3:] = make_yaw_quaternions(yaws)
        goals = self.sample_goals(indices)
        noise = self.uniform(indices, -_START_NOISE, _START_NOISE, len(model.joint_scales))
        angles = model.layout.home_angles + noise * model.joint_scales
        return Episodes(
            clip_array(angles, model.chain.low, model.chain.high), goals, poses[indices]
        )

    def sample_object_positions(self, indices: Array) -> Array:
        """Return the centers of the objects at the start, [len(indices), objects, 3]."""
        model = self.model
        count = model.object_count
        # The fingers must fit between any two.
        separation = _BLOCK_SEPARATION * model.shape.width * model.scene_spec.size_scales[-1]
        positions = np.empty((len(indices), count, 3))
        positions[..., :2] = self.sample_separated_points(indices, count, separation)
        positions[..., 2] = self.plant.get_rest_heights(indices)[:, None]
        return positions

    @abstractmethod
    def sample_goals(self, indices: Array) -> Array:
        """Return the goals [len(indices), 3]. The objects are already at their start."""

    def get_assignment(self) -> Assignment:
        """Return which object each environment should move next, and to where."""
        return Assignment(
            object_indices=np.zeros(self.count, int),
            targets=self.goals,
            support_indices=np.full(self.count, NO_OBJECT),
            is_push=np.full(self.count, not self.model.grasps_objects),
            is_finished=np.zeros(self.count, bool),
        )

    def is_solved(self, features: Features) -> Array:
        """Return whether each environment meets the success criterion now."""
        is_at_goal = np.linalg.norm(features.carry, axis=1) < self.model.tolerance
        return np.asarray(is_at_goal & self.plant.get_still_objects()[:, 0])

    def compute_reward_terms(self, features: Features) -> dict[str, Array]:
        """Return the terms by name. The reward of a period is their sum, and 0.2 if solved."""
        return compute_grasp_terms(self.model, features)

    def get_field_sizes(self) -> dict[str, int]:
        """Return the observation's fields in order."""
        return {name: values[0].size for name, values in self._compute_default_fields().items()}

    def compute_fields(self, rows: Rows, features: Features) -> dict[str, Array]:
        """Return the value of each field in the environments `rows`, which are all of them."""
        return self._compute_default_fields()

    def sample_table_points(self, indices: Array, *shape: int) -> Array:
        """Return points [len(indices), *shape, 2], uniform over the region of the table."""
        layout = self.model.layout
        offsets = self.uniform(indices, -layout.half_extents, layout.half_extents, *shape, 2)
        return np.asarray(layout.center[:2] + offsets)

    def sample_separated_points(self, indices: Array, point_count: int, separation: float) -> Array:
        """Return table points [len(indices), point_count, 2], at least `separation` apart."""
        first, second = np.triu_indices(point_count, 1)
        points = np.empty((len(indices), point_count, 2))
        rows = np.arange(len(indices))
        for _ in range(_MAX_SAMPLING_ATTEMPTS):
            points[rows] = candidates = self.sample_table_points(indices[rows], point_count)
            distances = np.linalg.norm(candidates[:, first] - candidates[:, second], axis=2)
            rows = rows[(distances < separation).any(axis=1)]
            if not len(rows):
                return points
        raise InputError(
            f"{point_count} blocks, {separation:.3g} m apart, do not fit on the part of the table "
            f"that {self.model.robot.name} reaches. Use fewer, or reduce task.object_size."
        )

    def sample_distant_goals(self, indices: Array, heights: Array) -> Array:
        """Return goals at `heights` above the rest height, which the object is not yet near."""
        goals = np.empty((len(indices), 3))
        goals[:, 2] = self.plant.get_rest_heights(indices) + heights
        min_distance = min(2 * self.model.tolerance, self.model.layout.half_extents.min())
        rows = np.arange(len(indices))
        while len(rows):
            goals[rows, :2] = self.sample_table_points(indices[rows])
            offsets = goals[rows] - self.plant.object_positions[indices[rows], 0]
            rows = rows[np.linalg.norm(offsets, axis=1) < min_distance]
        return goals

    def update_features(self) -> None:
        """Recompute `assignment` and `features`, from which rewards and observations derive."""
        self.assignment = self.get_assignment()
        self.features = compute_features(self.plant, self.assignment)

    def _compute_default_fields(self) -> dict[str, Array]:
        return compute_fields(self.plant, self.assignment, self.features)

    def _randomize_parameters(self, indices: Array) -> None:
        """The draws are the same at any spread, so that a seed keeps its poses and its goal."""
        settings = self.settings
        spec = self.model.scene_spec
        parameters = self.plant.scene.parameters
        object_count = len(spec.objects)
        draws = self.uniform(indices, -1, 1, 1 + 2 * object_count + len(spec.links))
        sizes, masses, frictions, links = np.split(draws, 1 + object_count * np.arange(3), axis=1)
        parameters.size_indices[indices] = (sizes + 1) / 2 * len(spec.size_scales)
        parameters.object_masses[indices] = self.model.object_mass * (
            1 + settings.object_mass_spread * masses
        )
        parameters.object_frictions[indices] = settings.object_friction * (
            1 + settings.object_friction_spread * frictions
        )
        parameters.link_mass_scales[indices] = 1 + settings.mass_spread * links
        size_indices = parameters.size_indices[indices, 0]
        self.plant.size_scales[indices] = np.take(spec.size_scales, size_indices)


class ArmPush(ManipulationWorld[PushModel, ManipulationSettings]):
    """Push a cube to a goal on the table, and leave it at rest there."""

    settings_class = ManipulationSettings
    model_class = PushModel

    def sample_goals(self, indices: Array) -> Array:
        return self.sample_distant_goals(indices, np.zeros(len(indices)))

    def compute_reward_terms(self, features: Features) -> dict[str, Array]:
        return compute_push_terms(self.model, features)

    def _compute_default_fields(self) -> dict[str, Array]:
        return super()._compute_default_fields() | compute_push_fields(self.plant, self.features)


class ArmPick(ManipulationWorld[PickModel, PickSettings]):
    """Bring an object to a goal on the table or in the air, and keep it at rest there."""

    settings_class = PickSettings
    model_class = PickModel

    def sample_goals(self, indices: Array) -> Array:
        fractions = (self.uniform(indices, 0, 1) - _TABLE_GOAL_FRACTION) / (
            1 - _TABLE_GOAL_FRACTION
        )
        max_height = self.model.layout.max_height - self.model.shape.rest_height
        return self.sample_distant_goals(indices, np.maximum(fractions, 0) * max_height)


class ArmStack(ManipulationWorld[StackModel, StackSettings]):
    """Stack each block on the one before it, and leave them released and at rest."""

    settings_class = StackSettings
    model_class = StackModel
    has_goal_command = False

    def sample_goals(self, indices: Array) -> Array:
        """The stack is wherever block 0 is, so `goals` only records its start."""
        return np.asarray(self.plant.object_positions[indices, 0])

    def count_stacked_blocks(self) -> Array:
        """Return how many blocks after block 0 are in order on it, and no longer held."""
        plant = self.plant
        widths = self.model.shape.width * plant.size_scales[:, None]
        offsets = np.diff(plant.object_positions, axis=1)
        is_stacked = (
            (np.hypot(offsets[..., 0], offsets[..., 1]) < _STACK_OFFSET_TOLERANCE * widths)
            & (np.abs(offsets[..., 2] - widths) < _STACK_HEIGHT_TOLERANCE * widths)
            & ~plant.is_held[:, 1:]
        )
        return np.asarray(is_stacked.cumprod(axis=1).sum(axis=1))

    def get_assignment(self) -> Assignment:
        plant = self.plant
        stacked_counts = self.count_stacked_blocks()
        support_indices = np.minimum(stacked_counts, self.model.object_count - 2)
        targets = plant.object_positions[plant.all_indices, support_indices]
        targets[:, 2] += self.model.shape.width * plant.size_scales
        return Assignment(
            object_indices=support_indices + 1,
            targets=targets,
            support_indices=support_indices,
            is_push=np.zeros(self.count, bool),
            is_finished=stacked_counts > support_indices,
        )

    def is_solved(self, features: Features) -> Array:
        is_free = self.plant.get_still_objects(_STACK_STILL_FRACTION) & ~self.plant.is_touched
        return np.asarray(self.assignment.is_finished & is_free.all(axis=1))

    def compute_reward_terms(self, features: Features) -> dict[str, Array]:
        is_finished = self.assignment.is_finished
        move_count = self.model.move_count
        terms = {
            name: np.where(is_finished, 0.0, 0.7 * term / move_count)
            for name, term in super().compute_reward_terms(features).items()
        }
        return terms | {"stacked": (self.assignment.support_indices + is_finished) / move_count}

    def _compute_default_fields(self) -> dict[str, Array]:
        plant = self.plant
        assignment = self.assignment
        stacked_counts = assignment.support_indices + assignment.is_finished
        return super()._compute_default_fields() | {
            "stage": np.eye(self.model.object_count)[stacked_counts],
            "objects": plant.object_positions - plant.tool_poses[:, None, :, 3],
        }
