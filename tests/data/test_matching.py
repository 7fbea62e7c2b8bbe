"""Reading other files, formats and frames in a stored encoding."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from data.reading import assert_same_rows, get_column_types, get_error_message, make_shop_frame, read_rows, write_file
from pyarrow import parquet

from mpisgd.data import matrices
from mpisgd.data.arrays import build_shard_from_arrays
from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator

FRAME = make_shop_frame()


def write_csv(tmp_path, frame, name="other.csv", **options):
    return write_file(tmp_path / name, frame.to_csv(index=False, **options))


@pytest.fixture
def train(tmp_path):
    return read_rows(write_csv(tmp_path, FRAME, "train.csv"), target="bought")


def test_columns_match_by_name_in_any_order(tmp_path, train):
    other = FRAME.drop(columns="customer").assign(extra="?").iloc[:, ::-1].rename(columns=str.title)
    assert_same_rows(read_rows(write_csv(tmp_path, other), like=json.loads(json.dumps(train.encoding))), train)
    renamed = write_csv(tmp_path, FRAME.rename(columns={"bought": "outcome"}))
    assert "lacks the target 'bought'" in get_error_message(renamed, like=train)
    assert_same_rows(read_rows(renamed, like=train, target="outcome"), train)
    np.testing.assert_array_equal(read_rows(renamed, like=train, labelled=False).X, train.X)
    assert "lacks the model's column city" in get_error_message(
        write_csv(tmp_path, FRAME.drop(columns="city")), like=train
    )


def test_single_row_with_unseen_level_and_missing_value(tmp_path, train):
    rows = read_rows(write_csv(tmp_path, FRAME[:1].assign(city="Lima", age=None)), like=train)
    expected = np.where([name.startswith("city=") for name in train.feature_names], 0, train.X[0])
    expected[0] = FRAME.age.mean()
    np.testing.assert_allclose(rows.X[0], expected)
    assert "line 2: column 'age' holds numbers" in get_error_message(
        write_csv(tmp_path, FRAME[:1].assign(age="old")), like=train
    )


def test_without_a_header_columns_match_by_position(tmp_path, train):
    headerless = write_csv(tmp_path, FRAME, "bare.csv", header=False)
    assert "give --no-header" in get_error_message(headerless, like=train)
    assert_same_rows(read_rows(headerless, like=train, header=False), train)
    by_position = read_rows(headerless, target=3)
    for frame in (FRAME, FRAME.drop(columns="bought")):
        path = write_csv(tmp_path, frame, header=False)
        np.testing.assert_array_equal(read_rows(path, like=by_position, labelled=False).X, train.X)
    assert "lacks the target" in get_error_message(path, like=by_position)
    assert "has 4 columns" in get_error_message(write_csv(tmp_path, FRAME.iloc[:, :4], header=False), like=by_position)


def test_matrix_model_accepts_numeric_table(tmp_path, train):
    like = {"width": 2, "sparse": False}
    rows = read_rows(write_file(tmp_path / "a.csv", "a,y,b\n1,cat,2\n3,dog,4\n"), like=like, target="y")
    assert (rows.X.tolist(), rows.y.tolist()) == ([[1, 2], [3, 4]], ["cat", "dog"])
    assert "line 3: column 'b' is missing" in get_error_message(
        write_file(tmp_path / "a.csv", "a,b\n1,2\n3,\n"), like=like, labelled=False
    )
    assert "trained on a table" in get_error_message(write_file(tmp_path / "a.svm", "1 1:2\n"), like=train)


def test_unknown_encoding_version_is_rejected(tmp_path, train):
    assert "version 3" in get_error_message(tmp_path / "train.csv", like=train.encoding | {"version": 3})


def test_several_files_are_one_data_set(tmp_path, train):
    (directory := tmp_path / "parts").mkdir()
    write_csv(directory, FRAME[90:], "part-3.csv", header=False)
    write_csv(directory, FRAME[:50], "part-0.csv")
    write_csv(directory, FRAME[:0], "part-1.csv")
    write_csv(directory, FRAME[50:90].iloc[:, ::-1], "part-2.csv", sep=";")
    write_file(directory / "_SUCCESS", "done")
    for paths in ([directory], [directory / "part-*"], sorted(directory.glob("part-*"))):
        assert_same_rows(read_rows(*paths, target="bought"), train)
    write_csv(directory, FRAME.drop(columns="age"), "part-4.csv")
    assert "part-4.csv: must have the same columns" in get_error_message(directory, target="bought")


def make_typed_frame():
    joined = pd.to_datetime(FRAME.joined).dt.tz_localize("Europe/Oslo")
    return FRAME.assign(age=FRAME.age.astype("Int16"), city=FRAME.city.astype("category"), joined=joined)


@pytest.mark.parametrize("frame", [FRAME, make_typed_frame(), FRAME.astype(str), FRAME.set_axis(np.arange(120) ** 2)])
def test_parquet_and_frames_match_csv(tmp_path, train, frame):
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=50)
    assert_same_rows(read_rows(tmp_path / "a.parquet", target="bought"), train)
    assert_same_rows(read_rows(tmp_path / "a.parquet", like=train), train)
    features = frame.drop(columns="bought")
    for X in (features, pa.Table.from_pandas(features, preserve_index=False)):
        for encoding in (None, train.encoding):
            shard = build_shard_from_arrays(X, None, None, Communicator(), encoding)
            np.testing.assert_array_equal(matrices.to_dense(shard.features, shard.encoding["width"]), train.X)


def test_categorical_numbers_are_one_level_in_every_format(tmp_path):
    train = read_rows(write_file(tmp_path / "a.csv", "x,y\n12,0\n7.0,1\n0.5,0\n007,1\n"), target="y", categorical="x")
    pd.DataFrame({"x": [12.0, 7.0, 0.5], "y": 0}).to_parquet(tmp_path / "a.parquet")
    assert train.X.shape == (4, 4)
    np.testing.assert_array_equal(read_rows(tmp_path / "a.parquet", like=train).X, train.X[:3])


def test_invalid_parquet(tmp_path):
    path = tmp_path / "a.parquet"
    parquet.write_table(pa.table({"x": [1, np.inf], "tags": [["a"], ["b"]], "y": [0, 1]}), path)
    assert "column 'tags' holds list" in get_error_message(path, target="y")
    assert "row 1 (from 0): column 'x' holds numbers, but here it has 'inf'" in get_error_message(
        path, target="y", drop="tags"
    )
    assert get_column_types(read_rows(path, target="y", drop="tags", missing="inf"))["x"] == "number"
    assert "cannot be read as Parquet" in get_error_message(write_file(path, path.read_bytes()[:-9]), target="y")


def test_frame_with_mixed_objects():
    frame = pd.DataFrame({"x": [1, "2.5", None], "ok": [True, False, True]})
    assert build_shard_from_arrays(frame, None, None, Communicator()).features.tolist() == [
        [1, 0, 0, 1],
        [2.5, 0, 1, 0],
        [1.75, 1, 0, 1],
    ]
    with pytest.raises(InputError, match="X, row 2: column 'x' holds numbers"):
        build_shard_from_arrays(frame.assign(x=[1, 2, "oops"]), None, None, Communicator())
