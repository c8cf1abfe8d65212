"""The scripted agent of the manipulation tasks."""

from typing import Any

import numpy as np

from simyard.controllers.agent import Planner, TaskContext
from simyard.controllers.controller import PassthroughController
from simyard.controllers.low_level.manipulation.control_laws import (
    GRASP_FIELDS,
    PUSH_FIELDS,
    compute_grasp_commands,
    compute_push_commands,
    compute_skill_commands,
)
from simyard.controllers.low_level.manipulation.skills import SkillEncoding, Skills
from simyard.controllers.low_level.manipulation.tool_velocity import (
    ToolVelocity,
    ToolVelocitySolver,
)
from simyard.sims.arm.manipulation.model import ManipulationModel
from simyard.sims.arm.manipulation.skills import Skill
from simyard.sims.common.arrays import Array, clip_array

_GOAL_FRACTION = 0.8  # Of the task's tolerance


class Scripted(Planner[ManipulationModel]):
    """Acts on the current observation alone, so it replans at every command."""

    reads = (*GRASP_FIELDS, *PUSH_FIELDS, "angles", "stage", "mode")
    commands = ToolVelocity.command, Skills.command, PassthroughController.command

    def __init__(self, task_context: TaskContext[ManipulationModel]) -> None:
        super().__init__(task_context)
        self._solver = ToolVelocitySolver(self.model)
        self._skill_encoding = SkillEncoding(self.model)

    def reset_envs(self, indices: Array) -> None:
        """It has no state."""

    def act(self, observations: Any) -> Array:
        model = self.model
        names = set(self.reads) & set(self.task_context.fields or ())
        fields = {name: self.read(observations, name) for name in names}
        if self.task_context.command == Skills.command:
            return self._choose_skills(fields)
        commands = self._compute_tool_commands(fields)
        if self.task_context.command == ToolVelocity.command:
            return commands
        velocities = self._solver.compute_joint_velocities(fields["angles"], commands)
        actions = velocities / model.robot.tuning.cruise
        actions /= np.maximum(np.abs(actions).max(axis=1, keepdims=True), 1)
        return clip_array(np.column_stack([actions, commands[:, 4:]]), -1, 1)

    def _compute_tool_commands(self, fields: dict[str, Array]) -> Array:
        if "mode" in fields:
            return compute_skill_commands(self.model, fields)
        if not self.model.grasps_objects:
            return compute_push_commands(self.model, fields)
        is_stack = np.array("stage" in fields)
        is_finished = fields["stage"][:, -1] > 0.5 if is_stack else is_stack
        return compute_grasp_commands(self.model, fields, is_stack, is_finished)

    def _choose_skills(self, fields: dict[str, Array]) -> Array:
        model = self.model
        is_held = fields["held"][:, 0] > 0.5
        skills = np.where(is_held, Skill.PLACE, Skill.PICK)
        if "stage" in fields:
            support_indices = fields["stage"].argmax(axis=1)
            is_done = support_indices == model.move_count
            object_indices = np.where(is_held | is_done, support_indices, support_indices + 1)
            offsets = np.tile([0, 0, model.shape.width], (len(skills), 1))
        else:
            offsets = fields["carry"]
            is_done = np.linalg.norm(offsets, axis=1) < _GOAL_FRACTION * model.tolerance
            object_indices = np.zeros(len(skills), int)
        if not model.grasps_objects:
            skills[:] = Skill.PUSH
        skills[is_done] = Skill.WAIT
        return self._skill_encoding.encode(skills, object_indices, offsets)
