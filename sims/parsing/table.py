"""CSV files as spreadsheets save them: any separator, and titles or notes above the header."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, product
from typing import NamedTuple

from simyard.sims.common.errors import InputError

MAX_PREAMBLE_LINES = 100
NumberedLines = Iterator[tuple[int, str]]


class Cell(NamedTuple):
    line_number: int
    value_name: str
    text: str

    def make_error(self, reason: str) -> InputError:
        return InputError(
            f"line {self.line_number} has the {self.value_name} {self.text[:60]!r}, which {reason}"
        )


class Columns(NamedTuple):
    """The indices of the columns that a format reads."""

    times: list[int]
    values: list[int]
    has_time_title: bool = True

    def has_values(self, cells: list[str]) -> bool:
        """Return whether a time column and a value column both contain a digit."""
        numeric = {index for index, cell in enumerate(cells) if re.search(r"\d", cell)}
        return not (numeric.isdisjoint(self.times) or numeric.isdisjoint(self.values))


class Table(NamedTuple):
    header_line_number: int
    separator: str
    titles: list[str]
    columns: Columns
    body: NumberedLines
    """The lines below the header, without repetitions of it."""


def find_table(
    text: str, match_titles: Callable[[list[str]], Columns | None], missing_reason: str
) -> Table:
    """Return the table whose header is the last line above the data that `match_titles` accepts.

    A header with a time title is preferred, and then one that is not a `#` comment.
    """
    # Concatenated files have a byte order mark before each header.
    lines = re.split(r"\r\n|[\r\n]", text.replace("\ufeff", ""))
    best: Table | None = None
    best_rank: tuple[int, ...] = ()
    widest = (1, "")
    row_count = 0
    for (index, line), separator in product(enumerate(lines[:MAX_PREAMBLE_LINES]), ",;\t|"):
        if line in lines[:index]:
            continue
        later_lines = ((later + 1, lines[later]) for later in range(index + 1, len(lines)))
        titles = []
        with suppress(InputError):
            titles = read_record(index + 1, line, later_lines, separator=separator)
        while titles and not titles[-1]:
            titles.pop()
        if len(titles) > widest[0]:
            widest = len(titles), f"line {index + 1} has the columns {line[:200]!r}, and "
        if len(titles) > 1 and (columns := match_titles(titles)):
            rank = columns.has_time_title, not line.lstrip().startswith("#"), index, len(titles)
            if rank > best_rank:
                best = Table(index + 1, separator, titles, columns, later_lines)
                best_rank = rank
        elif best and best.separator == separator and best.columns.has_time_title:
            row_count += best.columns.has_values(titles)
            if row_count == 2:  # A single row may be a summary above the table.
                break
    if best is None:
        raise InputError(widest[1] + missing_reason)
    header_line = lines[best.header_line_number - 1]
    return best._replace(body=(numbered for numbered in best.body if numbered[1] != header_line))


def read_record(
    line_number: int, line: str, later_lines: NumberedLines, *, separator: str
) -> list[str]:
    """Return one CSV record's cells, consuming `later_lines` if a quoted cell has a line break."""
    cells = next(csv.reader([f"{line}\n"], delimiter=separator, skipinitialspace=True))
    if cells and cells[-1].endswith("\n"):
        texts = (f"{text}\n" for text in chain([line], (text for _, text in later_lines)))
        try:  # Without strict, an unmatched quote would consume the following rows.
            cells = next(csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True))
        except csv.Error:
            raise InputError(f"line {line_number} opens a quote that it does not close") from None
    return [cell.strip() for cell in cells]
