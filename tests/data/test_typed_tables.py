"""Parquet files, partitioned data sets and data frames give the rows of the same table in a CSV file."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from data.reading import assert_same_rows, get_error_message, make_shop_frame, read_rows, write_file
from pyarrow import parquet

from mpisgd.data import matrices
from mpisgd.data.arrays import build_shard_from_arrays
from mpisgd.data.encoding.transform import get_feature_names
from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator

FRAME = make_shop_frame().sort_values("city", kind="stable")[["age", "income", "bought", "city"]]
VECTORS = np.random.default_rng(0).normal(size=(120, 3)).astype(np.float32) * [1, 0, 1]
SPARK_TYPE = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def write_parquet(path, **columns):
    parquet.write_table(pa.table(columns), path)
    return path


def encode_frame(frame):
    shard = build_shard_from_arrays(frame, None, None, Communicator())
    return get_feature_names(shard.encoding), matrices.to_dense(shard.features, shard.encoding["width"]).tolist()


@pytest.fixture
def expected(tmp_path):
    return read_rows(write_file(tmp_path / "expected.csv", FRAME.to_csv(index=False)), target="bought")


@pytest.fixture
def partitioned(tmp_path):
    FRAME.to_parquet(tmp_path / "run=1" / "data", partition_cols=["city"], index=False)
    write_file(tmp_path / "run=1" / "data" / "_SUCCESS", "done")
    return tmp_path / "run=1" / "data"


def test_partition_keys_are_columns(partitioned, expected):
    for paths in ([partitioned], [partitioned / "*/*"], [partitioned / "city=*"], sorted(partitioned.glob("*/*"))):
        assert_same_rows(read_rows(*paths, target="bought"), expected)


def test_model_reads_the_key_of_a_single_partition(partitioned, expected):
    np.testing.assert_array_equal(
        read_rows(partitioned / "city=Oslo", like=expected).X, expected.X[FRAME.city == "Oslo"]
    )


def test_partitioned_csv_files(tmp_path, expected):
    for city, rows in FRAME.groupby("city"):
        (directory := tmp_path / "data" / f"city={city}").mkdir(parents=True)
        rows.drop(columns="city").to_csv(directory / "part.csv", index=False)
    assert_same_rows(read_rows(tmp_path / "data", target="bought"), expected)


def test_delta_table_is_rejected_by_name(partitioned):
    (partitioned / "_delta_log").mkdir()
    for paths in ([partitioned], [partitioned / "*/*.parquet"], sorted(partitioned.glob("*/*"))):
        assert f"{partitioned}: is a Delta table" in get_error_message(*paths, target="bought")


def test_pandas_index_is_a_column_only_when_it_is_named(tmp_path, expected):
    FRAME.set_index(pd.Index(np.arange(120) ** 2, name="order")).to_parquet(path := tmp_path / "a.parquet")
    assert_same_rows(read_rows(path, target="bought"), expected)
    assert read_rows(path, target="order").y.tolist() == (np.arange(120) ** 2).tolist()


def test_categories_of_numbers_are_one_hot(tmp_path):
    frame = pd.DataFrame({"store": pd.Categorical([3, 1, 2] * 4), "y": np.arange(12.0)})
    frame.to_parquet(tmp_path / "pandas.parquet")
    write_parquet(tmp_path / "arrow.parquet", store=pa.array([3, 1, 2] * 4).dictionary_encode(), y=frame.y)
    for name in ("pandas", "arrow"):
        assert read_rows(tmp_path / f"{name}.parquet", target="y").feature_names == ["store=1", "store=2", "store=3"]


def test_int96_timestamps_beyond_2262(tmp_path):
    dates = [datetime.datetime(9999, 12, 31), datetime.datetime(1970, 1, 11)]
    table = pa.table({"until": pa.array(dates, pa.timestamp("us")), "y": [0, 1]})
    parquet.write_table(table, path := tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert read_rows(path, target="y").X[:, 0].tolist() == [
        (date - datetime.datetime(1970, 1, 1)).days for date in dates
    ]


@pytest.mark.parametrize(
    "arrow_type", [pa.list_(pa.float64()), pa.large_list(pa.float32()), pa.list_(pa.float32(), 3), SPARK_TYPE], ids=str
)
def test_vector_column_is_expanded(tmp_path, arrow_type):
    vectors = VECTORS.tolist()
    if arrow_type == SPARK_TYPE:
        dense = [{"type": 1, "values": vector} for vector in vectors]
        sparse = [{"type": 0, "size": 3, "indices": [0, 2], "values": vector[::2]} for vector in vectors]
        vectors = [(dense, sparse)[row % 2][row] for row in range(120)]
    path = write_parquet(tmp_path / "a.parquet", v=pa.array(vectors, arrow_type), y=np.arange(120), x=np.ones(120))
    rows = read_rows(path, target=1)  # an index counts the file's columns
    assert rows.feature_names == ["v[0]", "v[1]", "v[2]", "x"]
    np.testing.assert_array_equal(rows.X[:, :3], VECTORS)
    assert_same_rows(read_rows(path, like=rows), rows)
    assert read_rows(path, target=-2, drop="v").feature_names == ["x"]
    assert read_rows(path, target="y", drop="v[1],x").feature_names == ["v[0]", "v[2]"]


def test_null_ragged_and_oversized_vectors(tmp_path):
    rows = read_rows(write_parquet(tmp_path / "a.parquet", v=[None, [1, 2], [3, None]], y=[0, 1, 0]), target="y")
    assert rows.X[:, :2].tolist() == [[2, 2], [1, 2], [3, 2]]
    path = write_parquet(tmp_path / "a.parquet", v=[[1, 2], [3]], y=[0, 1])
    assert "row 1 (from 0): column 'v' holds 1 numbers, but 2" in get_error_message(path, target="y")
    for size, cause in [
        (2**18, "Save the data as LIBSVM text"),
        (5, "row 0 (from 0): the sparse vector in 'v' is damaged"),
    ]:
        vectors = pa.array([{"type": 0, "size": size, "indices": [5], "values": [1]}], SPARK_TYPE)
        assert cause in get_error_message(write_parquet(path, v=vectors, y=[1]), target="y")


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["São Paulo", "Oslo", "New York"])], ids=str)
def test_polars_frame_equals_pandas_frame(dtype):
    frame = pl.from_pandas(FRAME).with_columns(pl.col("city").cast(dtype), v=pl.Series(VECTORS))
    assert encode_frame(pl.concat([frame[:50], frame[50:]], rechunk=False)) == encode_frame(
        FRAME.assign(v=list(VECTORS))
    )


def test_intervals_and_periods_are_levels():
    frame = pd.DataFrame(
        {"age": pd.cut([5, 15, 99] * 4, [0, 10, 20]), "quarter": pd.PeriodIndex(["2024Q1", "2024Q2"] * 6, freq="Q")}
    )
    names, rows = encode_frame(frame)
    assert names == ["age=", "age=(0, 10]", "age=(10, 20]", "quarter=2024Q1", "quarter=2024Q2"]
    assert rows[:3] == [[0, 1, 0, 1, 0], [0, 0, 1, 0, 1], [1, 0, 0, 1, 0]]


@pytest.mark.parametrize("dtype", [pl.List(pl.String), pl.Array(pl.String, 1)], ids=str)
def test_polars_lists_of_strings_name_their_column(dtype):
    with pytest.raises(InputError, match=r"column 'tags' holds .*list"):
        encode_frame(pl.DataFrame({"tags": pl.Series([["a"]], dtype=dtype)}))
