"""The description of a run's rollouts, and the interface of the actor that acts in them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from simyard.controllers.learning.common.experience import Experience
from simyard.controllers.policies.network import Weights
from simyard.controllers.policies.policy import PolicySpec
from simyard.sims.common.arrays import Array
from simyard.sims.mdp.model_provider import ModelProvider
from simyard.sims.vector.env_batch import EnvBatch, Transition


class StepOutcomes(NamedTuple):
    """The fields of `Experience` that the collector records, whatever the actor."""

    reward: Array
    duration: Array
    terminated: Array
    truncated: Array
    valid: Array
    discontinuity: Array


class Actor(Protocol):
    """An algorithm's behavior policy: it explores, and records what its learner needs.

    Its constructor calls `EnvBatch.enable_training_mode`, with the mode that it acts in.
    """

    @property
    def is_stateful(self) -> bool:
        """Whether the policy of `begin_rollout` has memory, and so needs `reset_envs`."""

    def reset_envs(self, indices: Array) -> None:
        """Start new episodes in the environments `indices`. It is called after `observe`."""

    def get_warmup_actions(self, observation: Any) -> Array:
        """Return any valid actions for a batch of one environment."""

    def begin_rollout(self, weights: Weights, observation: Any, rollout_length: int) -> None: ...

    def select_actions(self, step_index: int) -> Array:
        """Return the environments' actions for the latest observation."""

    def observe(self, step_index: int, transition: Transition) -> None: ...

    def end_rollout(self, outcomes: StepOutcomes) -> Experience: ...

    def get_reported_ends(self, outcomes: StepOutcomes) -> Array:
        """Return a mask of the last steps of the episodes whose returns measure the policy."""


type ActorFactory = Callable[[RolloutSpec, EnvBatch, Sequence[np.random.Generator]], Actor]
"""Builds the actor of a batch of environments, given a random generator for each shard."""


@dataclass(frozen=True)
class RolloutSpec:
    """The rollout configuration, shared by a run's collectors and its learners."""

    policy_spec: PolicySpec
    num_envs: int
    rollout_length: int
    seed: int
    model_provider: ModelProvider
    actor_factory: ActorFactory | None = None
    """None if the learner steps its own environments or model."""
    shard_size: int = 1
    """The number of environments that share a random stream, and so cannot be split."""
    first_update: int = 0
    """Part of the seeds, so that a resumed run does not repeat its first episodes."""
    compute_goal_reward: Callable[[Array, Array], Array] | None = None
    """Maps achieved and desired goals to the environment's reward."""
    asynchronous: bool = False
    """Whether an update uses whichever fragments have arrived, with a variable policy lag."""

    def split_envs(self, part_count: int, env_indices: range | None = None) -> list[range]:
        """Split `env_indices` (default: all) as evenly as possible at shard boundaries."""
        env_indices = env_indices or range(self.num_envs)
        shard_count = len(env_indices) // self.shard_size
        boundaries = [
            shard_count * part // part_count * self.shard_size for part in range(part_count + 1)
        ]
        return [env_indices[start:stop] for start, stop in pairwise(boundaries)]
