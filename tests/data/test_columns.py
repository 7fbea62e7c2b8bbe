"""How a table's columns become features."""

import re
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from data.reading import assert_same_rows, get_column_types, get_error_message, make_shop_frame, read_rows, write_file

from mpisgd.data import arrow
from mpisgd.data.encoding.cell_parser import CellParser
from mpisgd.data.encoding.date_parser import parse_dates
from mpisgd.data.loading import load_shard
from mpisgd.data.options import MAX_LEVEL_COUNT, ReadOptions
from mpisgd.data.readers import csv_files
from mpisgd.runtime import memory


def write_table(tmp_path, **columns):
    rows = len(next(iter(columns.values())))
    frame = pd.DataFrame({"a": np.arange(rows) % 7} | {"y": np.arange(rows) % 2} | columns)
    return write_file(tmp_path / "data.csv", frame.to_csv(index=False))


def build_frame(rows):
    return pd.DataFrame(rows.X, columns=rows.feature_names)


@pytest.mark.parametrize("block_bytes", [300, 2**20])
def test_features_match_pandas(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(csv_files, "BLOCK_BYTES", block_bytes)
    frame = make_shop_frame(400)
    frame.loc[::13, "city"] = None
    frame.loc[::17, "joined"] = None
    rows = read_rows(write_file(tmp_path / "a.csv", frame.to_csv(index=False)), target="bought", log="age")
    joined = pd.to_datetime(frame.joined)
    days = (joined - pd.Timestamp("1970-01-01")).dt.days
    levels = {
        "city": frame.city.fillna(""),
        "joined:month": joined.dt.month_name(),
        "joined:weekday": joined.dt.day_name(),
    }
    expected = pd.get_dummies(pd.DataFrame(levels), prefix_sep="=").assign(
        age=np.log1p(frame.age),
        income=frame.income.fillna(frame.income.mean()),
        joined=days.fillna(days.mean()),
        **{"income is missing": frame.income.isna(), "joined is missing": days.isna()},
    )
    assert sorted(rows.feature_names) == sorted(expected)
    np.testing.assert_allclose(rows.X, expected[rows.feature_names].astype(float), rtol=1e-7)
    assert rows.y.tolist() == frame.bought.tolist()
    assert "customer: excluded: nearly every row differs" in "\n".join(rows.notes)
    assert "income: number; 36 missing, set to the mean and flagged" in rows.notes


def test_column_selectors(tmp_path):
    path = write_file(tmp_path / "a.csv", 'a,B b,"c,d",w,e,y\n1,2,3,0.5,-7,1\n4,5,6,2,8,0\n')
    assert read_rows(path, target="y", drop="1-3").feature_names == ["a", "e"]
    assert read_rows(path, target=0, drop=["c,d", "b_B,-1"]).feature_names == ["w", "e"]
    rows = read_rows(path, target=-1, weight="w", categorical="0-1", drop=2, log="e")
    assert rows.feature_names == ["e", "a=1", "a=4", "B b=2", "B b=5"]
    assert rows.weights.tolist() == [0.5, 2]
    np.testing.assert_allclose(rows.X[:, 0], [-np.log(8), np.log(9)], rtol=1e-7)
    listing = "Its columns are: a, B b, c,d, w, e, y"
    assert f"with --target. {listing}" in get_error_message(path)
    assert f"no column 'z' for --target. {listing}" in get_error_message(path, target="z")
    assert "no column '9' for --drop" in get_error_message(path, target="y", drop="4-9")
    assert "both --target and --drop" in get_error_message(path, target="y", drop="4-5")
    assert "no column to learn from" in get_error_message(path, target="y", drop="0-4")
    assert "line 2: a weight must be finite and not negative" in get_error_message(path, target="y", weight="e")


ROW_COUNT = 3000  # more than the first rows, from which types are inferred


@pytest.mark.parametrize(
    ("cells", "column_type"),
    [
        ([""] * 2000 + ["red", "blue"] * 500, "text"),
        ([""] * 2000 + ["1.5", "2"] * 500, "number"),
        ([""] * 2000 + ["31/01/2024", "01/02/2024"] * 500, "date"),
        (["1", "2"] * 1000 + ["3+"] * 1000, "text"),
        (["12345678"] * 2999 + ["68fd1e64"], "text"),
        ([str(n % 500) for n in range(2400)] + [f"PC {n % 90}" for n in range(600)], "text"),
        (["True", "False"] * 1500, "text"),
        (["1.2.10", "2.0.11"] * 1500, "text"),
        ([f"user {n}" for n in range(ROW_COUNT)], "unused"),
        ([""] * ROW_COUNT, "unused"),
    ],
)
def test_column_type_is_independent_of_row_order(tmp_path, cells, column_type):
    forward = read_rows(write_table(tmp_path, x=cells), target="y", drop="a" if column_type != "unused" else ())
    backward = read_rows(write_table(tmp_path, x=cells[::-1]), target="y", drop="a" if column_type != "unused" else ())
    assert get_column_types(forward)["x"] == column_type
    assert forward.encoding["columns"] == backward.encoding["columns"]
    if column_type != "unused":
        np.testing.assert_array_equal(forward.X, backward.X[::-1])


@pytest.mark.parametrize("text", ["oops", "inf", "#DIV/0!", "12 kg"])
@pytest.mark.parametrize("rows", [[0], [2999], range(1500, 3000), range(2000)])
def test_non_numeric_cell_is_reported_with_its_line(tmp_path, text, rows):
    cells = (np.arange(ROW_COUNT) / 8).astype(str).astype(object)
    cells[list(rows)] = text
    path = write_table(tmp_path, x=cells)
    assert f"line {rows[0] + 2}: column 'x' holds numbers, but here it has {text!r}" in get_error_message(
        path, target="y"
    )
    assert build_frame(read_rows(path, target="y", missing=text))["x is missing"].sum() == len(rows)
    assert get_column_types(read_rows(path, target="y", categorical="x"))["x"] == "text"


def test_custom_missing_values(tmp_path):
    path = write_table(tmp_path, x=[1, -999, 3], t=["NA", "", "EU"])
    train = read_rows(path, target="y", drop="a", missing="-999", not_missing="NA")
    assert train.feature_names == ["x", "x is missing", "t=", "t=EU", "t=NA"]
    assert train.X.tolist() == [[1, 0, 0, 0, 1], [2, 1, 1, 0, 0], [3, 0, 0, 1, 0]]
    assert_same_rows(read_rows(path, like=train), train)


def test_rows_without_a_target(tmp_path):
    path = write_table(tmp_path, y=["1", "", "0", "NA"])
    assert re.search("line 3: the target 'y' is missing.*--skip-unlabelled", get_error_message(path, target="y"))
    rows = read_rows(path, target="y", skip_unlabelled=True)
    assert (rows.X.tolist(), rows.y.tolist()) == ([[0], [2]], [1, 0])
    assert "2 rows without a target were skipped" in rows.notes


def test_target_type_is_revised_to_text(tmp_path):
    labels = ["1", "2"] * 1000 + ["other"] * 1000
    assert read_rows(write_table(tmp_path, y=labels), target="y").y.tolist() == labels


def test_numeric_identifiers(tmp_path):
    count = np.arange(50)
    path = write_table(tmp_path, PassengerId=count, store_id=count % 3, year=1900 + count, valid=count * 3)
    rows = read_rows(path, target="y")
    assert list(get_column_types(rows).values())[2:] == ["unused", "text", "number", "number"]
    assert any(note.startswith("year: number (it seems to be a row number") for note in rows.notes)
    assert get_column_types(read_rows(path, target="y", numeric="PassengerId"))["PassengerId"] == "number"
    assert read_rows(path, target="y", categorical="PassengerId").X.shape[1] == rows.X.shape[1] + 50


@pytest.mark.parametrize(("levels", "column_type"), [(MAX_LEVEL_COUNT, "text"), (MAX_LEVEL_COUNT + 1, "hashed")])
def test_hashing_begins_above_the_stated_number_of_levels(tmp_path, levels, column_type):
    path = write_table(tmp_path, x=[f"v{n}" for n in range(levels)] * 2)
    rows = load_shard(path, target="y", drop="a", hash_bits=16)
    assert (get_column_types(rows)["x"], rows.X.shape[1]) == (column_type, 2**16 if column_type == "hashed" else levels)
    features = rows.X.indices.reshape(2, levels)
    np.testing.assert_array_equal(features[0], features[1])
    assert len(set(features[0])) > 0.91 * levels  # at random, 92.7% of as many buckets would be used
    np.testing.assert_array_equal(load_shard(path, like=rows).X.indices, rows.X.indices)


def test_cell_hash_is_stable():
    keys = CellParser(ReadOptions()).hash_strings(["68fd1e64", "a level of over sixteen bytes", "é"])
    assert keys.tolist() == [3273681276403084223, 11780295475473252654, 886772849879854549]


@pytest.mark.parametrize(
    ("pattern", "order"),
    [
        ("%Y-%m-%d %H:%M:%S", 0),
        ("%Y-%m-%dT%H:%M:%S.000Z", 1),
        ("%Y/%m/%d %H:%M:%S+02:00", 0),
        ("%d/%m/%Y %H:%M:%S", 0),
        ("%m/%d/%y %I:%M:%S %p", 1),
        ("%d.%m.%y %H:%M:%S", 1),
        ("%d-%b-%y %H:%M:%S UTC", 1),
        ("%B %d, %Y, %H:%M:%S", 0),
    ],
)
def test_dates_match_the_standard_library(pattern, order):
    seconds = np.random.default_rng(0).integers(-(10**7), 3 * 10**9, 3000).tolist()
    cells = [(datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=second)).strftime(pattern) for second in seconds]
    assert parse_dates(arrow.from_strings(cells))[order].tolist() == seconds


def test_invalid_dates_are_nan():
    cells = [
        "2023-02-29",
        "1900-02-29",
        "2024-13-01",
        "2024-01",
        "10.11.12.13",
        "1 2 2024",
        "2024-01-01 24:00",
        "May",
        "",
    ]
    assert np.isnan(parse_dates(arrow.from_strings(cells))).all()


def test_date_order_is_inferred_from_all_rows_and_stored(tmp_path):
    train = read_rows(write_table(tmp_path, x=["01/02/1970"] * 2999 + ["01/31/1970"]), target="y")
    assert build_frame(train).x[[0, 2999]].tolist() == [1, 30]
    assert build_frame(read_rows(write_table(tmp_path, x=["02/03/1970"]), like=train)).x.tolist() == [33]
    assert "line 3: column 'x' holds dates, but 'soon'" in get_error_message(
        write_table(tmp_path, x=["1970-01-01", "soon"]), like=train
    )
    assert "line 3002: column 'x' holds dates" in get_error_message(
        write_table(tmp_path, x=["1970-01-01"] * ROW_COUNT + ["1970-02-30"]), target="y"
    )


def test_oversized_data_is_rejected_after_first_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "get_host_memory", lambda: 2_000_000)
    for name, line, options in (("a.csv", "1,2,3,4\n", {"target": 0}), ("a.svm", "1 1:2 2:3\n", {})):
        path = write_file(tmp_path / name, line * 400_000 + "a bad last line\n")
        assert re.search("would take .* rank.*mpisgd prepare", get_error_message(path, **options))
