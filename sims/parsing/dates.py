"""Parsing a column of dates, whose order of day, month and year is unknown."""

import re
from datetime import UTC, datetime

import numpy as np
from dateutil import parser

from simyard.sims.common.arrays import Array
from simyard.sims.parsing.table import Cell

SECONDS_PER_DAY = 86_400
_FIELD_ORDERS = "mdy", "dmy", "ymd"
_WEEKDAY_PATTERN = r"(?i:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_UNIX_EPOCH_SERIAL_DAY = 25_569


def parse_series_dates(cells: list[Cell]) -> Array:
    """Return distinct Unix timestamps, preferring the field order that makes them monotonic."""
    complete = list(_parse_interpretations(cells).values())
    monotonic = [parsed for parsed in complete if not _find_order_violations(parsed).any()]
    # If day and year are interchangeable, the more common field order wins.
    plausible = monotonic or complete
    timestamps = plausible[0]
    sort_order = plausible[0].argsort(kind="stable")
    for alternative in plausible[1:]:
        if (differs := sort_order != alternative.argsort(kind="stable")).any():
            raise cells[sort_order[differs][0]].make_error("could have the day or the month first")
    intervals = np.diff(timestamps[sort_order])
    if not intervals.all():
        raise cells[sort_order[1:][intervals == 0][0]].make_error("is a duplicate")
    # Shuffled rows are accepted, unless a two-digit or mistyped year may explain the disorder.
    if not monotonic:
        has_full_years = all(re.search(r"\d{4}", cell.text) for cell in cells)
        if not has_full_years or (len(intervals) > 10 and intervals.max() > intervals.sum() / 2):
            index = int(_find_order_violations(timestamps).argmax())
            raise cells[index + 1].make_error(f"is out of order after {cells[index].text!r}")
    return timestamps


def parse_day_offsets(cells: list[Cell]) -> Array:
    """Return whole days after the earliest date, in the field order that minimizes their range."""
    distinct = sorted({cell.text: cell for cell in reversed(cells)}.values())
    texts = (re.sub(r"[ T,]+\d\d?:.*", "", cell.text) for cell in distinct)
    # Six digits are a date here, but a row number or a month in a long series.
    texts = (re.sub(r"^(\d\d)(\d\d)(\d\d)$", r"\1-\2-\3", text) for text in texts)
    dates = [cell._replace(text=text) for cell, text in zip(distinct, texts, strict=True)]
    interpretations = _parse_interpretations(dates)
    field_order = min(interpretations, key=lambda order: np.ptp(interpretations[order]))
    days = interpretations[field_order] // SECONDS_PER_DAY
    # Missing date components come from the default year, which must not affect the offsets.
    shifts = np.full(len(days), np.nan)
    other_year = _parse_timestamps(dates, field_order, default_year=2001)
    shifts[: len(other_year)] = other_year // SECONDS_PER_DAY - days[: len(other_year)]
    if (depends_on_year := shifts != shifts[0]).any():
        raise distinct[int(depends_on_year.argmax())].make_error(
            "needs a whole date, with its year"
        )
    offsets = dict(zip((cell.text for cell in distinct), days - days.min(), strict=True))
    return np.array([offsets[cell.text] for cell in cells])


def _parse_interpretations(cells: list[Cell]) -> dict[str, Array]:
    """Return the timestamps for each field order that parses every cell, the most common first."""
    parsed = {order: _parse_timestamps(cells, order) for order in _FIELD_ORDERS}
    if (parsed_count := max(map(len, parsed.values()))) < len(cells):
        raise cells[parsed_count].make_error("cannot be read")
    return {order: values for order, values in parsed.items() if len(values) == len(cells)}


def _find_order_violations(timestamps: Array) -> Array:
    """Return whether each consecutive pair goes against the prevailing direction."""
    signs = np.sign(np.diff(timestamps))
    return np.asarray(signs != (np.sign(signs.sum()) or 1))


def _parse_timestamps(cells: list[Cell], field_order: str, default_year: int = 2000) -> Array:
    """Return the timestamps of the cells before the first that cannot be parsed."""
    timestamps = []
    for cell in cells:
        try:
            timestamps.append(_parse_timestamp(cell.text, field_order, default_year))
        except ValueError, OverflowError:
            break
    return np.array(timestamps)


def _parse_timestamp(text: str, field_order: str, default_year: int) -> float:
    compact_pattern = r"(\d{4})(\d\d)(\d\d)" if field_order == "ymd" else r"(\d\d)(\d\d)(\d{4})"
    delimited_pattern = r"(\d{1,4})[-/. ]+(\d\d?)[-/. ]+(\d{1,4})"
    if field_order == "dmy":  # Without a year, dateutil would put the month first.
        text = re.sub(r"^(\d\d?)[-/](\d\d?)$", rf"\1/\2/{default_year}", text)
    pattern = rf"{_WEEKDAY_PATTERN}(?:{compact_pattern}|{delimited_pattern})([ T,].*)?"
    if match := re.fullmatch(pattern, text):
        *numbers, time_of_day = match.groups()
        parts = dict(zip(field_order, filter(None, numbers), strict=True))
        year = int(parts["y"]) + (2000 if len(parts["y"]) <= 2 else 0)
        parsed_time = datetime(year, int(parts["m"]), int(parts["d"]))
        parsed_time = (
            parser.parse(f"{parsed_time.date()} {time_of_day[1:]}") if time_of_day else parsed_time
        )
    elif re.fullmatch(r"\d+([.,]\d*)?", text):
        number = float(text.replace(",", "."))
        if number < 1e8:
            return (number - _UNIX_EPOCH_SERIAL_DAY) * SECONDS_PER_DAY
        # A Unix timestamp in s, ms, us or ns.
        seconds = (number / units_per_second for units_per_second in (1, 1e3, 1e6))
        return next((value for value in seconds if value <= 1e11), number / 1e9)
    else:
        # "Jan-10" is 10 January in month-day-year order, and January 2010 in the other orders.
        is_month_and_year = field_order != "mdy" and re.fullmatch(r"[^\W\d]+[- ]\d\d", text)
        default = datetime(default_year, 1, 1)
        parsed_time = parser.parse(f"1 {text}" if is_month_and_year else text, default=default)
    if not re.search(r"\d{4}", text) and parsed_time.year > datetime.now().year:
        parsed_time = parsed_time.replace(year=parsed_time.year - 100)
    return parsed_time.replace(tzinfo=parsed_time.tzinfo or UTC).timestamp()
