"""The base class of actors that sample from a policy's action distribution. NumPy only."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, cast

import numpy as np

from simyard.controllers.learning.common.experience import (
    FOLLOWING_STEP,
    Experience,
    find_differences,
)
from simyard.controllers.learning.common.rollout_spec import RolloutSpec, StepOutcomes
from simyard.controllers.policies.network import Weights
from simyard.controllers.policies.neural import STATE_KEY
from simyard.controllers.policies.policy import DistributionPolicy, PolicyState
from simyard.controllers.policies.registry import make_policy
from simyard.sims.common.arrays import Array
from simyard.sims.vector.env_batch import EnvBatch, Transition


class PolicyActor[SettingsT]:
    """A subclass explores in `_sample_noise`, and adds its learner's arrays in `_make_extras`.

    The state of a recurrent policy before each step is recorded as the extra `STATE_KEY`.
    """

    def __init__(
        self,
        settings: SettingsT,
        rollout_spec: RolloutSpec,
        envs: EnvBatch,
        rngs: Sequence[np.random.Generator],
    ) -> None:
        self._settings = settings
        self._policy_spec = rollout_spec.policy_spec
        self._observation_spec = rollout_spec.policy_spec.observations
        self._distribution = rollout_spec.policy_spec.actions
        self._shard_size = rollout_spec.shard_size
        self._envs = envs
        self._rngs = rngs
        self._state: PolicyState = {}  # It outlives each rollout's policy.
        envs.enable_training_mode()

    @property
    def is_stateful(self) -> bool:
        return bool(self._state)

    def reset_envs(self, indices: Array) -> None:
        for name, values in self._policy.get_initial_state(len(indices)).items():
            self._state[name][indices] = values

    def get_warmup_actions(self, observation: Any) -> Array:
        outputs = np.zeros((1, self._distribution.output_dim), np.float32)
        raw_actions = self._distribution.get_mode(outputs, self._get_mask(observation))
        return self._distribution.decode(raw_actions)

    def begin_rollout(self, weights: Weights, observation: Any, rollout_length: int) -> None:
        self._policy = cast(DistributionPolicy, make_policy(self._policy_spec, weights))
        self._state = self._state or self._policy.get_initial_state(self._envs.num_envs)
        self._noise = self._sample_noise(weights, rollout_length)
        self._observation = observation
        first_arrays = self._validate_leaves(observation)
        self._arrays = [np.empty((rollout_length, *x.shape), x.dtype) for x in first_arrays]
        _write_step(self._arrays, 0, first_arrays)
        self._next_indices = np.full((rollout_length, len(first_arrays[0])), FOLLOWING_STEP)
        self._next_rows: list[list[Array]] = []
        self._next_row_count = 0
        self._outputs: list[Array] = []
        self._raw_actions: list[Array] = []
        self._masks: list[Array] = []
        self._states: list[Array] = []

    def select_actions(self, step_index: int) -> Array:
        mask = self._get_mask(self._observation)
        if mask is not None:
            self._masks.append(mask)
            has_action = mask.any(axis=2) | self._envs.resetting[:, None]
            self._envs.check_rows(has_action, "an empty action mask")
        if self._policy_spec.memory_size:
            self._states.append(self._state[STATE_KEY])
        outputs, self._state = self._policy.compute_step(
            self._observation, self._state, self._shard_size
        )
        raw_actions = self._sample_actions(outputs, self._noise[step_index], mask)
        self._outputs.append(outputs)
        self._raw_actions.append(raw_actions)
        return self._distribution.decode(raw_actions)

    def observe(self, step_index: int, transition: Transition) -> None:
        if self._states:  # Not in `select_actions`, where a subclass may replace the action
            encoding = self._distribution.encode_action(np, self._raw_actions[-1])
            self._state[STATE_KEY][:, self._policy_spec.memory_size :] = encoding
        self._observation = transition.observation
        arrays = self._validate_leaves(transition.observation)
        if step_index == len(self._next_indices) - 1:
            is_stored = np.ones(len(arrays[0]), bool)
            next_arrays = self._validate_leaves(transition.next_observation)
        else:
            _write_step(self._arrays, step_index + 1, arrays)
            if transition.next_observation is transition.observation:
                return
            next_arrays = self._validate_leaves(transition.next_observation)
            differences = map(find_differences, arrays, next_arrays, strict=True)
            is_stored = reduce(np.logical_or, differences)
        row_count = self._next_row_count + int(np.count_nonzero(is_stored))
        self._next_indices[step_index, is_stored] = np.arange(self._next_row_count, row_count)
        self._next_row_count = row_count
        self._next_rows.append([array[is_stored] for array in next_arrays])

    def end_rollout(self, outcomes: StepOutcomes) -> Experience:
        next_arrays = [np.concatenate(rows) for rows in zip(*self._next_rows, strict=True)]
        pairs = zip(self._arrays, next_arrays, strict=True)
        arrays = [x.astype(np.result_type(x, next_x), copy=False) for x, next_x in pairs]
        pairs = zip(arrays, next_arrays, strict=True)
        next_arrays = [next_x.astype(x.dtype, copy=False) for x, next_x in pairs]
        action = np.array(self._raw_actions)
        extras = {STATE_KEY: np.array(self._states)} if self._states else {}
        return Experience(
            observations=self._observation_spec.build_tree(arrays),
            next_observations=self._observation_spec.build_tree(next_arrays),
            next_indices=self._next_indices,
            action=action,
            extras=extras | self._make_extras(action),
            **outcomes._asdict(),
        )

    def get_reported_ends(self, outcomes: StepOutcomes) -> Array:
        return np.asarray(outcomes.terminated | outcomes.truncated)

    def _validate_leaves(self, observation: Any) -> list[Array]:
        return [leaf.get_validated_array(observation) for leaf in self._observation_spec.leaves]

    def _get_mask(self, observation: Any) -> Array | None:
        return self._distribution.pad_mask(self._observation_spec.get_mask(observation))

    def _sample_noise(self, weights: Weights, rollout_length: int) -> Array:
        """Return the distribution's standard noise, [steps, num_envs, ...]."""
        shape = rollout_length, self._shard_size
        noise = [self._distribution.sample_noise(rng, shape) for rng in self._rngs]
        return np.concatenate(noise, axis=1)

    def _sample_actions(self, outputs: Array, noise: Array, mask: Array | None) -> Array:
        return self._distribution.sample(outputs, noise, mask)

    def _make_extras(self, action: Array) -> dict[str, Array]:
        return {}


def _write_step(buffers: list[Array], step_index: int, arrays: list[Array]) -> None:
    """Write each array to its buffer, which is replaced if the array needs a wider dtype."""
    for index, array in enumerate(arrays):
        if array.dtype != buffers[index].dtype:
            dtype = np.promote_types(buffers[index].dtype, array.dtype)
            buffers[index] = buffers[index].astype(dtype, copy=False)
        buffers[index][step_index] = array
