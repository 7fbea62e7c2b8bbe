"""Counts of rows, bytes and collectives on many more ranks than cores, where times mean nothing."""

import math
from itertools import pairwise

import numpy as np
import pytest
from launching import run_mpisgd

from mpisgd.data.sampler import BatchSampler
from mpisgd.parameters.step_kernel import TOTALS_SIZE
from mpisgd.runtime.communicator import RowRange, partition_evenly
from mpisgd.study.scaling import group_series
from mpisgd.study.storage import Study

pytestmark = pytest.mark.slow

ROW_COUNT, FEATURE_COUNT, BATCH_SIZE = 500_003, 128, 1024
SPARSE_ROW_COUNT, SPARSE_FEATURE_COUNT, NONZERO_COUNT = 16_384, 100_000, 20


def run_study(directory, *arguments):
    run_mpisgd(None, "study", "--ranks", "1,16,32", *arguments, "--repeats", 1, "-o", directory, timeout=600)
    (series,) = group_series(Study.open(directory))
    assert [measurement.rank_count for measurement in series.measurements] == [1, 16, 32]
    return series.measurements


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    sizes = ["--rows", ROW_COUNT, "--features", FEATURE_COUNT, "--batch-size", BATCH_SIZE]
    return run_study(tmp_path_factory.mktemp("dense"), *sizes, "--steps", 8)


@pytest.fixture(scope="module")
def sparse_fit(tmp_path_factory):
    sizes = ["--rows", SPARSE_ROW_COUNT, "--features", SPARSE_FEATURE_COUNT, "--nonzeros", NONZERO_COUNT]
    return run_study(tmp_path_factory.mktemp("sparse"), *sizes, "--batch-size", BATCH_SIZE, "--whole-fit")


def test_rows_are_partitioned_evenly(dense):
    for measurement in dense:
        mean = ROW_COUNT / measurement.rank_count
        assert (measurement["shard_rows_least"], measurement["shard_rows_most"]) == (math.floor(mean), math.ceil(mean))
        assert measurement["shard_bytes_most"] == 4 * FEATURE_COUNT * math.ceil(mean)
        assert measurement["largest_slice_most"] <= BATCH_SIZE / measurement.rank_count + 2  # a shard cuts two blocks


def test_peak_memory_falls_with_shard_size(dense):
    serial, *parallel = dense
    for measurement in parallel:
        saved_bytes = serial["peak_memory_most"] - measurement["peak_memory_most"]
        assert saved_bytes > 0.9 * (serial["shard_bytes_most"] - measurement["shard_bytes_most"])
    assert all(more["peak_memory_mean"] < fewer["peak_memory_mean"] for fewer, more in pairwise(dense))


def test_step_is_one_allreduce_of_modelled_size(dense):
    serial, *parallel = dense
    assert serial["collectives"] == serial["reduced_bytes"] == 0
    for measurement in parallel:
        assert measurement["collectives"] == 1
        assert measurement["reduced_bytes"] == serial["message_bytes"] == 8 * (FEATURE_COUNT + 1 + TOTALS_SIZE)


def test_model_is_independent_of_rank_count(dense):
    assert len({(measurement.runs[0]["digest"], measurement["objective"]) for measurement in dense}) == 1
    assert dense[0]["objective"] < math.log(2)


def test_sparse_work_per_rank_is_inversely_proportional_to_rank_count(sparse_fit):
    for measurement in sparse_fit:
        row_count = SPARSE_ROW_COUNT // measurement.rank_count
        assert measurement["shard_bytes_most"] == 8 * NONZERO_COUNT * row_count + 8 * (row_count + 1)
        assert measurement["largest_slice_most"] <= BATCH_SIZE / measurement.rank_count + 2


def test_sparse_step_is_one_allreduce_of_part_of_model(sparse_fit):
    serial, *parallel = sparse_fit
    assert serial["updated_weights"] < serial["weights"] / 2
    for measurement in parallel:
        assert measurement["collectives"] == 1
        assert measurement["reduced_bytes"] == pytest.approx(serial["message_bytes"], rel=0.01)


def test_full_batch_result_and_traffic_are_independent_of_rank_count(sparse_fit):
    serial, first, second = sparse_fit
    assert serial["iterations"] > 0 and serial.runs[0]["reason"] == "converged"
    assert len({(item.runs[0]["digest"], item["steps"], item["iterations"]) for item in sparse_fit}) == 1
    # A pairwise exchange has one message per other rank, but the bytes that a rank sends stay bounded.
    assert (
        serial["iterations"]
        < first["other_collectives"]
        <= second["other_collectives"]
        <= 2 * first["other_collectives"]
    )
    assert second["other_bytes"] == pytest.approx(first["other_bytes"], rel=0.05)


def test_sampler_balances_slices_on_1024_ranks_beyond_32_bit_row_counts():
    row_count, rank_count, batch_size = 2**32 + 12345, 1024, 2**16
    sample = RowRange(0, row_count, row_count).sample_indices(4096)
    assert (np.diff(sample) > 0).all() and row_count - 2**21 < sample[-1] < row_count
    for rank in (0, 512, 1023):  # the rows of rank 512 begin just past 2**31
        row_range = RowRange(*partition_evenly(row_count, rank, rank_count), row_count)
        sampler = BatchSampler(row_range, batch_size, "blocks", seed=0)
        sampler.shuffle(0)
        assert np.array_equal(np.sort(sampler.rows), np.arange(row_range.row_count))
        assert abs(np.diff(sampler.starts) - batch_size / rank_count).max() <= 2
