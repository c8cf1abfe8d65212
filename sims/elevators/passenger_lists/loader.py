"""Loading of passenger lists from spreadsheet CSV files."""

import re

import numpy as np

from simyard.sims.common.errors import InputError
from simyard.sims.common.file_settings import FileFormat
from simyard.sims.elevators.passenger_lists.clock_times import parse_times
from simyard.sims.elevators.passenger_lists.columns import match_titles
from simyard.sims.elevators.settings import MAX_MINUTES, MAX_PASSENGERS
from simyard.sims.elevators.simulation.traffic import Trips
from simyard.sims.parsing.table import Cell, find_table, read_record

_FORMAT = FileFormat("passenger list", 50 * 2**20, stored_keys=("arrival", "origin", "destination"))


def load_trips(file_name: str, num_floors: int) -> Trips:
    """Load a CSV file or a run's stored copy. The first passenger arrives at time 0."""
    return _FORMAT.load_file(
        file_name,
        lambda text: _parse_csv(text, num_floors),
        restore=lambda *arrays: _check_floors(Trips(*arrays), num_floors),
    )


def _check_floors(trips: Trips, num_floors: int) -> Trips:
    if (highest_floor := max(trips.origin.max(), trips.destination.max()) + 1) > num_floors:
        raise InputError(
            f"a passenger uses floor {highest_floor}, and task.floors is {num_floors}."
        )
    return trips


def _parse_csv(text: str, num_floors: int) -> Trips:
    table = find_table(text, match_titles, "no line names the columns time, origin and destination")
    time_column, *date_columns = table.columns.times
    times: list[Cell] = []
    floor_pairs = []
    dates = [""]
    rows = []
    for line_number, line in table.body:
        row = read_record(line_number, line, table.body, separator=table.separator)
        row += [""] * (len(table.titles) - len(row))
        if not any(row[index] for index in (time_column, *table.columns.values)):
            continue
        if len(times) == MAX_PASSENGERS:
            raise InputError(f"there are more than the limit of {MAX_PASSENGERS:,} passengers")
        floors = [
            _parse_floor(Cell(line_number, name, row[index]), num_floors)
            for name, index in zip(("origin", "destination"), table.columns.values, strict=True)
        ]
        if floors[0] == floors[1]:
            raise InputError(
                f"line {line_number} goes from floor {floors[0] + 1} to the same floor"
            )
        times.append(Cell(line_number, "time", row[time_column]))
        floor_pairs.append(floors)
        rows.append(row)
        date = row[date_columns[0]] if date_columns else ""
        dates.append(date or dates[-1])  # An empty date repeats the previous row's.
    if not times:
        raise InputError("there are no passengers below the header")
    seconds = parse_times(_append_am_pm(times, rows), dates[1:], table)
    if np.ptp(seconds) > 60 * MAX_MINUTES:
        outlier = times[np.abs(seconds - np.median(seconds)).argmax()]
        raise outlier.make_error("is over the limit of 7 days from the others")
    # Round and sort by all columns, so the result is independent of time format and row order.
    arrival = (seconds - seconds.min()).round(4)
    origin, destination = np.array(floor_pairs).T
    order = np.lexsort((destination, origin, arrival))
    return Trips(arrival[order], origin[order], destination[order])


def _append_am_pm(times: list[Cell], rows: list[list[str]]) -> list[Cell]:
    """Join 12-hour times with a column that contains only AM and PM, if there is one."""
    if all(re.fullmatch(r"(.* )?(0?[1-9]|1[0-2]):[\d:.,]+", cell.text) for cell in times):
        for column in zip(*rows, strict=False):
            if {text.replace(".", "").lower() for text in set(column)} == {"am", "pm"}:
                pairs = zip(times, column, strict=True)
                return [cell._replace(text=f"{cell.text} {text}") for cell, text in pairs]
    return times


def _parse_floor(cell: Cell, num_floors: int) -> int:
    try:
        floor = float(cell.text.replace(",", "."))
    except ValueError:
        floor = 0
    if floor not in range(1, num_floors + 1):
        raise cell.make_error(f"is not a floor from 1 (the lobby) to task.floors, {num_floors}")
    return int(floor) - 1
