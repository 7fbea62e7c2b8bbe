"""Dense and CSR matrices: choosing the storage format, and converting between the two."""

from collections.abc import Callable
from typing import Any

import numpy as np
lazy from scipy.sparse import csr_array

from mpisgd.data.shard import Csr, Matrix
from mpisgd.errors import InputError
from mpisgd.runtime.communicator import Communicator, RowRange
from mpisgd.runtime.jit import kernel
from mpisgd.runtime.memory import allocate_aligned
from mpisgd.runtime.threads import map_partitions

MAX_FEATURE_COUNT = 2**28
SAMPLE_ROW_COUNT = 512  # the rows that decide between dense and sparse
CHUNK_ENTRIES = 2**20  # how much of a large array is converted at a time


def is_sparse(
    count_row_nonzeros: Callable[[np.ndarray], int], row_range: RowRange, feature_count: int, communicator: Communicator
) -> bool:
    """Return whether under a quarter of the entries are non-zero in a sample of all ranks' rows. Collective."""
    sample = row_range.sample_indices(SAMPLE_ROW_COUNT)
    with communicator.propagate_errors():
        counts = np.array([count_row_nonzeros(sample), len(sample) * feature_count], np.int64)
    nonzero_count, entry_count = communicator.allreduce_sum(counts).tolist()
    return 4 * nonzero_count < entry_count


def count_nonzeros(matrix: Matrix, rows: np.ndarray | slice = slice(None)) -> int:
    if isinstance(matrix, Csr):
        return int((matrix.indptr[1:][rows] - matrix.indptr[:-1][rows]).sum())
    return int(np.count_nonzero(as_float32(matrix[rows]) != 0))


def partition_rows(start: int, stop: int, feature_count: float) -> list[tuple[int, int]]:
    """Return consecutive intervals of about CHUNK_ENTRIES entries that cover rows [start, stop)."""
    step = max(1, int(CHUNK_ENTRIES / max(feature_count, 16)))
    return [(row, min(row + step, stop)) for row in range(start, stop, step)]


def slice_rows(matrix: Matrix, start: int, stop: int) -> Matrix:
    """Return a view of rows [start, stop)."""
    if isinstance(matrix, Csr):
        return matrix._replace(indptr=matrix.indptr[start : stop + 1])
    return matrix[start:stop]


def as_float32(values: np.ndarray) -> np.ndarray:
    """Return `values` as C-contiguous float32, copied only if necessary. Overflow gives infinity."""
    with np.errstate(over="ignore"):
        return np.require(values, np.float32, ("C", "A", "E"))


@kernel
def _scatter_entries(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        for entry in range(indptr[row], indptr[row + 1]):
            out[row, np.uint32(indices[np.uint64(entry)])] = values[np.uint64(entry)]


@kernel
def _compress_rows(dense: np.ndarray, indptr: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
    """Store the non-zeros without branching, which needs capacity for one extra entry."""
    entry = np.uint64(0)
    for row in range(len(dense)):
        for column in range(dense.shape[1]):
            indices[entry], values[entry] = column, dense[row, column]
            entry += np.uint64(dense[row, column] != 0)
        indptr[row + 1] = entry


def fill_dense(out: np.ndarray, matrix: Matrix) -> np.ndarray:
    """Write `matrix`, of any numeric dtype and with no more columns than `out`, into `out`."""
    if isinstance(matrix, Csr):
        out[:] = 0
        _scatter_entries(matrix.indptr, matrix.indices, matrix.values, out)
    else:
        with np.errstate(over="ignore"):
            out[:, : matrix.shape[1]] = matrix
        out[:, matrix.shape[1] :] = 0
    return out


def to_dense(matrix: Matrix, feature_count: int) -> np.ndarray:
    """Return `matrix` as dense float32, zero-padded to `feature_count` columns. It is copied only if necessary."""
    is_full_float32 = isinstance(matrix, np.ndarray) and matrix.dtype == np.float32 and matrix.shape[1] == feature_count
    if is_full_float32 and isinstance(matrix, np.ndarray) and matrix.flags.c_contiguous and matrix.flags.aligned:
        return np.asarray(matrix)
    return fill_dense(allocate_aligned((matrix.shape[0], feature_count), np.float32), matrix)


def to_sparse(matrix: Matrix, feature_count: int) -> Csr:
    """Return `matrix` as Csr with `feature_count` columns, which is no fewer than it has."""
    if isinstance(matrix, Csr):
        return matrix._replace(feature_count=feature_count)
    row_ranges = partition_rows(0, *matrix.shape)
    capacity = sum(count_nonzeros(matrix[start:stop]) for start, stop in row_ranges) + 1
    indptr = np.zeros(len(matrix) + 1, np.int64)
    indices, values = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    for start, stop in row_ranges:
        entry_offset = indptr[start]
        _compress_rows(as_float32(matrix[start:stop]), indptr[start:], indices[entry_offset:], values[entry_offset:])
        indptr[start + 1 : stop + 1] += entry_offset
    return Csr(indptr, indices[:-1], values[:-1], feature_count)


def to_storage(matrix: Matrix, feature_count: int, sparse: bool) -> Matrix:
    return to_sparse(matrix, feature_count) if sparse else to_dense(matrix, feature_count)


def slice_columns(matrix: Matrix, start: int, feature_count: int) -> Matrix:
    """Return the columns of `matrix` in [start, start + feature_count), renumbered from 0."""
    if not isinstance(matrix, Csr):
        return matrix[:, start : start + feature_count]
    indptr, indices, values, _ = matrix
    indices = indices - np.int32(start)
    if indices.view(np.uint32).max(initial=0) >= feature_count:  # unsigned, so that a negative index is large
        kept = np.flatnonzero(indices.view(np.uint32) < feature_count)
        indptr, indices, values = np.searchsorted(kept, indptr), indices[kept], values[kept]
    return Csr(indptr, indices, values, feature_count)


@kernel
def is_canonical(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, feature_count: int) -> bool:
    """Return whether the arrays satisfy Csr's invariants and all pointers and indices are in bounds."""
    row_count, capacity = len(indptr) - 1, min(len(indices), len(values))
    # Indices may decrease only at a row boundary. Counting decreases over a block of rows vectorises.
    for start_row in range(0, row_count, 256):
        stop_row = min(start_row + 256, row_count)
        start, stop = indptr[start_row], indptr[stop_row]
        if not 0 <= start <= stop <= capacity:
            return False
        violation_count = 0
        for entry in range(np.uint64(start), np.uint64(stop)):
            violation_count += (values[entry] == 0) | (np.uint32(indices[entry]) >= np.uint32(feature_count))
        for entry in range(np.uint64(start + 1), np.uint64(stop)):
            violation_count += indices[entry] <= indices[entry - np.uint64(1)]
        for row in range(start_row, stop_row):
            row_start, row_stop = indptr[row], indptr[row + 1]
            if not start <= row_start <= row_stop <= stop:
                return False
            if start < row_start < row_stop:
                violation_count -= indices[row_start] <= indices[row_start - 1]
        if violation_count:
            return False
    return True


def from_scipy(matrix: Any, thread_count: int = 1) -> Csr:
    """Return a SciPy sparse matrix as Csr, sharing the arrays that need no conversion. `matrix` is not modified."""
    matrix = matrix.tocsr()
    feature_count = matrix.shape[1]
    indptr, indices = np.ascontiguousarray(matrix.indptr, np.int64), np.ascontiguousarray(matrix.indices)
    if indices.dtype == np.int32 or 0 <= indices.min(initial=0) <= indices.max(initial=0) < MAX_FEATURE_COUNT:
        rows = Csr(indptr, indices.astype(np.int32, copy=False), as_float32(matrix.data), feature_count)
        parts = map_partitions(
            lambda part: is_canonical(indptr[part.start : part.stop + 1], *rows[1:]),
            len(indptr) - 1,
            thread_count,
            len(indices),
        )
        if all(parts):
            return rows
    try:
        matrix = matrix.copy()
        matrix.check_format(full_check=True)
    except ValueError as error:
        raise InputError(f"the sparse matrix is damaged: {error}") from None
    matrix.sum_duplicates()
    matrix.data = as_float32(matrix.data)
    matrix.eliminate_zeros()
    return Csr(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data, feature_count)


def to_scipy(matrix: Csr) -> Any:
    """Return `matrix` as a SciPy CSR array that shares its indices and values."""
    start, stop = matrix.indptr[[0, -1]]
    indptr = (matrix.indptr - start).astype(np.int32 if stop - start < 2**31 else np.int64)
    return csr_array((matrix.values[start:stop], matrix.indices[start:stop], indptr), shape=matrix.shape)


def find_non_finite(matrix: Matrix) -> tuple[int, int] | None:
    """Return the row and column of the first NaN or infinity in `matrix`, whose `indptr` must start at 0."""
    is_finite = np.isfinite(matrix.values if isinstance(matrix, Csr) else matrix)
    if is_finite.all():
        return None
    entry = int(is_finite.argmin())
    if isinstance(matrix, Csr):
        return int(np.searchsorted(matrix.indptr, entry, "right")) - 1, int(matrix.indices[entry])
    return divmod(entry, matrix.shape[1])


def check_shape(shape: tuple[int, ...], dtype: np.dtype, name: str) -> None:
    """Raise InputError unless `shape` and `dtype` are those of a feature matrix."""
    if dtype.kind not in "biuf":
        hint = ". Complex data not supported." * (dtype.kind == "c")  # in scikit-learn's words
        raise InputError(f"{name} must hold real numbers, not {dtype}{hint}")
    if len(shape) != 2:
        raise InputError(
            f"{name} must have the shape (rows, features), not {shape}. "
            "Reshape your data: reshape(-1, 1) for one feature, reshape(1, -1) for one row."
        )
    if shape[1] > MAX_FEATURE_COUNT:
        raise InputError(f"{name} has {shape[1]:,} features, and the limit is {MAX_FEATURE_COUNT:,}")
