"""Run benchmarks, store their results, and update docs/benchmarks.md."""

import argparse
import os
import sys
from pathlib import Path

from benchmarks.cases import define_tables
from benchmarks.commands import ROOT
from benchmarks.page import PAGE, render_page
from benchmarks.runner import RESULTS_DIRECTORY, get_provenance, run_tables, select_cases


def resolve_path(text: str) -> Path:
    try:
        return Path(text).resolve(strict=True)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{text}: {error.strerror}") from error


def parse_count(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add_option = parser.add_argument
    add_option("names", nargs="*", help="TABLE or TABLE/CASE, with wildcards (default: tier 1)")
    add_option("--list", action="store_true", help="list the tables and their cases")
    add_option("--page", action="store_true", help="only update the page from the stored results")
    add_option("--seeds", type=parse_count, help="the number of seeds (default: each table's)")
    add_option("--first-seed", type=parse_count, help="(default: each table's)")
    add_option("--restart", action="store_true", help="repeat cases that this commit has finished")
    add_option("--robots", type=resolve_path, nargs="+", default=[], help="files or directories")
    add_option("--gripper", type=resolve_path, help="a file to mount on the robots in pick-arms")
    add_option("--instances", type=resolve_path, help="a directory with job shops ta01 to ta10")
    options = parser.parse_args()
    os.chdir(ROOT)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Timed commands would compile each import.
    try:
        tables = define_tables(options.robots, options.gripper, options.instances)
        if options.names or not options.list:
            tables = select_cases(tables, options.names)
    except ValueError as error:
        parser.error(str(error))
    if options.list:
        for table in tables:
            print(f"{table.name} (tier {table.tier}, seeds: {table.seed_count})")
            print("   ", ", ".join(table.cases))
        return 0
    failures = []
    try:
        if not options.page:
            failures = run_tables(
                tables,
                RESULTS_DIRECTORY,
                get_provenance(),
                seed_count=options.seeds,
                first_seed=options.first_seed,
                restart=options.restart,
            )
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes.", file=sys.stderr)
        return 130
    finally:
        PAGE.write_text(render_page(PAGE.read_text(), RESULTS_DIRECTORY))
    for failure in failures:
        print(f"FAILED {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
