"""Cutting an epoch into mini-batches that do not depend on the number of ranks.

blocks:  With N rows and batch size B there are K = ceil(N / B) batches. Each block of K consecutive
         rows assigns one row to every batch, by its own Fisher-Yates shuffle; a short last block assigns
         to a random subset. A rank shuffles only the blocks that it overlaps, batch sizes differ
         by at most one, and equal shards get equal slices.
         On large data a block is rotated by a random offset, and what it shuffles are runs of up to 16 rows,
         which go to consecutive steps. A batch is still an independent, uniform draw from each block,
         but memory is read in whole cache lines and far fewer pages.
uniform: One Fisher-Yates permutation of all rows, cut into consecutive batches. Every rank makes all of it.
"""

from typing import Any

import numpy as np

from mpisgd.runtime.communicator import RowRange
from mpisgd.runtime.jit import inline, kernel
from mpisgd.runtime.randomness import RandomStream, derive_key, generate_bits
from mpisgd.runtime.simd import load_scalar, store_scalar

MAX_ROW_COUNT = 2**32 - 1  # of a rank, and of a permutation: both are indexed by uint32
_BLOCKS_PER_GROUP = 16  # their rows fill one cache line of a batch
_MIN_ROW_COUNT_FOR_RUNS = 2**17  # rows


@inline
def _generate_below(limit: int, key: np.uint64, counter: int) -> Any:
    """Return a random integer in range(limit)."""
    half = np.uint64(32)
    return np.int64(((generate_bits(key, np.uint64(counter)) >> half) * np.uint64(limit)) >> half)


@inline
def _permute(permutation: np.ndarray, start: int, count: int, key: np.uint64) -> None:
    """Fill permutation[start : start + count] with a permutation of range(count): Fisher-Yates, inside out."""
    for i in range(count):
        j = _generate_below(i + 1, key, i)
        store_scalar(permutation, start + i, load_scalar(permutation, start + j))
        store_scalar(permutation, start + j, i)


@inline
def _permute_runs(permutation: np.ndarray, start: int, count: int, run_length: int, key: np.uint64) -> None:
    """As `_permute`, but of runs of numbers that follow each other, cyclically. A short run comes last."""
    run_count = count // run_length
    _permute(permutation, start, run_count, key)
    if run_length == 1:
        return
    rotation = _generate_below(count, key, run_count)
    for k in range(run_count, -1, -1):  # backwards, as it overwrites the order of the runs
        run_start = rotation + run_length * (
            np.int64(load_scalar(permutation, start + k)) if k < run_count else run_count
        )
        for i in range(min(run_length, count - k * run_length)):
            store_scalar(permutation, start + k * run_length + i, run_start + i - count * (run_start + i >= count))


@kernel
def _assign_rows_by_block(
    key: np.uint64,
    start: int,
    stop: int,
    run_length: int,
    permutations: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
) -> None:
    batch_count = len(starts) - 1
    start_block, stop_block = start // batch_count, (stop + batch_count - 1) // batch_count
    # Only the two outer blocks can miss a batch, so they determine where each batch starts.
    for k in range(batch_count + 1):
        starts[k] = max(stop_block - start_block - 2, 0) if k else 0
    for block in range(start_block, stop_block, max(stop_block - start_block - 1, 1)):
        _permute_runs(permutations, 0, batch_count, run_length, generate_bits(key, np.uint64(block)))
        for k in range(batch_count):
            starts[k + 1] += start <= block * batch_count + np.int64(permutations[k]) < stop
    for k in range(batch_count):
        starts[k + 1] += starts[k]

    for block in range(start_block, stop_block, _BLOCKS_PER_GROUP):
        count = min(_BLOCKS_PER_GROUP, stop_block - block)
        for b in range(count):
            _permute_runs(
                permutations, b * batch_count, batch_count, run_length, generate_bits(key, np.uint64(block + b))
            )
        for k in range(batch_count):
            end = starts[k]
            for b in range(count):
                row = (block + b) * batch_count + np.int64(load_scalar(permutations, b * batch_count + k)) - start
                if np.uint64(row) < np.uint64(stop - start):
                    store_scalar(rows, end, row)
                    end += 1
            starts[k] = end
    for k in range(batch_count, -1, -1):  # each start has advanced to the next batch's
        starts[k] = starts[k - 1] if k else 0


@kernel
def _assign_rows_uniformly(
    key: np.uint64,
    start: int,
    stop: int,
    batch_size: int,
    permutation: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
) -> None:
    _permute(permutation, 0, len(permutation), key)
    end = 0
    for k in range(len(starts) - 1):
        for row in permutation[k * batch_size : (k + 1) * batch_size]:
            if start <= row < stop:
                rows[end] = row - start
                end += 1
        starts[k + 1] = end


def count_steps_per_epoch(row_count: int, batch_size: int) -> int:
    return -(-row_count // batch_size)


class BatchSampler:
    """This rank's slices of an epoch's batches: that of step k is `rows[starts[k] : starts[k + 1]]`.

    `subset` lists the shard's rows that take part, if not all do; `row_range` then counts only those.
    """

    def __init__(
        self, row_range: RowRange, batch_size: int, method: str, seed: int, subset: np.ndarray | None = None
    ) -> None:
        self.row_range, self.batch_size, self.method, self.seed, self.subset = (
            row_range,
            batch_size,
            method,
            seed,
            subset,
        )
        self.steps_per_epoch = count_steps_per_epoch(row_range.global_row_count, batch_size)
        self.rows = np.zeros(row_range.row_count, np.uint32)
        self.starts = np.zeros(self.steps_per_epoch + 1, np.int64)

    def shuffle(self, epoch: int) -> None:
        """Assign `epoch`'s batches, in place."""
        key = derive_key(self.seed, RandomStream.SHUFFLE, epoch)
        start, stop, row_count = self.row_range
        if self.method == "uniform":
            _assign_rows_uniformly(
                key, start, stop, self.batch_size, np.empty(row_count, np.uint32), self.rows, self.starts
            )
        elif start < stop:
            permutations = np.empty(
                min(_BLOCKS_PER_GROUP, self.row_range.row_count // self.steps_per_epoch + 2) * self.steps_per_epoch,
                np.uint32,
            )
            # In few or small batches, correlated neighbouring rows would matter.
            run_length = (
                min(max(min(self.steps_per_epoch, self.batch_size) // 16, 1), 16)
                if row_count >= _MIN_ROW_COUNT_FOR_RUNS
                else 1
            )
            _assign_rows_by_block(key, start, stop, run_length, permutations, self.rows, self.starts)
        if self.subset is not None:
            self.rows[:] = self.subset[self.rows]

    def get_slice(self, step: int) -> np.ndarray:
        return self.rows[self.starts[step] : self.starts[step + 1]]
