"""Parsing a price file as exported by a spreadsheet or a broker, sorted oldest first."""

import re
from functools import partial
from typing import NamedTuple

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.common.file_settings import FileFormat
from simyard.sims.common.storage import SerializedFile, compute_short_digest
from simyard.sims.operations.broker.rows import read_rows
from simyard.sims.parsing.dates import parse_series_dates
from simyard.sims.parsing.numbers import get_default_decimal_mark, parse_number_column
from simyard.sims.parsing.table import MAX_PREAMBLE_LINES, Cell, Columns, find_table

MAX_PRICES = 500_000
_FORMAT = FileFormat("price file", 100 * 2**20, stored_keys=("prices", "times"))
_PRICE_TITLE_PATTERN = re.compile(
    "(adj(?:usted)?close)|(clos(?:e|elast|eprice|ingprice)|schluss(?:kurs)?|clôture|cierre)"
    "|(price|last|value|kurs)"
)
_DATE_TITLE_PATTERN = re.compile("(.*date|datum|fecha|datetime|timestamp)|(day)|(time)")
_MISSING_VALUES = "", "null", "nan", "na", "n/a", "#n/a", "-", "."


class PriceHistory(NamedTuple):
    prices: Array
    timestamps: Array
    """Unix timestamps."""

    def serialize(self) -> SerializedFile:
        digest = compute_short_digest(self.prices.tobytes())
        return SerializedFile({"prices": self.prices, "times": self.timestamps}, {"digest": digest})


def load_prices(file_name: str, column: str | None) -> PriceHistory:
    parse = partial(_parse_prices, column=column)
    return _FORMAT.load_file(file_name, parse, restore=PriceHistory)


def _parse_prices(text: str, column: str | None) -> PriceHistory:
    if max(map(text.count, "\r\n")) >= 2 * (MAX_PRICES + MAX_PREAMBLE_LINES):
        raise InputError(f"there are more than the limit of {MAX_PRICES:,} prices")
    names = repr(column) if column else "Close, Adj Close or Price (task.column names another)"
    table = find_table(text, partial(_match_titles, column=column), f"no column is called {names}")
    titles = list(map(_normalize_title, table.titles))
    if (count := titles.count(name := titles[table.columns.values[0]])) > 1:
        raise InputError(f"line {table.header_line_number} has {count} columns called {name}")
    rows = read_rows(table)
    # Rows with no price, such as holidays, are skipped.
    rows_by_column = {
        index: [
            (line_number, row)
            for line_number, row in rows
            if row[index].lower() not in _MISSING_VALUES
        ]
        for index in table.columns.values
    }
    price_column, rows = max(rows_by_column.items(), key=lambda item: len(item[1]))
    if not 0 < len(rows) <= MAX_PRICES:
        raise InputError(f"there are {len(rows):,} prices, expected 1 to {MAX_PRICES:,}")
    if table.separator == ",":
        _reject_split_prices(rows, price_column)
    price_cells = [Cell(line_number, "price", row[price_column]) for line_number, row in rows]
    prices = _parse_price_cells(price_cells, table.separator)
    date_cells = [
        Cell(line_number, "date", " ".join(row[index] for index in table.columns.times).strip())
        for line_number, row in rows
    ]
    timestamps = parse_series_dates(date_cells)
    return PriceHistory(prices[timestamps.argsort()], np.sort(timestamps))


def _match_titles(titles: list[str], column: str | None) -> Columns | None:
    """Return the date columns and the candidate price columns, most likely first."""
    titles = list(map(_normalize_title, titles))
    dates = _find_columns(titles, _DATE_TITLE_PATTERN)
    named_pattern = column and re.compile(f"({re.escape(_normalize_title(column))})")
    prices = _find_columns(titles, named_pattern or _PRICE_TITLE_PATTERN)
    if not dates:  # They are in the first column.
        prices = [index for index in prices if index]
    elif not (prices or column) and len(titles) == 2 and dates == [0]:
        prices = [1]
    times = dates[:1] + [index for index in dates[1:] if titles[index] == "time"]
    return Columns(times or [0], prices, has_time_title=bool(dates)) if prices else None


def _find_columns(titles: list[str], pattern: re.Pattern[str]) -> list[int]:
    """Return the indices of the matching titles, ordered by the group of `pattern` they match."""
    ranks = {
        column_index: match.lastindex or 0
        for column_index, match in enumerate(map(pattern.fullmatch, titles))
        if match
    }
    return sorted(ranks, key=ranks.__getitem__)


def _normalize_title(title: str) -> str:
    return re.sub(r"\(.*\)|[\W_]", "", title.lower())


def _reject_split_prices(rows: list[tuple[int, list[str]]], price_column: int) -> None:
    """Reject an unquoted 1,074.16, which parses as two cells if the last column is often empty."""
    if not all(row[-1] for _, row in rows):
        for line_number, row in rows:
            text = ",".join(row[price_column : price_column + 2])
            if row[-1] and re.fullmatch(r"\d{1,3},\d{3}\.\d+", text):
                raise Cell(line_number, "price", text).make_error("needs quotes around it")


def _parse_price_cells(cells: list[Cell], separator: str) -> Array:
    texts = [
        re.sub(r"[$€£¥]|^[a-z]{3}\b|\b[a-z]{3}$", "", cell.text.lower()).strip() for cell in cells
    ]

    def make_price_error(index: int) -> InputError:
        return cells[index].make_error("is not a number above 0")

    interpretations = parse_number_column(texts, r"\d\d?", make_price_error)
    prices = interpretations.get(
        get_default_decimal_mark(separator), next(iter(interpretations.values()))
    )
    if not prices.all():
        raise make_price_error(int(prices.argmin()))
    return prices
