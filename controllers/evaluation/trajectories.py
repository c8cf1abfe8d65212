"""Recording episodes as flat, named arrays."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.vector.env_batch import Transition


class TrajectoryRecorder:
    def __init__(self, max_bytes: int) -> None:
        self._remaining_bytes = max_bytes
        self._rows: list[dict[str, Array]] = []

    def record_step(self, observation: Any, action: Array, transition: Transition) -> None:
        parts = {
            "observation": observation,
            "action": action,
            "next_observation": transition.next_observation,
            "reward": transition.reward,
            "terminated": transition.terminated,
            "truncated": transition.truncated,
            "duration": transition.duration,
            "valid": transition.valid,
        }
        row = {name: np.array(leaf) for name, leaf in flatten_tree("", parts)}
        self._remaining_bytes -= sum(leaf.nbytes for leaf in row.values())
        if self._remaining_bytes < 0:
            raise InputError("The trajectories are over the limit of 4 GB. Save fewer episodes.")
        self._rows.append(row)

    def pop_trajectories(self) -> list[dict[str, Array]]:
        """Return and clear the recorded episodes, each as arrays of [steps, ...]."""
        rows, self._rows = self._rows, []
        if not rows:
            return []
        columns = {name: np.stack([row[name] for row in rows], axis=1) for name in rows[0]}
        lengths = columns.pop("valid").sum(axis=1)
        return [
            {name: column[env_index, :length] for name, column in columns.items()}
            for env_index, length in enumerate(lengths)
        ]


def flatten_tree(path: str, tree: Any) -> Iterator[tuple[str, Any]]:
    """Yield each leaf of `tree` with its dotted key, which starts with `path`."""
    if isinstance(tree, Mapping | tuple):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from flatten_tree(f"{path}.{key}".lstrip("."), child)
    else:
        yield path, tree
