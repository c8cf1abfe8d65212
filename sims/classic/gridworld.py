"""Navigation to a goal on an ASCII map, including Sutton and Barto's cliff walking."""

from typing import Any

import numpy as np
from pydantic import Field
from scipy import ndimage

from simyard.sims.mdp.finite import FiniteModel, Termination
from simyard.sims.mdp.finite_world import FiniteSettings, FiniteTaskModel, GridLayoutWorld
from simyard.sims.mdp.grid_layout import CELL_MARKERS, GridLayout
from simyard.sims.mdp.tabulation import build_from_outcomes
from simyard.sims.parsing.text_map import TextMap, load_map

BUILT_IN_MAPS = {
    "rooms": """
        S....#.....
        .....#..X..
        ...........
        .....#.....
        #.####.....
        .....###.##
        ..X..#.....
        ...........
        .....#....G
    """,
    "cliff": "\n".join(["." * 12] * 3 + ["S" + "C" * 10 + "G"]),
}
_SYMBOL_NAMES = {".": "free", "#": "wall"} | {
    symbol: marker[0] for symbol, marker in CELL_MARKERS.items()
}
_MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}


class GridworldSettings(FiniteSettings):
    map: str | tuple[str, ...] = "rooms"
    """rooms, cliff, a file, or a list of rows of . # S G X (pit) and C (cliff)."""
    slip: float = Field(0.0, ge=0, lt=1)
    """Probability that a move slips to either side."""
    step_cost: float = 1.0
    """Cost of each step, except one into a pit or off a cliff."""
    goal_reward: float = 0.0
    """Reward added on reaching a goal, which terminates the episode."""
    pit_cost: float = 100.0
    """Cost of a step into a pit, which terminates the episode."""
    cliff_cost: float = 1000.0
    """Cost of a step off a cliff, which returns the agent to a start cell."""


class CliffSettings(GridworldSettings):
    map: str | tuple[str, ...] = "cliff"
    """rooms, cliff, a file, or a list of rows, as for gridworld."""


class GridworldModel(FiniteTaskModel):
    def __init__(self, settings: GridworldSettings) -> None:
        text_map = load_map(settings.map, "task.map", BUILT_IN_MAPS, _SYMBOL_NAMES)
        super().__init__(settings, _build_finite_model(text_map, settings))
        if text_map.name != "task.map":
            self.files["map"] = text_map


class Gridworld(GridLayoutWorld):
    settings_class = GridworldSettings
    model_class = GridworldModel


class Cliff(Gridworld):
    settings_class = CliffSettings


def _build_finite_model(text_map: TextMap, settings: GridworldSettings) -> FiniteModel:
    """Build the MDP whose states are the reachable cells, labeled [row, column]."""
    symbols = np.pad(text_map.cells, 1, constant_values="#")
    cells = np.argwhere(_find_reachable_cells(text_map, symbols))
    state_indices = np.zeros(symbols.shape, int)
    state_indices[tuple(cells.T)] = np.arange(len(cells))
    state_symbols = symbols[tuple(cells.T)]
    moves = np.array(list(_MOVES.values()))
    is_terminal = np.isin(state_symbols, ("G", "X"))
    start_states = np.flatnonzero(state_symbols == "S")
    terminal_states = np.flatnonzero(is_terminal)[:, None]
    nonterminal_states = np.flatnonzero(~is_terminal)
    actions = np.arange(len(moves))
    groups: list[Any] = [(terminal_states, actions, terminal_states, 1, 0, Termination.TERMINATED)]
    slip_probabilities = {0: 1 - settings.slip, 1: settings.slip / 2, -1: settings.slip / 2}
    for rotation, probability in slip_probabilities.items():
        if not probability:
            continue
        next_cells = tuple(
            np.moveaxis(cells[nonterminal_states, None] + np.roll(moves, rotation, axis=0), 2, 0)
        )
        goal, pit, cliff, wall = (symbols[next_cells] == symbol for symbol in "GXC#")
        next_states = np.where(wall, nonterminal_states[:, None], state_indices[next_cells])
        reward = np.where(pit, -settings.pit_cost, goal * settings.goal_reward - settings.step_cost)
        termination = goal * Termination.SUCCESS + pit * Termination.TERMINATED
        groups.append(
            (
                nonterminal_states[:, None],
                actions,
                next_states,
                probability * ~cliff,
                reward,
                termination,
            )
        )
        fall_rows, fall_actions = (indices[:, None] for indices in np.nonzero(cliff))
        if len(fall_actions) * len(start_states) > 10**7:
            raise text_map.make_error(
                "cliff edges times start cells exceeds the limit of 10,000,000"
            )
        groups.append(
            (
                nonterminal_states[fall_rows],
                fall_actions,
                start_states,
                probability / len(start_states),
                -settings.cliff_cost,
                0,
            )
        )
    marked_cells = np.argwhere(np.isin(text_map.cells, list(CELL_MARKERS))).tolist()
    markers = {(column, row): str(text_map.cells[row, column]) for row, column in marked_cells}
    return build_from_outcomes(
        (cells - 1).tolist(),
        list(_MOVES),
        groups,
        gamma=1.0,
        start_weights=state_symbols == "S",
        max_episode_steps=max(200, 4 * len(cells)),
        coordinates=cells - 1,
        grid_layout=GridLayout(cells[:, ::-1] - 1, moves[:, ::-1], markers),
    )


def _find_reachable_cells(text_map: TextMap, symbols: np.ndarray) -> np.ndarray:
    for symbol in "SG":
        if symbol not in symbols:
            raise text_map.make_error(
                f"there is no {_SYMBOL_NAMES[symbol]}, which is written {symbol}"
            )
    regions = ndimage.label(np.isin(symbols, (".", "S")))[0]
    goal_regions = regions[ndimage.binary_dilation(symbols == "G")]
    if len(isolated_starts := np.argwhere((symbols == "S") & ~np.isin(regions, goal_regions))):
        raise text_map.make_error("no goal can be reached from this start", isolated_starts[0] - 1)
    open_cells = np.isin(regions, regions[symbols == "S"])
    return np.asarray(
        open_cells | (ndimage.binary_dilation(open_cells) & np.isin(symbols, ("G", "X")))
    )
