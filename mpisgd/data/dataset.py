"""The rows that a model is trained or validated on, and row operations on either kind of storage."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from mpisgd.data.shard import Csr, Matrix
from mpisgd.runtime.communicator import Communicator, RowRange
from mpisgd.runtime.jit import kernel
from mpisgd.runtime.simd import VECTOR_WIDTH, load, prefetch, store

ROW_OVERHEAD, _SPARSE_OVERHEAD = 24, 4  # multiplications: per row and output, and per entry


@dataclass(frozen=True)
class Dataset:
    """A shard's rows with their encoded targets. If there is a `subset`, `row_range` counts only its rows."""

    features: Matrix
    targets: np.ndarray  # (rows,) float32: class indices, or scaled values
    sample_weights: np.ndarray  # (rows,) float32 with a global mean of 1, or empty if all are 1
    row_range: RowRange
    subset: np.ndarray | None = None  # uint32, ascending
    offsets: np.ndarray | None = None  # (rows,) float32, added to the scores

    @property
    def global_row_count(self) -> int:
        return self.row_range.global_row_count

    def list_rows(self) -> np.ndarray:
        """Return the uint32 indices of the data set's rows in the shard."""
        return np.arange(self.row_range.row_count, dtype=np.uint32) if self.subset is None else self.subset

    def select_rows(self, positions: np.ndarray, communicator: Communicator) -> Self:
        """Return the data set of these `positions` in `list_rows()` (collective)."""
        subset = positions.astype(np.uint32) if self.subset is None else self.subset[positions]
        return replace(self, subset=subset, row_range=communicator.compute_row_range(len(subset)))

    def sample_rows(self, sample_size: int, communicator: Communicator) -> Self:
        """Return a stratified sample, which is the same on any number of ranks (collective)."""
        if sample_size >= self.global_row_count:
            return self
        return self.select_rows(self.row_range.sample_indices(sample_size), communicator)

    def add_offsets(self, scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the `scores` (rows, outputs) of `rows` plus their offsets."""
        return scores if self.offsets is None else scores + self.offsets[rows, None]

    def get_sample_weights(self, rows: np.ndarray) -> np.ndarray:
        return self.sample_weights[rows].astype(np.float64) if len(self.sample_weights) else np.ones(len(rows))


def get_mean_row_length(features: Matrix) -> float:
    """Return the stored entries per row."""
    if not isinstance(features, Csr):
        return features.shape[1]
    return int(features.indptr[-1] - features.indptr[0]) / max(features.shape[0], 1)


def estimate_row_work(features: Matrix, output_count: int = 1) -> float:
    """Return the time of scoring a mean row and evaluating its loss, in multiplications of a dense row."""
    length = get_mean_row_length(features)
    return (length + ROW_OVERHEAD) * output_count + _SPARSE_OVERHEAD * length * isinstance(features, Csr)


def view_read_only(features: Matrix) -> Any:
    """Return a read-only view. Kernels take these, so that memory maps need no second compilation."""
    if isinstance(features, Csr):
        return Csr._make([*map(view_read_only, features[:3]), int(features.feature_count)])
    view = np.asarray(features).view()
    view.flags.writeable = False
    return view


def take_rows(features: Matrix, rows: np.ndarray) -> Any:
    """Return a copy of `features[rows]`."""
    if not isinstance(features, Csr):
        return features[rows]
    starts = features.indptr[rows]
    lengths = features.indptr[1:][rows] - starts
    indptr = np.concatenate([[0], np.cumsum(lengths)])
    entries = np.arange(indptr[-1]) + np.repeat(starts - indptr[:-1], lengths)
    return Csr(indptr, features.indices[entries], features.values[entries], features.feature_count)


@kernel
def _gather_dense(x: np.ndarray, rows: np.ndarray, center: np.ndarray, out: np.ndarray) -> None:
    feature_count = x.shape[1]
    for i in range(len(rows)):
        start, next_start = np.int64(rows[i]) * feature_count, np.int64(rows[min(i + 4, len(rows) - 1)]) * feature_count
        for j in range(0, feature_count, VECTOR_WIDTH):
            prefetch(x, next_start + j)
            n = feature_count - j
            store(out, i * out.shape[1] + j, n, load(x, start + j, n) - load(center, j, n))


@kernel
def _gather_sparse(x: Csr, rows: np.ndarray, center: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rows)):
        for j in range(x.feature_count):
            out[i, j] = -center[j]
        for entry in range(x.indptr[rows[i]], x.indptr[rows[i] + 1]):
            out[i, x.indices[entry]] = x.values[entry] - center[x.indices[entry]]


def gather_centered(features: Matrix, rows: np.ndarray, center: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write `features[rows] - center` to the first rows and columns of the dense `out`, and return those rows."""
    if isinstance(features, Csr):
        _gather_sparse(view_read_only(features), rows, center, out)
    else:
        _gather_dense(view_read_only(features), rows, center, out)
    return out[: len(rows)]
