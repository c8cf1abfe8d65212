"""A price file's row is never dropped because of the content of its other cells."""

import re

import pytest

from simyard.sims.common.errors import InputError
from simyard.sims.operations.broker.prices import load_prices


@pytest.fixture
def load_history(tmp_path):
    def load_with_row(header, middle_row):
        """The first and last rows hold 20 and 22, and fill any other column with `x`."""
        lines = [header]
        for date, price in (("2025-06-02", "20"), ("2025-06-04", "22")):
            cells = {"Date": date, "Close": price}
            lines.append(",".join(cells.get(title, "x") for title in header.split(",")))
        lines.insert(2, middle_row)
        (tmp_path / "prices.csv").write_text("\n".join(lines))
        return load_prices(str(tmp_path / "prices.csv"), None)

    return load_with_row


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Date,Note,Close", '2025-06-03,"order #7, filled",21'),
        ("Date,Note,Close", "2025-06-03,order #7,21"),
        ("Date,Note,Close", "2025-06-03, # of lots,21"),
        ("Date,Note,Close", "2025-06-03,order #7,21 # late, 5 min"),
        ("Note,Date,Close", "lot #7,2025-06-03,21"),
        ("Note,Date,Close", '"#7",2025-06-03,21'),
        ("Note,Date,Close", "#N/A,2025-06-03,21"),
        ("Date,Close,Note", "2025-06-03,21,x # a, b, 3"),
        ("Close,Date", "21 # estimate,2025-06-03"),
        ("Date,Close", "2025-06-03 #2,21"),
        ("Date,Note,Close", '2025-06-03,"two\n# lines",21'),
        ("Date,Note,Close", "2025-06-03,page\fbreak\u2028,21"),
        ("Date,Note,Close", '2025-06-03,5" disks,21'),
    ],
)
def test_row_with_text_in_another_cell_is_read(load_history, header, row):
    assert load_history(header, row).prices.tolist() == [20, 21, 22]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Date,Close", "# exported June 3, 2025"),
        ("Date,Close", "#closed, 1 day"),
        ("Date,Close", "Date,Close"),
        ("Date,Close", '  # "closed, 1 day'),
        ("Date,Close", "2025-06-03 # closed, no trades"),
        ("Date,Close", "2025-06-03, # closed"),
        ("Date,Close", "2025-06-03,#N/A"),
        ("Date,Close", "2025-06-03"),
        ("Note,Date,Close", "# closed for 1 day, sorry"),
    ],
)
def test_comment_or_row_without_price_is_skipped(load_history, header, row):
    assert load_history(header, row).prices.tolist() == [20, 22]


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("Note,Date,Close", "#7,2025-06-03,21", "line 3 starts with '#7'"),
        ("Date,Close", "#2025-06-03,21", "line 3 starts with '#2025-06-03'"),
        ("Close,Date", "#21,2025-06-03", "line 3 starts with '#21'"),
        ("Date,Close", "#####,21", "line 3 has the date '#####'"),
        ("Date,Close", "2025-06-03,#####", "line 3 has the price '#####'"),
        ("Date,Close", "2025-06-03,#21", "line 3 has the price '#21'"),
        ("Date,Note,Close", "2025-06-03,lot #7,1,021.5", "line 3 has 4 cells"),
        ("Date,Note,Close", "2025-06-03,21", "line 3 has 2 cells"),
        ("Date,Close", "2025-06-03;21", "line 3 has 1 cells"),
        ("Date,Note,Close", '2025-06-03,"open,21', "line 3 opens a quote"),
    ],
)
def test_ambiguous_row_is_rejected(load_history, header, row, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_history(header, row)


def test_rows_that_all_start_with_a_hash_are_read(tmp_path):
    (tmp_path / "prices.csv").write_text("Trade,Date,Close\n#1,2025-06-02,20\n#2,2025-06-03,21")
    assert load_prices(str(tmp_path / "prices.csv"), None).prices.tolist() == [20, 21]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Id,Close\n#1,10\n#2,11\n#3,12\n4,13\n5,14", "line 2 starts with '#1'"),
        ("Date,Close\n1,10\n2,11\nDate,Price\n3,12\n4,13", "line 4 has the price 'Price'"),
        ("Date,Close\n12/30,1\n01/06,2\n01/13,3", "line 3 has the date .* out of order"),
    ],
)
def test_rows_are_not_dropped_or_reordered(tmp_path, text, message):
    (tmp_path / "prices.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        load_prices(str(tmp_path / "prices.csv"), None)


@pytest.mark.parametrize("zero_count", [0, 3, 6, 9])
def test_unix_dates_are_read_in_any_unit(tmp_path, zero_count):
    zeros = "0" * zero_count
    (tmp_path / "prices.csv").write_text(f"Date,Close\n1748822400{zeros},20\n1748908800{zeros},21")
    times = load_prices(str(tmp_path / "prices.csv"), None).timestamps
    assert times.tolist() == [1748822400, 1748908800]
