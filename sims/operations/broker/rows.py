"""Splitting a price file's rows into cells, and distinguishing `#` comments from `#` in a cell."""

import csv
import re
from itertools import dropwhile

from simyard.sims.common.errors import InputError
from simyard.sims.parsing.table import Columns, Table, read_record

# Excludes the spreadsheet error values #N/A, #DIV/0! and #####.
_NOT_A_VALUE = r"(?!n/a|[a-z/0]+[!?]|#+\s*$)"
_COMMENT = re.compile(rf"(?i)(\s|^(?!#\d))#{_NOT_A_VALUE}")
_COMMENT_LINE = re.compile(r"(?i)\s*#(?!n/a|[a-z/0]+[!?]|#+[,;\t|].*\d)")
_NUMBERS_ONLY = re.compile(r"\d[^#]*[,;\t|]\s*\d[\d.,]*\s*")
_PROSE = re.compile(r"#\s+[^\W\d]")
_PRICE = re.compile(r"(?:[A-Z]{3}|\W)*\d[\d\WeE]*(?:[A-Z]{3})?(?:\s+#.*)?")


def read_rows(table: Table) -> list[tuple[int, list[str]]]:
    """Return each row's line number and cells, without comments and padded to the width."""
    columns = table.columns
    width = len(table.titles)
    lines = dropwhile(lambda numbered_line: not re.search(r"\d", numbered_line[1]), table.body)
    rows = []
    ambiguous_lines = []  # They start with #, but have a row's values.
    has_unambiguous_row = False
    for line_number, line in lines:
        if _COMMENT_LINE.match(line):
            reader = csv.reader([line], delimiter=table.separator, skipinitialspace=True)
            cells = [cell.strip() for cell in next(reader)]
            if not _could_be_row(cells, columns):
                continue
            ambiguous_lines.append((line_number, cells[0]))
        else:
            cells = read_record(line_number, line, lines, separator=table.separator)
            has_unambiguous_row = has_unambiguous_row or columns.has_values(cells)
        is_too_short = len(cells) <= min(columns.values)
        if "#" in "".join(cells):
            cells = _strip_comments(cells, columns.times + columns.values)
        if any(cells[width:]) or (is_too_short and _NUMBERS_ONLY.fullmatch(line)):
            raise InputError(
                f"line {line_number} has {len(cells)} cells, and the header has {width}"
            )
        rows.append((line_number, cells + [""] * (width - len(cells))))
    if ambiguous_lines and has_unambiguous_row:
        line_number, text = ambiguous_lines[0]
        raise InputError(
            f"line {line_number} starts with {text[:40]!r}, so it could be a row or a comment. "
            "Delete the line, or its leading #"
        )
    return rows


def _could_be_row(cells: list[str], columns: Columns) -> bool:
    """Return whether the cells of a line that starts with # could be data."""
    if 0 not in columns.times + columns.values:
        return columns.has_values(cells)
    prices = (cells[index] for index in columns.values if index < len(cells))
    return not _PROSE.match(cells[0]) and any(map(_PRICE.fullmatch, prices))


def _strip_comments(cells: list[str], value_columns: list[int]) -> list[str]:
    """Remove comments. One runs to the end of the line, unless a date or a price follows it."""
    stripped = list(cells)
    for index, cell in enumerate(cells):
        if not (comment := _COMMENT.search(cell)):
            continue
        stripped[index] = cell[: comment.start()].strip()
        later_values = [cells[column] for column in value_columns if index < column < len(cells)]
        if index in value_columns:  # Words after it belong to the comment.
            later_values = [value for value in later_values if re.search(r"\d", value)]
        if not later_values:
            return stripped[: index + 1]
    return stripped
