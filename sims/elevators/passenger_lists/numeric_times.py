"""Times without a colon that are not plain seconds: timestamps, packed clock times, day counts."""

import re
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from simyard.sims.common.arrays import Array

SECONDS_HINT = "If they are seconds, title the column `time (s)`"

_SECONDS_TITLE = re.compile(r"\b(s|secs?|seconds)\b")
_CLOCK_TITLE = re.compile(r"(?i)(?<![a-z])hh?(?P<separator>[.:]?)mm(?P<seconds>[.:]?ss)?(?![a-z])")
_DOTTED_CLOCK = re.compile(r"([01]?\d|2[0-3])(?:[.,]([0-5]\d?))?")
_PACKED_DATE_TIME = re.compile(
    r"((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)[T_ ]?([0-2]\d)([0-5]\d)(?:([0-5]\d)[.,]?(\d*))?(Z?)"
)
_MIN_UNIX_SECONDS = 900_000_000  # In 1998
_MAX_UNIX_SECONDS = 2_200_000_000  # In 2039
_TICKS_PER_SECOND = (10**3, 10**6, 10**9)
_SERIAL_DATES = 30_000, 80_000  # A spreadsheet's days since 1900
_EARLIEST_HOUR = 5  # Without padding, numbers below this hour are far more likely to be seconds.
_MAX_GAP_HOURS = 2


def is_seconds_title(title: str) -> bool:
    return bool(_SECONDS_TITLE.search(title))


def is_clock_title(title: str) -> bool:
    return bool(_CLOCK_TITLE.search(title))


def insert_colons(text: str, title: str) -> str:
    """Rewrite a clock time with colons if its format is unambiguous, or else return `text`.

    The format is unambiguous if it includes the date, or if `title` states it, as in `time (hhmm)`.
    """
    if match := _PACKED_DATE_TIME.fullmatch(text):
        year, month, day, hour, minute, second, fraction, zone = match.groups()
        # 19 or 20 and a valid month can also start a Unix time, from the year 2030 on.
        if not (text.isdigit() and _find_ticks_per_second(Decimal(text))):
            return f"{year}-{month}-{day} {hour}:{minute}:{second or '00'}.{fraction or 0}{zone}"
    if not (time_format := _CLOCK_TITLE.search(title)):
        return text
    is_dotted = time_format["separator"] == "."
    if is_dotted and not time_format["seconds"] and (match := _DOTTED_CLOCK.fullmatch(text)):
        return f"{match[1]}:{match[2] or '':0<2}"  # A spreadsheet saves 8.30 as 8.3.
    if is_dotted and re.fullmatch(r"\d\d?\.\d\d\.\d\d", text):
        return text.replace(".", ":")
    pattern = r"(\d{1,6})([.,]\d+)?" if time_format["seconds"] else r"(\d{1,4})()"
    if not time_format["separator"] and (match := re.fullmatch(pattern, text)):
        digits = match[1].zfill(6 if time_format["seconds"] else 4)  # 0830 may be saved as 830.
        return ":".join(re.findall("..", digits)) + (match[2] or "")
    return text


def parse_unix_times(texts: Sequence[str]) -> Array | None:
    """Return seconds after the earliest, if all are Unix times in ms, or in us, or in ns."""
    if not all(re.fullmatch(r"\d{12,19}([.,]\d*)?", text) for text in texts):
        return None
    ticks = [Decimal(text.replace(",", ".")) for text in texts]  # A float has too few digits.
    earliest = min(ticks)
    if not (ticks_per_second := _find_ticks_per_second(earliest)):
        return None
    return np.array([float((tick - earliest) / ticks_per_second) for tick in ticks])


def describe_ambiguity(texts: Sequence[str], seconds: Array) -> str | None:
    """Return what the numbers could be other than `seconds`, and how to write that, or None."""
    first = seconds.min()
    last = seconds.max()
    if first == last:
        return None
    if first > _MAX_UNIX_SECONDS:
        return "is not a Unix time from 1998 to 2039: write it like 2026-03-02 08:30:00"
    if _is_day_count(seconds):
        return "looks like a spreadsheet's count of days: format it as a time"
    if _is_dotted_clock(texts, seconds):
        return "could be hours and minutes: write it like 8:30, or title the column `time (hh.mm)`"
    if time_format := _find_packed_format(texts, seconds):
        return (
            "could be a clock time: write it with colons, "
            f"or title the column `time ({time_format})`"
        )
    return None


def _find_ticks_per_second(ticks: Decimal) -> int | None:
    for rate in _TICKS_PER_SECOND:
        if _MIN_UNIX_SECONDS <= ticks / rate <= _MAX_UNIX_SECONDS:
            return rate
    return None


def _is_day_count(values: Array) -> bool:
    first = values.min()
    last = values.max()
    is_dated = _SERIAL_DATES[0] < first and last < min(first + 7, _SERIAL_DATES[1])
    is_time_of_day = first > 0 and last < 1
    # It starts at midnight or runs past it. A second is 0.0000116 days, hence the many decimals.
    is_around_midnight = last < 2 and (values.round(3) != values).any()
    return bool((values % 1).any() and (is_dated or is_time_of_day or is_around_midnight))


def _is_dotted_clock(texts: Sequence[str], values: Array) -> bool:
    """Return whether all are like 8.30, 8.45, 9.00, which a spreadsheet saves as 8.3, 8.45, 9."""
    fractions = [match[2] or "" for match in map(_DOTTED_CLOCK.fullmatch, texts) if match]
    if len(fractions) < len(texts) or not any(fractions):
        return False
    has_minutes = [len(fraction) == 2 for fraction in fractions]
    if values[0] == 0 and not has_minutes[0]:
        return False
    if (all(has_minutes) and values[0] > 0) or (any(has_minutes) and (values % 0.25).any()):
        return True
    # Tenths and quarters are typical of seconds, so they must also resemble a day's traffic.
    return _is_daytime(values) and bool(np.diff(np.unique(values)).min() <= _MAX_GAP_HOURS)


def _is_daytime(hours: Array) -> bool:
    """Return whether all are from `_EARLIEST_HOUR` on, by a 24-hour or a sorted 12-hour clock."""
    is_sorted = (np.diff((hours - _EARLIEST_HOUR) % 12) >= 0).all()
    return bool((hours[0] if is_sorted else hours.min()) >= _EARLIEST_HOUR)


def _find_packed_format(texts: Sequence[str], values: Array) -> str | None:
    """Return the format of times like 0830 or 083000 (830 or 83000 in a spreadsheet), or None."""
    formats = {"hhmm": r"[0-5]\d", "hhmmss": r"[0-5]\d[0-5]\d([.,]\d+)?"}
    for time_format, pattern in formats.items():
        if not all(re.fullmatch(rf"([01]?\d|2[0-3]){pattern}", text) for text in texts):
            continue
        is_padded = any(text.startswith("0") for text in texts)
        is_daytime = _is_daytime(values / 10 ** (len(time_format) - 2))
        # Within one minute, both interpretations give the same intervals.
        interpretations_differ = time_format == "hhmm" or np.ptp(values // 100) > 0
        if (is_padded or is_daytime) and interpretations_differ:
            return time_format
    return None
