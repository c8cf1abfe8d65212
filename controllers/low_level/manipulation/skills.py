"""Controllers whose commands are skills: pick, place, push and wait."""

import numpy as np
from gymnasium.spaces import Box

from simyard.controllers.controller import Controller
from simyard.controllers.low_level.frozen_policy import FrozenPolicy
from simyard.controllers.low_level.manipulation.control_laws import compute_skill_commands
from simyard.controllers.low_level.manipulation.tool_velocity import ToolVelocity
from simyard.sims.arm.manipulation.model import ManipulationModel
from simyard.sims.arm.manipulation.plant import ManipulationPlant, SkillReport
from simyard.sims.arm.manipulation.skills import Skill, SkillTracker
from simyard.sims.common.arrays import Array, clip_array
from simyard.sims.common.fields import Signal, make_signals


class SkillEncoding:
    """A command is a score for each skill, one for each object, and an offset from that object.

    The highest scores choose the skill and the object. With one object, it has no score.
    """

    def __init__(self, model: ManipulationModel) -> None:
        self._skills = np.array([*Skill] if model.grasps_objects else [Skill.PUSH, Skill.WAIT])
        self._objects = np.arange(model.object_count if model.object_count > 1 else 0)
        self._offset_scale = max(2 * model.layout.half_extents.max(), model.layout.max_height)
        self.signals = [
            *(Signal(Skill(skill).name.lower(), "score") for skill in self._skills),
            *(Signal(f"object {index}", "score") for index in self._objects),
            *make_signals("xyz", "m from the object", [self._offset_scale] * 3),
        ]

    def encode(self, skills: Array, object_indices: Array, offsets: Array) -> Array:
        choices = [skills[:, None] == self._skills, object_indices[:, None] == self._objects]
        scores = np.where(np.hstack(choices), 1.0, -1.0)
        return np.hstack([scores, clip_array(offsets / self._offset_scale, -1, 1)])

    def decode(self, commands: Array) -> tuple[Array, Array, Array]:
        """Return the skills, the object indices and the offsets in meters."""
        skill_scores, object_scores, offsets = np.split(commands, [len(self._skills), -3], axis=1)
        object_indices = np.zeros(len(commands), int)
        if len(self._objects):
            object_indices = object_scores.argmax(axis=1)
        return (
            self._skills[skill_scores.argmax(axis=1)],
            object_indices,
            offsets * self._offset_scale,
        )


class Skills(Controller[ManipulationPlant]):
    """Runs each skill until it succeeds or fails, and writes `plant.skill_report`."""

    command = "skills"

    def __init__(self, plant: ManipulationPlant) -> None:
        super().__init__(plant)
        self.tracker = SkillTracker(plant)
        self._encoding = SkillEncoding(plant.model)
        self._tool_controller = ToolVelocity(plant)
        self.command_space = Box(-1, 1, (len(self._encoding.signals),), np.float32)

    def signals(self) -> list[Signal]:
        return self._encoding.signals

    def carry_out(self, commands: Array) -> None:
        plant = self.plant
        tracker = self.tracker
        indices = plant.all_indices
        skills, object_indices, offsets = self._encoding.decode(commands)
        self.start_skills(
            skills, object_indices, plant.object_positions[indices, object_indices] + offsets
        )
        start_steps = plant.step_counts.copy()
        succeeded = np.zeros(plant.count, bool)
        while len(indices):
            tool_commands = self.compute_tool_commands(indices)
            is_waiting = skills[indices] == Skill.WAIT
            tool_commands[is_waiting] = 0
            is_holding = plant.is_held[indices[is_waiting]].any(axis=1)
            tool_commands[is_waiting, -1] = np.where(is_holding, -1, 1)
            self._tool_controller.drive(indices, tool_commands)
            tracker.update_features()
            has_succeeded, has_failed = (mask[indices] for mask in tracker.get_outcomes())
            succeeded[indices] = has_succeeded
            has_time = plant.step_counts[indices] < plant.model.episode_steps
            indices = indices[has_time & ~has_succeeded & ~has_failed]
        seconds = (plant.step_counts - start_steps) * plant.model.period
        plant.skill_report = SkillReport(succeeded, ~succeeded, seconds)

    def start_skills(self, skills: Array, object_indices: Array, targets: Array) -> None:
        self.tracker.start_skills(self.plant.all_indices, skills, object_indices, targets)

    def compute_tool_commands(self, indices: Array) -> Array:
        """Return commands [len(indices), 5] of `ToolVelocity`, for the current skills."""
        return compute_skill_commands(self.plant.model, self.tracker.compute_fields())[indices]


class LearnedSkills(Skills):
    """Carries out the skills with a frozen policy that was trained on arm-skills."""

    def __init__(self, frozen_policy: FrozenPolicy, plant: ManipulationPlant) -> None:
        super().__init__(plant)
        self._policy = frozen_policy.bind_to_plant(self.tracker, plant.count)

    def start_skills(self, skills: Array, object_indices: Array, targets: Array) -> None:
        super().start_skills(skills, object_indices, targets)
        self._policy.reset_state(self.plant.all_indices)

    def compute_tool_commands(self, indices: Array) -> Array:
        return self._policy.act(indices)
