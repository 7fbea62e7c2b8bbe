"""Synthetic rows that each rank generates for itself. A row depends on its global index, not on the rank count."""

import numpy as np

from mpisgd.data.shard import Csr, Labels, Matrix, Shard
from mpisgd.runtime.communicator import Communicator, partition_evenly
from mpisgd.runtime.jit import inline, kernel
from mpisgd.runtime.memory import allocate_aligned, require_memory
from mpisgd.runtime.randomness import RandomStream, derive_key, generate_bits, generate_uniform


@inline
def _generate_value(key: np.ndarray, counter: int) -> float:
    """Uniform in [-1, 1), and exact in float32."""
    return np.int64(generate_bits(key, np.uint64(counter)) >> np.uint64(40)) * 2.0**-23 - 1


@kernel
def _fill_dense(key: np.ndarray, start: int, coefficients: np.ndarray, x: np.ndarray, labels: np.ndarray) -> None:
    for row in range(len(x)):
        row_key, score = generate_bits(key, np.uint64(start + row)), 0.0
        for j in range(len(coefficients)):
            x[row, j] = _generate_value(row_key, j)
        for j in range(len(coefficients)):
            score += coefficients[j] * x[row, j]
        labels[row] = score > _generate_value(row_key, len(coefficients))


def generate_dense_rows(start: int, stop: int, feature_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return rows [start, stop): x uniform in [-1, 1), and the label [w.x > noise] for a fixed w of norm 1."""
    signs = np.where(generate_uniform(derive_key(seed, RandomStream.SYNTHETIC), 0, feature_count) < 0.5, -1, 1)
    x, labels = allocate_aligned((stop - start, feature_count), np.float32), np.empty(stop - start, np.int8)
    key = derive_key(seed, RandomStream.SYNTHETIC, 1)
    _fill_dense(key, start, signs / feature_count**0.5, x, labels)  # type: ignore[arg-type]
    return x, labels


@kernel
def _fill_sparse(key: np.ndarray, start: int, feature_count: int, indices: np.ndarray, labels: np.ndarray) -> None:
    field_count, coefficient_key = indices.shape[1], generate_bits(key, np.uint64(2**62))
    level_count = feature_count // field_count
    log_range = np.log(level_count + 1.0)
    for row in range(len(indices)):
        row_key, score = generate_bits(key, np.uint64(start + row)), 0.0
        for j in range(field_count):
            level = min(int(np.exp(log_range * (_generate_value(row_key, j) + 1) / 2)), level_count) - 1
            indices[row, j] = j * level_count + level
            score += _generate_value(coefficient_key, j * level_count + level)
        labels[row] = score > field_count**0.5 * _generate_value(row_key, field_count)


def generate_sparse_rows(
    start: int, stop: int, feature_count: int, nonzero_count: int, seed: int
) -> tuple[Csr, np.ndarray]:
    """Return rows [start, stop) of `nonzero_count` one-hot fields, whose levels follow Zipf's law, and labels."""
    indices, labels = np.empty((stop - start, nonzero_count), np.int32), np.empty(stop - start, np.int8)
    key = derive_key(seed, RandomStream.SYNTHETIC, 2)
    _fill_sparse(key, start, feature_count, indices, labels)  # type: ignore[arg-type]
    indptr = np.arange(stop - start + 1, dtype=np.int64) * nonzero_count
    return Csr(indptr, indices.ravel(), np.ones(indices.size, np.float32), feature_count), labels


def generate_shard(
    row_count: int, feature_count: int, nonzero_count: int | None, seed: int, communicator: Communicator
) -> Shard:
    """Return this rank's part of `row_count` rows, which are dense if `nonzero_count` is None. Collective."""
    start, stop = partition_evenly(row_count, communicator.rank, communicator.size)
    row_bytes = 8 * nonzero_count + 8 if nonzero_count else 4 * feature_count
    require_memory((stop - start) * row_bytes, f"{row_count:,} synthetic rows", "Use more hosts.", communicator)
    x: Matrix
    with communicator.propagate_errors():
        if nonzero_count:
            x, labels = generate_sparse_rows(start, stop, feature_count, nonzero_count, seed)
        else:
            x, labels = generate_dense_rows(start, stop, feature_count, seed)
    encoding = {"width": feature_count, "sparse": bool(nonzero_count)}
    return Shard(x, Labels(labels), communicator.compute_row_range(stop - start), encoding, source="the synthetic data")
