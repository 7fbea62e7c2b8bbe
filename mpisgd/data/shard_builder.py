"""Buffering of row blocks, whose feature count and storage format are known only after the last one is read."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from mpisgd.data import matrices
from mpisgd.data.labels import LabelAccumulator, NoRowsError
from mpisgd.data.pipeline import limit_thread_count, map_ordered
from mpisgd.data.rescaling import HEAD_ROW_COUNT, Rescaling, fit_rescaling, gather_sample, may_have_lost_precision
from mpisgd.data.shard import Csr, Encoding, Labels, Matrix, Shard
from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator, RowRange
from mpisgd.runtime.memory import allocate_aligned, require_memory

_MEMORY_HINT = "Use more hosts, or run `mpisgd prepare` and train from its directory, which need not fit in memory."


@dataclass
class Chunk:
    """Consecutive rows, as a reader yields them."""

    features: Matrix
    labels: Labels | None = None  # names are those of this chunk alone
    sample_weights: np.ndarray | None = None
    input_fraction: float = 1.0  # an upper bound on its fraction of this rank's input
    get_original_text: Callable[[int], str] | None = None  # a row's numeric label as it was written
    kept: list[Any] = field(default_factory=list)  # the --keep columns, as Arrow text
    offsets: np.ndarray | None = None

    def estimate_shard_size(self) -> float:
        return compute_min_bytes(self.features) / self.input_fraction

    def slice_rows(self, start: int, stop: int) -> Chunk:
        """Return a view of rows [start, stop)."""
        return Chunk(
            matrices.slice_rows(self.features, start, stop),
            self.labels and replace(self.labels, values=self.labels.values[start:stop]),
            None if self.sample_weights is None else self.sample_weights[start:stop],
            kept=[column[start:stop] for column in self.kept],
            offsets=None if self.offsets is None else self.offsets[start:stop],
        )


class BlockStore(Protocol):
    """Temporary storage for arrays."""

    def store_array(self, array: np.ndarray) -> Callable[[], np.ndarray]:
        """Store a copy of `array`, and return the function that loads it."""

    def check_capacity(self, size: float, description: str, communicator: Communicator) -> None:
        """Raise InputError on every rank unless `size` bytes can be stored. Collective."""


class MemoryBlockStore:
    """Stores arrays in slabs large enough that the allocator unmaps each once it is unreferenced.

    Concatenating the blocks then needs one slab beyond the result, not a second copy of the shard.
    """

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def store_array(self, array: np.ndarray) -> Callable[[], np.ndarray]:
        if len(self._free) < array.nbytes:
            self._free = np.empty(max(2**26, array.nbytes), np.uint8)
        copy = self._free[: array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
        self._free = self._free[-(-array.nbytes // 64) * 64 :]
        return lambda: copy

    def check_capacity(self, size: float, description: str, communicator: Communicator) -> None:
        require_memory(size, description, _MEMORY_HINT, communicator)


class BufferedBlock(NamedTuple):
    """Rows in a BlockStore."""

    row_count: int
    max_entry_count: int  # an upper bound on its non-zeros
    load_matrix: Callable[[], Matrix]  # in either format, and possibly with fewer columns than the shard
    count_nonzeros: Callable[[np.ndarray], int]  # among the rows with these indices


def compute_min_bytes(matrix: Matrix) -> int:
    """Return the size of `matrix` in the smaller storage format."""
    row_count, feature_count = matrix.shape
    return min(4 * row_count * feature_count, 8 * (matrices.count_nonzeros(matrix) + row_count))


def buffer_matrix(matrix: Matrix, store: BlockStore) -> BufferedBlock:
    """Store `matrix` in the smaller format, so that it is never larger than in the final shard."""
    row_count, feature_count = matrix.shape
    entry_count = matrices.count_nonzeros(matrix)
    load_matrix: Callable[[], Matrix]
    if row_count * feature_count <= 2 * entry_count:
        load_matrix = store.store_array(matrices.to_dense(matrix, feature_count))
    else:
        indptr, indices, values, _ = matrices.to_sparse(matrix, feature_count)
        stored = slice(indptr[0], indptr[-1])
        arrays = [store.store_array(array) for array in (indptr - indptr[0], indices[stored], values[stored])]
        load_matrix = lambda: Csr(arrays[0](), arrays[1](), arrays[2](), feature_count)  # noqa: E731
    return BufferedBlock(row_count, entry_count, load_matrix, lambda rows: matrices.count_nonzeros(load_matrix(), rows))


def check_estimated_size[T](
    items: Iterable[T], estimate_size: Callable[[T], float], name: str, store: BlockStore, communicator: Communicator
) -> Iterator[T]:
    """Return `items`, after checking that the total size estimated from the first fits in `store`. Collective."""
    items = iter(items)
    with communicator.propagate_errors():
        first_items = list(islice(items, 1))
    store.check_capacity(sum(map(estimate_size, first_items)), f"the rows of {name}", communicator)
    return chain(first_items, items)


@dataclass
class ShardBuilder:
    """A rank's buffered blocks, and the other fields of its Shard."""

    blocks: list[BufferedBlock]
    labels: Labels | None
    sample_weights: np.ndarray | None
    encoding: Encoding
    source: str
    notes: list[str] = field(default_factory=list)
    offsets: np.ndarray | None = None

    def _count_nonzeros(self, rows: np.ndarray) -> int:
        nonzero_count, start = 0, 0
        for block in self.blocks:
            if len(row_indices := rows[(start <= rows) & (rows < start + block.row_count)]):
                nonzero_count += block.count_nonzeros(row_indices - start)
            start += block.row_count
        return nonzero_count

    def select_storage_format(self, communicator: Communicator) -> RowRange:
        """Choose dense or sparse storage unless `encoding` has, and return this rank's row range. Collective."""
        row_range = communicator.compute_row_range(sum(block.row_count for block in self.blocks))
        if row_range.global_row_count == 0:
            raise NoRowsError(self.source)
        if self.encoding["width"] == 0:
            raise InputError(f"{self.source}: holds no features")
        if "sparse" not in self.encoding:
            sparse = matrices.is_sparse(self._count_nonzeros, row_range, self.encoding["width"], communicator)
            self.encoding = self.encoding | {"sparse": sparse}
        return row_range

    def limit_thread_count(self, thread_count: int) -> int:
        """Return how many of `thread_count` threads may load blocks at once."""
        return limit_thread_count(thread_count, 24 * max((block.max_entry_count for block in self.blocks), default=0))

    def _pop_blocks(self) -> Iterator[tuple[slice, BufferedBlock]]:
        """Yield each block with its row slice, and release it."""
        start = 0
        self.blocks.reverse()
        while self.blocks:
            block = self.blocks.pop()
            yield slice(start, start + block.row_count), block
            start += block.row_count

    def _concatenate_dense(self, row_count: int, feature_count: int, thread_count: int) -> np.ndarray:
        def fill_rows(item: tuple[slice, BufferedBlock]) -> None:
            matrices.fill_dense(out[item[0]], item[1].load_matrix())

        out = allocate_aligned((row_count, feature_count), np.float32)
        deque(map_ordered(fill_rows, self._pop_blocks(), thread_count), maxlen=0)
        return out

    def _concatenate_sparse(self, row_count: int, feature_count: int, thread_count: int, capacity: int) -> Csr:
        def load_rows(item: tuple[slice, BufferedBlock]) -> tuple[slice, Csr]:
            return item[0], matrices.to_sparse(item[1].load_matrix(), feature_count)

        indptr = np.zeros(row_count + 1, np.int64)
        indices, values = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
        for row_slice, part in map_ordered(load_rows, self._pop_blocks(), thread_count):
            start, entry_count = indptr[row_slice.start], part.indptr[-1]
            indptr[row_slice.start : row_slice.stop + 1] = part.indptr + start
            indices[start : start + entry_count] = part.indices[:entry_count]
            values[start : start + entry_count] = part.values[:entry_count]
        return Csr(indptr, indices[: indptr[-1]], values[: indptr[-1]], feature_count)

    def build_shard(self, communicator: Communicator, thread_count: int = 1) -> Shard:
        """Concatenate the blocks in memory. Collective."""
        row_range = self.select_storage_format(communicator)
        feature_count, sparse = self.encoding["width"], self.encoding["sparse"]
        capacity = sum(block.max_entry_count for block in self.blocks)
        concatenate = partial(self._concatenate_sparse, capacity=capacity) if sparse else self._concatenate_dense
        size = 8 * (capacity + row_range.row_count) if sparse else 4 * row_range.row_count * feature_count
        require_memory(size, f"the rows of {self.source}", _MEMORY_HINT, communicator)
        with communicator.propagate_errors():
            features = concatenate(row_range.row_count, feature_count, self.limit_thread_count(thread_count))
        details = self.sample_weights, self.source, self.notes, self.offsets
        return Shard(features, self.labels, row_range, self.encoding, *details)


class TargetAccumulator:
    """Collects the labels, sample weights and offsets of a rank's chunks."""

    def __init__(self, source: str, normalize_label: Callable[[str], str] = str) -> None:
        self._labels = LabelAccumulator(source, normalize_label)
        self._vectors: tuple[list[np.ndarray], ...] = [], []  # the sample weights and the offsets
        self._has_labels = False

    def add(self, labels: Labels | None, get_original_text: Callable | None, *vectors: np.ndarray | None) -> None:
        """`vectors` are the sample weights and the offsets."""
        if labels is not None:
            self._has_labels = True
            self._labels.add(labels, get_original_text)
        for parts, vector in zip(self._vectors, vectors, strict=True):
            parts += [] if vector is None else [vector]

    def merge_across_ranks(self, communicator: Communicator) -> tuple[Labels | None, Any, Any]:
        """Return the labels, sample weights and offsets, each None if no rank has any. Collective."""
        labelled, *counts = communicator.allreduce_max(np.array([self._has_labels, *map(len, self._vectors)]))
        labels = self._labels.merge_across_ranks(communicator) if labelled else None
        sample_weights, offsets = (np.concatenate([np.empty(0), *parts]) for parts in self._vectors)
        return labels, sample_weights if counts[0] else None, offsets if counts[1] else None


def check_unseen_levels(chunks: Any, communicator: Communicator) -> list[str]:
    """Return notes on the levels that a model lacks, if the exhausted `chunks` are of a table. Collective."""
    return chunks.check_unseen_levels(communicator) if hasattr(chunks, "check_unseen_levels") else []


def buffer_chunks(
    chunks: Iterable[Chunk], encoding: Encoding, source_name: str, store: BlockStore, communicator: Communicator
) -> ShardBuilder:
    """Read all of this rank's `chunks` into `store`. Collective."""
    blocks, targets = [], TargetAccumulator(source_name)
    checked_chunks = check_estimated_size(chunks, Chunk.estimate_shard_size, source_name, store, communicator)
    with communicator.propagate_errors():
        for chunk in checked_chunks:
            blocks.append(buffer_matrix(chunk.features, store))
            targets.add(chunk.labels, chunk.get_original_text, chunk.sample_weights, chunk.offsets)
    notes = check_unseen_levels(chunks, communicator)
    labels, sample_weights, offsets = targets.merge_across_ranks(communicator)
    return ShardBuilder(blocks, labels, sample_weights, encoding, source_name, notes, offsets)


def buffer_rescaled_rows(
    buffer_rows: Callable[[Rescaling], ShardBuilder],
    head: Matrix,
    read_blocks: Callable[[], Iterable[Any]],
    rescales_by_head: bool,
    communicator: Communicator,
) -> tuple[ShardBuilder, Rescaling]:
    """Buffer a matrix's rows, again if the rescaling that suits its `head` fails later rows. Collective.

    `head` and `read_blocks` are as in `fit_rescaling`.
    """
    builder = buffer_rows(rescaling := fit_rescaling(head, read_blocks, communicator))
    row_range = communicator.compute_row_range(sum(block.row_count for block in builder.blocks))
    if rescales_by_head or row_range.global_row_count <= HEAD_ROW_COUNT:
        return builder, rescaling
    rounded_blocks = (block.load_matrix() for block in builder.blocks)
    if not may_have_lost_precision(gather_sample(rounded_blocks, row_range, communicator)):
        return builder, rescaling
    sample = gather_sample(read_blocks(), row_range, communicator)
    extended = rescaling.add_columns(fit_rescaling(sample, read_blocks, communicator))
    if len(extended.columns) == len(rescaling.columns):
        return builder, rescaling
    del builder  # frees the rows before they are read again
    return buffer_rows(extended), extended
