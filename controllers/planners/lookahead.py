"""Lookahead search with an afterstate value function."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from pydantic import Field

from simyard.controllers.policies.afterstate import AfterstatePolicy, segment_argmax
from simyard.sims.afterstates import Candidates
from simyard.sims.common.arrays import Array, tree_map
from simyard.sims.common.errors import IncompatibleTaskError, InputError
from simyard.sims.common.settings import Settings


class LookaheadSettings(Settings):
    ply: int = Field(1, ge=1, le=3)
    """Search depth in moves, counting both sides in a game, over every chance outcome between."""
    width: int = Field(4, ge=1, le=100)
    """The number of highest-scoring candidates that are expanded. It halves with each ply."""
    samples: int = Field(0, ge=0, le=16_384)
    """In a deterministic task: the number of rollouts to sample, of which the best is played."""
    temperature: float = Field(0.02, gt=0)
    """The softmax temperature of those rollouts, in units of reward."""
    resample: bool = True
    """Whether the highest-scoring partial rollouts replace the lowest at each step."""


class Lookahead:
    """Lookahead search with these settings, when the agent is a run of the afterstate learner."""

    settings_class = LookaheadSettings

    def __init__(self, policy: AfterstatePolicy, settings: LookaheadSettings) -> None:
        if settings.samples and settings.ply > 1:
            raise InputError("algo.ply and algo.samples are alternative searches. Set only one.")
        self._policy = policy
        self._settings = settings
        self.reads = policy.reads
        self._seeds: Sequence[int] = ()
        self._plans: dict[int, list[Any]] = {}

    def reset(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        self._plans = {}

    def act(self, observations: Any) -> Array:
        num_envs = len(next(iter(observations.values())))
        single_observations = (_select_rows(observations, [index]) for index in range(num_envs))
        if self._settings.samples:
            return np.array(
                [
                    self._pop_planned_action(index, observation)
                    for index, observation in enumerate(single_observations)
                ]
            )
        search_limits = self._settings.ply, self._settings.width
        return np.concatenate(
            [
                self._search_tree(observation, *search_limits)[0]
                for observation in single_observations
            ]
        )

    def _search_tree(self, observations: Any, ply: int, width: int) -> tuple[Array, Array]:
        """Return each observation's best action and its value, by beam-limited expectimax."""
        candidates, scores = self._policy.score_candidates(observations)
        if ply > 1:
            order = np.lexsort((-scores, candidates.observation_indices))
            beam = order[
                np.arange(len(order)) - candidates.offsets[candidates.observation_indices] < width
            ]
            expanded = beam[~candidates.terminal[beam]]
            scores = np.full(len(scores), -np.inf)
            scores[beam] = candidates.rewards[beam]
            if len(expanded):
                successors, probabilities = self._expand_candidates(
                    observations, candidates, expanded
                )
                successor_values = self._search_tree(successors, ply - 1, max(width // 2, 1))[1]
                sign = -1 if self._policy.afterstates.alternating else 1
                scores[expanded] += (
                    sign * successor_values.reshape(len(expanded), -1) @ probabilities
                )
        best = segment_argmax(candidates.offsets, scores)
        return candidates.actions[best], scores[best]

    def _pop_planned_action(self, index: int, observation: Any) -> Any:
        if not self._plans.get(index):
            self._plans[index] = self._sample_plan(
                observation, np.random.default_rng(self._seeds[index])
            )
        return self._plans[index].pop()

    def _sample_plan(self, observations: Any, rng: np.random.Generator) -> list[Any]:
        """Return the actions of the best sampled rollout, in reverse order."""
        settings = self._settings
        history = list[tuple[Array, Array]]()
        best = (-np.inf, 0, 0)
        returns = np.zeros(1 if settings.resample else settings.samples)
        observations = _select_rows(observations, [0] * len(returns))
        active = np.arange(len(returns))
        while len(active):
            candidates, scores = self._policy.score_candidates(observations)
            scores = scores + settings.temperature * rng.gumbel(size=len(scores))
            if settings.resample:
                rows = np.argsort(-returns[candidates.observation_indices] - scores)[
                    : settings.samples
                ]
            else:
                rows = segment_argmax(candidates.offsets, scores)
            parent_indices = candidates.observation_indices[rows]
            terminal = candidates.terminal[rows]
            history.append((active[parent_indices], candidates.actions[rows]))
            returns = returns[parent_indices] + candidates.rewards[rows]
            if terminal.any():
                final_returns = np.where(terminal, returns, -np.inf)
                best = max(best, (final_returns.max(), len(history), int(final_returns.argmax())))
            active = np.flatnonzero(~terminal)
            returns = returns[~terminal]
            observations, probabilities = self._expand_candidates(
                observations, candidates, rows[~terminal]
            )
            if len(probabilities) > 1 or self._policy.afterstates.alternating:
                raise IncompatibleTaskError(
                    "algo.samples needs a task with no chance and no opponent."
                )
        plan = []
        _, length, index = best
        for parents, actions in reversed(history[:length]):
            plan.append(actions[index])
            index = parents[index]
        return plan

    def _expand_candidates(
        self, observations: Any, candidates: Candidates, rows: Array
    ) -> tuple[Any, Array]:
        parents = _select_rows(observations, candidates.observation_indices[rows])
        return self._policy.afterstates.following(parents, candidates.actions[rows])


def _select_rows(observations: Any, rows: Any) -> Any:
    return tree_map(itemgetter(rows), observations)
