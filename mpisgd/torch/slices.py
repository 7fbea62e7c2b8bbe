"""This rank's slices of an epoch's batches, cut into micro-batches."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mpisgd.data.sampler import BatchSampler
from mpisgd.runtime.communicator import Communicator, RowRange, partition_evenly
from mpisgd.training.plan import TrainingPlan
from mpisgd.training.preparation import TrainingData


def split_evenly(start: int, stop: int, max_size: int | None) -> list[int]:
    """Return the stops of the fewest nearly equal parts of range(start, stop) that have at most `max_size` rows."""
    count = -(-(stop - start) // max_size) if max_size else int(stop > start)
    return [start + partition_evenly(stop - start, index, count)[1] for index in range(count)]


class EpochSlices(NamedTuple):
    """Micro-batch k is `rows[edges[k] : edges[k + 1]]`. Batch b has those from `starts[b]` to `starts[b + 1]`."""

    rows: np.ndarray
    edges: list[int]
    starts: list[int]
    batch_sizes: list[int]  # over all ranks


class Slicer:
    """With `interleaves`, a rank takes every P-th row of each batch, and rows are indices into the whole dataset.

    The batches are the same, but each slice is then a sample of all rows even if those are sorted by class.
    """

    def __init__(self, plan: TrainingPlan, data: TrainingData, micro_batch_size: int | None, interleaves: bool) -> None:
        communicator, settings = data.communicator, plan.settings
        row_range, subset = data.train.row_range, data.train.subset
        self._communicator: Communicator = communicator
        self._micro_batch_size, self._offset, self._stride = micro_batch_size, 0, 1
        self.row_count = row_range.row_count  # that this rank trains on in an epoch
        if interleaves:
            self._offset, self._stride = communicator.rank, communicator.size
            if subset is not None:
                subset = np.concatenate(communicator.allgather(subset + data.shard.row_range.start))
            row_range = RowRange(0, row_range.global_row_count, row_range.global_row_count)
            self.row_count = len(range(self._offset, row_range.stop, self._stride))
        self.sampler = BatchSampler(row_range, plan.sgd.batch_size, settings.shuffle, settings.seed, subset)

    def cut_slices(self) -> EpochSlices:
        """Return the slices of the epoch that `sampler` has shuffled (collective)."""
        bounds = -((self._offset - self.sampler.starts) // self._stride)
        edges, starts = [0], [0]
        for start, stop in pairwise(bounds.tolist()):
            edges += split_evenly(start, stop, self._micro_batch_size)
            starts.append(len(edges) - 1)
        batch_sizes = self._communicator.allreduce_sum(np.diff(bounds)).tolist()
        return EpochSlices(self.sampler.rows[self._offset :: self._stride], edges, starts, batch_sizes)
