"""The base class of heuristics whose integer parameters are tuned by simulating the task."""

from abc import abstractmethod
from contextlib import closing
from itertools import product
from typing import Any, ClassVar

import numpy as np
from pydantic import NonNegativeInt

from simyard.controllers.agent import Planner, TaskContext
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.common.seeding import SeedStream, derive_seed
from simyard.sims.common.settings import Settings
from simyard.sims.vector.env_batch import EnvBatch

_ENVS_PER_TRIAL = 96
_WARM_UP_STEPS = 100


class RuleSettings(Settings):
    levels: tuple[NonNegativeInt, ...] = ()
    """The rule's parameters. If empty, they are tuned by simulation."""


class TunedRule(Planner[Any, RuleSettings]):
    settings_class = RuleSettings
    levels_description: ClassVar[str]
    """What the entries of `levels` are, for messages."""
    trial_steps: ClassVar[int]
    """The steps that are scored in each trial, after the warm-up."""

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        initial_levels, step_sizes = map(np.array, self.get_initial_search_point())
        self.levels = np.array(self.settings.levels)
        if not len(self.levels):
            self.levels = self._tune_levels(initial_levels, step_sizes)
        elif len(self.levels) != len(initial_levels):
            raise InputError(
                f"algo.levels needs {len(initial_levels)} numbers here: {self.levels_description}."
            )

    def get_notes(self) -> list[str]:
        note = (
            f"{type(self).__name__} tuned algo.levels to {self.levels.tolist()}: "
            f"{self.levels_description}."
        )
        return [] if self.settings.levels else [note]

    @abstractmethod
    def get_initial_search_point(self) -> tuple[list[int], list[int]]:
        """Return the initial levels and the initial step sizes of the search."""

    @abstractmethod
    def compute_actions(self, levels: Array, observations: Any) -> Array:
        """Return the actions. `levels` has a row for each observation, or one row for all."""

    def act(self, observations: Any) -> Array:
        return self.compute_actions(self.levels[None], observations)

    def _tune_levels(self, levels: Array, step_sizes: Array) -> Array:
        """Run a pattern search with common random numbers from the training seed stream."""
        directions = np.array(
            [
                direction
                for direction in product((0, -1, 1), repeat=len(levels))
                if np.count_nonzero(direction) < 3 and abs(sum(direction)) < 2
            ]
        )
        seeds = [
            derive_seed(0, SeedStream.TRAINING_ENVS, env_index)
            for env_index in range(_ENVS_PER_TRIAL)
        ]
        return_cache: dict[tuple[int, ...], float] = {}
        while True:
            trials = [
                tuple(trial) for trial in np.maximum(levels + directions * step_sizes, 0).tolist()
            ]
            if new_trials := sorted(set(trials) - set(return_cache)):
                return_cache |= dict(
                    zip(new_trials, self._evaluate_trials(np.array(new_trials), seeds), strict=True)
                )
            best = np.array(max(trials, key=return_cache.__getitem__))
            if (best == levels).all():
                if step_sizes.max() == 1:
                    return best
                step_sizes = np.maximum(step_sizes // 2, 1)
            levels = best

    def _evaluate_trials(self, trials: Array, seeds: list[int]) -> Array:
        levels = trials.repeat(len(seeds), axis=0)
        with closing(EnvBatch(self.model_provider.source, len(levels))) as envs:
            envs.enable_training_mode()
            observations = envs.reset(seeds * len(trials))
            returns = np.zeros(len(levels))
            for step_index in range(_WARM_UP_STEPS + self.trial_steps):
                step = envs.step(self.compute_actions(levels, observations))
                observations = step.observation
                returns = returns + step.reward * (step_index >= _WARM_UP_STEPS)
        return np.asarray(returns.reshape(len(trials), -1).mean(axis=1))
