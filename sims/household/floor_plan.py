"""A validated floor plan: its cells, its switches, and the shortest paths between them."""

from enum import IntEnum

import numpy as np
from scipy import ndimage, sparse

from simyard.sims.common.arrays import Array
from simyard.sims.household.maps import (
    BUILT_IN_MAPS,
    FURNITURE,
    START,
    SWITCH,
    SYMBOL_NAMES,
    WALL,
    generate_random_map,
)
from simyard.sims.household.settings import MAX_MAP_SIZE, MAX_SWITCHES, SwitchesSettings
from simyard.sims.parsing.text_map import TextMap, load_map

CELL_SIZE = 0.6  # m
NO_INDEX = -1


class Command(IntEnum):
    NORTH = 0
    SOUTH = 1
    EAST = 2
    WEST = 3
    FLIP = 4
    DONE = 5


COMMAND_NAMES = ("north", "south", "east", "west", "flip", "done")
"""The action labels that users see, indexed by `Command`."""
MOVE_OFFSETS = np.array([(-1, 0), (1, 0), (0, 1), (0, -1)])
"""The (row, column) offset of each move, indexed by `Command`."""


def grid_to_world(coordinates: Array) -> Array:
    """Convert (row, column) coordinates to positions in meters, with x east and y north."""
    return np.asarray(CELL_SIZE * coordinates[..., ::-1] * (1, -1))


class FloorPlan:
    """The reachable cells and the switches of a map, both indexed in row-major order."""

    def __init__(self, text_map: TextMap) -> None:
        self.text_map = text_map
        self.symbols = np.pad(text_map.cells, 1, constant_values=WALL)
        """The map padded with walls, so that its first row and column have index 1."""
        self.cell_coordinates = np.argwhere(_validate_and_find_reachable(text_map, self.symbols))
        self.cell_indices = np.full(self.symbols.shape, NO_INDEX)
        self.cell_indices[tuple(self.cell_coordinates.T)] = cells = np.arange(
            len(self.cell_coordinates)
        )
        neighbor_coordinates = tuple(
            np.moveaxis(self.cell_coordinates[:, None] + MOVE_OFFSETS, 2, 0)
        )
        self.move_mask = self.cell_indices[neighbor_coordinates] != NO_INDEX
        self.neighbors = np.where(
            self.move_mask, self.cell_indices[neighbor_coordinates], cells[:, None]
        )
        """[cells, moves]: the destination cell. A blocked move leads to the same cell."""
        cell_symbols = self.symbols[tuple(self.cell_coordinates.T)]
        self.start_cell = int((cell_symbols == START).argmax())
        self.switch_cells = np.flatnonzero(cell_symbols == SWITCH)
        self.switch_indices = np.full(len(cells), NO_INDEX)
        self.switch_indices[self.switch_cells] = np.arange(len(self.switch_cells))
        self.wall_directions = MOVE_OFFSETS[
            (self.symbols[neighbor_coordinates] == WALL)[self.switch_cells].argmax(axis=1)
        ]
        """[switches, 2]: the (row, column) offset from each switch's cell to its wall."""
        adjacency = sparse.coo_array(
            (
                np.ones(self.neighbors.size),
                (cells.repeat(len(MOVE_OFFSETS)), self.neighbors.ravel()),
            )
        )
        distances = sparse.csgraph.shortest_path(
            adjacency.tocsr(), unweighted=True, indices=self.switch_cells
        )
        self.switch_distances = np.ascontiguousarray(distances.T, int)
        """[cells, switches]: the shortest path length, in moves."""
        self.action_mask = np.column_stack(
            [self.move_mask, self.switch_indices != NO_INDEX, np.ones(len(cells), bool)]
        )
        """[cells, commands]: whether the command can have an effect."""

    @classmethod
    def from_settings(cls, settings: SwitchesSettings) -> FloorPlan:
        named_maps = BUILT_IN_MAPS | {"random": ""}
        if str(settings.plan).lower() == "random":
            rows = generate_random_map(settings.plan_size, settings.switches, settings.plan_seed)
            named_maps["random"] = "\n".join(rows)
        return cls(load_map(settings.plan, "task.plan", named_maps, SYMBOL_NAMES, MAX_MAP_SIZE))

    def world_to_cells(self, positions: Array) -> Array:
        """Return the cell index of each of `positions` [n, 2], in meters."""
        columns, rows = np.rint(positions / CELL_SIZE).astype(int).T
        return np.asarray(self.cell_indices[-rows, columns])

    def find_shortest_path(self, cell: int, switches: list[int]) -> list[int]:
        """Return the cells of a shortest path from `cell` through `switches` in order."""
        cells = [cell]
        for switch in switches:
            while self.switch_distances[cells[-1], switch]:
                neighbors = self.neighbors[cells[-1]]
                cells.append(int(neighbors[self.switch_distances[neighbors, switch].argmin()]))
        return cells


def _validate_and_find_reachable(text_map: TextMap, symbols: Array) -> Array:
    """Return the mask of cells reachable from the start. Raise InputError for an invalid map."""
    starts = np.argwhere(symbols == START)
    switches = np.argwhere(symbols == SWITCH)
    for symbol, matches, name in ((START, starts, "start"), (SWITCH, switches, "switch")):
        if not len(matches):
            line_range = f"lines {text_map.lines[0][0]} to {text_map.lines[-1][0]}"
            raise text_map.make_error(
                f"there is no {name} in {line_range}. Mark its cell with {symbol}"
            )
    if len(starts) > 1:
        raise text_map.make_error("duplicate start cell", starts[1] - 1)
    if len(switches) > MAX_SWITCHES:
        reason = f"this switch exceeds the limit of {MAX_SWITCHES} switches"
        raise text_map.make_error(reason, switches[MAX_SWITCHES] - 1)
    regions = ndimage.label(~np.isin(symbols, (WALL, FURNITURE)))[0]
    reachable = regions == regions[tuple(starts[0])]
    for is_valid, reason in (
        (reachable, "this switch cannot be reached from the start"),
        (ndimage.binary_dilation(symbols == WALL), "this switch has no adjacent wall"),
    ):
        if len(invalid := switches[~is_valid[tuple(switches.T)]]):
            raise text_map.make_error(reason, invalid[0] - 1)
    return np.asarray(reachable)
