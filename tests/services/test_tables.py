"""Tables fit the terminal width without losing content."""

import pytest

from simyard.services import compare
from simyard.services.presentation.tables import format_comparison, format_table


def test_split_table_repeats_first_column(monkeypatch):
    rows = [("name", "first", "second", "third"), ("a", "1", "2", "3")]
    monkeypatch.setenv("COLUMNS", "29")
    assert format_table(rows) == ["name   first   second   third", "a      1       2        3"]
    monkeypatch.setenv("COLUMNS", "28")
    assert format_table(rows) == [
        *("name   first   second", "a      1       2", ""),
        *("name   third", "a      3"),
    ]


def test_cells_are_literal_and_aligned_by_display_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    rows = [("[red]a[/b]", ":smile:"), (), ("任务", "x")]
    assert format_table(rows) == ["[red]a[/b]   :smile:", "", "任务         x"]


@pytest.mark.parametrize("columns", [50, 60])
def test_comparison_fits_narrow_terminal(monkeypatch, columns):
    result = compare("cliff", ["random", "value-iteration"], episodes=5, workers=0)
    monkeypatch.setenv("COLUMNS", "200")
    wide = format_comparison(result)
    monkeypatch.setenv("COLUMNS", str(columns))
    narrow = format_comparison(result)
    assert max(map(len, narrow.splitlines())) <= columns < max(map(len, wide.splitlines()))
    assert set(narrow.split()) == set(wide.split())
