"""Matching of a passenger list's column titles."""

import re

from simyard.sims.common.errors import InputError
from simyard.sims.parsing.table import Columns

_REQUIRED_NAMES = ("time", "origin", "destination")
_SECONDS_SUFFIXES = ("", "s", "sec", "secs", "seconds")


def match_titles(titles: list[str]) -> Columns | None:
    """Return the time and any date column as `times`, and origin and destination as `values`."""
    words = [split_words(title) for title in titles]
    if not all(any(name in title for title in words) for name in _REQUIRED_NAMES):
        return None
    if any(set(_REQUIRED_NAMES) <= set(title) for title in words):
        return None  # One cell names all columns: a caption, or the separator is wrong.
    indices = [_find_column(words, name) for name in _REQUIRED_NAMES]
    dates = [
        index
        for index, title in enumerate(words)
        if {"date", "day"} & set(title) and index not in indices
    ]
    return Columns(indices[:1] + dates[:1], indices[1:]) if len(set(indices)) == 3 else None


def split_words(title: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", title).lower()
    return re.findall(r"[^\W_]+", re.sub("timestamp|datetime", "time", spaced))


def _find_column(titles: list[list[str]], name: str) -> int:
    """A title may have extra words, as in "Arrival time (s)", if no other column matches."""
    partial_matches = [index for index, words in enumerate(titles) if name in words]
    exact_matches = [
        index
        for index in partial_matches
        if titles[index][0] == name and "".join(titles[index][1:]) in _SECONDS_SUFFIXES
    ]
    if len(matches := exact_matches or partial_matches) > 1:
        raise InputError(f"the header has {len(matches)} columns that could be the {name}")
    return matches[0]
