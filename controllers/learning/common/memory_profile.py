"""The sizes that an algorithm supplies for the estimate of its peak memory."""

from typing import NamedTuple

import numpy as np

from simyard.controllers.policies.policy import PolicySpec

SAMPLE_OVERHEAD_BYTES = 32  # The reward, the duration and the flags


class MemoryProfile(NamedTuple):
    layer_widths: tuple[int, ...]
    """Of each network, from its features to its outputs."""
    network_count: int
    activation_rows: int
    """The number of samples whose activations exist at once."""
    rollout_sample_bytes: int
    sample_count: int
    """The number of samples that the learner stores at once."""
    stored_sample_bytes: int
    checkpointed_bytes: int = 0
    """The size of the experience that checkpoints include."""
    buffer_bytes: int = 0
    """The size of any further arrays that an update allocates."""
    storage_name: str = "An update"
    """The subject of the error message if the memory limit is exceeded."""
    size_options: str = "--envs, algo.horizon"
    """The options that this message suggests lowering."""


def get_rollout_sample_bytes(policy_spec: PolicySpec) -> int:
    """Return the size of a transition, with the exploration noise and the network's outputs."""
    item_size = np.dtype(policy_spec.observations.dtype).itemsize
    observation_bytes = 2 * item_size * policy_spec.normalized_size + get_image_bytes(policy_spec)
    return observation_bytes + 8 * policy_spec.actions.output_dim + _get_overhead_bytes(policy_spec)


def get_stored_sample_bytes(policy_spec: PolicySpec) -> int:
    """Return the size of a transition in a learner, which narrows float64 if it has no offset."""
    item_size = min(np.dtype(policy_spec.observations.dtype).itemsize, 4)
    observation_bytes = 2 * item_size * policy_spec.normalized_size + get_image_bytes(policy_spec)
    mask_bytes = policy_spec.actions.output_dim if policy_spec.observations.has_mask else 0
    action_bytes = 8 * policy_spec.actions.action_dim + mask_bytes
    return observation_bytes + action_bytes + _get_overhead_bytes(policy_spec)


def get_image_bytes(policy_spec: PolicySpec) -> int:
    """Return the size of the images of one observation, which are stored in their own dtype."""
    leaves = policy_spec.observations.image_leaves
    return sum(np.dtype(leaf.dtype).itemsize * leaf.size for leaf in leaves)


def _get_overhead_bytes(policy_spec: PolicySpec) -> int:
    return SAMPLE_OVERHEAD_BYTES + 4 * policy_spec.state_size
