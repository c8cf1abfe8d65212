"""Passenger times are parsed correctly, or rejected with the line, the value and a fix."""

import re

import pytest

from simyard.sims.common.errors import InputError
from simyard.sims.elevators.passenger_lists.loader import load_trips


@pytest.fixture
def load_arrivals(tmp_path):
    def load_times(title, times):
        rows = [f"{time};1;2" for time in times.split("|")]
        (tmp_path / "people.csv").write_text("\n".join([f"{title};origin;destination", *rows]))
        return load_trips(str(tmp_path / "people.csv"), 5).arrival.tolist()

    return load_times


@pytest.mark.parametrize(
    ("title", "times", "expected"),
    [
        ("time", "1772440200|1772440207|1772440500", [0, 7, 300]),
        ("time", "1772440200000|1772440207250|1772440500000", [0, 7.25, 300]),
        ("timestamp_ms", "1772440207250.0|1772440200000.0", [0, 7.25]),
        ("time", "1772440200000000|1772440207250000", [0, 7.25]),
        ("time", "1772440200000000001|1772440207250000001", [0, 7.25]),
        ("time", "1900010100000|1900010107250", [0, 7.25]),
        ("time", "20260302235950|20260303000010", [0, 20]),
        ("time", "202603020855|202603020905", [0, 600]),
        ("time", "20260302085959500|20260302090000250", [0, 0.75]),
        ("time", "20260302T085950Z|20260302T090010Z", [0, 20]),
        ("time (hhmmss)", "075950|80010|130000", [0, 20, 18_010]),
        ("time_hhmm", "755|0805|1300", [0, 600, 18_300]),
        ("time (hh.mm)", "7.55|8|8.1|8,15", [0, 300, 900, 1200]),
        ("time (hh.mm.ss)", "7.59.50|08.00.10", [0, 20]),
        ("time;period", "11:50;AM|12:10;PM|1:00;PM", [0, 1200, 4200]),
        ("time;observer", "11:50;PM|12:10;PM", [0, 1200]),
        ("time", "11:50 AM|12:10 PM|13:00", [0, 1200, 4200]),
        ("time", "7:00|12:10", [0, 18_600]),
        ("time", "9:00|7:30|8:00", [0, 1800, 5400]),
        ("time", "08:00|11:00|08:30|09:00", [0, 1800, 3600, 10_800]),
        ("time", "12:00|9:00|6:00", [0, 10_800, 21_600]),
        ("time", "13:10|11:50|01:05", [0, 38_700, 43_500]),
        ("time", "2026-03-02T11:50|2026-03-02T01:50", [0, 36_000]),
        ("date;time", "2026-03-02;11:50|2026-03-03;1:50", [0, 50_400]),
    ],
)
def test_clock_times_and_timestamps_are_read(load_arrivals, title, times, expected):
    assert load_arrivals(title, times) == expected


@pytest.mark.parametrize(
    ("title", "times", "expected"),
    [
        ("time", "0|12|300", [0, 12, 300]),
        ("time", "100|130|200", [0, 30, 100]),
        ("time", "30600|30612|30900", [0, 12, 300]),
        ("time", "50000|50075|50110", [0, 75, 110]),
        ("time", "0,00|1,50|12,25", [0, 1.5, 12.25]),
        ("time", "1,5|2,25|7", [0, 0.75, 5.5]),
        ("time", "0|0,25|0,5", [0, 0.25, 0.5]),
        ("time", "12,5|15,25|20", [0, 2.75, 7.5]),
        ("time", "600|300|100", [0, 200, 500]),
        ("time (s)", "1000|1005|1030", [0, 5, 30]),
        ("time (s)", "7,15|7,40", [0, 0.25]),
        ("time in seconds", "0715|0800", [0, 85]),
    ],
)
def test_plain_seconds_are_read(load_arrivals, title, times, expected):
    assert load_arrivals(title, times) == expected


@pytest.mark.parametrize(
    ("title", "times", "line", "value", "fix"),
    [
        ("time", "7.15|7.40|10.05", 2, "7.15", "time (hh.mm)"),
        ("time", "17,15|17,4|18", 2, "17,15", "time (hh.mm)"),
        ("time", "23.50|0.00|0.10", 2, "23.50", "time (s)"),
        ("time", "071500|071512|074000", 2, "071500", "time (hhmmss)"),
        ("time", "71500|71512|74000", 2, "71500", "time (hhmmss)"),
        ("time", "171500|180012", 2, "171500", "time (hhmmss)"),
        ("time", "8.3|8.4|8.5|9", 2, "8.3", "time (hh.mm)"),
        ("time", "8.25|8.5|9", 2, "8.25", "time (hh.mm)"),
        ("time", "0.00|0.30|1.15", 2, "0.00", "time (hh.mm)"),
        ("time", "4.30|4.45|5", 2, "4.30", "time (hh.mm)"),
        ("time", "1130|1245|105", 2, "1130", "time (hhmm)"),
        ("time", "1000|1005|1030", 2, "1000", "time (s)"),
        ("time", "08:00|09:00|05:00|05:30", 4, "05:00", "add AM and PM"),
        ("time", "0715|0740", 2, "0715", "time (hhmm)"),
        ("time", "1715|1805", 2, "1715", "time (hhmm)"),
        ("time", "0|0,000139|0,003472", 2, "0", "format it as a time"),
        ("time", "0,993056|1,006944", 2, "0,993056", "format it as a time"),
        ("time", "260302071500|260302074000", 2, "260302071500", "write it like"),
        ("time (hh:mm)", "0,25|0,5", 2, "0,25", "write it like 8:30"),
        ("time (mm:ss)", "0|1,3", 2, "0", "write it like 8:30"),
        ("time", "10:40|12:55|1:20", 4, "1:20", "add AM and PM"),
        ("time", "2:00|12:15|11:45", 2, "2:00", "add AM and PM"),
        ("time", "8:00|9:00|5:00|5:30", 4, "5:00", "add AM and PM"),
        ("time", "3/2/2026 11:45|3/2/2026 01:10", 3, "3/2/2026 01:10", "add AM and PM"),
        ("date;time", "2026-03-02;11:45|2026-03-02;1:10", 3, "1:10", "add AM and PM"),
        ("time", "1:10 PM|1:20", 3, "1:20", "needs AM or PM"),
    ],
)
def test_ambiguous_times_are_rejected(load_arrivals, title, times, line, value, fix):
    with pytest.raises(InputError, match=re.escape(f"line {line} has the time {value!r}")) as error:
        load_arrivals(title, times)
    assert fix in str(error.value)
