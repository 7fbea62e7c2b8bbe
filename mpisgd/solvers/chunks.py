"""Vector operations of a large model, split over ranks and threads in chunks that depend on neither count.

A vector is a (rows, outputs) matrix. Every rank allocates all of it, but touches only the rows of its own chunks,
so the other pages take no memory. A model of one chunk is replicated instead.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpisgd.runtime.communicator import Communicator, partition_evenly
from mpisgd.runtime.pairwise import allgather_parts, reduce_scatter_sum
from mpisgd.runtime.threads import map_in_threads

CHUNK_SIZE = 2**15  # elements: NumPy's temporaries stay in the cache


class RowChunks:
    """Every method but `apply` is collective."""

    def __init__(self, row_count: int, output_count: int, thread_count: int, communicator: Communicator) -> None:
        self._communicator = communicator
        chunk_rows = max(CHUNK_SIZE // output_count // 16, 1) * 16  # every chunk has the same alignment
        edges = [*range(0, row_count, chunk_rows), row_count]
        self._chunk_count = len(edges) - 1
        self._is_sharded = self._chunk_count > 1 and communicator.size > 1
        ranges = [partition_evenly(self._chunk_count, rank, communicator.size) for rank in range(communicator.size)]
        self._bounds = [edges[start] * output_count for start, _ in ranges] + [row_count * output_count]
        start, stop = ranges[communicator.rank] if self._is_sharded else (0, self._chunk_count)
        self._own_chunks, self._own_rows = slice(start, stop), slice(edges[start], edges[stop])
        chunks = [slice(edges[index], edges[index + 1]) for index in range(start, stop)]
        thread_count = max(1, min(thread_count, len(chunks) // 2))
        self._groups = [chunks[slice(*partition_evenly(len(chunks), i, thread_count))] for i in range(thread_count)]

    def apply(self, function: Callable[[slice], Any]) -> list[Any]:
        """Return `function(rows)` for each of this rank's chunks."""

        def apply_to_group(group: list[slice]) -> list[Any]:
            with np.errstate(all="ignore"):  # the error state is per thread
                return [function(rows) for rows in group]

        if len(self._groups) == 1:
            return [function(rows) for rows in self._groups[0]]
        return [result for results in map_in_threads(apply_to_group, self._groups) for result in results]

    def sum_results(self, function: Callable[[slice], Any], size: int) -> np.ndarray:
        """Return the sum of `function(rows)`, which is `size` numbers, over all ranks' chunks in their order."""
        results = np.zeros((self._chunk_count, size))
        if own_results := self.apply(function):
            results[self._own_chunks] = own_results
        return (self._communicator.allreduce_sum(results) if self._is_sharded else results).sum(axis=0)

    def gather_rows(self, vector: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return `vector[rows]` in float64, from the ranks that own them."""
        values = vector[rows].astype(np.float64, copy=False)
        if self._is_sharded:
            values[(rows < self._own_rows.start) | (rows >= self._own_rows.stop)] = 0
            self._communicator.allreduce_sum(values)
        return values

    def reduce_sum(self, vector: np.ndarray) -> None:
        """Sum `vector` over the ranks. Each rank gets the rows of its own chunks."""
        if self._is_sharded:
            reduce_scatter_sum(vector.reshape(-1), self._bounds, self._communicator)
        else:
            self._communicator.allreduce_sum(vector)

    def allgather(self, vector: np.ndarray) -> np.ndarray:
        """Fill in the rows of the other ranks' chunks, and return `vector`."""
        if self._is_sharded:
            allgather_parts(vector.reshape(-1), self._bounds, self._communicator)
        return vector
