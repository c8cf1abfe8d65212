"""The labeled steps that a clone is fitted to. NumPy only."""

import numpy as np

from simyard.controllers.policies.network import Weights
from simyard.sims.common.arrays import Array


class Dataset:
    """The latest `capacity` rows of named arrays. Only `write_rows` modifies stored rows."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._buffers: Weights = {}
        self._start = 0
        self._stop = 0

    def __len__(self) -> int:
        return self._stop - self._start

    def add_rows(self, columns: Weights) -> None:
        if not columns:
            return
        row_count = len(next(iter(columns.values())))
        if not all(
            name in self._buffers
            and self._stop + row_count <= len(self._buffers[name])
            and np.can_cast(rows.dtype, self._buffers[name].dtype)
            for name, rows in columns.items()
        ):
            self._reallocate(columns, 2 * (len(self) + row_count))
        for name, rows in columns.items():
            self._buffers[name][self._stop : self._stop + row_count] = rows
        self._stop += row_count
        self._start = max(self._start, self._stop - self._capacity)

    def get_columns(self) -> Weights:
        return {name: buffer[self._start : self._stop] for name, buffer in self._buffers.items()}

    def sample_rows(self, shape: tuple[int, ...], rng: np.random.Generator) -> Weights:
        """Return uniform samples with replacement, as arrays of [*shape, ...]."""
        indices = rng.integers(len(self), size=shape)
        return {name: column[indices] for name, column in self.get_columns().items()}

    def sample_sequences(
        self, shape: tuple[int, ...], stride: int, rng: np.random.Generator
    ) -> tuple[Weights, Array]:
        """Return arrays of [batches, length, sequences, ...], and the indices of their rows.

        An environment's steps are `stride` rows apart. A sequence wraps around after the newest
        row, where it sets the column `restarts`, so that all rows are equally likely.
        """
        starts = rng.integers(len(self), size=(shape[0], 1, shape[2]))
        indices = (starts + stride * np.arange(shape[1])[:, None]) % len(self)
        rows = {name: column[indices] for name, column in self.get_columns().items()}
        rows["restarts"] |= indices < stride
        return rows, indices

    def write_rows(self, name: str, indices: Array, rows: Array) -> None:
        self._buffers[name][self._start + indices] = rows

    def _reallocate(self, columns: Weights, size: int) -> None:
        stored_columns = self.get_columns()
        for name, rows in columns.items():
            stored = stored_columns.get(name, rows[:0])
            buffer: Array = np.empty((size, *rows.shape[1:]), np.result_type(stored, rows))
            buffer[: len(stored)] = stored
            self._buffers[name] = buffer
        self._stop = len(self)
        self._start = 0
