"""Parsing of spreadsheet numbers, with either decimal mark and any thousands separator."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from simyard.sims.common.arrays import Array

_NUMBER_PATTERN = (
    r"(?:[1-9]\d{{0,2}}(?:[{group}\s']\d{{3}})+|\d{{1,15}}|(?=[{decimal}]\d))"
    r"(?:[{decimal}]\d*)?(?:[eE][+-]?{exponent})?"
)


def get_default_decimal_mark(separator: str) -> str:
    """Return the decimal mark of the locales that use the CSV delimiter `separator`."""
    return "," if separator == ";" else "."


def parse_number_column(
    texts: Sequence[str], exponent_pattern: str, make_error: Callable[[int], Exception]
) -> dict[str, Array]:
    """Parse non-negative numbers, returning the column for each decimal mark that fits every text.

    Both marks fit only if every mark is followed by three digits. If neither fits, the error is
    `make_error(index)`, for the later of the two first invalid indices. `exponent_pattern` is the
    regular expression of the accepted exponents.
    """
    values_by_mark = {}
    failure_indices = []
    for decimal_mark, group_mark in (".,", ",."):
        pattern = re.compile(
            _NUMBER_PATTERN.format(
                decimal=decimal_mark, group=group_mark, exponent=exponent_pattern
            )
        )
        invalid_index = next(
            (index for index, text in enumerate(texts) if not pattern.fullmatch(text)), None
        )
        if invalid_index is None:
            normalized = (
                re.sub(rf"[{group_mark}\s']", "", text).replace(decimal_mark, ".") for text in texts
            )
            values_by_mark[decimal_mark] = np.array(list(map(float, normalized)))
        else:
            failure_indices.append(invalid_index)
    if not values_by_mark:
        raise make_error(max(failure_indices))
    return values_by_mark
