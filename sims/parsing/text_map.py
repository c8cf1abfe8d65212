"""Parsing of text grid maps, with one symbol per cell."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError, make_unknown_name_error
from simyard.sims.common.file_settings import FileFormat
from simyard.sims.common.storage import SerializedFile, compute_short_digest

MAX_SIDE = 2000
_FORMAT = FileFormat("map", 20 * 2**20, stored_keys=("cells",))
_SEPARATORS = ' \t\u00a0,;|"'
_REMOVE_SEPARATORS = str.maketrans("", "", _SEPARATORS)


class TextMap(NamedTuple):
    cells: Array
    """Upper-case symbols, [rows, columns]."""
    lines: Sequence[tuple[int, str]]
    """The line number and the original text of each row."""
    name: str

    def serialize(self) -> SerializedFile:
        codes = self.cells.astype("S1").view(np.uint8)
        digest = compute_short_digest(str(codes.shape).encode() + codes.tobytes())
        return SerializedFile({"cells": codes}, {"digest": digest})

    def make_error(self, reason: str, cell: Sequence[int] | None = None) -> InputError:
        location = "" if cell is None else _format_location(*self.lines[cell[0]], cell[1])
        return InputError(f"In the map {self.name}{location}: {reason}.")


def load_map(
    source: str | Sequence[str],
    setting_name: str,
    built_in: Mapping[str, str],
    symbols: Mapping[str, str],
    max_side: int = MAX_SIDE,
) -> TextMap:
    """Load a built-in map, a text file, a run's stored copy, or a list of rows.

    `symbols` maps each valid symbol to its meaning, for error messages.
    """
    parse = partial(_parse_map, symbols, max_side)
    if not isinstance(source, str):
        return parse("\n".join(source), setting_name)
    if source.lower() in built_in or "\n" in source:
        return parse(built_in.get(source.lower(), source), setting_name)
    if not Path(source).expanduser().exists():
        raise make_unknown_name_error(
            setting_name, source, built_in, "Also a text file, or a list of rows."
        )
    return parse(_FORMAT.load_file(source, parse=str, restore=_decode_rows), source)


def _decode_rows(codes: Array) -> str:
    return "\n".join(row.tobytes().decode() for row in codes)


def _format_location(line_number: int, line: str, cell_index: int) -> str:
    columns = (column for column, symbol in enumerate(line, 1) if symbol not in _SEPARATORS)
    return f", line {line_number}, column {next(islice(columns, cell_index, None))}"


def _parse_map(symbols: Mapping[str, str], max_side: int, text: str, name: str) -> TextMap:
    lines = {
        line_number: stripped
        for line_number, line in enumerate(text.splitlines(), 1)
        if (stripped := line.rstrip(_SEPARATORS))
    }
    invalid_symbol = re.compile(
        f"[^{re.escape(''.join(symbols) + _SEPARATORS)}]", re.IGNORECASE | re.ASCII
    )
    rows = {
        line_number: line.translate(_REMOVE_SEPARATORS).upper()
        for line_number, line in lines.items()
    }
    # A first line with several invalid symbols is a title, unless it is as wide as the last row.
    for line_number, row in list(rows.items())[:1] if len(rows) > 1 else ():
        if len(set(invalid_symbol.findall(row))) > 2 and len(row) != len(rows[max(rows)]):
            del rows[line_number]
    if not rows:
        raise InputError(f"The map {name} is empty.")
    first_line_number = next(iter(rows))
    width = len(rows[first_line_number])
    if max(len(rows), width) > max_side:
        line_number, cell_index = (
            (first_line_number, max_side) if width > max_side else ([*rows][max_side], 0)
        )
        location = _format_location(line_number, lines[line_number], cell_index)
        raise InputError(
            f"In the map {name}{location}: it is over the limit of {max_side:,} rows and columns."
        )
    for line_number, row in rows.items():
        location = f"In the map {name}, line {line_number}"
        line = lines[line_number]
        if match := invalid_symbol.search(line):
            choice_list = ", ".join(f"{symbol} ({meaning})" for symbol, meaning in symbols.items())
            raise InputError(
                f"{location}, column {match.start() + 1}: unknown symbol {match[0]!r}. "
                f"Valid choices: {choice_list}."
            )
        tokens = re.split(f"[{_SEPARATORS}]+", line.lstrip(_SEPARATORS))
        if len(tokens) not in (1, len(row)):
            raise InputError(
                f"{location}: there is a gap after {tokens[0]!r}, but not after every symbol. "
                "Write . for a free cell."
            )
        if len(row) != width:
            has_separators = len(tokens) > 1 and len(row) < width
            hint = " Write . for a free cell." if has_separators else " Pad short rows with #."
            raise InputError(
                f"{location}: it has {len(row)} cells, and line {first_line_number} has {width}."
                f"{hint}"
            )
    cells = np.array(list(rows.values())).view("U1").reshape(len(rows), width)
    return TextMap(cells, [(line_number, lines[line_number]) for line_number in rows], name)
