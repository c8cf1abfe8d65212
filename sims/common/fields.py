"""Named fields of a flat observation, which classical agents read, and of an action."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from simyard.sims.common.arrays import Array, clip_array
from simyard.sims.common.errors import make_unknown_name_error
from simyard.sims.common.keys import STATE_KEY

OBSERVATION_BOUND = 100.0  # Gymnasium's env checker warns about infinite bounds.


class Signal(NamedTuple):
    """One action dimension. Its value multiplied by `scale` is in `unit`."""

    name: str
    unit: str
    scale: float = 1.0


def make_signals(names: Iterable[str], unit: str, scales: Any) -> list[Signal]:
    return [Signal(name, unit, float(scale)) for name, scale in zip(names, scales, strict=True)]


class ObservationLayout:
    def __init__(self, sizes: Mapping[str, int], privileged: Collection[str] = ()) -> None:
        """`privileged` names the fields that no real sensor could measure."""
        self.privileged = frozenset(privileged)
        self.size = sum(sizes.values())
        ends = zip(sizes.items(), accumulate(sizes.values()), strict=True)
        self.slices = {name: slice(end - size, end) for (name, size), end in ends if size}

    def __iter__(self) -> Iterator[str]:
        return iter(self.slices)

    def make_space(self) -> Box:
        return Box(-OBSERVATION_BOUND, OBSERVATION_BOUND, (self.size,), np.float32)

    def concatenate_fields(self, values_by_field: Mapping[str, Array]) -> Array:
        """Return clipped float32 observations [n, size], from an array of n rows per field."""
        columns = [values_by_field[name] for name in self.slices]
        columns = [
            column if column.ndim == 2 else column.reshape(len(column), -1) for column in columns
        ]
        return clip_array(
            np.concatenate(columns, axis=1, dtype=np.float32), -OBSERVATION_BOUND, OBSERVATION_BOUND
        )

    def read_field(self, observations: Any, name: str) -> Array:
        """Return one field, [n, field size]. In a goal-conditioned Dict, `goal` has its own key."""
        if isinstance(observations, Mapping):
            if name == "goal":
                return np.array(observations["desired_goal"], float)
            observations = observations[STATE_KEY if STATE_KEY in observations else "observation"]
        if name not in self.slices:
            raise make_unknown_name_error("observation field", name, self)
        return np.array(observations[..., self.slices[name]], float)
