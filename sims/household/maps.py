"""The built-in floor plan maps, and a generator of random ones."""

import numpy as np
from scipy import ndimage

from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError

WALL, FLOOR, DOOR, FURNITURE, SWITCH, START = "#.DF*S"
SYMBOL_NAMES = {
    FLOOR: "floor",
    WALL: "wall",
    DOOR: "door",
    FURNITURE: "furniture",
    SWITCH: "floor below a wall switch",
    START: "start",
}
BUILT_IN_MAPS = {
    "flat": """
        #################
        #*..FF#F..*#FF.*#
        #...FF#....#....#
        #.....#....#....#
        #F....#...F#...F#
        ###D####D####D###
        #S.............*#
        ####D#######D####
        #......FF*#.....#
        #F........#.FF..#
        #F..FF....#.FF..#
        #*........#*...*#
        #################
    """,
    "house": """
        #########################
        #*..FF#*.F#FF...*#..FF.*#
        #...FF#...#......#..FF..#
        #.....#...#..FF..#......#
        #F....#F..#......#F.....#
        ####D###D####D######D####
        #*.........*............#
        #S.....................*#
        #####D#########D#####D###
        #.......FFF*#......#...*#
        #F..........#..FF..#....#
        #F..FF......D..FF..###D##
        #F..FF......#......#....#
        #...........#F.....#F...#
        #*.........F#FFF..*#F..*#
        #########################
    """,
}
_MIN_ROOM_SIZE = 3
_MIN_SPLIT_SIZE = 7
_FURNITURE_FRACTION = 0.08


def generate_random_map(size: tuple[int, int], switch_count: int, seed: int) -> list[str]:
    """Return the rows of a connected map, made by recursive division with a door in each wall."""
    rng = np.random.default_rng(seed)
    cells = np.pad(np.full(np.subtract(size, 2), FLOOR), 1, constant_values=WALL)
    _split_room(cells, rng)
    near_door = ndimage.binary_dilation(cells == DOOR)
    free_cells = rng.permutation(np.argwhere((cells == FLOOR) & ~near_door))
    near_wall_cells = free_cells[ndimage.binary_dilation(cells == WALL)[tuple(free_cells.T)]]
    if len(near_wall_cells) <= switch_count:
        raise InputError(f"task.plan_size {list(size)} is too small for {switch_count} switches.")
    # Distribute the switches over the rooms in round-robin order.
    rooms = ndimage.label(cells == FLOOR)[0][tuple(near_wall_cells.T)]
    ranks_in_room = [np.count_nonzero(rooms[:index] == room) for index, room in enumerate(rooms)]
    selected_cells = near_wall_cells[np.argsort(ranks_in_room, kind="stable")[: switch_count + 1]]
    cells[tuple(selected_cells.T)] = [SWITCH] * switch_count + [START]
    for row, column in rng.permutation(free_cells)[: round(_FURNITURE_FRACTION * len(free_cells))]:
        if cells[row, column] == FLOOR:
            cells[row, column] = FURNITURE
            if ndimage.label((cells != WALL) & (cells != FURNITURE))[1] > 1:
                cells[row, column] = FLOOR
    return ["".join(row) for row in cells]


def _split_room(room: Array, rng: np.random.Generator) -> None:
    """Split `room`, a view that includes its four walls, recursively and in place."""
    room = room if len(room) >= len(room[0]) else room.T
    if len(room) - 2 < _MIN_SPLIT_SIZE:
        return
    rows = np.arange(_MIN_ROOM_SIZE + 1, len(room) - _MIN_ROOM_SIZE - 1)
    rows = rows[(room[rows, 0] == WALL) & (room[rows, -1] == WALL)]
    if len(rows):
        row = rng.choice(rows)
        room[row, 1:-1] = WALL
        room[row, rng.integers(1, len(room[0]) - 1)] = DOOR
        _split_room(room[: row + 1], rng)
        _split_room(room[row:], rng)
