import numpy as np
import pytest

from simyard.sims.common.errors import InputError
from simyard.sims.elevators.passenger_lists.loader import load_trips

HEADER = "time,origin,destination\n"
EXPECTED_TRIPS = [0, 12.5, 1230], [0, 6, 9], [4, 0, 2]


def load_csv(directory, text, encoding="utf-8"):
    (directory / "people.csv").write_bytes(text.encode(encoding))
    return load_trips(str(directory / "people.csv"), 10)


def make_csv(*times):
    return HEADER + "".join(
        f"{time},{floor_pair}\n"
        for time, floor_pair in zip(times, ("1,5", "7,1", "10,3"), strict=False)
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        make_csv(0, 12.5, 1230),
        make_csv(100, 112.5, '"1,330.0"'),
        make_csv("8:00", "08:00:12.5", "8:20:30"),
        make_csv("11:50:00 AM", "11:50:12.5 am", "12:10:30 PM"),
        make_csv("23:50:00", "23:50:12.5", "0:10:30"),
        make_csv("2026-03-31 23:50", "2026-03-31T23:50:12.5", "2026-04-01 00:10:30"),
        make_csv("01/02/2026 23:50", "01/02/2026 23:50:12.5", "02/02/2026 0:10:30"),
        make_csv("01/02/2026 23:50", "01/02/2026 23:50:12.5", "01/03/2026 0:10:30"),
        make_csv("2026-03-29 01:50+01:00", "2026-03-29 00:50:12.5Z", "2026-03-29 03:10:30+02:00"),
        "Date,Time,Origin,Destination\n3/31/26,23:50,1,5\n,23:50:12.5,7,1\n4/1/26,0:10:30,10,3",
        "day,time,origin,destination\n260331,23:50,1,5\n,23:50:12.5,7,1\n260401,0:10:30,10,3",
        make_csv("Sun 01/02/26 23:50", "Sun 01/02/26 23:50:12.5", "Mon 02/02/26 0:10:30"),
        HEADER + "0,1,5\n" + HEADER + "12.5,7,1\n1230,10,3",
        '"time\n(s)",origin,destination,"two\nlines"\n0,1,5,"a\nb"\n12.5,7,1\n1230,10,3',
        "day,time,origin,destination\n2,0:10:30,10,3\n1,23:50,1,5\n1,23:50:12.5,7,1",
        "ArrivalTime (mm:ss),origin,destination\n60:00,1,5\n60:12.5,7,1\n80:30,10,3",
        "timestamp (h:mm:ss),origin,destination,note\n1:00,1,5\n,,,x\n1:00:12.5,7,1\n1:20:30,10,3",
        "Büro survey;;\r\n\r\nTime;Origin;Destination\r\n0;1;5\r\n;;\r\n12,5;7;1\r\n1230;10;3\r\n",
        "Who\tDestination\tArrival time (s)\tORIGIN\nÉ\t3\t1230\t10\nb\t5\t0\t1\nc\t1\t12.5\t7",
        '"time", "origin", "destination",\n0, 1.0, 5.0,\n12.5, 07, 01,\n1.23E+03, 1E+01, 3,\n\n',
    ],
)
def test_csv_variants_parse_identically(tmp_path, text, encoding):
    np.testing.assert_equal(tuple(load_csv(tmp_path, text, encoding)), EXPECTED_TRIPS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "0,1,5\n\n3,11,1", "line 4 has the origin '11'"),
        (HEADER + "0,1,0", "line 2 has the destination '0'"),
        (HEADER + "0,2.5,1", "line 2 has the origin '2.5'"),
        (HEADER + "0,3,3", "line 2 goes from floor 3 to the same"),
        (HEADER + '0,1,2,"open\n1,2,3', "line 2 opens a quote"),
        (HEADER + "0,3", "line 2 has the destination ''"),
        (make_csv(0, -4), "line 3 has the time '-4'"),
        (make_csv(0, "nan"), "line 3 has the time 'nan'"),
        (make_csv(0, ""), "line 3 has no time"),
        (make_csv("8:00", "8:61"), "line 3 has the time '8:61'"),
        (make_csv("8:00", 30), "line 3 .* not a clock time"),
        (
            make_csv("2026-02-28 8:00", "2026-02-30 8:00"),
            "line 3 has the date '2026-02-30', which cannot be read",
        ),
        (make_csv(0, '"1,230"'), "line 3 .* decimal mark or a thousands separator"),
        (make_csv("0:05", "23:55", "0:01"), "line 4 .* next day"),
        ("date,time,origin,destination\n1 May,19:30,1,2\n1 May,6:10,1,2", "line 3 .* same date"),
        (
            "day,time,origin,destination\nFriday,23:59,1,2\nSaturday,0:01,1,2",
            "line 3 .* whole date",
        ),
        (make_csv("28 Feb 23:59", "1 Mar 00:01"), "line 3 .* with its year"),
        (make_csv(0, 5, 10**7), "line 4 .* 7 days"),
        ("time (min),origin,destination\n0,1,2", "must hold seconds"),
        ("Time in milliseconds,origin,destination\n0,1,2", "must hold seconds"),
        ("time;origin;destination\n950;1;2\n1.200;1;2", "line 3 .* thousands separator"),
        ("time\torigin\tdestination\n950\t1\t2\n1.200\t1\t2", "line 3 .* thousands separator"),
        (make_csv(0.3333, 0.375), "line 2 .* count of days"),
        (make_csv(46083.3333, 46084.375), "line 2 .* count of days"),
        ("date,time,origin,destination\n1 May,5,1,2\n2 May,9,1,2", "line 3 .* several dates"),
        ("start time,end time,origin,destination\n0,1,1,2", "2 columns that could be the time"),
        ("0,1,5", "no line names the columns"),
        ("", "no line names the columns"),
        (HEADER, "no passengers"),
        (HEADER + "0,1,2\n" * 100_001, "limit of 100,000"),
    ],
    ids=lambda text: text[-30:],
)
def test_invalid_list_error_message(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_csv(tmp_path, text)


def test_date_column_offsets_days(tmp_path):
    text = "date,time,origin,destination\n2026-03-02,8:00,1,2\n2026-03-04,8:01,1,2"
    assert load_csv(tmp_path, text).arrival.tolist() == [0, 2 * 86_400 + 60]


def test_unsorted_rows_with_single_date(tmp_path):
    text = "date," + HEADER + "".join(f"2026-03-02,{hour}:00,1,2\n" for hour in (6, 20, 5))
    assert load_csv(tmp_path, text).arrival.tolist() == [0, 3600, 15 * 3600]


def test_rounded_timestamps_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"line 2 has the time '1\.7E\+12'"):
        load_csv(tmp_path, HEADER + "1.7E+12,2,1\n1.7E+12,3,1")
