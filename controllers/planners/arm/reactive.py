"""Reaching by resolved-rate control, which follows the observation's field `pull`."""

from typing import Any

import numpy as np

from simyard.controllers.agent import Planner, TaskContext
from simyard.controllers.low_level.joint_space import JOINT_SPEEDS
from simyard.controllers.planners.arm.ik import FEEDBACK_GAIN
from simyard.sims.arm.model import ReachModel
from simyard.sims.arm.reach.feature_kernels import COARSE_SATURATION
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import IncompatibleTaskError

_TRAVEL_GAIN = 0.45
_JITTER_MARGIN = 5.0  # The ratio of `still_speed` to the tool speed that sensor noise may cause
_SETTLING_TOLERANCES = 3.0  # The distance within which the gain falls to reject noise


class Reactive(Planner[ReachModel]):
    """A local method: it slides past obstacles, but can stall at joint limits or between two."""

    reads = ("pull", "error")
    commands = (JOINT_SPEEDS,)

    def __init__(self, task_context: TaskContext[ReachModel]) -> None:
        super().__init__(task_context)
        if not set(self.reads) <= set(task_context.fields or ()):
            raise IncompatibleTaskError(
                "reactive needs the observation fields `pull` and `error`, which a task has with "
                "task.features=kinematic and task.sparse=false."
            )

    def act(self, observations: Any) -> Array:
        pull = self.read(observations, "pull")
        largest = np.abs(pull).max(axis=1, keepdims=True)
        # Replace the field's saturation by the one whose slope at the goal is the gain.
        saturation = 1 / (self._compute_gains(observations) * COARSE_SATURATION)
        return np.asarray(pull / np.sqrt(largest**2 + saturation**2 * (1 - largest**2)))

    def reset_envs(self, indices: Array) -> None:
        """It has no state, so it can teach a whole batch in one call."""

    def _compute_gains(self, observations: Any) -> Array:
        """Return the fraction of the error [n, 1] that a command removes."""
        model = self.model
        jitter = _JITTER_MARGIN * model.settings.noise * model.robot.reach / model.period
        settling_gain = min(model.still_speed / jitter, FEEDBACK_GAIN) if jitter else FEEDBACK_GAIN
        squared_distance = np.square(self.read(observations, "error")[:, :3]).sum(1, keepdims=True)
        weight = squared_distance / (
            squared_distance + (_SETTLING_TOLERANCES * model.tolerance) ** 2
        )
        return np.asarray(settling_gain + weight * (_TRAVEL_GAIN - settling_gain))
