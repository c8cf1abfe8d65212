"""What each skill is to achieve, what it observes, and when it has succeeded or failed."""

from enum import IntEnum

import numpy as np
from gymnasium.spaces import Box

from simyard.sims.arm.manipulation.features import NO_OBJECT, Assignment, compute_features
from simyard.sims.arm.manipulation.model import PushModel
from simyard.sims.arm.manipulation.observation import (
    compute_fields,
    compute_push_fields,
    make_layout,
)
from simyard.sims.arm.manipulation.plant import ManipulationPlant
from simyard.sims.common.arrays import Array

# Skills see only relative quantities, so that a learned one serves any number of objects.
_FIELDS = "gap", "held", "reach", "carry", "error", "yaw_error", "headroom", "fine"
_WAIT_STEPS = 5
_ARRIVAL_FRACTION = 0.65  # Of the task's tolerance
# Fractions of the object's width
_LIFT = 1.0
_TABLE_SNAP = 0.25
_SUPPORT_SNAP = 0.5


class Skill(IntEnum):
    PICK = 0
    PLACE = 1
    PUSH = 2
    WAIT = 3


class SkillTracker:
    """Each environment's current skill. It is the `TrackingPlant` of a learned skill."""

    def __init__(self, plant: ManipulationPlant) -> None:
        self._plant = plant
        count = plant.count
        self.skills = np.full(count, Skill.WAIT)
        self._start_steps = np.zeros(count, int)
        self._object_indices = np.zeros(count, int)
        self._support_indices = np.full(count, NO_OBJECT)
        self._targets = np.zeros((count, 3))
        self._releases = np.zeros(count, bool)
        self._is_empty_place = np.zeros(count, bool)
        model = plant.model
        push_seconds = PushModel.nominal_seconds * model.time_scale
        seconds = np.array([model.move_seconds, model.move_seconds, push_seconds, np.inf])
        self._timeout_steps = seconds / model.period
        self.action_space = Box(-1, 1, (5,), np.float32)
        self.update_features()
        self.fields = make_layout(self.compute_fields())

    def start_skills(
        self, indices: Array, skills: Array, object_indices: Array, targets: Array
    ) -> None:
        """A pick ignores its target. A place moves whichever object is held."""
        plant = self._plant
        width = plant.model.shape.width
        is_held = plant.is_held[indices]
        is_place = skills == Skill.PLACE
        object_indices = np.where(
            is_place & is_held.any(axis=1), is_held.argmax(axis=1), object_indices
        )
        starts = plant.object_positions[indices, object_indices]
        heights = starts[:, 2]
        surface_heights, support_indices = self._find_surfaces(indices, object_indices, targets)
        snaps = width * np.where(support_indices == NO_OBJECT, _TABLE_SNAP, _SUPPORT_SNAP)
        releases = is_place & (targets[:, 2] < surface_heights + snaps)
        self.skills[indices] = skills
        self._start_steps[indices] = plant.step_counts[indices]
        self._object_indices[indices] = object_indices
        self._support_indices[indices] = np.where(releases, support_indices, NO_OBJECT)
        self._releases[indices] = releases
        self._is_empty_place[indices] = is_place & ~is_held.any(axis=1)
        is_pick = skills == Skill.PICK
        self._targets[indices, :2] = np.where(is_pick[:, None], starts[:, :2], targets[:, :2])
        self._targets[indices, 2] = np.select(
            [releases, is_place, is_pick],
            [surface_heights, targets[:, 2], heights + _LIFT * width],
            heights,
        )
        self.update_features()

    def update_features(self) -> None:
        """Recompute `assignment` and `features` from the plant's state."""
        plant = self._plant
        rows = plant.all_indices, self._object_indices
        positions = plant.object_positions[rows]
        # A pick lifts straight up from wherever it grasps the object.
        is_reaching = (self.skills == Skill.PICK) & ~plant.is_held[rows]
        self._targets[is_reaching, :2] = positions[is_reaching, :2]
        is_near = np.linalg.norm(self._targets - positions, axis=1) < plant.model.shape.width / 2
        self.assignment = Assignment(
            object_indices=self._object_indices,
            targets=self._targets,
            support_indices=self._support_indices,
            is_push=self.skills == Skill.PUSH,
            is_finished=self._releases & is_near & ~plant.is_held[rows],
        )
        self.features = compute_features(plant, self.assignment)

    def get_outcomes(self) -> tuple[Array, Array]:
        """Return whether each skill has succeeded, and whether it has failed."""
        plant = self._plant
        model = plant.model
        width = model.shape.width
        features = self.features
        rows = plant.all_indices, self._object_indices
        steps = plant.step_counts - self._start_steps
        is_held = plant.is_held[rows]
        is_touched = plant.is_touched[rows]
        is_still = plant.get_still_objects()[rows]
        distances = np.linalg.norm(features.carry, axis=1)
        has_arrived = is_still & (distances < _ARRIVAL_FRACTION * model.tolerance)
        is_finished = self.assignment.is_finished
        has_withdrawn = is_finished & is_still & ~is_touched & (features.headroom < width / 4)
        successes = (
            is_held & (features.carry[:, 2] < _LIFT * width / 2),
            np.where(self._releases, has_withdrawn, has_arrived & is_held),
            has_arrived,
            steps >= _WAIT_STEPS,
        )
        succeeded = np.choose(self.skills, successes) & ~self._is_empty_place
        is_dropped = (self.skills == Skill.PLACE) & ~is_touched & ~is_finished
        is_dropped |= self._is_empty_place
        return succeeded, ~succeeded & (is_dropped | (steps >= self._timeout_steps[self.skills]))

    def compute_fields(self) -> dict[str, Array]:
        fields = compute_fields(self._plant, self.assignment, self.features)
        is_push = self.assignment.is_push
        push_fields = compute_push_fields(self._plant, self.features)
        return {
            **{name: fields[name] for name in _FIELDS},
            **{name: np.where(is_push[:, None], rows, 0.0) for name, rows in push_fields.items()},
            "mode": np.column_stack([is_push, self._releases, self.assignment.is_finished]),
        }

    def observe(self) -> Array:
        return self.fields.concatenate_fields(self.compute_fields())

    def _find_surfaces(
        self, indices: Array, object_indices: Array, targets: Array
    ) -> tuple[Array, Array]:
        """Return the height at which each object would rest below its target, and on what."""
        plant = self._plant
        shape = plant.model.shape
        positions = plant.object_positions[indices]
        offsets = np.linalg.norm(positions[..., :2] - targets[:, None, :2], axis=2)
        is_below = offsets < _SUPPORT_SNAP * shape.width
        is_below[np.arange(len(indices)), object_indices] = False
        tops = positions[..., 2] + shape.extents[2] * plant.size_scales[indices, None]
        heights = np.where(is_below, tops, plant.get_rest_heights(indices)[:, None])
        return heights.max(axis=1), np.where(
            is_below.any(axis=1), heights.argmax(axis=1), NO_OBJECT
        )
