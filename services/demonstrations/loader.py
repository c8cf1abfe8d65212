"""Loading demonstrations for behavior cloning, and checking that they fit the task."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from simyard.controllers.learning.imitation.labels import (
    Examples,
    check_actions,
    check_masks,
    encode_actions,
)
from simyard.controllers.policies.policy import PolicySpec
from simyard.services.demonstrations.minari_format import find_minari_dataset, read_minari_dataset
from simyard.services.runs.object_store import is_url, to_local_path
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.common.keys import ACTION_MASK_KEY

_MAX_BYTES = 4 * 2**30
_SETTINGS_HINT = (
    "Train with the task and the task.* settings that they were recorded with, including those "
    "that `simyard record` printed."
)
_READ_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    MemoryError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)


def load_demonstrations(name: str, policy_spec: PolicySpec) -> tuple[Examples, set[int] | None]:
    """Return the steps of a trajectory file or a Minari dataset, and their seeds if known."""
    if is_url(name):
        raise InputError("--demos takes a local file, directory or Minari id, not a URL.")
    path = to_local_path(name)
    try:
        if is_trajectory_file(path):
            arrays = _read_trajectory_file(path)
        else:
            arrays = read_minari_dataset(find_minari_dataset(name), policy_spec.observations)
        seeds = set(np.ravel(arrays["seed"]).tolist()) if "seed" in arrays else None
        return _make_examples(arrays, policy_spec), seeds
    except InputError as error:
        raise InputError(f"Cannot use the demonstrations {name}: {error}") from None


def is_trajectory_file(path: Path) -> bool:
    """Return whether `path` is a file, other than those of a Minari dataset."""
    return path.is_file() and path.suffix not in (".hdf5", ".json")


def _read_trajectory_file(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [
                member
                for member in archive.infolist()
                if member.filename.startswith(("observation", "action", "seed", "episode"))
            ]
            if sum(member.file_size for member in members) > _MAX_BYTES:
                raise InputError(f"they are over the limit of {_MAX_BYTES // 2**30} GB.")
            return {
                member.filename.removesuffix(".npy"): np.lib.format.read_array(
                    archive.open(member), allow_pickle=False
                )
                for member in members
            }
    except _READ_ERRORS as error:
        raise InputError(f"it is not an intact .npz file of numeric arrays ({error}).") from None


def _make_examples(arrays: Mapping[str, Array], policy_spec: PolicySpec) -> Examples:
    observation_spec = policy_spec.observations
    distribution = policy_spec.actions
    actions = _get_column(arrays, "action", distribution.shape, None)
    if not len(actions):
        raise InputError("they have no steps.")
    _require_rows(check_actions(distribution, actions), "an action that the task does not have")
    leaf_arrays = []
    for leaf in observation_spec.leaves:
        key = ".".join(map(str, ("observation", *leaf.path)))
        array = _get_column(arrays, key, leaf.shape, len(actions))
        rows = array.reshape(len(array), -1)
        is_valid = np.isfinite(rows)
        if leaf.counts:
            is_valid &= (rows >= leaf.starts) & (rows - leaf.starts < leaf.counts) & (rows % 1 == 0)
        _require_rows(is_valid.all(axis=1), f"a NaN or an out-of-range value in `{key}`")
        leaf_arrays.append(array)
    masks = None
    if observation_spec.has_mask:
        key = f"observation.{ACTION_MASK_KEY}"
        # A MultiDiscrete space's mask may be a tuple, with one array for each dimension.
        keys = [f"{key}.{index}" for index in range(distribution.action_dim)]
        parts = [
            _get_column(arrays, name, None, len(actions))
            for name in (keys if keys[0] in arrays else [key])
        ]
        masks = distribution.pad_mask(np.column_stack(parts))
    labels = encode_actions(distribution, actions)
    _require_rows(check_masks(labels, masks), "an action that its mask forbids")
    episode_starts = None
    if policy_spec.memory_size:
        if "episode" not in arrays:
            raise InputError("algo.memory needs the array `episode`, with each step's episode.")
        episodes = _get_column(arrays, "episode", (), len(actions))
        episode_starts = np.append(True, episodes[1:] != episodes[:-1])
    return Examples(observation_spec.build_tree(leaf_arrays), labels, masks, episode_starts)


def _get_column(
    arrays: Mapping[str, Array], key: str, shape: tuple[int, ...] | None, row_count: int | None
) -> Array:
    """Return the array `key`, which must have `row_count` rows of `shape`, if those are given."""
    if key not in arrays:
        raise InputError(
            f"they have no array `{key}`, which this task needs. Their observations and actions: "
            f"{', '.join(arrays) or 'none'}. {_SETTINGS_HINT}"
        )
    array = arrays[key]
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise InputError(f"`{key}` is not an array of numbers with a row for each step.")
    if shape in ((), (1,)) and array.size == len(array):  # One number for each step
        array = array.reshape(len(array), *shape)
    if shape is not None and array.shape[1:] != shape:
        raise InputError(
            f"each `{key}` has shape {array.shape[1:]}, and the task's has {shape}. "
            f"{_SETTINGS_HINT}"
        )
    if row_count is not None and len(array) != row_count:
        raise InputError(f"`{key}` has {len(array):,} rows, and `action` has {row_count:,}.")
    return array


def _require_rows(is_valid: Array, description: str) -> None:
    if not is_valid.all():
        raise InputError(f"row {is_valid.argmin()} has {description}.")
