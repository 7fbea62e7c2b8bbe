"""Offsets and exposures, from every kind of input."""

import numpy as np
import pandas as pd
import pytest
from data.reading import get_error_message, read_rows, run_in_process, write_file

from mpisgd.data.arrays import build_shard_from_arrays
from mpisgd.data.loading import open_chunk_reader
from mpisgd.data.options import ReadOptions
from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator

FRAME = pd.DataFrame({"years": [0.5, 1, 4], "x": [1.5, 2, 7], "base": [-1, 0, 2], "y": [0, 1, 3]})
EXPECTED = (FRAME.base + np.log(FRAME.years)).tolist()
OPTIONS = {"target": "y", "offset": "base", "exposure": "years"}


def build_shard(X, encoding=None, options=None, **arrays):
    return build_shard_from_arrays(X, None, None, Communicator(), encoding, options, **arrays)


@pytest.fixture
def train(tmp_path):
    return read_rows(write_file(tmp_path / "train.csv", FRAME.to_csv(index=False)), **OPTIONS)


def test_model_finds_its_columns_without_options(tmp_path, train):
    assert (train.feature_names, train.encoding["offsets"]) == (["x"], ["offset", "exposure"])
    assert train.offsets.tolist() == EXPECTED
    FRAME[["base", "x", "years"]].to_parquet(path := tmp_path / "new.parquet")
    [chunk] = open_chunk_reader([path], ReadOptions(), Communicator(), train.encoding, labelled=False)
    assert chunk.offsets.tolist() == EXPECTED
    assert build_shard(FRAME, train.encoding).offsets.tolist() == EXPECTED
    assert read_rows(tmp_path / "train.csv", like=train, warm_start=True).offsets.tolist() == EXPECTED
    run_in_process(
        "prepare", tmp_path / "train.csv", "--target=y", "--offset=base", "--exposure=0", "-o", tmp_path / "p"
    )
    assert read_rows(tmp_path / "p", like=train).offsets.tolist() == EXPECTED


def test_absent_column_is_an_error_unless_another_is_named(tmp_path, train):
    path = write_file(tmp_path / "new.csv", FRAME.rename(columns={"years": "time"}).to_csv(index=False))
    assert "lacks the model's exposure 'years'. Name its column with --exposure" in get_error_message(path, like=train)
    assert read_rows(path, like=train, exposure="time").offsets.tolist() == EXPECTED
    plain = read_rows(path, target="y")
    assert "--offset does not apply: the model was trained without it" in get_error_message(
        path, like=plain, offset="x"
    )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0,1,1,1", "the exposure must be finite and positive, got 0"),
        ("1,1,,1", "the offset must be finite, got a missing value"),
        ("long,1,1,1", "column 'years' holds numbers"),
    ],
)
def test_invalid_value_names_its_line(tmp_path, train, row, cause):
    path = write_file(tmp_path / "bad.csv", f"{FRAME.to_csv(index=False)}{row}\n")
    assert f"line 5: {cause}" in get_error_message(path, **OPTIONS)
    assert f"line 5: {cause}" in get_error_message(path, like=train)


def test_matrix_files(tmp_path):
    paths = {name: tmp_path / f"{name}.npy" for name in FRAME}
    for name, path in paths.items():
        np.save(path, FRAME[[name]].to_numpy())
    train = read_rows(tmp_path, labels=paths["y"], offset=paths["base"], exposure=paths["years"])
    assert (train.offsets.tolist(), train.X.shape) == (EXPECTED, (3, 1))
    assert "has no offset" in get_error_message(paths["x"], like=train, labelled=False, exposure=paths["years"])
    assert "LIBSVM text cannot" in get_error_message(write_file(tmp_path / "a.svm", "1 1:1\n"), like=train)
    table = write_file(tmp_path / "a.csv", FRAME.to_csv(index=False))
    assert read_rows(table, like=train, **OPTIONS).offsets.tolist() == EXPECTED


def test_arrays_and_frames():
    X = FRAME[["x"]].to_numpy()
    shard = build_shard(X, exposure=FRAME.years)
    assert (shard.encoding["offsets"], shard.offsets.tolist()) == (["exposure"], np.log(FRAME.years).tolist())
    assert build_shard(X, shard.encoding, exposure=1).offsets.tolist() == [0] * 3
    with pytest.raises(InputError, match="X: has no exposure"):
        build_shard(X, shard.encoding)
    with pytest.raises(InputError, match="exposure, row 1: the exposure must be finite and positive, got -1"):
        build_shard(X, exposure=[1, -1, 1])
    mixed = build_shard(FRAME[["x", "base"]], options=ReadOptions(offset="base"), exposure=FRAME.years)
    assert (mixed.encoding["offsets"], mixed.offsets.tolist()) == (["offset", "exposure"], EXPECTED)
    again = build_shard(FRAME, mixed.encoding, exposure=FRAME.years)
    assert (again.encoding, again.offsets.tolist()) == (mixed.encoding, EXPECTED)
    with pytest.raises(InputError, match="X: has no exposure"):
        build_shard(FRAME, mixed.encoding)
