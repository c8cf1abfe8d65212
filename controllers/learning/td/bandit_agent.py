"""A bandit agent that learns online, from scratch in each episode."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from simyard.controllers.agent import Planner
from simyard.controllers.learning.common.observation_batch import ObservationBatch
from simyard.controllers.learning.td.core import TDCore
from simyard.controllers.learning.td.settings import QLearningSettings
from simyard.controllers.learning.td.state import StepType
from simyard.controllers.linear.approximators import ObservationBounds, build_table_encoder
from simyard.sims.common.arrays import Array
from simyard.sims.vector.env_batch import Transition


class BanditLearner(Planner):
    """Tabular Q-learning with one state per environment, so that episodes learn independently."""

    settings_class = QLearningSettings

    def reset(self, seeds: Sequence[int]) -> None:
        num_envs = len(seeds)
        arm_count = len(self.model.settings.means)
        settings = self.settings.resolve_defaults(self.task_context.policy_spec, num_envs)
        bounds = ObservationBounds(
            np.array([-0.5]), np.array([num_envs - 0.5]), np.array([num_envs])
        )
        self._core = TDCore(
            settings, build_table_encoder(bounds, arm_count), arm_count, num_envs, False, seeds[0]
        )
        self._observation_batch = ObservationBatch(
            np.arange(num_envs, dtype=float)[:, None], np.zeros((num_envs, 0), bool)
        )
        self._actions = self._core.start_episodes(
            self._core.evaluate_schedules(0), self._observation_batch
        )
        self._pull_count = 0

    def act(self, observations: Any) -> Array:
        return self._actions

    def observe_transition(self, transition: Transition) -> None:
        self._pull_count += 1
        schedule = self._core.evaluate_schedules(
            self._pull_count / self.model.settings.max_episode_steps
        )
        step_types = np.full(len(transition.reward), StepType.MID)
        batch = self._observation_batch
        self._actions = self._core.learn_and_act(
            schedule, step_types, batch, batch, transition.reward, transition.duration
        )
