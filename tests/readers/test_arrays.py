import io
import tracemalloc

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.readers.conftest import X, Y
from xrt.core.cases import Port
from xrt.core.errors import UsageError
from xrt.readers import files

ROWS = np.arange(15, dtype=np.float32).reshape(5, 3) / 4
MASK = Port("mask", "int32", (None, 3))


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


@pytest.mark.parametrize("rows", [ROWS, ROWS.astype(">f4"), ROWS.astype(np.float64), np.asfortranarray(ROWS)])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_unnamed_arrays_of_any_float_layout_are_read(read, save, rows):
    np.testing.assert_array_equal(read("rows.npz", saved(save, rows)).cases[0].feeds["x"], ROWS, strict=True)


def test_a_missing_batch_axis_is_added_and_noted(read):
    found = read("row.npy", saved(np.save, ROWS[0]))

    assert found.cases[0].feeds["x"].shape == (1, 3)
    assert "batch of one" in found.notes[0]


@pytest.mark.parametrize(("value", "dtype"), [(0.5, "int32"), (2**40, "int32"), (-1, "uint8"), (1e300, "float32")])
def test_a_lossy_cast_is_an_error(read, value, dtype):
    with pytest.raises(UsageError, match="does not fit"):
        read("a.npy", saved(np.save, np.array([value])), [Port("x", dtype, (None,))])


def test_pickles_are_refused(read):
    with pytest.raises(UsageError, match="pickled"):
        read("a.npy", saved(np.save, np.array([{}])))


def test_more_rows_than_a_fixed_batch_all_run_with_their_stored_outputs(read):
    found = read("a.npz", saved(np.savez, x=ROWS, y=ROWS[:, :2]), [Port("x", "float32", (2, 3))])

    assert [case.name.rpartition("npz ")[2] for case in found.cases] == ["rows 1-2", "rows 3-4", "rows 4-5"]
    for case, start in zip(found.cases, (0, 2, 3)):
        np.testing.assert_array_equal(case.feeds["x"], ROWS[start : start + 2])
        np.testing.assert_array_equal(case.stored["y"], ROWS[start : start + 2, :2])


def test_a_model_with_no_batch_axis_takes_the_rows_one_by_one(read):
    found = read("a.npy", saved(np.save, ROWS), [Port("x", "float32", (3,))])

    assert [case.feeds["x"].tolist() for case in found.cases] == ROWS.tolist()


def test_a_fixed_value_serves_every_row(read):
    found = read("a.npy", saved(np.save, ROWS), [X, MASK], fixed={"mask": np.ones((1, 3), np.int32)})

    assert found.cases[0].feeds["mask"].shape == (5, 3)


@pytest.mark.parametrize(("save", "dtype"), [(np.save, "float32"), (np.save, "float64"), (np.savez, "float32")])
def test_a_large_data_set_is_batched_without_being_loaded(read, tmp_path, save, dtype):
    data = np.repeat(np.arange(1024, dtype=dtype)[:, None], 12288, axis=1)
    with (tmp_path / "big.npy").open("wb") as file:
        save(file, data)

    tracemalloc.start()
    cases = read("big.npy", inputs=[Port("x", "float32", (None, 12288))]).cases
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < data.size * 4 / 2
    assert len(cases) > 4
    assert np.concatenate([case.feeds["x"][:, -1] for case in cases]).tolist() == list(range(1024))


def test_onnx_test_data_sets_are_matched_by_name_or_else_by_number(read, tmp_path):
    mask = np.ones((5, 3), np.int32)
    sets = {"test_data_set_10": [("", ROWS + 1), ("", mask)], "test_data_set_2": [("mask", mask), ("x", ROWS)]}
    for name, tensors in sets.items():
        (folder := tmp_path / "zoo" / name).mkdir(parents=True)
        for index, (label, array) in enumerate(tensors):
            onnx.save_tensor(onnx.numpy_helper.from_array(array, label), folder / f"input_{index}.pb")
        onnx.save_tensor(onnx.numpy_helper.from_array(ROWS[:, :2]), folder / "output_0.pb")

    first, second = read("zoo", inputs=[X, MASK]).cases

    assert (first.feeds["x"].tolist(), second.feeds["x"].tolist()) == (ROWS.tolist(), (ROWS + 1).tolist())
    assert first.stored["y"].tolist() == ROWS[:, :2].tolist()


def test_a_folder_holds_cases_as_files_and_as_folders(read, tmp_path):
    (tmp_path / "cases/b").mkdir(parents=True)
    np.save(tmp_path / "cases/a.npy", ROWS)
    np.save(tmp_path / "cases/b/x.npy", ROWS[:1])
    (tmp_path / "cases/b/y.json").write_text("[[1, 2]]")
    (tmp_path / "cases/c.csv").write_text("1,2,3\n4,5,6\n")
    (tmp_path / "cases/.DS_Store").write_text("x")
    (tmp_path / "cases/loop").symlink_to(tmp_path / "cases")

    cases = read("cases").cases

    assert [(len(case.feeds["x"]), list(case.stored)) for case in cases] == [(5, []), (1, ["y"]), (2, [])]


def test_an_empty_folder_is_an_error(read, tmp_path):
    (tmp_path / "none").mkdir()

    with pytest.raises(UsageError, match="holds no inputs"):
        read("none")


def test_named_files_make_up_cases_together(tmp_path):
    np.save(tmp_path / "a.npy", ROWS[:1])
    np.save(tmp_path / "b.npy", ROWS[1:2])
    (tmp_path / "m.csv").write_text("1,1,0\n")
    arguments = [f"x={tmp_path}/a.npy", f"x={tmp_path}/b.npy", f"mask={tmp_path}/m.csv"]

    cases = files.read(arguments, [X, MASK], [Y], {}).cases

    assert [(c.feeds["x"].tolist(), c.feeds["mask"].tolist()) for c in cases] == [
        ([row], [[1, 1, 0]]) for row in ROWS[:2].tolist()
    ]


def test_a_string_input_gets_a_file_byte_for_byte(read):
    (case,) = read("photo.jpg", b"\xff\xd8 not decoded\0\0", [Port("image", "string", (None,))]).cases

    assert case.feeds["image"].tolist() == [b"\xff\xd8 not decoded\0\0"]


SAMPLES = {
    "a.npy": saved(np.save, ROWS),
    "a.npz": saved(np.savez_compressed, x=ROWS, y=ROWS[:, :2]),
    "a.pb": onnx.numpy_helper.from_array(ROWS, "x").SerializeToString(),
    "a.csv": b'Title\nx_0;x_1;x_2;y_0;y_1\n1,5;"2";3;0;1\n4;5;6;1;0\n',
    "a.json": b'{"instances": [{"x": [1, 2.5, 3]}, {"x": [4, 5, 6]}], "predictions": [[0, 1], [1, 0]]}',
    "a.png": saved(Image.new("RGB", (4, 4), "red").save, "PNG"),
}


@pytest.mark.parametrize("name", SAMPLES)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(start=st.floats(0, 1), removed=st.sampled_from([0, 1, 1, 7, 9999]), added=st.binary(max_size=1))
def test_a_damaged_file_fits_the_model_or_is_refused_by_name(read, name, start, removed, added):
    data, port = SAMPLES[name], Port("x", "float32", (None, 4, 4, 3)) if name == "a.png" else X
    at = int(start * len(data))
    try:
        cases = read(name, data[:at] + added + data[at + removed :], [port]).cases
    except UsageError as error:
        assert name in error.message and error.hint
    else:
        assert all(port.accepts(case.feeds["x"].shape) for case in cases)
