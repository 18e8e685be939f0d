import csv
import io
import zipfile
from datetime import date

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedledger.common.errors import BadInput
from fedledger.learning.tables import files, sheet
from fedledger.learning.tables.files import read_sheet
from fedledger.learning.tables.fitting import fit
from fedledger.learning.tables.numbers import read_numbers
from fedledger.learning.tables.schema import Category, Schema
from fedledger.learning.tasks.table import Table
from fedledger.plan import Task

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
HEADER = ["age", "blood pressure", "region", "cost", "outcome"]


def patients(count=80):
    rng = np.random.default_rng(0)
    regions = ["NA", "Zürich", "south, east", ""]
    return [
        [
            int(rng.integers(20, 90)),
            "" if row % 8 == 0 else round(rng.normal(120, 15), 1),
            regions[rng.integers(4)],
            round(rng.uniform(10, 9000), 2),
            "sick" if rng.random() < 0.3 else "well",
        ]
        for row in range(count)
    ]


def text(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


def save(path, rows):
    path.write_bytes((rows if isinstance(rows, str) else text(rows)).encode())
    return path


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        page = book.create_sheet(name)
        for row in rows:
            page.append([None if cell == "" else cell for cell in row])
    book.save(path)
    return path


def schema_of(path, label="outcome", **keys):
    return fit(path, Task(name="table", label=label, **keys))


def with_column(name, cells):
    return [[*HEADER, name], *([*row, cell] for row, cell in zip(patients(), cells, strict=True))]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return save(tmp_path_factory.mktemp("clean") / "clean.csv", [HEADER, *patients()])


@pytest.fixture(scope="module")
def table(clean):
    return Table(schema_of(clean), validation=clean)


def same(one, other):
    return torch.equal(one.x, other.x) and torch.equal(one.y, other.y)


@seeded
@given(
    delimiter=st.sampled_from(",;\t|"),
    marks=st.sampled_from([("", "."), ("", ","), (",", "."), (".", ","), ("\xa0", ","), ("'", ".")]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    case=st.sampled_from([str, str.upper, str.title, " {} ".format]),
    order=st.permutations(range(6)),
    missing=st.sampled_from(["", "NA", "n/a", "#N/A", "NULL", "?"]),
    title=st.sampled_from([[], [["Outcome"], []], [["Report", "outcome", "", "", "", ""]]]),
    blanks=st.lists(st.tuples(st.integers(0, 80), st.sampled_from([[], [" "], [""] * 6])), max_size=3),
    trailing=st.sampled_from([(0, 0), (1, 1), (0, 1), (1, 0)]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    hint=st.booleans(),
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(
    clean, table, delimiter, marks, encoding, end, case, order, missing, title, blanks, trailing, quoting, hint
):
    def number(value):
        return missing if value == "" else f"{value:,}".translate({44: marks[0], 46: marks[1]})

    rows = [[case(name) for name in [*HEADER, "note"]]]
    rows += ([a, number(b), case(c), number(d), case(e), 'said "no",\nthen left'] for a, b, c, d, e in patients())
    rows = [[row[place] for place in order] + [""] * trailing[number > 0] for number, row in enumerate(rows)]
    for place, blank in blanks:
        rows.insert(place, blank)
    body = text(title + rows, delimiter=delimiter, lineterminator="\r\n", quoting=quoting).replace("\r\n", end)
    (path := clean.with_name("saved.csv")).write_bytes((f"sep={delimiter}{end}" * hint + body).encode(encoding))
    assert same(table.read(path), table.validation())
    assert same(Table(schema_of(path)).read(path), table.validation())


def test_xlsx_and_parquet_read_as_csv(tmp_path, table):
    book = workbook(tmp_path / "a.xlsx", about=[["About this"]], data=[["Title"], [], HEADER, *patients(), []])
    columns = {name: [row[place] or None for row in patients()] for place, name in enumerate(HEADER)}
    pyarrow.parquet.write_table(pa.table(columns | {"tags": [[1]] * 80}), tmp_path / "a.parquet")
    assert schema_of(book) == table.schema
    assert same(table.read(book), table.validation())
    assert same(table.read(tmp_path / "a.parquet"), table.validation())


@seeded
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=8), st.booleans())
def test_every_number_is_read_exactly(clean, values, comma):
    rows = [["a", "b"], *([repr(value).replace(".", ",") if comma else repr(value), 1] for value in values)]
    path = save(clean.with_name("numbers.csv"), text(rows, delimiter=";" if comma else ","))
    assert read_numbers(read_sheet(path, ["a"]), ["a"])[0].tolist() == values


@seeded
@given(st.binary(max_size=40) | st.text('ab,;"\n\r1. ', max_size=40).map(str.encode), st.sampled_from([b"", b"a,b\n"]))
def test_any_bytes_are_read_or_refused(clean, data, start):
    (path := clean.with_name("any.csv")).write_bytes(start + data)
    try:
        found = read_sheet(path, ["a"])
        assert len(read_numbers(found, ["a"])[0]) == len(found) > 0
    except BadInput as error:
        assert str(path) in str(error)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('a,b\n"1,234",0.5', 1234),
        ('a,b\n"1,234","0,5"', 1.234),
        ("a,b\n1.234,1", 1.234),
        ("a;b\n1,234;1", 1.234),
        ("a;b\n1.234;0,5", 1234),
        ("a;b\n1.234;0.5", 1.234),
        ('a,b\n"($1,200.50)",1', -1200.5),
        ("a;b\n12,5-;1", -12.5),
        ("a;b\n12,5 %;1", 0.125),
        ("a,b\n12%,1\n0.5,1", 0.12),
        ("a;b\n< 0,01;1", 0.01),
        ("a,b\n\u226590,1", 90),
    ],
)
def test_separators_are_read_as_the_file_shows(tmp_path, body, expected):
    assert read_numbers(read_sheet(save(tmp_path / "a.csv", body), ["a"]), ["a", "b"])[0][0] == expected


@pytest.mark.parametrize("body", ['a,b\n"1,234",1', "a;b\n1.234;1", 'a,b\n1.234,"0,5"', "a;b\n1,234;0.5"])
def test_an_ambiguous_number_is_refused(tmp_path, body):
    with pytest.raises(BadInput, match=r'a.csv, row 2, column "a": "1.234" could have a decimal mark|"1,234" could'):
        read_numbers(read_sheet(save(tmp_path / "a.csv", body), ["a"]), ["a", "b"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("old,120,NA,5,well", 'row 5, column "age": "old" is not a number'),
        ("inf,120,NA,5,well", 'row 5, column "age": "inf" is not a finite'),
        ("50,12%,NA,5,well", 'row 5, column "blood pressure": "12%" has a percent sign, and other numbers'),
        ("50,120,NA,5,", 'row 5, column "outcome": an empty cell is no label'),
        ("50,120,NA,5,sik", 'row 5, column "outcome": "sik" is not a class .* Did you mean "sick"'),
        ("50,120,5,NA,5,well", "row 5: it has 6 cells for 5"),
        ("50,120,NA,well", "row 5: it has 4 cells for 5"),
        ('50,120,NA,5,"well', "row 5: a quote is not closed"),
    ],
)
def test_a_fault_is_named_by_the_row_that_the_user_sees(tmp_path, table, row, message):
    path = save(tmp_path / "a.csv", f"Title\n{','.join(HEADER)}\n50,120,NA,5,well\n\n{row}\n50,120,NA,5,well\n")
    with pytest.raises(BadInput, match=f"a.csv, {message}"):
        table.read(path)


def test_a_class_with_the_labels_name_is_not_taken_for_the_header(tmp_path, table):
    path = save(tmp_path / "v.csv", [["", *HEADER[:-1], "sick"], *([n, *row] for n, row in enumerate(patients()))])
    assert same(Table(schema_of(path, "sick")).read(path), table.validation())


def test_missing_and_doubled_columns_and_sheets_are_refused(tmp_path, table):
    rows = [HEADER, *patients()]
    with pytest.raises(BadInput, match=r'no column "age". Did you mean "ages"'):
        table.read(save(tmp_path / "a.csv", [["ages", *HEADER[1:]], *patients()]))
    with pytest.raises(BadInput, match="columns 1 and 6 are both named"):
        table.read(save(tmp_path / "a.csv", with_column("AGE", [1] * 80)))
    with pytest.raises(BadInput, match='"one" and "two" both hold'):
        table.read(workbook(tmp_path / "a.xlsx", one=rows, two=rows))


def test_limits_are_refused(tmp_path, clean, monkeypatch):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["BXA1000000"] = "a", 1
    book.save(tmp_path / "far.xlsx")
    with pytest.raises(BadInput, match="more than 100,000,000 cells"):
        read_sheet(tmp_path / "far.xlsx", ["a"])
    with pytest.raises(BadInput, match="2,001 columns"):
        read_sheet(save(tmp_path / "wide.csv", [range(2001)] * 2), ["0"])
    monkeypatch.setattr(files, "MAX_BYTES", 100_000)
    with zipfile.ZipFile(tmp_path / "big.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 200_000)
    pyarrow.parquet.write_table(pa.table({"a": ["x" * 1000] * 200}), tmp_path / "big.parquet")
    for name in ("big.xlsx", "big.parquet"):
        with pytest.raises(BadInput, match="which is the limit"):
            read_sheet(tmp_path / name, ["a"])
    monkeypatch.setattr(sheet, "MAX_CELLS", 100)
    with pytest.raises(BadInput, match="more than 100 cells"):
        read_sheet(clean, ["age"])


def test_a_row_is_encoded_without_regard_to_the_others(tmp_path, table):
    odd = [1e300, "", "Mars", -1e12, "well"]
    records = table.read(path := save(tmp_path / "a.csv", [HEADER, odd, patients()[3]]))
    assert torch.equal(records.x[1], table.validation().x[3])
    assert records.x[0].norm() < 8
    notes = "\n".join(table.notes(path))
    assert 'The first is row 2: "Mars"' in notes and "Is the unit right?" in notes


def test_na_is_a_category_only_where_the_schema_has_it(tmp_path):
    path = save(tmp_path / "v.csv", with_column("smokes", ["yes", "no", "", "no"] * 20))
    table = Table(schema_of(path))
    assert list(table.schema.columns[3].shares) == ["south, east", "Zürich", "", "NA"]
    other = save(tmp_path / "a.csv", with_column("smokes", ["TRUE", "0.0", "NA", "No"] * 20))
    assert same(table.read(other), table.read(path))


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("remark", [f"Secret {row}" for row in range(80)]),
        ("Last name", [f"Secret {row // 8}" for row in range(80)]),
        ("PatientID", [77701 + 13 * row for row in range(80)]),
        ("line", [77701 + row for row in range(80)]),
        ("born", [date(1977, 7, 1 + row % 4) for row in range(80)]),
        ("Admission Date", [77701 + 13 * row for row in range(80)]),
        ("date_of_birth", [77701 + 13 * row for row in range(80)]),
        ("dose", [77701, 77702] + [""] * 78),
        ("debt", [77701] + [0] * 79),
    ],
)
def test_columns_that_would_publish_individuals_are_left_out(tmp_path, table, name, cells):
    schema = schema_of(save(tmp_path / "v.csv", with_column(name, cells)))
    assert schema.columns == table.schema.columns
    assert any(f'"{name}" is left out' in line for line in schema.reveals())
    assert b"Secret" not in schema.encode() and b"777" not in schema.encode()


@pytest.mark.parametrize(
    ("name", "cells", "is_category"),
    [
        ("ZIP", ["02139", "94110"] * 40, True),
        ("WardCode", [3, 7, 11, 12] * 20, True),
        ("A1c", [">7", ">8", "Norm", ">8"] * 20, True),
        ("band", ["<30", ">30"] * 40, True),
        ("troponin", ["<0.01"] * 60 + [row / 10 for row in range(20)], False),
        ("spent to date", [77701 + 13 * row for row in range(80)], False),
        ("days since last update", [77701 + 13 * row for row in range(80)], False),
    ],
)
def test_codes_and_bands_are_categories_and_measurements_are_numbers(tmp_path, name, cells, is_category):
    columns = schema_of(save(tmp_path / "v.csv", with_column(name, cells))).columns
    assert [isinstance(column, Category) for column in columns if column.name == name] == [is_category]


def test_a_bound_counts_as_its_number_but_is_no_label(tmp_path, table):
    path = save(tmp_path / "a.csv", [HEADER, [">89", *patients()[0][1:]], *patients()])
    assert same(table.read(path), table.read(save(tmp_path / "b.csv", path.read_text().replace(">", ""))))
    assert any("1 of 81 rows give a bound" in note for note in table.notes(path))
    with pytest.raises(BadInput, match='row 2, column "age": ">89" is only a bound'):
        schema_of(path, "age")


def test_sex_is_matched_by_its_letter_and_an_unknown_value_shows_the_known_ones(tmp_path):
    table = Table(schema_of(path := save(tmp_path / "v.csv", with_column("sex", ["M", "F"] * 40))))
    assert same(table.read(save(tmp_path / "a.csv", with_column("sex", ["Male", "female"] * 40))), table.read(path))
    assert 'values ("F", "M")' in table.notes(save(tmp_path / "a.csv", with_column("sex", [1, 2] * 40)))[-1]


def test_a_category_of_few_people_and_an_outlier_are_not_published(tmp_path):
    rows = with_column("who", ["ann"] * 10 + list(range(70)))
    for row in rows[1:11]:
        row[2:4] = "Atlantis", 1e7
    path = save(tmp_path / "v.csv", rows)
    assert b"Atlantis" in schema_of(path, ignore=["who"]).encode()
    schema = schema_of(path, person="who")
    assert b"Atlantis" not in schema.encode() and schema.columns[2].centre < 9000
    assert Table(schema).read(path).people.tolist() == [0] * 10 + list(range(1, 71))
    assert Schema.decode(schema.encode()) == schema


def test_a_column_that_gives_the_label_away_is_refused_or_named(tmp_path):
    sick = [row[-1] == "sick" for row in patients()]
    path = save(tmp_path / "v.csv", with_column("treated", sick))
    with pytest.raises(BadInput, match='"treated" only restates the label'):
        schema_of(path)
    assert isinstance(schema_of(path, categories=["treated"]).columns[-1], Category)
    save(path, with_column("bill", [1000 * one + row * 1.5 for row, one in enumerate(sick)]))
    assert schema_of(path).telling == ["bill"]
    with pytest.raises(BadInput, match='no column "bil"'):
        schema_of(path, ignore=["bil"])


def test_the_positive_class_is_named_or_a_yes_or_the_rarer(tmp_path, clean):
    assert schema_of(clean).classes == ["well", "sick"]
    assert schema_of(clean, positive="WELL").classes == ["sick", "well"]
    path = save(tmp_path / "v.csv", with_column("flag", ["1.0", "1", "1", "0.0"] * 20))
    assert schema_of(path, "flag").classes == ["0", "1"]
    assert schema_of(path, "flag", problem="regression").classes == []


@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_the_first_model_predicts_the_base_rate_in_the_labels_own_terms(tmp_path, clean, model):
    task = Table(schema_of(clean), model)
    inputs = task.inputs(save(tmp_path / "a.csv", [row[:-1] for row in [HEADER, *patients()]]))
    assert torch.equal(inputs, task.read(clean).x)
    well, sick = task.model()(inputs)[0].softmax(0).tolist()
    assert list(task.schema.classes) == ["well", "sick"] and well > sick
    assert sick == pytest.approx(task.read(clean).y.float().mean().item(), abs=0.01)
    task = Table(schema_of(clean, "cost"), model)
    records = task.read(clean)
    outputs = task.model()(records.x)
    assert records.y.tolist() == pytest.approx([row[3] for row in patients()])
    assert outputs[0].item() == pytest.approx(records.y.mean().item(), rel=0.03)
    assert task.recipe().loss(outputs, records.y).item() == pytest.approx(2, abs=0.2)
