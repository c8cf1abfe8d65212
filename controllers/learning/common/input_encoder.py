"""The first stage of a learner's networks, from a tree of observations to normalized features."""

from collections.abc import Callable
from functools import reduce
from operator import getitem
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simyard.controllers.policies.architecture import ImageInputs, join_inputs
from simyard.controllers.policies.network import normalize, subtract_offset
from simyard.controllers.policies.observation_spec import LeafSpec, ObservationSpec
from simyard.sims.common.arrays import Array

type InputSignature = tuple[tuple[tuple[int, ...], Any], ...]


def prepare_inputs(spec: ObservationSpec, observations: Any, offset: Array | None) -> Any:
    """Return `observations` for compiled code, which has no 64-bit dtypes.

    A discrete leaf becomes indices from 0. A leaf with a nonzero `offset` becomes float32 minus
    that offset, which for a discrete leaf applies to its one-hot encoding.
    """
    offsets: list[Array | None] = [None] * len(spec.leaves)
    if offset is not None:
        parts = dict(zip(spec.feature_leaves, spec.split_features(offset), strict=True))
        offsets = list(map(parts.get, spec.leaves))
    arrays = spec.get_arrays(observations)
    return spec.build_tree(list(map(_prepare_leaf, spec.leaves, arrays, offsets, strict=True)))


def make_dummy_inputs(spec: ObservationSpec, batch_shape: tuple[int, ...]) -> Any:
    """Return a result of `prepare_inputs` for the declared dtypes, to compile ahead of time."""
    arrays = [np.zeros((*batch_shape, *leaf.shape), leaf.dtype) for leaf in spec.leaves]
    return prepare_inputs(spec, spec.build_tree(arrays), None)


def get_input_signature(inputs: Any) -> InputSignature:
    """Return the shapes and dtypes that code compiled for `inputs` requires."""
    return tuple((array.shape, array.dtype) for array in jax.tree.leaves(inputs))


def encode_inputs(spec: ObservationSpec, inputs: Any, normalizer: Any) -> Any:
    """Return the normalized features [..., spec.size] of a result of `prepare_inputs`.

    With images, return an `ImageInputs`, in which they are still unconverted.
    """
    arrays = {leaf: reduce(getitem, leaf.path, inputs) for leaf in spec.leaves}
    images = [arrays[leaf] for leaf in spec.image_leaves]
    if not spec.feature_leaves:
        return join_inputs(jnp.zeros((*_get_batch_shape(spec.leaves[0], images[0]), 0)), images)
    parts = [_encode_leaf(leaf, arrays[leaf]) for leaf in spec.feature_leaves]
    return join_inputs(normalize(jnp, jnp.concatenate(parts, axis=-1), *normalizer), images)


def map_in_chunks(function: Callable[[Any], Any], x: Any, chunk_size: int = 128) -> Any:
    """Return `function` of the rows `x`, without converting more than a chunk's images at once."""
    row_count = len(jax.tree.leaves(x)[0])
    if not isinstance(x, ImageInputs) or row_count <= chunk_size:
        return function(x)

    def compute_chunk(start: jax.Array) -> Any:
        return function(
            jax.tree.map(lambda rows: jax.lax.dynamic_slice_in_dim(rows, start, chunk_size), x)
        )

    # The last chunk overlaps the one before it.
    starts = np.arange(0, row_count, chunk_size).clip(max=row_count - chunk_size)
    indices = np.arange(row_count)
    chunk_indices = indices // chunk_size
    return jax.tree.map(
        lambda chunks: chunks[chunk_indices, indices - starts[chunk_indices]],
        jax.lax.map(compute_chunk, starts),
    )


def narrow_to_float32(array: Array) -> Array:
    """Return `array` as float32, unless its own dtype is narrower."""
    return array if np.can_cast(array.dtype, np.float32) else array.astype(np.float32)


def _prepare_leaf(leaf: LeafSpec, array: Array, offset: Array | None) -> Array:
    if offset is not None and offset.any():
        if not leaf.counts:
            return subtract_offset(array, offset.reshape(leaf.shape))
        one_hot = leaf.encode_values(array.reshape(-1, len(leaf.counts)))
        return subtract_offset(one_hot, offset).reshape(*_get_batch_shape(leaf, array), -1)
    if leaf.counts:
        return np.asarray(array.astype(int) - np.reshape(leaf.starts, leaf.shape), np.int32)
    return narrow_to_float32(array)


def _encode_leaf(leaf: LeafSpec, array: jax.Array) -> jax.Array:
    if leaf.counts and array.dtype == np.float32:  # One-hot already, minus its offset
        return array
    values = array.reshape(*_get_batch_shape(leaf, array), -1)
    if leaf.counts:
        # Unlike a gather, a repeat with equal counts compiles to a broadcast.
        repeats = leaf.counts[0] if len(set(leaf.counts)) == 1 else np.array(leaf.counts)
        choices = np.concatenate([np.arange(count) for count in leaf.counts])
        values = jnp.repeat(values, repeats, axis=-1) == choices
    return values.astype(jnp.float32)


def _get_batch_shape(leaf: LeafSpec, array: Array | jax.Array) -> tuple[int, ...]:
    return array.shape[: array.ndim - len(leaf.shape)]
