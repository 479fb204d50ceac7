import datetime
import json

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from xrt.core.cases import Port
from xrt.core.errors import UsageError
from xrt.readers import documents

ROWS = [[1.5, -2.0, 3.0], [4.0, 5.0, 6.0]]


@pytest.mark.parametrize(
    "document",
    [
        ROWS,
        {"X": ROWS},
        {"instances": ROWS, "signature_name": "serving_default"},
        {"instances": [{"x": row} for row in ROWS]},
        {"inputs": {"x": ROWS}},
        {"inputs": [{"name": "x", "shape": [2, 3], "datatype": "FP32", "data": ROWS[0] + ROWS[1]}]},
        [{"x": row} for row in ROWS],
        [dict(zip("abc", row)) for row in ROWS],
        [{"x_2": c, "x_0": a, "x_1": b} for a, b, c in ROWS],
        {"columns": list("abc"), "index": [0, 1], "data": ROWS},
        [[str(value) for value in row] for row in ROWS],
    ],
)
def test_each_layout_gives_the_same_rows(read, document):
    (case,) = read("rows.json", json.dumps(document).encode("utf-8-sig")).cases

    np.testing.assert_array_equal(case.feeds["x"], np.float32(ROWS), strict=True)


def test_json_lines_are_rows(read):
    (case,) = read("rows.jsonl", "\r\n\r\n".join(json.dumps({"x": row}) for row in ROWS)).cases

    assert case.feeds["x"].tolist() == ROWS


def test_rows_of_different_lengths_are_separate_cases(read):
    given = read("a.jsonl", '{"ids": [1, 2]}\n{"ids": [3, 4, 5]}', [Port("ids", "int32", (None, None))])

    assert [case.feeds["ids"].tolist() for case in given.cases] == [[[1, 2]], [[3, 4, 5]]]


def test_a_served_request_brings_its_bytes_and_its_answer(read):
    text = '{"instances": [{"b64": "AAEA"}, "caf\\u00e9"], "predictions": [[0.5, 0.5], [1, 0]]}'

    (case,) = read("a.json", text, [Port("blob", "string", (None,))]).cases

    assert case.feeds["blob"].tolist() == [b"\0\1\0", "café".encode()]
    assert case.stored["y"].tolist() == [[0.5, 0.5], [1, 0]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[1, 2, 3],\n]", "line 2.*comma before a closing bracket"),
        ("// rows\n[[1, 2, 3]]", "line 1.*a comment"),
        ("{'x': [[1, 2, 3]]}", "single quotation marks"),
        ("[[1, 2, 3], [4, 5", "cut short"),
        ("[[1, 2, 3], [4, 5]]", r"x\[1\] differs in length"),
        ("[[1, 2, 3], [4, null, 6]]", r"x\[1\]\[1\] has no value"),
        ('{"x": [[1, 2, 3]], "x": [[4, 5, 6]]}', "key x twice"),
        ('{"z": [[1, 2, 3]]}', "no array for x"),
        ("[]", "no data"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_slip_is_named(read, text, cause):
    with pytest.raises(UsageError, match=f"rows.json.*{cause}"):
        read("rows.json", text)


def test_parquet_rows_fill_inputs_by_their_columns(read, tmp_path):
    columns = {"Age": [31, 45], "city": ["Oslo", "Bonn"], "x": [[0.5, 1.5], [2.5, 3.5]], "day": [datetime.date.max] * 2}
    parquet.write_table(pyarrow.table(columns), tmp_path / "rows.parquet")
    ports = [Port("age", "float32", (None, 1)), Port("city", "string", (None,)), Port("x", "float32", (None, 2))]

    [case] = read("rows.parquet", inputs=ports).cases

    found = {name: array.tolist() for name, array in case.feeds.items()}
    assert found == {"age": [[31], [45]], "city": [b"Oslo", b"Bonn"], "x": columns["x"]}


def test_a_damaged_parquet_file_is_named(read, tmp_path):
    (tmp_path / "rows.parquet").write_bytes(b"PAR1 cut short")

    with pytest.raises(UsageError, match=r"rows\.parquet is no Parquet file"):
        read("rows.parquet")


@pytest.mark.parametrize("names", [["x"], ["a", "b", "c"]])
def test_a_long_parquet_file_is_read_in_blocks(read, tmp_path, monkeypatch, names):
    values = np.arange(300, dtype=np.float32).reshape(100, 3)
    parquet.write_table(
        pyarrow.table(values.T.tolist() if names[1:] else [values.tolist()], names), tmp_path / "r.parquet"
    )
    monkeypatch.setattr(documents, "BLOCK_CELLS", 21)

    [case] = read("r.parquet").cases

    assert np.array_equal(case.feeds["x"], values)
