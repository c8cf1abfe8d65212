"""Job-shop instances: parsing the standard and Taillard formats, and validating a schedule."""

import re
from typing import NamedTuple

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError, RunError
from simyard.sims.common.file_settings import FileFormat
from simyard.sims.common.storage import SerializedFile, compute_short_digest

MAX_JOBS = 200
MAX_MACHINES = 50
MAX_DURATION = 1e9
_FORMAT = FileFormat("instance", 2 * 2**20, stored_keys=("machines", "durations"))
_NUMBER_PATTERN = re.compile(r"[+-]?\d{1,15}(\.\d*)?([eE][+-]?\d\d?)?")
_COMMENT_PATTERN = re.compile("(#|//).*")
_MACHINES_FIRST_PATTERN = re.compile(r"^[ \t]*machines\b[\s\d.,;:]*times\b", re.I | re.M)

NumberedRow = tuple[int, list[float]]


class JobShopInstance(NamedTuple):
    """[jobs, machines] arrays of each job's operations in order. A job uses each machine once."""

    machines: Array
    durations: Array

    def serialize(self) -> SerializedFile:
        content = str(self.machines.shape).encode() + b"".join(array.tobytes() for array in self)
        arrays = {"machines": self.machines, "durations": self.durations}
        return SerializedFile(arrays, {"digest": compute_short_digest(content)})

    def compute_makespan(self, start_times: Array) -> float:
        """Return the makespan of a schedule. Raise RunError if it is infeasible."""
        end_times = start_times + self.durations
        machine_order = self.machines.argsort(axis=1)
        machine_starts, machine_ends = (
            np.take_along_axis(times, machine_order, axis=1) for times in (start_times, end_times)
        )
        time_order = np.lexsort((machine_ends, machine_starts), axis=0)
        machine_starts, machine_ends = (
            np.take_along_axis(times, time_order, axis=0)
            for times in (machine_starts, machine_ends)
        )
        if not ((start_times >= 0).all() and (start_times[:, 1:] >= end_times[:, :-1]).all()):
            raise RunError("In this schedule an operation starts before its job is ready.")
        if not (machine_starts[1:] >= machine_ends[:-1]).all():
            raise RunError("In this schedule a machine does two operations at once.")
        return float(end_times.max())


def load_instance(file_name: str) -> JobShopInstance:
    def parse(text: str) -> JobShopInstance:
        machines_first = _MACHINES_FIRST_PATTERN.search(_COMMENT_PATTERN.sub("", text))
        return _parse_instance(_tokenize_rows(text), bool(machines_first))

    return _FORMAT.load_file(file_name, parse, restore=JobShopInstance)


def _tokenize_rows(text: str) -> list[NumberedRow]:
    """Return the numeric rows, skipping titles such as Taillard's "Times" and "Machines"."""
    rows: list[NumberedRow] = []
    for line_number, line in enumerate(text.splitlines(), 1):
        line = _COMMENT_PATTERN.sub("", line).strip()
        # With tabs or semicolons as separators, a comma between digits is a decimal mark.
        line = re.sub(r"(?<=\d),(?=\d)", ".", line) if re.search("[;\t]", line) else line
        tokens = re.findall(r'[^\s,;"]+', line)
        is_malformed_row = (
            rows and len(tokens) > 2 and all(map(_NUMBER_PATTERN.fullmatch, tokens[1:]))
        )
        leading = tokens[: 1 if rows else 2]  # Before the sizes, a title may begin "6x6 shop".
        if is_malformed_row or (tokens and all(re.match(r"[+-]?\d", token) for token in leading)):
            if invalid_token := next(
                (token for token in tokens if not _NUMBER_PATTERN.fullmatch(token)), None
            ):
                raise InputError(
                    f"line {line_number} has {invalid_token[:40]!r}, which is not a number"
                )
            rows.append((line_number, list(map(float, tokens))))
    return rows


def _parse_instance(rows: list[NumberedRow], machines_first: bool) -> JobShopInstance:
    if not rows:
        raise InputError("there are no numbers")
    size_line, sizes = rows[0]
    body = rows[1:]
    if len(sizes) < 2 or any(size < 1 or size % 1 for size in sizes[:2]):
        raise InputError(f"line {size_line} must give the numbers of jobs and of machines")
    job_count, machine_count = map(int, sizes[:2])
    if job_count > MAX_JOBS or machine_count > MAX_MACHINES:
        raise InputError(
            f"line {size_line} is over the limit of {MAX_JOBS} jobs and {MAX_MACHINES} machines"
        )
    is_taillard = bool(body) and len(body[0][1]) == machine_count
    row_count, width = (
        (2 * job_count, machine_count) if is_taillard else (job_count, 2 * machine_count)
    )
    for line_number, row in body[:row_count]:
        if len(row) != width:
            raise InputError(
                f"line {line_number} has {len(row)} numbers, "
                f"and the {machine_count} machines of line {size_line} need {width}"
            )
    if len(body) != row_count:
        detail = (
            f"line {body[row_count][0]} is one too many (a file holds one instance)"
            if len(body) > row_count
            else f"there are {len(body)}"
        )
        raise InputError(f"line {size_line} requires {row_count} lines of numbers, and {detail}")
    if is_taillard and machines_first:
        body = body[job_count:] + body[:job_count]
    table = np.array([row for _, row in body])
    line_numbers = np.array([line_number for line_number, _ in body])
    durations, machines = (
        (table[:job_count], table[job_count:]) if is_taillard else (table[:, 1::2], table[:, ::2])
    )
    first_machine = int(machines.min(axis=1).mean() > 0.5)
    is_invalid = (np.sort(machines) != first_machine + np.arange(machine_count)).any(axis=1)
    if is_invalid.any():
        raise InputError(
            f"line {line_numbers[-job_count:][is_invalid][0]} must name each machine from "
            f"{first_machine} to {first_machine + machine_count - 1} once"
        )
    is_invalid = ((durations < 0) | (durations > MAX_DURATION)).any(axis=1)
    if is_invalid.any():
        raise InputError(
            f"line {line_numbers[:job_count][is_invalid][0]} has a duration outside 0 to "
            f"{MAX_DURATION:,.0f}"
        )
    if not durations.any():
        raise InputError("every duration is 0")
    return JobShopInstance(
        np.ascontiguousarray(machines - first_machine, np.int64), np.ascontiguousarray(durations)
    )
