"""The task that trains a policy to serve as the pick, place and push skills."""

from functools import cached_property

import numpy as np

from simyard.sims.arm.manipulation.features import Assignment, Features
from simyard.sims.arm.manipulation.model import SkillsModel
from simyard.sims.arm.manipulation.reward import compute_grasp_terms, compute_push_terms
from simyard.sims.arm.manipulation.settings import ManipulationSettings
from simyard.sims.arm.manipulation.skills import Skill, SkillTracker
from simyard.sims.arm.manipulation.task import ManipulationWorld
from simyard.sims.common.arrays import Array
from simyard.sims.world import Outcome

_PUSH, _TO_TABLE, _TO_AIR, _TO_STACK = range(4)
_KIND_PROBABILITIES = 0.3, 0.15, 0.2, 0.35
_STACK_SEPARATION = 2.5  # Object widths


class ArmSkills(ManipulationWorld[SkillsModel, ManipulationSettings]):
    """Block 0 is pushed, or is picked and then placed: on the table, in the air or on a stack."""

    settings_class = ManipulationSettings
    model_class = SkillsModel

    @cached_property
    def tracker(self) -> SkillTracker:
        return SkillTracker(self.plant)

    def begin(self, indices: Array) -> None:
        super().begin(indices)
        skills = np.where(self._kinds == _PUSH, Skill.PUSH, Skill.PICK)
        self._start_skills(indices, skills)
        self.update_features()

    def conclude(self) -> Outcome:
        self.tracker.update_features()
        has_picked = self.tracker.get_outcomes()[0] & (self.tracker.skills == Skill.PICK)
        if len(indices := np.flatnonzero(has_picked)):
            self._start_skills(indices, np.full(len(indices), Skill.PLACE))
        return super().conclude()

    def sample_object_positions(self, indices: Array) -> Array:
        """The blocks that an episode does not use lie beyond the arm's reach."""
        model = self.model
        width = model.shape.width * model.scene_spec.size_scales[-1]
        draws = self.uniform(indices, 0, 1, 2)
        self._kinds = np.searchsorted(np.cumsum(_KIND_PROBABILITIES)[:-1], draws[:, 0])
        stack_sizes = 1 + (draws[:, 1] * (model.object_count - 1)).astype(int)
        self._stack_sizes = np.where(self._kinds == _TO_STACK, stack_sizes, 0)
        points = self.sample_separated_points(indices, 2, _STACK_SEPARATION * width)
        positions = np.empty((len(indices), model.object_count, 3))
        positions[..., 2] = self.plant.get_rest_heights(indices)[:, None]
        positions[:, 0, :2] = points[:, 0]
        for block in range(1, model.object_count):
            positions[:, block, :2] = 2 * model.robot.reach + 2 * block * width
            is_stacked = block <= self._stack_sizes
            positions[is_stacked, block, :2] = points[is_stacked, 1]
            positions[is_stacked, block, 2] += (block - 1) * self._get_widths(indices[is_stacked])
        return positions

    def sample_goals(self, indices: Array) -> Array:
        max_height = self.model.layout.max_height - self.model.shape.rest_height
        heights = np.where(self._kinds == _TO_AIR, self.uniform(indices, 0, max_height), 0)
        stack_tops = self.plant.object_positions[indices, self._stack_sizes]
        stack_tops[:, 2] += self._get_widths(indices)
        goals = self.sample_distant_goals(indices, heights)
        return np.where(self._stack_sizes[:, None] > 0, stack_tops, goals)

    def get_assignment(self) -> Assignment:
        return self.tracker.assignment

    def is_solved(self, features: Features) -> Array:
        return np.asarray(self.tracker.get_outcomes()[0] & (self.tracker.skills != Skill.PICK))

    def compute_reward_terms(self, features: Features) -> dict[str, Array]:
        assignment = self.assignment
        grasp_reward = sum(compute_grasp_terms(self.model, features).values())
        place_reward = np.where(assignment.is_finished, 1.2, grasp_reward)
        has_picked = self.tracker.skills == Skill.PLACE
        push_reward = sum(compute_push_terms(self.model, features).values())
        transfer_reward = np.where(has_picked, 0.3 + 0.6 * place_reward, 0.3 * grasp_reward)
        return {"skill": np.where(assignment.is_push, push_reward, transfer_reward)}

    def _compute_default_fields(self) -> dict[str, Array]:
        return self.tracker.compute_fields()

    def _start_skills(self, indices: Array, skills: Array) -> None:
        self.tracker.start_skills(indices, skills, np.zeros(len(indices), int), self.goals[indices])

    def _get_widths(self, indices: Array) -> Array:
        return np.asarray(self.model.shape.width * self.plant.size_scales[indices])
