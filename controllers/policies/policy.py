"""The interface of trained policies, which act on raw observations without Ray or JAX."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

import numpy as np

from simyard.controllers.policies.architecture import Architecture, split_inputs
from simyard.controllers.policies.distributions import ActionDistribution, distribution_from_json
from simyard.controllers.policies.encoders import Network
from simyard.controllers.policies.history_tracker import HistoryTracker
from simyard.controllers.policies.network import MlpSpec, Weights
from simyard.controllers.policies.observation_history import HistorySpec
from simyard.controllers.policies.observation_spec import LeafSpec, ObservationSpec
from simyard.sims.afterstates import Afterstates
from simyard.sims.common.arrays import Array, tree_map
from simyard.sims.common.errors import InputError
from simyard.sims.common.keys import ACTION_MASK_KEY
from simyard.sims.common.storage import save_arrays

if TYPE_CHECKING:
    from simyard.sims.world import Model

LINEAR_WEIGHTS_KEY = "linear/weights"
ALL_ENVS = slice(None)

PolicyState = dict[str, Array]
"""What a policy carries between steps: arrays of [num_envs, ...], or none if it is stateless."""


@dataclass(frozen=True)
class PolicySpec:
    """A policy's inputs, outputs and architecture. It is stored as the header of a policy file."""

    observations: ObservationSpec
    actions: ActionDistribution
    policy_type: Literal["neural", "linear", "afterstate"] = "neural"
    """A key of `registry.POLICY_CLASSES`."""
    network: MlpSpec | None = None
    """Set by the algorithm. A linear policy has none."""
    afterstates: Afterstates | None = None
    """The afterstates that an afterstate policy's network values."""
    memory_size: int = 0
    """The width of the recurrent cell before `network`, or 0 if there is none."""
    network_name: str | None = None
    """The `module:Class` of a user's `Network`, which replaces the encoder."""
    network_class: type[Network] | None = field(default=None, compare=False)
    """That class. Reading a file does not import it, since the file may come from anyone."""
    keypoint_count: int = 0
    """The keypoints in each frame of an image, or 0 for the convolutional encoder."""
    history: HistorySpec | None = field(default=None, compare=False)
    """How `task.history` builds `observations` from the environment's own."""

    @classmethod
    def from_json(cls, header: dict[str, Any]) -> PolicySpec:
        network = header["network"]
        afterstates = header["afterstates"]
        return cls(
            observations=ObservationSpec.from_json(header["observations"]),
            actions=distribution_from_json(header["actions"]),
            policy_type=header["type"],
            network=MlpSpec.from_json(network) if network else None,
            afterstates=Afterstates.from_json(afterstates) if afterstates else None,
            memory_size=header.get("gru_size", 0),
            network_name=header.get("network_class"),
            history=HistorySpec.from_json(header["history"]) if "history" in header else None,
            keypoint_count=header.get("keypoints", 0),
        )

    def to_json(self) -> dict[str, Any]:
        optional = {
            "gru_size": self.memory_size,
            "network_class": self.network_name,
            "keypoints": self.keypoint_count,
            "history": self.history and self.history.to_json(),
        }
        return {key: value for key, value in optional.items() if value} | {
            "type": self.policy_type,
            "observations": self.observations.to_json(),
            "actions": self.actions.to_json(),
            "network": self.network.to_json() if self.network else None,
            "afterstates": self.afterstates.to_json() if self.afterstates else None,
        }

    @cached_property
    def architecture(self) -> Architecture:
        return Architecture(self)

    @property
    def state_size(self) -> int:
        """The width of the policy's state: the hidden state, and then the previous action."""
        return self.memory_size and self.memory_size + self.actions.encoding_size

    @property
    def feature_count(self) -> int:
        """The number of values in an observation of a rollout, including pixels."""
        return self.normalized_size + self.observations.pixel_count

    @property
    def normalized_size(self) -> int:
        """The number of features with running statistics."""
        return self.afterstates.size if self.afterstates else self.observations.size


class Policy(ABC):
    """A deterministic policy, including its frozen normalizer and its action scaling.

    A subclass implements `compute_actions`, and `get_initial_state` if it has memory. This class
    holds each environment's state between calls, which makes the policy an `Agent`.
    """

    search_agent: ClassVar[str | None] = None
    """The `module:Class` of an agent that searches with this policy, under `algo.*` settings."""

    def __init__(self, policy_spec: PolicySpec, weights: Weights) -> None:
        self.policy_spec = policy_spec
        self.weights = weights
        self._state: PolicyState = {}
        self._history_tracker = self._make_history_tracker()

    @abstractmethod
    def compute_actions(self, observations: Any, state: PolicyState) -> tuple[Array, PolicyState]:
        """Return a batch's in-bounds actions and its next state, without modifying `state`.

        `observations` have the structure and the dtypes that the environment gave them.
        """

    @staticmethod
    def find_mismatch(spec: PolicySpec, task_spec: PolicySpec, model: Model | None) -> str | None:
        """Return why a policy of `spec` cannot act on the task of `task_spec`, or None."""
        trained, current = spec.observations, task_spec.observations
        leaves = {replace(leaf, critic_only=False) for leaf in current.leaves}
        if not (
            trained.has_mask == current.has_mask
            and trained.mask_in_info == current.mask_in_info
            and leaves.issuperset(trained.actor_leaves)
        ):
            return (
                f"it was trained on observations {trained}, and this task gives observations "
                f"{current}"
            )
        if spec.actions.base_distribution != task_spec.actions.base_distribution:
            return (
                f"it was trained for actions {spec.actions.base_distribution}, and this task takes "
                f"{task_spec.actions.base_distribution}"
            )
        return None

    def get_initial_state(self, num_envs: int) -> PolicyState:
        """Return new arrays with the state at the start of an episode."""
        return {}

    def bind_model(self, model: Model) -> Policy:
        """Return the policy that acts on the task of `model`."""
        return self

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        """Start a batch of episodes: one for each seed, or else as many as the next call has."""
        self._state = {} if seeds is None else self.get_initial_state(len(seeds))
        self._history_tracker = self._make_history_tracker()

    def reset_envs(self, indices: Array) -> None:
        """Start new episodes in the environments `indices`. The others keep their state."""
        if self._history_tracker:
            self._history_tracker.reset_envs(indices)
        if self._state:  # Otherwise the next call starts every episode.
            for name, values in self.get_initial_state(len(indices)).items():
                self._state[name][indices] = values

    def act(self, observations: Any, indices: Array | slice = ALL_ENVS) -> Array:
        """Return actions for a batch, and advance the state of the environments `indices`."""
        actions, next_state = self.compute_actions(observations, self._state)
        self._state = self._state or next_state
        for name, values in next_state.items():
            self._state[name][indices] = values[indices]
        return actions

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        """Return the action for one observation, or the actions for a batch.

        Pass `action_mask` if the environment reports its mask in `info` or `action_masks()`.
        A policy with memory or `task.history` keeps state: `reset()` it before each episode.
        """
        observation_spec = self.policy_spec.observations
        if observation_spec.mask_in_info != (action_mask is not None):
            requirement = "needs" if observation_spec.mask_in_info else "takes no"
            raise InputError(f"This policy {requirement} action_mask=, as in its training.")
        try:
            if (tracker := self._history_tracker) and not tracker.is_stacked(observation):
                return tracker.act(self, observation, action_mask)
            if observation_spec.mask_in_info:
                observation = {"observation": observation, ACTION_MASK_KEY: action_mask}
            first_leaf = observation_spec.actor_leaves[0]
            first_array = first_leaf.get_array(observation)
            is_single = first_array.ndim <= len(first_leaf.shape)
            if not self._state:  # The first call needs no reset.
                self._state = self.get_initial_state(1 if is_single else len(first_array))
            batch = self._add_batch_axis(observation) if is_single else observation
            actions = self.act(self._validate_external_batch(batch))
            return actions[0] if is_single else actions
        except (KeyError, IndexError, TypeError) as error:
            paths = [list(path) for path in observation_spec.input_paths]
            raise InputError(f"The observation must hold {paths}: {error!r}") from None

    @property
    def reads(self) -> tuple[str | int, ...] | None:
        """The keys of a Dict observation that the policy uses, or None for other spaces."""
        observation_spec = self.policy_spec.observations
        paths = [
            leaf.path[observation_spec.mask_in_info :] for leaf in observation_spec.actor_leaves
        ]
        return tuple(path[0] for path in paths if path) or None

    def save(self, path: Path) -> None:
        save_arrays(path, self.weights, self.policy_spec.to_json())

    def _make_history_tracker(self) -> HistoryTracker | None:
        if not (history := self.policy_spec.history):
            return None
        spec = self.policy_spec.observations
        return HistoryTracker(history.select_read_leaves(spec), spec.actor_leaves[0].shape)

    def _validate_external_batch(self, observations: Any) -> Any:
        """Apply checks that are too slow for `act`, whose callers pass an environment's output."""
        return observations

    def _add_batch_axis(self, observation: Any) -> Any:
        # A tuple of numbers is an array, unless the observation space is a Tuple.
        if not self.policy_spec.observations.actor_leaves[0].path:
            return np.asarray(observation)[None]
        if isinstance(observation, list):
            observation = tuple(observation)
        return tree_map(lambda leaf: np.asarray(leaf)[None], observation)


class DistributionPolicy(Protocol):
    """The part of a `Policy` that an actor needs to sample from `PolicySpec.actions`."""

    weights: Weights

    def get_initial_state(self, num_envs: int) -> PolicyState: ...

    def compute_step(
        self, observations: Any, state: PolicyState, shard_size: int
    ) -> tuple[Array, PolicyState]:
        """Return the distribution's parameters, and the next state in new, writable arrays.

        `observations` are validated, and have the environment's structure and dtypes.
        A result may depend on the rows in its shard of `shard_size`, but not on the batch size.
        """


class StandalonePolicy(Policy):
    """A policy that needs none of its task's code, and so can be served and exported."""

    output_count: int
    """The number of values that it computes for each observation."""

    def compute_actions(self, observations: Any, state: PolicyState) -> tuple[Array, PolicyState]:
        return self.select_actions(*self.encode_observations(observations), state)

    def encode_observations(self, observations: Any) -> tuple[Any, Array | None]:
        """Return a batch's inputs and padded masks. Raise `InputError` if it is invalid."""
        features = self._encode_features(observations)
        vectors, images = split_inputs(features)
        if not all(np.isfinite(x).all() for x in (vectors, *images)):
            raise InputError("The observation holds a NaN or an infinite value.")
        mask = self.policy_spec.observations.get_mask(observations)
        return features, self.policy_spec.actions.pad_mask(mask)

    @abstractmethod
    def select_actions(
        self, features: Any, mask: Array | None, state: PolicyState
    ) -> tuple[Array, PolicyState]:
        """Return the actions and the next state for a result of `encode_observations`."""

    @abstractmethod
    def needs_float64(self, leaf: LeafSpec) -> bool:
        """Return whether float32 cannot resolve the variation of the Box `leaf`."""

    @abstractmethod
    def sample_leaf(self, leaf: LeafSpec, sample_count: int, rng: np.random.Generator) -> Array:
        """Return [sample_count, leaf.size] values of the Box `leaf`, in the range of training."""

    @abstractmethod
    def _encode_features(self, observations: Any) -> Any: ...

    def get_input_dtype(self, leaf: LeafSpec) -> str:
        """Return the dtype in which an exported graph must take the actor's `leaf`."""
        if leaf.counts:
            return "int64"
        if leaf.image and self.policy_spec.observations.encodes_images:
            return leaf.image.dtype
        return "float64" if self.needs_float64(leaf) else "float32"


def require_standalone(policy: Policy, operation: str) -> StandalonePolicy:
    if not isinstance(policy, StandalonePolicy):
        raise InputError(
            f"This policy chooses among afterstates by its task's compiled rules, so it cannot "
            f"be {operation}. Call load_policy(RUN) from Python, or train with ppo."
        )
    return policy
