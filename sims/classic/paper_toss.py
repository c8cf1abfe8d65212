"""Osborne's paper toss: move around a room, and choose when and at what angle to throw."""

import numpy as np
from pydantic import Field

from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.mdp.finite import FiniteModel, Termination
from simyard.sims.mdp.finite_world import FiniteSettings, GridLayoutWorld
from simyard.sims.mdp.grid_layout import GridLayout
from simyard.sims.mdp.tabulation import build_from_outcomes

_MOVES = ("N", "NE", "E", "SE", "S", "SW", "W", "NW")
_THROW_DEGREES = np.arange(360)
_MAX_AIM_ERROR_DEGREES = 45  # A throw that is off by this many degrees never hits.


class PaperTossSettings(FiniteSettings):
    bin: tuple[int, int] = (0, 0)
    """The bin's [x, y]."""
    room: int = Field(10, ge=1, le=50)
    """Half-width of the room: x and y range from -room to room."""

    def build_finite_model(self) -> FiniteModel:
        if max(map(abs, self.bin)) > self.room:
            raise InputError(f"task.bin is outside the room, which extends to {self.room}.")
        side_length = 2 * self.room + 1
        cells = np.argwhere(np.ones((side_length, side_length))) - self.room
        states = np.arange(len(cells))[:, None]
        throw_actions = len(_MOVES) + _THROW_DEGREES
        directions = _to_unit_vectors(np.concatenate([45 * np.arange(len(_MOVES)), _THROW_DEGREES]))
        offsets = directions[: len(_MOVES)].round().astype(int)
        inside = (np.abs(cells[:, None] + offsets) <= self.room).all(axis=2)
        hit_probabilities = self._compute_hit_probabilities(cells)
        groups = [
            (
                states,
                np.arange(len(_MOVES)),
                states + inside * (offsets @ [side_length, 1]),
                1,
                0,
                Termination.NONE,
            ),
            (states, throw_actions, states, hit_probabilities, 1, Termination.SUCCESS),
            (states, throw_actions, states, 1 - hit_probabilities, -1, Termination.TERMINATED),
        ]
        heatmaps = {"hit probability of the best throw": hit_probabilities.max(axis=1)}
        return build_from_outcomes(
            cells.tolist(),
            [*_MOVES, *(f"throw {degrees}" for degrees in _THROW_DEGREES)],
            groups,
            gamma=0.8,
            max_episode_steps=100,
            coordinates=cells,
            reward_delay=1,
            exploration_weights=np.repeat(
                [len(_THROW_DEGREES) // len(_MOVES), 1], [len(_MOVES), len(_THROW_DEGREES)]
            ),
            grid_layout=GridLayout(
                cells,
                directions,
                markers={self.bin: "G"},
                axis_labels=("x", "y"),
                y_axis_up=True,
                move_action_count=len(_MOVES),
                extra_heatmaps=heatmaps,
            ),
        )

    def _compute_hit_probabilities(self, cells: Array) -> Array:
        """Return the probability that each throw from each cell hits, [cells, throws]."""
        east, north = (self.bin - cells).T[..., None]
        distance = np.hypot(east, north)
        bearing = np.degrees(np.arctan2(east, north))
        accuracy = np.maximum(
            1 - np.abs((bearing - _THROW_DEGREES + 180) % 360 - 180) / _MAX_AIM_ERROR_DEGREES, 0
        )
        return np.where(distance == 0, 1, (1 - distance / distance.max()) * accuracy)


class PaperToss(GridLayoutWorld):
    settings_class = PaperTossSettings


def _to_unit_vectors(degrees: Array) -> Array:
    """Return the (x, y) directions of bearings, which are clockwise from north."""
    return np.stack([np.sin(np.radians(degrees)), np.cos(np.radians(degrees))], axis=1)
