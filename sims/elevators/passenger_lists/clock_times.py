"""Parsing of a column of seconds or clock times. Ambiguity that affects the result is an error."""

import re
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.elevators.passenger_lists.columns import split_words
from simyard.sims.elevators.passenger_lists.numeric_times import (
    SECONDS_HINT,
    describe_ambiguity,
    insert_colons,
    is_clock_title,
    is_seconds_title,
    parse_unix_times,
)
from simyard.sims.parsing.dates import SECONDS_PER_DAY, parse_day_offsets
from simyard.sims.parsing.numbers import get_default_decimal_mark, parse_number_column
from simyard.sims.parsing.table import Cell, Table

_SECONDS_PER_HOUR = 3600.0
_CLOCK_PATTERN = re.compile(
    r"(?:(?P<date>.{5,40}?)(?:,?\s+|T))??(?P<hour>\d{1,3}):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?\s*(?:(?P<meridiem>[ap])\.?m\.?)?"
    r"\s*(?:Z|UTC|(?P<sign>[+-])(?P<zone>\d\d):?(?P<zone_minute>[0-5]\d))?",
    re.IGNORECASE,
)
_OTHER_UNIT_PATTERN = re.compile(
    r"\b([mnuµ]s(ecs?)?|(milli|micro|nano|min)\w*|h|hrs?|hours?|days)\b"
)
_MINUTES_SECONDS_PATTERN = re.compile(r"(?<!h )\b(mm?|min\w*) (ss?|sec\w*)\b")
_EXPONENT_PATTERN = r"0?\d"  # 1.7E+12 is a timestamp whose digits a spreadsheet has rounded away.


def parse_times(cells: Sequence[Cell], dates: Sequence[str], table: Table) -> Array:
    """Return the times in seconds. The first cell determines the format.

    `dates` holds each row's value in a separate date column, or "" if there is none.
    """
    title = table.titles[table.columns.times[0]]
    words = " ".join(split_words(title))
    cells = [cell._replace(text=insert_colons(cell.text, title)) for cell in cells]
    is_clock_time = ":" in cells[0].text
    for cell in cells:
        if not cell.text:
            raise InputError(f"line {cell.line_number} has no time")
        if (":" in cell.text) != is_clock_time:
            expected_format = "a clock time" if is_clock_time else "a number of seconds"
            raise cell.make_error(f"is not {expected_format}, as line {cells[0].line_number}'s is")
    other_date_cells = [cell for cell, date in zip(cells, dates, strict=True) if date != dates[0]]
    if not is_clock_time:
        if (unix_times := parse_unix_times([cell.text for cell in cells])) is not None:
            return unix_times
        if is_clock_title(title) or _MINUTES_SECONDS_PATTERN.search(words):
            raise cells[0].make_error("is not a clock time, as the header says: write it like 8:30")
        if _OTHER_UNIT_PATTERN.search(words):
            raise InputError(f"the column {title!r} must hold seconds or clock times")
        if other_date_cells:
            raise other_date_cells[0].make_error(
                "must be a clock time, since the rows have several dates"
            )
        return _parse_seconds(cells, words, table.separator)
    if _MINUTES_SECONDS_PATTERN.search(words):
        return np.array([_parse_minutes_and_seconds(cell) for cell in cells])
    return _parse_clock_times(
        cells, dates if other_date_cells else [""] * len(cells), bool(dates[0])
    )


def _parse_minutes_and_seconds(cell: Cell) -> float:
    if not (match := re.fullmatch(r"(\d{1,5}):([0-5]\d(?:[.,]\d+)?)", cell.text)):
        raise cell.make_error("is not minutes and seconds, as the header says")
    return 60 * int(match[1]) + float(match[2].replace(",", "."))


def _parse_seconds(cells: Sequence[Cell], title: str, separator: str) -> Array:
    reason = "is not a number of seconds from 0 up, nor a clock time such as 8:30"
    texts = [cell.text for cell in cells]
    interpretations = parse_number_column(
        texts, _EXPONENT_PATTERN, lambda index: cells[index].make_error(reason)
    )
    decimal_mark = get_default_decimal_mark(separator)
    if len(interpretations) == 2 and (
        cells_with_mark := [cell for cell in cells if re.search("[.,]", cell.text)]
    ):
        is_sorted = {mark: (np.diff(values) >= 0).all() for mark, values in interpretations.items()}
        if decimal_mark not in cells_with_mark[0].text or is_sorted[decimal_mark] < any(
            is_sorted.values()
        ):
            raise cells_with_mark[0].make_error(
                "could have a decimal mark or a thousands separator"
            )
    seconds = interpretations.get(decimal_mark, next(iter(interpretations.values())))
    if not is_seconds_title(title) and (cause := describe_ambiguity(texts, seconds)):
        raise cells[0].make_error(f"{cause}. {SECONDS_HINT}")
    return seconds


def _parse_clock_times(
    cells: Sequence[Cell], column_dates: Sequence[str], has_single_date: bool
) -> Array:
    seconds = np.empty(len(cells))
    dates = []
    has_am_pm = False
    unmarked_cells = []  # Cells that are valid on both a 12-hour and a 24-hour clock
    for index, cell in enumerate(cells):
        match = _CLOCK_PATTERN.fullmatch(cell.text)
        hour = int(match["hour"]) if match else 0
        if not match or hour > (12 if match["meridiem"] else 23):
            raise cell.make_error("is not a clock time such as 8:15, 08:15:30 or 8:15:30 PM")
        if match["meridiem"]:
            has_am_pm = True
            hour = hour % 12 + 12 * (match["meridiem"].lower() == "p")
        elif 1 <= hour <= 12 and not re.search(r"\dT\d|Z$", cell.text) and not match["sign"]:
            unmarked_cells.append(cell)
        minutes = 60 * hour + int(match["minute"])
        if match["sign"]:
            minutes -= int(match["sign"] + "1") * (
                60 * int(match["zone"]) + int(match["zone_minute"])
            )
        seconds[index] = 60 * minutes + float((match["second"] or "0").replace(",", "."))
        dates.append(match["date"] or column_dates[index])
        if bool(dates[-1]) != bool(dates[0]):
            raise cell.make_error(f"must have a date only if line {cells[0].line_number}'s has")
    if has_am_pm and unmarked_cells:
        raise unmarked_cells[0].make_error("needs AM or PM, as other rows have")
    if len(unmarked_cells) == len(cells):
        _reject_12_hour_clock(cells, seconds, dates)
    if dates[0]:
        pairs = zip(cells, dates, strict=True)
        date_cells = [Cell(cell.line_number, "date", date) for cell, date in pairs]
        return np.asarray(seconds + SECONDS_PER_DAY * parse_day_offsets(date_cells))
    sorted_seconds = np.sort(seconds)
    if len(cells) > 1 and np.diff(sorted_seconds).max() > SECONDS_PER_DAY / 2:
        # A gap of over 12 hours is either real, or means that the list runs past midnight.
        steps = np.diff(seconds)
        if (
            np.count_nonzero(steps < 0) == 1
            and (steps % SECONDS_PER_DAY).max() < SECONDS_PER_DAY / 2
        ):
            if has_single_date:
                raise cells[int(steps.argmin()) + 1].make_error(
                    "could be past midnight, with the same date: sort the rows, or fix the date"
                )
            seconds[steps.argmin() + 1 :] += SECONDS_PER_DAY
        elif (steps < 0).any() and not has_single_date:
            raise cells[int(seconds.argmin())].make_error(
                "could be on the next day: sort the rows, or add dates"
            )
    return seconds


def _reject_12_hour_clock(cells: Sequence[Cell], seconds: Array, dates: Sequence[str]) -> None:
    """Reject hours from 1 to 12 whose order suggests that the clock wrapped around after noon.

    Rows may be unsorted, so a backward step is not sufficient. The evidence is a jump of over
    6 hours, which is shorter modulo 12 hours, or one long backward step in a date's sorted rows,
    unless it ends at a two-digit hour from 06 on, as a 24-hour clock writes the morning.
    """
    for _, indices in groupby(range(len(cells)), dates.__getitem__):
        rows = list(indices)
        steps = np.diff(seconds[rows])
        if not (backward_count := np.count_nonzero(steps < 0)):
            continue
        if np.abs(steps).max() > 6 * _SECONDS_PER_HOUR:
            jump = int(np.abs(steps).argmax())
        elif backward_count == 1 and steps.min() < -2 * _SECONDS_PER_HOUR:
            jump = int(steps.argmin())
            if re.search(r"(?<![\d:])(0[6-9]|10):", cells[rows[jump + 1]].text):
                continue
        else:
            continue
        raise cells[min(rows[jump : jump + 2], key=seconds.__getitem__)].make_error(
            "could be AM or PM: add AM and PM, or use a 24-hour clock and sort the rows"
        )
