import numpy as np
import pytest

from xrt.core.cases import Port
from xrt.core.errors import UsageError
from xrt.readers import tables

ROWS = np.array([[1.5, -2, 1234.25], [0.125, 5, 6]], np.float32)
PEOPLE = (Port("age", "int64", (None,)), Port("net_income", "float32", (None, 1)), Port("city", "string", (None,)))
CLEAN = "a,b,c\n1.5,-2,1234.25\n0.125,5,6\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "1.5,-2,1234.25\n0.125,5,6",
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        *(CLEAN.encode(encoding) for encoding in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("a,", "BMI,"),
        CLEAN.replace("a,", "\u00b5m,").encode("cp1252"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        "a;b;c\n1,5;-2;1.234,25\n0,125;5;6\n",
        "1,5;\u22122;1\u202f234,25\n0,125;5;6\n",
        'a,b,c\n1.5,-2,"1,234.25"\n0.125,5,6\n',
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Measurements, March 2024\n\n" + CLEAN,
        "Measurements,,\n,,\na,b,c\n1.5,-2,1234.25\n,,\n\n0.125,5,6\n,,\n",
        "# a b c\n1.5e+00  -2.0 1234.25\n 0.125 5 6\n",
        ",0,1,2\n0,1.5,-2,1234.25\n1,0.125,5,6\n",
        "0,1,2\n1.5,-2.0,1234.25\n0.125,5.0,6.0\n",
        "X_2,X_0,X_1,other\n1234.25,1.5,-2,9\n6,0.125,5,9\n",
        "id,a,b,c,species\n1,1.5,-2,1234.25,rose\n2,0.125,5,6,iris\n",
        'x\n"[1.5, -2, 1234.25]"\n"[0.125, 5, 6]"\n',
        "a,b,c\ncm,-,kg\n1.5,-2,1234.25\n0.125,5,6\nTotal,3,1240.25\n",
        f"```csv\n{CLEAN}```\n",
        CLEAN.replace("a,b,c", "x,y,z"),
        "a,b,c,\n1.5,-2,1234.25,\n0.125,5,6,\n",
    ],
)
def test_ordinary_variants_give_the_same_rows(read, content):
    (case,) = read("rows.csv", content).cases

    np.testing.assert_array_equal(case.feeds["x"], ROWS, strict=True)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_columns_match_named_inputs_in_any_order_and_case(read, encoding):
    text = 'Staff\nCity;Net Income;AGE\n"Köln; Süd";10,5;9007199254740993\n007;2;41\n'

    feeds = read("people.csv", text.encode(encoding), PEOPLE).cases[0].feeds

    assert {name: array.tolist() for name, array in feeds.items()} == {
        "age": [9007199254740993, 41],
        "net_income": [[10.5], [2.0]],
        "city": ["Köln; Süd".encode(), b"007"],
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a;b;c\n1,234;2;3\n", r"line 2, column a, holds '1,234', which could be 1\.234 or 1234"),
        ("a;b;c\n1,5;2;3\n2.5;2;3\n", "line 3.*decimal mark"),
        ("a,b,c\n1,,3\n4,5,6\n", "line 2, column b, has no value"),
        ("1,2x,3\n4,5,6\n7,8,9\n", "line 1, column 2, holds '2x'"),
        ("1,,3\n4,5,6\n7,8,9\n", "line 1, column 2, has no value"),
        ("a,b,c\n1,2,3\n1,5,2,3\n", "line 3, has 4 cells.*decimal commas"),
        ("a,b,c\n1,2,3\n4,5\n", "line 3, column c, has no value"),
        ("a,b,c,d\n1,2,3,4\n", "4 columns.*takes 3"),
        ("a,b,c\n1,2,50%\n", "'50%', which is no number"),
        ('a,b,c\n1,2,"3\n4,5,6\n', "line 2.*quotation mark"),
        ("x_0,x_1,x_3\n1,2,3\n", "no gap"),
        ("a,b,c\n#DIV/0!,2,3\n4,5,6\n", "line 2.*#DIV/0!"),
        ("a,b,c\n", "no rows"),
        ("a,b,c\n1,2,1e999\n", "too large"),
    ],
)
def test_what_cannot_be_read_safely_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(UsageError, match=f"rows.csv.*{cause}"):
        read("rows.csv", content)


def test_a_comma_is_a_decimal_mark_only_under_a_header_of_one_cell(read):
    scalar = [Port("x", "float32", (None, 1))]

    assert read("a.csv", "weight\n1,5\n2,25\n", scalar).cases[0].feeds["x"].tolist() == [[1.5], [2.25]]
    with pytest.raises(UsageError, match="2 columns"):
        read("b.csv", "1,5\n2,25\n", scalar)


def test_a_first_row_that_counts_up_is_data_among_integers(read):
    assert read("a.csv", "0,1,2\n3,4,5\n").cases[0].feeds["x"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_sentences_keep_their_commas(read):
    given = read("a.csv", 'text\nWell, no; never\n"Yes, please"\n#1 fan\n', [Port("text", "string", (None,))])

    assert given.cases[0].feeds["text"].tolist() == [b"Well, no; never", b"Yes, please", b"#1 fan"]


def test_a_fraction_for_an_integer_input_is_an_error(read):
    with pytest.raises(UsageError, match=r"41\.5 does not fit"):
        read("people.csv", "age,net_income,city\n41.5,2,Bonn\n", PEOPLE)


def test_output_columns_are_stored(read):
    (case,) = read("a.csv", "a,b,c,y_0,y_1\n1,2,3,0.25,0.75\n").cases

    assert (case.feeds["x"].tolist(), case.stored["y"].tolist()) == ([[1, 2, 3]], [[0.25, 0.75]])


@pytest.mark.parametrize(("header", "stored"), [("y", []), ("y:output", ["y"])])
def test_class_labels_are_not_taken_for_the_scores_of_that_name(read, header, stored):
    given = read("a.csv", f"a,b,c,{header}\n1,2,3,0\n4,5,6,1\n", outputs=[Port("y", "float32", (None, 1))])

    assert list(given.cases[0].stored) == stored
    assert any("looks like labels" in note for note in given.notes) == (not stored)


def test_a_first_row_that_counts_from_zero_is_kept_and_mentioned(read):
    given = read("a.csv", "0,1,2\n0.5,1.25,2.5\n")
    assert given.cases[0].feeds["x"].tolist() == [[0, 1, 2], [0.5, 1.25, 2.5]]
    assert "starts 0,1,2, was read as data" in given.notes[0]

    given = read("pandas.csv", "0,1,2\n0.5,1.0,2.5\n")
    assert given.cases[0].feeds["x"].tolist() == [[0.5, 1, 2.5]]
    assert "starts 0,1,2, was read as a header" in given.notes[0]


@pytest.mark.parametrize("units", ["-,-,", "-,-,-", ",,-"])
def test_a_row_of_units_may_be_dashes(read, units):
    given = read("a.csv", f"a,b,c\n{units}\n1,2,3.5\n")

    assert given.cases[0].feeds["x"].tolist() == [[1, 2, 3.5]] and "skipped at line 2" in given.notes[0]


def test_a_dash_among_numbers_is_a_missing_value(read):
    with pytest.raises(UsageError, match="line 2, column a, has no value"):
        read("a.csv", "a,b,c\n-,-,4\n1,2,3.5\n")


@pytest.mark.parametrize("header", ["", "x_0;x_1;x_2;note\n"])
def test_a_long_table_is_read_in_blocks_as_it_would_be_whole(read, monkeypatch, header):
    rows = [f"{i};{i + 1};{'2,5' if i > 1500 else 3}" + ";fine" * bool(header) for i in range(2000)]
    text = "Readings\n" + header + "\n".join([*rows[:900], "# a remark", "", *rows[900:], "Total;1;2"]) + "\n"
    whole = read("rows.csv", text)
    monkeypatch.setattr(tables, "BLOCK_CELLS", 100)

    parts = read("rows.csv", text)

    assert parts.cases[0].feeds["x"].tolist() == whole.cases[0].feeds["x"].tolist()
    assert whole.cases[0].feeds["x"][-1].tolist() == [1999, 2000, 2.5] and len(whole.cases[0].feeds["x"]) == 2000
    with pytest.raises(UsageError, match=f"line {1804 + bool(header)}"):
        read("rows.csv", text.replace("1800;1801", "1800;oops"))
