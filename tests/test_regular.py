"""Arrow's reading of a CSV file, against Python's."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedledger.common.errors import BadInput
from fedledger.learning.tables import files, regular

GOOD = ["", " ", "1", " 2.5", "x y", "\xa0", "\x1c", "é", '""', '"a,b"', '"a;b"', '"a""b"', '""""', '"\n"', '"c\r\nd"']
ODD = ['"', 'a"b', '"a"b', ' "a,b"', '"a" ', ",", "\n", "\r", "\ufeff"]


def outcome(path, fast):
    with pytest.MonkeyPatch.context() as patch:
        if not fast:
            patch.setattr(files, "regular_sheet", lambda *_: None)
        try:
            sheet = files.read_sheet(path, ["a", "b"])
        except BadInput as error:
            return str(error)
    return sheet.names, sheet.rows.tolist(), sheet.decimal, sheet.title, [sheet.cells(n).to_pylist() for n in "abc"]


@settings(max_examples=200)
@given(
    rows=st.lists(st.lists(st.sampled_from(GOOD * 5 + ODD), min_size=3, max_size=3) | st.just([]), max_size=5),
    header=st.sampled_from([["a", "b", "c"], ['\ufeff"a"', " b ", "c"]]),
    delimiter=st.sampled_from(",;\t"),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    closed=st.booleans(),
)
def test_both_readers_give_the_same_sheet_or_the_same_error(tmp_path, rows, header, delimiter, end, closed):
    (path := tmp_path / "a.csv").write_bytes((end.join(map(delimiter.join, [header, *rows])) + end * closed).encode())
    assert outcome(path, True) == outcome(path, False)


def test_a_file_of_several_blocks_keeps_its_row_numbers(tmp_path):
    lines = ("" if number % 1000 == 7 else f'{number},"two\nlines",{"x" * 50}' for number in range(2, 40_000))
    (path := tmp_path / "a.csv").write_bytes(data := "\r\n".join(["a,b,c", *lines]).encode())
    sheet = regular.regular_sheet(path, data, ",", ["a", "b", "c"], ".")
    assert sheet.cells("a").to_pylist() == list(map(str, sheet.rows)) and len(sheet) == 39_958
    assert outcome(path, True) == outcome(path, False)


def test_quotes_that_swallow_many_rows_are_still_refused(tmp_path):
    (path := tmp_path / "a.csv").write_text('a,b,c\n1,2,"3\n' + "4,5,6\n" * 30_000 + '7,8,9"\n')
    assert "row 2: a quote is not closed" in outcome(path, True)
