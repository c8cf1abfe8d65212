"""Encoding observations of any supported space as flat feature vectors."""

import math
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from simyard.controllers.policies.image_spec import ImageSpec
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError, make_unknown_name_error
from simyard.sims.common.fields import ObservationLayout
from simyard.sims.common.keys import ACTION_MASK_KEY

MAX_FEATURES = 100_000
MAX_PIXEL_VALUES = 1_000_000
MAX_FLOAT32_OFFSET = 1e4
"""The largest ratio of a feature's mean to its standard deviation that float32 resolves."""


def get_feature_dtype(dtype: Any) -> np.dtype[Any]:
    """Return the smallest of uint8, float32 and float64 that represents values of `dtype`."""
    if np.can_cast(dtype, np.uint8):
        return np.dtype(np.uint8)
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


@dataclass(frozen=True)
class LeafSpec:
    """One array of a nested observation."""

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    critic_only: bool
    """Whether only the critic reads it."""
    counts: tuple[int, ...] = ()
    """For a discrete leaf, which is one-hot encoded: the number of values of each element."""
    starts: tuple[int, ...] = ()
    dtype: str = field(default="float32", compare=False)
    """The dtype that the space of a leaf without `counts` declares. Policy files omit it."""
    image: ImageSpec | None = field(default=None, compare=False)
    """Set if the leaf has the shape of an image, whether or not the policy treats it as one."""

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> LeafSpec:
        return cls(
            path=tuple(data["path"]),
            shape=tuple(data["shape"]),
            critic_only=data["private"],
            counts=tuple(data["counts"]),
            starts=tuple(data["starts"]),
            image=ImageSpec.from_json(data["image"]) if "image" in data else None,
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "shape": self.shape,
            "private": self.critic_only,
            "counts": self.counts,
            "starts": self.starts,
        } | ({"image": self.image.to_json()} if self.image else {})

    @property
    def size(self) -> int:
        return sum(self.counts) or math.prod(self.shape)

    def get_array(self, observations: Any) -> Array:
        for key in self.path:
            observations = observations[key]
        return np.asarray(observations)

    def flatten_values(self, observations: Any, validate: bool = True) -> Array:
        """Return this leaf's values as [batch, elements]."""
        values = (
            self.get_validated_array(observations) if validate else self.get_array(observations)
        )
        return values.reshape(len(values), -1)

    def get_validated_array(self, observations: Any) -> Array:
        """Return this leaf of a batch. Raise `InputError` if it does not fit its space."""
        values = self.get_array(observations)
        if values.shape[1:] != self.shape or not values.ndim:
            raise self._make_mismatch_error(
                f"has shape {values.shape[1:]}, but its space has {self.shape}"
            )
        if self.counts:
            rows = values.reshape(len(values), -1)
            if ((rows < self.starts) | (rows - self.starts >= self.counts)).any():
                raise self._make_mismatch_error("has a value outside its space")
        return values

    def encode_values(self, values: Array) -> Array:
        if not self.counts:
            return values
        one_hot = np.zeros((len(values), self.size), np.float32)
        indices = values.astype(int) - self.starts + np.cumsum(self.counts) - self.counts
        np.put_along_axis(one_hot, indices, 1, axis=1)
        return one_hot

    def _make_mismatch_error(self, reason: str) -> InputError:
        return InputError(f"The observation{''.join(f'[{key!r}]' for key in self.path)} {reason}.")


@dataclass(frozen=True)
class ObservationSpec:
    """A feature vector holds the actor's leaves, followed by the critic-only leaves.

    It omits `image_leaves`, which reach a network's encoder in their own shape and dtype.
    """

    leaves: tuple[LeafSpec, ...]
    has_mask: bool
    """Whether the observation is a Dict with an `action_mask`."""
    mask_in_info: bool
    """Whether the environment reports its mask separately, and `EnvBatch` attaches it."""
    dtype: str = field(default="float32", compare=False)
    """The smallest dtype that represents every feature, given the declared dtypes."""
    masked_features: tuple[int, ...] = field(default=(), compare=False)
    """The features of the actor's leaves that only the critic reads: fields of a flat observation.

    A policy file holds them as zeros in its normalizer's `scale`.
    """
    encodes_images: bool = False

    @classmethod
    def from_space(
        cls, space: Space[Any], critic_only: Collection[str] = (), mask_in_info: bool = False
    ) -> ObservationSpec:
        has_mask = isinstance(space, spaces.Dict) and ACTION_MASK_KEY in space.spaces
        root: tuple[str, ...] = ("observation",) if mask_in_info else ()
        unmasked_space = (
            space["observation"] if mask_in_info and isinstance(space, spaces.Dict) else space
        )
        keys = (
            [key for key in unmasked_space.spaces if key != ACTION_MASK_KEY]
            if isinstance(unmasked_space, spaces.Dict)
            else []
        )
        for key in critic_only:
            if key not in keys:
                raise make_unknown_name_error(
                    "observation key", key, keys, "algo.critic_only needs Dict keys or field names."
                )
        if keys:
            unsorted_leaves = [
                leaf
                for key in keys
                for leaf in _iterate_leaves(unmasked_space[key], (*root, key), key in critic_only)  # type: ignore[index]
            ]
        else:
            unsorted_leaves = list(_iterate_leaves(unmasked_space, root, False))
        leaves = tuple(sorted(unsorted_leaves, key=lambda leaf: leaf.critic_only))
        dtype = np.result_type(np.uint8, *(get_feature_dtype(leaf.dtype) for leaf in leaves))
        spec = cls(leaves, has_mask, mask_in_info, dtype.name)
        if not spec.actor_size:
            raise InputError("The policy would have nothing to observe.")
        spec.select_encoder(encodes_images=True)  # Checks the size limits.
        return spec

    def select_encoder(self, encodes_images: bool) -> ObservationSpec:
        """Return the spec whose images are `image_leaves`, or else are flattened into features."""
        has_images = any(leaf.image for leaf in self.leaves)
        spec = replace(self, encodes_images=encodes_images and has_images)
        if spec.size > MAX_FEATURES:
            raise InputError(
                f"The observation has {spec.size:,} features; the limit is {MAX_FEATURES:,}."
            )
        if spec.pixel_count > MAX_PIXEL_VALUES:
            raise InputError(
                f"The observation's images have {spec.pixel_count:,} values; the limit is "
                f"{MAX_PIXEL_VALUES:,}. Resize them."
            )
        if not self.masked_features or spec.encodes_images == self.encodes_images:
            return spec
        masks = dict(zip(self.feature_leaves, self.split_features(self.actor_mask), strict=True))
        mask = np.concatenate([masks.get(leaf, np.ones(leaf.size)) for leaf in spec.feature_leaves])
        return replace(spec, masked_features=tuple(np.flatnonzero(mask == 0).tolist()))

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> ObservationSpec:
        leaves = tuple(map(LeafSpec.from_json, data["leaves"]))
        spec = cls(leaves, data["masked"], data["mask_in_info"], data["dtype"])
        return replace(spec, encodes_images=data.get("encodes_images", False))

    def to_json(self) -> dict[str, Any]:
        return {
            "leaves": [leaf.to_json() for leaf in self.leaves],
            "masked": self.has_mask,
            "mask_in_info": self.mask_in_info,
            "dtype": self.dtype,
        } | ({"encodes_images": True} if self.encodes_images else {})

    def __str__(self) -> str:
        parts = [
            f"{'.'.join(map(str, leaf.path))} of size {leaf.size}".lstrip() for leaf in self.leaves
        ]
        return ", ".join(parts) + (" with an action mask" if self.has_mask else "")

    @cached_property
    def actor_leaves(self) -> tuple[LeafSpec, ...]:
        return tuple(leaf for leaf in self.leaves if not leaf.critic_only)

    @cached_property
    def image_leaves(self) -> tuple[LeafSpec, ...]:
        return tuple(leaf for leaf in self.leaves if leaf.image and self.encodes_images)

    @cached_property
    def feature_leaves(self) -> tuple[LeafSpec, ...]:
        return tuple(leaf for leaf in self.leaves if leaf not in self.image_leaves)

    @cached_property
    def actor_size(self) -> int:
        return sum(leaf.size for leaf in self.feature_leaves if not leaf.critic_only)

    @property
    def pixel_count(self) -> int:
        """The number of values in `image_leaves`."""
        return sum(leaf.size for leaf in self.image_leaves)

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in self.feature_leaves)

    @cached_property
    def actor_mask(self) -> Array:
        """[actor_size]: 0 at `masked_features`, and 1 elsewhere."""
        mask = np.ones(self.actor_size, np.float32)
        mask[list(self.masked_features)] = 0
        return mask

    def select_actor_features(self, features: Any) -> Any:
        """Return the actor's inputs, from normalized `features` [..., size]."""
        features = features[..., : self.actor_size]
        return features * self.actor_mask if self.masked_features else features

    def mask_fields(
        self, layout: ObservationLayout, names: Collection[str], command_size: int
    ) -> ObservationSpec:
        """Return the spec whose actor ignores the fields `names`, in any stacked history too."""
        leaf_index = self.find_box_index("observation") or 0
        leaf_start = sum(x.size for x in self.leaves[:leaf_index] if x in self.feature_leaves)
        history_starts = range(
            layout.size, self.leaves[leaf_index].size, layout.size + command_size
        )
        columns = [column for name in names for column in range(layout.size)[layout.slices[name]]]
        features = (
            leaf_start + start + column for start in (0, *history_starts) for column in columns
        )
        return replace(self, masked_features=tuple(features))

    def find_box_index(self, key: str) -> int | None:
        """Return the index in `leaves` of the Box at the Dict key `key`, or None."""
        for index, leaf in enumerate(self.leaves):
            if leaf.path[self.mask_in_info :] == (key,) and not leaf.counts:
                return index
        return None

    def encode(
        self, observations: Any, include_critic_only: bool = True, validate: bool = True
    ) -> Array:
        """Return a batch of observations as [batch, features], with one-hot discrete leaves."""
        leaves = self.leaves if include_critic_only else self.actor_leaves
        first_leaf = leaves[0]
        if self.encodes_images:
            leaves = tuple(leaf for leaf in leaves if leaf in self.feature_leaves)
        if not leaves:
            return np.zeros((*first_leaf.get_array(observations).shape[:1], 0), np.float32)
        parts = [leaf.encode_values(leaf.flatten_values(observations, validate)) for leaf in leaves]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def get_actor_images(self, observations: Any, validate: bool = True) -> list[Array]:
        return [
            leaf.get_validated_array(observations) if validate else leaf.get_array(observations)
            for leaf in self.image_leaves
            if not leaf.critic_only
        ]

    def flatten_values(self, observations: Any) -> Array:
        """Return a linear policy's inputs, in which discrete elements are not one-hot encoded."""
        return np.concatenate(
            [leaf.flatten_values(observations) for leaf in self.actor_leaves], 1, dtype=float
        )

    def split_values(self, values: Array) -> list[Array]:
        """Invert `flatten_values`, returning one array for each actor leaf."""
        ends = np.cumsum([math.prod(leaf.shape) for leaf in self.actor_leaves])[:-1]
        leaf_arrays = zip(self.actor_leaves, np.split(values, ends, axis=1), strict=True)
        return [array.reshape(len(array), *leaf.shape) for leaf, array in leaf_arrays]

    def encode_values(self, values: Array) -> Array:
        """Convert the result of `flatten_values` to that of `encode`."""
        leaf_arrays = zip(self.actor_leaves, self.split_values(values), strict=True)
        parts = [leaf.encode_values(array.reshape(len(array), -1)) for leaf, array in leaf_arrays]
        return np.concatenate(parts, axis=1)

    @property
    def input_paths(self) -> list[tuple[str | int, ...]]:
        """The paths of the policy's inputs: the actor's leaves, and then any action mask."""
        paths = [leaf.path for leaf in self.actor_leaves]
        return [*paths, (ACTION_MASK_KEY,)] if self.has_mask else paths

    def build_observations(self, arrays: Sequence[Array]) -> Any:
        """Return nested observations, given one array for each of `input_paths`."""
        return _nest_arrays(self.input_paths, arrays)

    def build_tree(self, arrays: Sequence[Array]) -> Any:
        """Return nested observations without a mask, given one array for each of `leaves`."""
        return _nest_arrays([leaf.path for leaf in self.leaves], arrays)

    def get_arrays(self, observations: Any) -> list[Array]:
        """Invert `build_tree`."""
        return [leaf.get_array(observations) for leaf in self.leaves]

    def split_features(self, features: Array) -> list[Array]:
        """Return the columns of `features` [..., size] that belong to each of `feature_leaves`."""
        ends = np.cumsum([leaf.size for leaf in self.feature_leaves], dtype=int)
        return np.split(features, ends, axis=-1)[:-1]

    def get_mask(self, observations: Any) -> Array | None:
        """Return the action mask, [batch, choices], or None if the observations have none."""
        if not self.has_mask:
            return None
        mask = observations[ACTION_MASK_KEY]
        return np.hstack(mask) if isinstance(mask, tuple) else np.asarray(mask)


def _nest_arrays(paths: Sequence[tuple[str | int, ...]], arrays: Sequence[Array]) -> Any:
    """The nodes are ordered, since JAX would sort a plain dict's keys, which may mix types."""
    root: dict[Any, Any] = {}
    for path, array in zip(paths, arrays, strict=True):
        node = root
        *parents, last = None, *path
        for key in parents:
            node = node.setdefault(key, OrderedDict())
        node[last] = array
    return root[None]


def _iterate_leaves(
    space: Space[Any], path: tuple[str | int, ...], critic_only: bool
) -> Iterator[LeafSpec]:
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from _iterate_leaves(child, (*path, key), critic_only)
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from _iterate_leaves(child, (*path, index), critic_only)
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        yield LeafSpec(
            path,
            tuple(map(int, space.shape)),
            critic_only,
            dtype=np.dtype(space.dtype).name,
            image=ImageSpec.from_space(space),
        )
    elif isinstance(space, spaces.Discrete):
        yield LeafSpec(path, (), critic_only, (int(space.n),), (int(space.start),))
    elif isinstance(space, spaces.MultiDiscrete):
        counts, starts = space.nvec.ravel().tolist(), space.start.ravel().tolist()
        yield LeafSpec(path, space.shape, critic_only, tuple(counts), tuple(starts))
    else:
        raise InputError(
            f"Unsupported observation space {type(space).__name__}. Valid choices: Box, Discrete, "
            "MultiDiscrete, MultiBinary, and Dict or Tuple of these."
        )
