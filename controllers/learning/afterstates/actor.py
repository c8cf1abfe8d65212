"""The behavior policy of the afterstate learner. NumPy only."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from simyard.controllers.learning.afterstates.settings import AfterstateSettings
from simyard.controllers.learning.common.experience import Experience
from simyard.controllers.learning.common.rollout_spec import RolloutSpec, StepOutcomes
from simyard.controllers.policies.afterstate import AfterstatePolicy, segment_argmax
from simyard.controllers.policies.network import Weights
from simyard.sims.afterstates import Candidates
from simyard.sims.common.arrays import Array, tree_map
from simyard.sims.vector.env_batch import EnvBatch, Transition


class _ScoredCandidates(NamedTuple):
    candidates: Candidates
    scores: Array
    greedy_rows: Array

    @classmethod
    def from_observations(cls, policy: AfterstatePolicy, observations: Any) -> _ScoredCandidates:
        candidates, scores = policy.score_candidates(observations)
        return cls(candidates, scores, segment_argmax(candidates.offsets, scores))


class AfterstateActor:
    """A transition runs from the selected afterstate to the greedy afterstate of the next step.

    The `observations` that it records are the features of those afterstates.
    `reward` excludes the candidate's known reward, and the extra `next_reward` is the next known
    reward. `truncated` is also set before an exploratory action, which cuts the eligibility trace.
    """

    is_stateful = False

    def __init__(
        self,
        settings: AfterstateSettings,
        rollout_spec: RolloutSpec,
        envs: EnvBatch,
        rngs: Sequence[np.random.Generator],
    ) -> None:
        assert rollout_spec.policy_spec.afterstates
        self._self_play = settings.uses_self_play(rollout_spec.policy_spec)
        envs.enable_training_mode(self._self_play)
        self._afterstates = rollout_spec.policy_spec.afterstates
        self._rollout_spec = rollout_spec
        self._num_envs = envs.num_envs
        self._rngs = rngs

    def reset_envs(self, indices: Array) -> None:
        """An afterstate policy has no state to reset."""

    def get_warmup_actions(self, observation: Any) -> Array:
        return self._afterstates.candidates(observation).actions[:1]

    def begin_rollout(self, weights: Weights, observation: Any, rollout_length: int) -> None:
        self._weights = weights
        self._policy = AfterstatePolicy(self._rollout_spec.policy_spec, weights)
        self._scored = _ScoredCandidates.from_observations(self._policy, observation)
        uniforms = [
            rng.random((3, rollout_length, self._rollout_spec.shard_size)) for rng in self._rngs
        ]
        self._uniforms = np.concatenate(uniforms, axis=2)
        shape = rollout_length, self._num_envs
        self._features, self._next_features = np.empty(
            (2, *shape, self._afterstates.size), np.float32
        )
        self._known_reward, self._next_reward = np.empty((2, *shape), np.float32)
        self._next_terminal, self._explored = np.empty((2, *shape), bool)

    def select_actions(self, step_index: int) -> Array:
        scored = self._scored
        rows = _select_exploratory_rows(scored, self._weights, self._uniforms[:, step_index])
        self._features[step_index] = scored.candidates.features[rows]
        self._known_reward[step_index] = scored.candidates.rewards[rows]
        self._explored[step_index] = scored.scores[rows] < scored.scores[scored.greedy_rows]
        return np.asarray(scored.candidates.actions[rows])

    def observe(self, step_index: int, transition: Transition) -> None:
        self._scored = _ScoredCandidates.from_observations(self._policy, transition.observation)
        self._record_successors(step_index, self._scored)
        if (timed_out := transition.truncated & ~transition.terminated).any():
            observation = tree_map(itemgetter(timed_out), transition.next_observation)
            final_scored = _ScoredCandidates.from_observations(self._policy, observation)
            self._record_successors((step_index, timed_out), final_scored)

    def end_rollout(self, outcomes: StepOutcomes) -> Experience:
        truncated = outcomes.truncated.copy()
        truncated[:-1] |= self._explored[1:]
        return Experience(
            observations=self._features,
            next_observations=self._next_features,
            action=np.zeros((*truncated.shape, 0)),
            reward=outcomes.reward - self._known_reward,
            duration=outcomes.duration,
            terminated=outcomes.terminated | self._next_terminal,
            truncated=truncated,
            valid=outcomes.valid,
            discontinuity=outcomes.discontinuity,
            extras={"next_reward": np.where(outcomes.terminated, 0, self._next_reward)},
        )

    def get_reported_ends(self, outcomes: StepOutcomes) -> Array:
        """Report no self-play episode, since its return does not measure the policy's strength."""
        return np.asarray((outcomes.terminated | outcomes.truncated) & (not self._self_play))

    def _record_successors(self, index: int | tuple[int, Array], scored: _ScoredCandidates) -> None:
        self._next_features[index] = scored.candidates.features[scored.greedy_rows]
        self._next_reward[index] = scored.candidates.rewards[scored.greedy_rows]
        self._next_terminal[index] = scored.candidates.terminal[scored.greedy_rows]


def _select_exploratory_rows(scored: _ScoredCandidates, weights: Weights, uniforms: Array) -> Array:
    """Return each environment's row, by softmax and epsilon-greedy. `uniforms` is [3, num_envs]."""
    offsets = scored.candidates.offsets
    rows = scored.greedy_rows
    counts = np.diff(offsets)
    if temperature := weights["temperature"]:
        logits = (scored.scores - scored.scores[rows].repeat(counts)) / temperature
        # Integer sums are exact, so an environment's sample does not depend on the others.
        cumulative_weights = np.append(0, (2**30 * np.exp(logits)).astype(np.int64).cumsum())
        low = cumulative_weights[offsets[:-1]]
        high = cumulative_weights[offsets[1:]]
        rows = (
            cumulative_weights.searchsorted(
                low + (uniforms[2] * (high - low)).astype(np.int64), "right"
            )
            - 1
        )
    return np.where(
        uniforms[0] < weights["epsilon"], offsets[:-1] + (uniforms[1] * counts).astype(int), rows
    )
