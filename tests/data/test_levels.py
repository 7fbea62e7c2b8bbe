"""Telling codes from measurements, and matching the levels of other files."""

import numpy as np
import pandas as pd
import pytest
from data.reading import get_column_types, get_error_message, read_rows, write_file

from mpisgd.data.encoding.schema import count_numeric_features

ROW_COUNT = 3000  # more than the first rows, from which the schema is inferred
RANDOM = np.random.default_rng(0)
ANNOTATIONS = ["<0.1", "<0.5", ">100", "pending", "n.d.", "error", "refused"]


def write_columns(tmp_path, **columns):
    row_count = len(next(iter(columns.values())))
    frame = pd.DataFrame({"a": np.arange(row_count) % 7 / 2, "y": np.arange(row_count) % 2} | columns)
    return write_file(tmp_path / "data.csv", frame.to_csv(index=False))


@pytest.mark.parametrize(
    ("cells", "column_type"),
    [
        (["01569", "10001", "94105"] * 1000, "text"),
        (["10001", "94105"] * 1499 + ["02134", ""], "text"),
        (["02134", "10001"] * 1499 + ["02134-1234", "K1A 0B1"], "text"),
        ([f"{n % 12 + 1:02}" for n in range(ROW_COUNT)], "text"),
        ([f"{n % 20000:05}" for n in range(40000)], "hashed"),
        (["007", *map(str, range(1, 1000))] * 3, "number"),
        (["05", "10", "20"] * 400 + [str(n / 8) for n in range(1800)], "number"),
        (["01.5", "00.5", "10.0", "05.0"] * 750, "number"),
        (["0", "0.5", "10"] * 1000, "number"),
    ],
)
def test_zero_padded_codes_are_categorical(tmp_path, cells, column_type):
    for ordered in (cells, cells[::-1]):
        assert (
            get_column_types(read_rows(write_columns(tmp_path, x=ordered), target="y", hash_bits=8))["x"] == column_type
        )


def test_zero_padding_may_be_overridden_or_lost(tmp_path):
    path = write_columns(tmp_path, x=["01569", "10001", "00501"])
    assert read_rows(path, target="y", numeric="x").X[:, 1].tolist() == [1569, 10001, 501]
    train = read_rows(path, target="y")
    assert train.feature_names == ["a", "x=00501", "x=01569", "x=10001"]
    assert count_numeric_features(train.encoding) == 1
    np.testing.assert_array_equal(read_rows(write_columns(tmp_path, x=[1569, 10001, 501]), like=train).X, train.X)


@pytest.mark.parametrize("name", ["x", "y"])
@pytest.mark.parametrize("fraction", [0.01, 0.08, 0.6])
@pytest.mark.parametrize("numbers", [RANDOM.normal(size=ROW_COUNT).round(3), RANDOM.integers(18, 90, ROW_COUNT)])
def test_annotations_among_numbers_are_listed(tmp_path, name, fraction, numbers):
    cells, rows = numbers.astype(str).astype(object), np.arange(5, ROW_COUNT, 1 / fraction).astype(int)
    cells[rows] = np.resize(ANNOTATIONS, len(rows))
    path = write_columns(tmp_path, **{name: cells})
    message = get_error_message(path, target="y")
    assert f"line 7: column {name!r} holds numbers" in message
    assert "--missing '<0.1'" in message
    assert all(repr(text) in message for text in ANNOTATIONS)
    assert read_rows(path, target="y", missing=ANNOTATIONS, skip_unlabelled=True).X.shape[1] <= 3


def test_annotations_among_too_many_numbers_to_collect(tmp_path):
    cells = (np.arange(30000) / 8).astype(str).astype(object)
    cells[::4] = [f"<{n % 40}" for n in range(7500)]
    assert "line 2: column 'x' holds numbers" in get_error_message(write_columns(tmp_path, x=cells), target="y")


BOOLEANS = [("False", "True"), ("no", "YES"), ("0", "1"), ("0.0", "1.0"), ("F", "T"), ("n", "y")]


@pytest.mark.parametrize("training_pair", BOOLEANS)
@pytest.mark.parametrize("pair", BOOLEANS[:4])
def test_boolean_notations_are_interchangeable(tmp_path, training_pair, pair):
    values = [0, 1, 1, 0, 1]
    cells = np.take(training_pair, values)
    train = read_rows(write_columns(tmp_path, x=cells, y=cells), target="y")
    rows = read_rows(write_columns(tmp_path, x=np.take(pair, values), y=np.take(pair, values)), like=train)
    np.testing.assert_array_equal(rows.X, train.X)
    assert rows.y.tolist() == train.y.tolist()


@pytest.mark.parametrize("word_count", [2, 100])
def test_mixed_boolean_notations_are_two_levels(tmp_path, word_count):
    cells = ["0", "1"] * 100 + ["false", "true"] * word_count
    rows = read_rows(write_columns(tmp_path, x=cells, y=cells), target="y")
    assert rows.feature_names == ["a", "x=False", "x=True"]
    assert rows.X[:, 2].tolist() == [0, 1] * (100 + word_count)
    assert len(set(rows.y)) == 2


def test_letters_of_different_boolean_pairs_are_not_aliased(tmp_path):
    train = read_rows(write_columns(tmp_path, x=["F", "M", "F"]), target="y")
    assert not read_rows(write_columns(tmp_path, x=["0", "False", "n"]), like=train).X[:, 1:].any()


def test_unseen_levels_are_counted(tmp_path):
    train = read_rows(write_columns(tmp_path, x=["Oslo", "Lima"] * 2), target="y")
    rows = read_rows(write_columns(tmp_path, x=["oslo", "Rome", "", "Bern"] * 10), like=train)
    assert rows.notes == ["x: 20 of 30 values, such as 'Rome', did not occur in training, and have no effect"]
    message = get_error_message(write_columns(tmp_path, x=["OSL", "LIM", ""] * 10), like=train)
    assert "data.csv: none of the 20 values of column 'x', such as 'OSL', occurred" in message
