"""`task.history`: past observations and actions, from which a policy infers hidden state.

The past is always ordered newest first. A Box that is no image becomes one float32 vector: the
observation, and then each past observation followed by its action, which is one-hot if discrete.

Any other observation becomes a Dict, under the key `observation` unless it is one. An image gets
its past frames as further channels. Every other leaf stays as it is, and its past is a vector under
`KEY_history`. The past actions are under `past_actions`.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from operator import getitem
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from simyard.controllers.policies.distributions import (
    ActionDistribution,
    Categorical,
    distribution_from_json,
    make_distribution,
)
from simyard.controllers.policies.image_spec import ImageSpec
from simyard.controllers.policies.observation_spec import LeafSpec, ObservationSpec
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError

if TYPE_CHECKING:
    from simyard.sims.vector.env_batch import EnvBatch

PAST_ACTIONS_KEY = "past_actions"
_ROOT_KEY = "observation"
_DESIRED_GOAL_KEY = "desired_goal"

type _Path = tuple[str | int, ...]


class StackedLeaf(NamedTuple):
    path: _Path
    """Its path in the Dict that the history returns."""
    shape: tuple[int, ...]
    channel_axis: int | None
    """For an image, the axis of its frames in a batch. A grayscale image gains that axis."""
    image: ImageSpec | None = None
    """The layout of one frame. Policy files omit it."""

    @property
    def output_path(self) -> _Path:
        if self.channel_axis is not None:
            return self.path
        return (".".join(map(str, self.path)) + "_history",)


@dataclass(frozen=True)
class HistorySpec:
    depth: int
    leaves: tuple[StackedLeaf, ...]
    actions: ActionDistribution
    is_flat: bool
    is_dict: bool
    """Whether the environment's own observation is a Dict."""

    @classmethod
    def from_spaces(
        cls,
        depth: int,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        unstacked_keys: Collection[str] = (),
        flattens_images: bool = False,
    ) -> HistorySpec:
        is_dict = isinstance(observation_space, spaces.Dict)
        root = () if is_dict else (_ROOT_KEY,)
        # Hindsight relabels the desired goal, which its past would contradict.
        skipped_keys = {*unstacked_keys, _DESIRED_GOAL_KEY}
        leaves = tuple(
            StackedLeaf((*root, *leaf.path), leaf.shape, _find_channel_axis(leaf), leaf.image)
            for leaf in ObservationSpec.from_space(observation_space).leaves
            if skipped_keys.isdisjoint(leaf.path[:1])
        )
        is_flat = isinstance(observation_space, spaces.Box) and (
            flattens_images or leaves[0].channel_axis is None
        )
        return cls(depth, leaves, make_distribution(action_space), is_flat, is_dict)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> HistorySpec:
        leaves = tuple(
            StackedLeaf(tuple(leaf["path"]), tuple(leaf["shape"]), leaf["channel_axis"])
            for leaf in data["leaves"]
        )
        actions = distribution_from_json(data["actions"])
        return cls(data["depth"], leaves, actions, data["flat"], data["dict"])

    def to_json(self) -> dict[str, Any]:
        return {
            "depth": self.depth,
            "leaves": [
                {"path": leaf.path, "shape": leaf.shape, "channel_axis": leaf.channel_axis}
                for leaf in self.leaves
            ],
            "actions": self.actions.to_json(),
            "flat": self.is_flat,
            "dict": self.is_dict,
        }

    def get_history_keys(self, keys: Collection[str | int]) -> list[str]:
        """Return the added keys that hold the past of `keys`."""
        leaves = [leaf for leaf in self.leaves if leaf.path[0] in keys and not self.is_flat]
        return [str(leaf.output_path[0]) for leaf in leaves if leaf.channel_axis is None]

    def select_read_leaves(self, spec: ObservationSpec) -> HistorySpec:
        """Return the history without the leaves that the actor of `spec` does not read."""
        paths = {leaf.path[spec.mask_in_info :] for leaf in spec.actor_leaves}
        leaves = (leaf for leaf in self.leaves if self.is_flat or leaf.output_path in paths)
        return replace(self, leaves=tuple(leaves))

    def restore_image_layouts(self, spec: ObservationSpec) -> ObservationSpec:
        """Return `spec` with each frame's layout, since a stack's channels may exceed a side."""
        images = {
            path: replace(image, frame_channels=image.frame_channels * (self.depth + 1))
            for path, _, _, image in self.leaves
            if image and not self.is_flat
        }
        leaves = (
            replace(leaf, image=images.get(leaf.path[spec.mask_in_info :], leaf.image))
            for leaf in spec.leaves
        )
        return replace(spec, leaves=tuple(leaves))

    def describe_layout(self) -> str:
        if self.is_flat:
            encoding = " (one-hot)" if isinstance(self.actions, Categorical) else ""
            return (
                f"The history: the last {self.depth} observations, each followed by its "
                f"action{encoding}, newest first. They come after the present observation's fields."
            )
        return (
            f"The history of the last {self.depth} steps, newest first: further channels of each "
            f"image, KEY_history for each other input, and {PAST_ACTIONS_KEY}, in which a discrete "
            "action counts from 0, and is its number of choices before the episode's first step."
        )

    def stack_space(self, space: Space[Any]) -> Space[Any]:
        """Return the space of `ObservationHistory.append_history`, given the environment's."""
        actions = self.actions
        if isinstance(actions, Categorical):
            action_bounds = np.repeat([[0.0], [1.0]], actions.output_dim, axis=1)
        else:
            action_bounds = _get_action_bounds(actions)
        if isinstance(space, spaces.Box) and self.is_flat:
            bounds = np.array([space.low.ravel(), space.high.ravel()])
            past_bounds = np.tile(np.hstack([bounds, action_bounds]), self.depth)
            with np.errstate(over="ignore"):  # A float64 limit becomes infinite.
                return spaces.Box(*np.hstack([bounds, past_bounds]).astype(np.float32))
        root: Any = space if self.is_dict else spaces.Dict({_ROOT_KEY: space})
        added: dict[Any, Space[Any]] = {}
        for leaf in self.leaves:
            child = reduce(getitem, leaf.path, root)
            if leaf.channel_axis is None:
                added[leaf.output_path[0]] = _repeat_space(child, self.depth)
                continue
            if isinstance(child, spaces.MultiBinary):
                child = spaces.Box(0, 1, child.shape, np.int8)
            low, high = (
                _stack_frames([bound[None]] * (self.depth + 1), leaf.channel_axis)[0]
                for bound in (child.low, child.high)
            )
            root = _replace_node(root, leaf.path, spaces.Box(low, high, dtype=child.dtype))
        if isinstance(actions, Categorical):
            added[PAST_ACTIONS_KEY] = spaces.MultiDiscrete(np.tile(actions.counts, self.depth) + 1)
        else:
            low, high = np.tile(action_bounds, self.depth).astype(np.float32)
            added[PAST_ACTIONS_KEY] = spaces.Box(low, high)
        if duplicate_keys := added.keys() & root.keys():
            raise InputError(
                f"task.history adds the key {min(duplicate_keys)!r}, which the observation has."
            )
        return spaces.Dict([*root.items(), *added.items()])


class ObservationHistory:
    """The last `spec.depth` observations and actions of each environment of a batch."""

    def __init__(self, spec: HistorySpec, num_envs: int) -> None:
        self.spec = spec
        self.num_envs = num_envs
        actions = spec.actions
        if isinstance(actions, Categorical):
            self._idle_action = np.array(actions.counts)
        else:
            self._idle_action = np.clip(0, *_get_action_bounds(actions)).astype(np.float32)
        self._actions = np.tile(self._idle_action, (num_envs, spec.depth, 1))
        # Each buffer is widened to the dtype of the values that it receives.
        self._buffers: list[Array] = [
            np.zeros((num_envs, spec.depth, *leaf.shape), bool) for leaf in spec.leaves
        ]

    def reset_envs(self, indices: Array, observations: Any) -> None:
        """Fill the history at `indices` as if those environments had been idle until now."""
        self._actions[indices] = self._idle_action
        for buffer, values in self._pair_with_buffers(observations):
            buffer[indices] = values[indices, None]

    def record_step(
        self, observations: Any, actions: Array, indices: Array | slice = slice(None)
    ) -> None:
        actions = actions.reshape(self.num_envs, -1)
        if isinstance(self.spec.actions, Categorical):
            actions = actions - np.array(self.spec.actions.starts)
        for buffer, values in *self._pair_with_buffers(observations), (self._actions, actions):
            buffer[indices, 1:] = buffer[indices, :-1]
            buffer[indices, :1] = values[indices, None]

    def append_history(self, observations: Any) -> Any:
        if self.spec.is_flat:
            return self._append_flat_history(np.asarray(observations).reshape(self.num_envs, -1))
        root = dict(observations) if self.spec.is_dict else {_ROOT_KEY: observations}
        pairs = self._pair_with_buffers(observations)
        for leaf, (buffer, values) in zip(self.spec.leaves, pairs, strict=True):
            if leaf.channel_axis is None:
                stacked = buffer.reshape(self.num_envs, -1).copy()
            else:
                stacked = _stack_frames([values, *buffer.swapaxes(0, 1)], leaf.channel_axis)
            root = _replace_node(root, leaf.output_path, stacked)
        return root | {PAST_ACTIONS_KEY: self._actions.reshape(self.num_envs, -1).copy()}

    def _append_flat_history(self, observations: Array) -> Array:
        actions = self._actions
        batch_shape = actions.shape[:2]
        if isinstance(distribution := self.spec.actions, Categorical):
            is_chosen = actions[..., None] == np.arange(max(distribution.counts))
            actions = (is_chosen & distribution.valid_cells).reshape(*batch_shape, -1)
        past_observations = self._buffers[0].reshape(*batch_shape, observations.shape[1])
        past = np.concatenate([past_observations, actions], axis=2).reshape(self.num_envs, -1)
        return np.concatenate([observations, past], axis=1, dtype=np.float32)

    def _pair_with_buffers(self, observations: Any) -> list[tuple[Array, Array]]:
        root = observations if self.spec.is_dict else {_ROOT_KEY: observations}
        pairs = []
        for index, leaf in enumerate(self.spec.leaves):
            values = np.asarray(reduce(getitem, leaf.path, root))
            if values.shape[1:] != leaf.shape:
                raise InputError(
                    f"The observation {leaf.path[-1]!r} has shape {values.shape[1:]}, but its "
                    f"space has {leaf.shape}."
                )
            buffer = self._buffers[index]
            buffer = buffer.astype(np.promote_types(buffer.dtype, values.dtype), copy=False)
            self._buffers[index] = buffer
            pairs.append((buffer, values))
        return pairs


def make_history(
    depth: int, num_envs: int, observation_space: Space[Any], action_space: Space[Any]
) -> tuple[ObservationHistory, Space[Any]]:
    """With `depth` bound, it is a `HistoryFactory`."""
    spec = HistorySpec.from_spaces(depth, observation_space, action_space)
    return ObservationHistory(spec, num_envs), spec.stack_space(observation_space)


def find_history_spec(envs: EnvBatch) -> HistorySpec | None:
    history = envs.history or getattr(envs.first_env, "history", None)
    return history.spec if isinstance(history, ObservationHistory) else None


def _find_channel_axis(leaf: LeafSpec) -> int | None:
    if not leaf.image:
        return None
    if len(leaf.shape) == 2:
        return 3
    return len(leaf.shape) - (2 if leaf.image.channels_first else 0)


def _stack_frames(frames: list[Array], channel_axis: int) -> Array:
    join: Callable[..., Array] = np.stack if channel_axis == frames[0].ndim else np.concatenate
    return join(frames, channel_axis)


def _get_action_bounds(box: Any) -> Array:
    low = [-math.inf if bound is None else bound for bound in box.low]
    high = [math.inf if bound is None else bound for bound in box.high]
    return np.array([low, high], float)


def _repeat_space(space: Any, count: int) -> Space[Any]:
    """Return the space of `count` values of the leaf `space`, flattened and concatenated."""
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(count * math.prod(space.shape))
    if isinstance(space, spaces.Box):
        low, high = np.tile([space.low.ravel(), space.high.ravel()], count)
        return spaces.Box(low, high, dtype=low.dtype.type)
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return spaces.MultiDiscrete(
        np.tile(np.ravel(sizes), count), start=np.tile(np.ravel(space.start), count)
    )


def _replace_node(tree: Any, path: _Path, node: Any) -> Any:
    """Return a shallow copy of an observation or its space, with `node` at `path`."""
    key, *rest = path
    node = _replace_node(tree[key], tuple(rest), node) if rest else node
    replacement: dict[Any, Any] = {key: node}
    if isinstance(tree, spaces.Dict):
        return spaces.Dict(list((tree.spaces | replacement).items()))
    if isinstance(tree, Mapping):
        return {**tree, **replacement}
    children = tuple(node if index == key else child for index, child in enumerate(tree))
    return spaces.Tuple(children) if isinstance(tree, spaces.Tuple) else children
