"""The benchmark harness resumes, isolates failures, and generates the committed page."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1]))  # The harness is not an installed package.
from benchmarks import cases, page, runner

PROVENANCE = {
    "commit": "abc1234",
    "date": "2020-01-01",
    "python": "3.14.0",
    "cpu_model": "Z80",
    "cpu_count": 2,
}


def test_page_is_current():
    text = page.PAGE.read_text()
    assert text == page.render_page(text, runner.RESULTS_DIRECTORY), "Run `make docs`."


def test_page_has_every_table_and_result_file_once():
    names = sorted(table.name for table in cases.define_tables([], None, None))
    assert sorted(page.TABLE_PATTERN.findall(page.PAGE.read_text())) == names
    assert {path.stem for path in runner.RESULTS_DIRECTORY.glob("*.json")} <= set(names)


@pytest.mark.parametrize(
    ("changes", "restart", "expected_seeds"),
    [
        ({"date": "2020-01-02"}, False, [2, 3]),
        ({"commit": "def5678"}, False, [1, 2, 3]),
        ({"cpu_count": 4}, False, [1, 2, 3]),
        ({}, True, [1, 2, 3]),
    ],
)
def test_interrupted_run_resumes_with_same_provenance(changes, restart, expected_seeds, tmp_path):
    seeds = []

    def measure(seed):
        seeds.append(seed)
        if seeds == [1, 2]:
            raise KeyboardInterrupt
        return {"Score": seed}

    tables = [runner.Table("scores", measure, {"all": ()}, seed_count=3, first_seed=1)]
    with pytest.raises(KeyboardInterrupt):
        runner.run_tables(tables, tmp_path, PROVENANCE)
    runner.run_tables(tables, tmp_path, PROVENANCE | changes, restart=restart)
    assert seeds[2:] == expected_seeds


def test_failing_case_keeps_its_old_result_and_does_not_stop_the_rest(tmp_path):
    def run_cases(divisors, commit):
        arguments = {name: (divisor,) for name, divisor in divisors.items()}
        table = runner.Table("ratios", lambda _, divisor: {"Ratio": 1 / divisor}, arguments)
        return runner.run_tables([table], tmp_path, PROVENANCE | {"commit": commit})

    run_cases({"a": 2, "b": 4}, "old")
    assert run_cases({"a": 0, "b": 8}, "new") == ["ratios/a, seed 201"]
    text = page.render_table("ratios", runner.load_results(tmp_path, "ratios"))
    assert "| `a` | 0.5 |\n| `b` | 0.125 |" in text
    assert "`a` at commit old" in text
    assert "`b` at commit new" in text


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([12345.6], "12,346"),
        ([9, 10, 11], "10 [7.52, 12.5]"),  # Student's t is 4.303 for two degrees of freedom.
        ([[99.6, 98.6, 99.9], [99, 97.7, 99.6]], "99.6, 99 [97.7, 99.9]"),
        (["yes", "no", "yes"], "yes, no, yes"),
        ([None], ""),
    ],
)
def test_cell_summarizes_seeds(values, expected):
    assert page.format_cell(values) == expected


def test_cases_are_selected_by_tier_or_pattern():
    quick = runner.Table("quick", dict, {"a": ()}, tier=1)
    slow = runner.Table("slow", dict, {"ab": (), "ba": ()})
    assert runner.select_cases([quick, slow], []) == [quick]
    assert runner.select_cases([quick, slow], ["sl*/a*"])[0].cases == {"ab": ()}
    with pytest.raises(ValueError, match="no case matches 'slow/c'"):
        runner.select_cases([quick, slow], ["slow/c"])
