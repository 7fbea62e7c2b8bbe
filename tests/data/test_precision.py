"""Numeric columns that float32 cannot hold as they are written."""

import json

import numpy as np
import pandas as pd
import pytest
from data.reading import assert_same_rows, get_error_message, read_rows, write_file

ROW_COUNT = 3000  # more than the first rows, from which the schema is inferred
SIGNAL = np.random.default_rng(0).normal(size=ROW_COUNT).round(4)


def write_column(tmp_path, values, name="data.csv"):
    frame = pd.DataFrame({"x": values, "y": np.arange(len(values)) % 2})
    if name.endswith(".parquet"):
        frame.to_parquet(tmp_path / name)
        return tmp_path / name
    return write_file(tmp_path / name, frame.to_csv(index=False))


def restore_column(rows):
    entry = rows.encoding["columns"][0]
    return rows.X[:, 0].astype(np.float64) * entry.get("scale", 1) + entry.get("shift", 0)


@pytest.mark.parametrize(
    ("offset", "spread"),
    [(1.79e12, 5e3), (1.79e9, 1e7), (1.79e18, 1e10), (-4e6, 0.01), (0, 1e-31), (0, 1e-200), (0, 1e40), (3e200, 1e195)],
)
def test_rescaled_column_keeps_its_precision(tmp_path, offset, spread):
    values = np.where(np.arange(ROW_COUNT) == 7, np.nan, offset + spread * SIGNAL)
    rows = read_rows(path := write_column(tmp_path, values), target="y")
    expected = np.where(np.isnan(values), offset + spread * np.delete(SIGNAL, 7).mean(), values)
    np.testing.assert_allclose(restore_column(rows), expected, rtol=0, atol=1e-6 * spread)
    assert 1e-12 < rows.X[:, 0].std() < 1e13
    assert rows.encoding["version"] == 2
    assert_same_rows(read_rows(path, like=json.loads(json.dumps(rows.encoding))), rows)
    assert_same_rows(read_rows(write_column(tmp_path, values, "data.parquet"), target="y"), rows)
    assert read_rows(write_column(tmp_path, values[::-1]), target="y").encoding == rows.encoding


@pytest.mark.parametrize("prefix", [np.nan, 0, -1])
def test_first_rows_and_sentinels_do_not_hide_a_large_offset(tmp_path, prefix):
    values = np.r_[np.full(2000, prefix), 1_790_000_000_000 + np.arange(1000) * 7]
    rows = read_rows(write_column(tmp_path, values), target="y")
    np.testing.assert_array_equal(restore_column(rows)[2000:], values[2000:])


@pytest.mark.parametrize(
    "values",
    [SIGNAL, 40.7 + 0.05 * SIGNAL, 2020 + np.arange(50) % 5, np.exp(18 + SIGNAL), [0.1] * 9, [0] * 9, [0, 1e-9, 0]],
)
def test_ordinary_column_is_not_rescaled(tmp_path, values):
    rows = read_rows(write_column(tmp_path, values), target="y")
    np.testing.assert_array_equal(rows.X[:, 0], np.float32(values))
    assert rows.encoding["version"] == 1


def test_timestamps_keep_their_seconds(tmp_path):
    seconds = 1_790_000_000 + np.random.default_rng(0).integers(0, 3 * 86400, 500)
    rows = read_rows(path := write_column(tmp_path, seconds.astype("datetime64[s]")), target="y")
    np.testing.assert_allclose(restore_column(rows) * 86400, seconds, rtol=0, atol=0.1)
    assert_same_rows(read_rows(path, like=rows), rows)


@pytest.mark.parametrize("rows", [[0], [2999], range(1, 2000)])
def test_overflowing_outlier_is_reported_with_its_line(tmp_path, rows):
    like = read_rows(write_column(tmp_path, SIGNAL), target="y")
    values = SIGNAL.copy()
    values[list(rows)] = 1e300
    path = write_column(tmp_path, values)
    expected = f"line {rows[0] + 2}: column 'x' holds numbers, but here it has '1e+300', which is too large"
    assert expected in get_error_message(path, target="y")
    assert expected in get_error_message(path, like=like)
    assert read_rows(path, target="y", missing="1e300").X[:, 1].sum() == len(rows)


def test_logarithm_precedes_rounding(tmp_path):
    rows = read_rows(write_column(tmp_path, [1.0, 1e50, 1e300]), target="y", log="x")
    np.testing.assert_allclose(rows.X[:, 0], np.log1p([1, 1e50, 1e300]), rtol=1e-7)


@pytest.mark.parametrize("start", [1234567890123456789, -1234567890123456789, 2**63 + 5])
def test_long_integer_labels_stay_distinct(tmp_path, start):
    labels = [start, start + 1, start + 10**6]
    path = write_file(tmp_path / "a.csv", "x,y\n" + "".join(f"0.5,{label}\n" for label in labels))
    rows = read_rows(path, target="y")
    assert rows.y.tolist() == read_rows(path, like=rows).y.tolist() == labels
