"""Reading and writing Minari datasets, through Minari's own library."""

import tempfile
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from simyard.controllers.evaluation.trajectories import flatten_tree
from simyard.controllers.policies.observation_spec import ObservationSpec
from simyard.services.runs.object_store import to_local_path
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.common.keys import ACTION_MASK_KEY

_DATA_DIRECTORY = "data"
_METADATA_FILE = "metadata.json"


def find_minari_dataset(name: str) -> Path:
    """Return the data directory of a dataset's path or local id. It downloads nothing."""
    path = to_local_path(name)
    if not path.exists() and not path.suffix and find_spec("minari"):
        from minari.storage import get_dataset_path

        path = get_dataset_path(name)
    if not path.exists():
        raise InputError("there is no such file, directory or local Minari dataset.")
    for directory in (path / _DATA_DIRECTORY, path.parent if path.is_file() else path):
        if (directory / _METADATA_FILE).is_file():
            return directory
    raise InputError(f"it is not a Minari dataset, which has {_DATA_DIRECTORY}/{_METADATA_FILE}.")


def read_minari_dataset(directory: Path, observation_spec: ObservationSpec) -> dict[str, Array]:
    """Return the observations, actions, episodes and seeds, keyed as in a trajectory file."""
    _require_minari()
    from minari.dataset.minari_storage import MinariStorage

    try:
        # Without them, Minari builds the dataset's environment, and so runs code that it names.
        if (
            not {"observation_space", "action_space"}
            <= MinariStorage.read_raw_metadata(directory).keys()
        ):
            raise InputError(f"its {_METADATA_FILE} lacks the observation or the action space.")
        storage = MinariStorage.read(directory)
        indices = range(storage.total_episodes)
        episodes = [
            _flatten_episode(episode, observation_spec) for episode in storage.get_episodes(indices)
        ]
        if not episodes:
            raise InputError("it has no episodes.")
        arrays = {key: np.concatenate([row[key] for row in episodes]) for key in episodes[0]}
        lengths = [len(episode["action"]) for episode in episodes if "action" in episode]
        arrays["episode"] = np.repeat(np.arange(len(lengths)), lengths)
        seeds = [metadata.get("seed") for metadata in storage.get_episode_metadata(indices)]
    except InputError:
        raise
    except Exception as error:  # Minari and h5py report damage by assertions and many other types.
        raise InputError(f"Minari cannot read it ({error!r}).") from None
    return arrays | {"seed": np.array([seed for seed in seeds if seed is not None])}


def check_minari_output(path: Path) -> None:
    """Raise InputError unless `path` can become a new dataset."""
    _require_minari()
    from minari.dataset.minari_dataset import DATASET_ID_RE

    if not ((match := DATASET_ID_RE.fullmatch(path.name)) and match["version"]):
        raise InputError(
            f"--out takes FILE.npz, or a new directory NAME-vN for a Minari dataset, not {path}."
        )
    if path.exists():
        raise InputError(f"{path} exists. Choose another --out, such as the next version.")


def write_minari_dataset(
    path: Path,
    trajectories: Sequence[Mapping[str, Array]],
    seeds: Sequence[int],
    *,
    observation_space: Space[Any],
    action_space: Space[Any],
    metadata: Mapping[str, str],
) -> None:
    """Write the directory `path` atomically. Its name is the dataset's id."""
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    episodes = (
        EpisodeBuffer(
            seed=seed,
            observations=_nest_observations(trajectory, observation_space, ""),
            actions=trajectory["action"],
            rewards=trajectory["reward"].tolist(),
            terminations=trajectory["terminated"].tolist(),
            # An episode that reached `eval_max_steps` has neither flag.
            truncations=[
                *trajectory["truncated"][:-1],
                trajectory["truncated"][-1] | ~trajectory["terminated"][-1],
            ],
            infos={},
        )
        for trajectory, seed in zip(trajectories, seeds, strict=True)
    )
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as temporary_directory:
        staging_path = Path(temporary_directory, path.name)
        staging_path.mkdir()
        storage = MinariStorage.new(
            staging_path / _DATA_DIRECTORY, observation_space, action_space, jpeg_encoding=False
        )
        storage.update_metadata(
            {"dataset_id": path.name, "minari_version": minari.__version__, **metadata}
        )
        storage.update_episodes(episodes)
        staging_path.rename(path)


def _require_minari() -> None:
    if not (find_spec("minari") and find_spec("h5py")):
        raise InputError(
            "Minari datasets need more packages. In the checkout: pip install '.[minari]'"
        )


def _flatten_episode(episode: Mapping[str, Any], spec: ObservationSpec) -> dict[str, Array]:
    observations = episode["observations"]
    if spec.mask_in_info and ACTION_MASK_KEY in (infos := episode["infos"] or {}):
        observations = {"observation": observations, ACTION_MASK_KEY: infos[ACTION_MASK_KEY]}
    # Minari stores the final observation too, which has no action.
    arrays = {key: array[:-1] for key, array in flatten_tree("observation", observations)}
    return arrays | dict(flatten_tree("action", episode["actions"]))


def _nest_observations(trajectory: Mapping[str, Array], space: Space[Any], suffix: str) -> Any:
    """Return an episode's observations and its final one, with the structure of `space`."""
    if isinstance(space, spaces.Dict):
        return {
            key: _nest_observations(trajectory, child, f"{suffix}.{key}")
            for key, child in space.spaces.items()
        }
    if isinstance(space, spaces.Tuple):
        return tuple(
            _nest_observations(trajectory, child, f"{suffix}.{index}")
            for index, child in enumerate(space.spaces)
        )
    parts = trajectory[f"observation{suffix}"], trajectory[f"next_observation{suffix}"][-1:]
    return np.concatenate(parts).astype(space.dtype)
