"""Kernels that draw rows, and sum their outer products for a block of the Hessian (hessian_block.py)."""

from typing import NamedTuple

import numpy as np

from mpisgd.data.shard import Csr
from mpisgd.objectives.layers import get_row, prefetch_row
from mpisgd.runtime.jit import kernel
from mpisgd.runtime.randomness import generate_bits
from mpisgd.runtime.reproducible_sum import quantize
from mpisgd.runtime.simd import (
    VECTOR_WIDTH,
    fma,
    load,
    load_scalar,
    maximum,
    prefetch,
    reduce_sum,
    store,
    store_scalar,
)

_INTEGER_CONSTANT = 1.5 * 2.0**52  # the rounding constant whose grid is 1


class BlockEntries(NamedTuple):
    """Sparse rows over a block's slots. A row's first `dense_count` entries are those of the first slots."""

    indptr: np.ndarray
    slots: np.ndarray
    values: np.ndarray  # float64
    dense_count: int


@kernel
def draw_rows(key: np.uint64, start: int, importance: np.ndarray, factor: float) -> np.ndarray:
    """Return the indices i drawn with the probability `factor * importance[i]`. The global index is `start + i`."""
    drawn, count = np.empty(len(importance) + 1, np.int64), 0
    for i in range(len(importance)):
        store_scalar(drawn, count, i)
        count += np.int64(generate_bits(key, np.uint64(start + i)) >> np.uint64(11)) * 2.0**-53 < factor * importance[i]
    return drawn[:count]


@kernel
def compute_dense_norms(
    x: np.ndarray, rows: np.ndarray, center: np.ndarray, scale: np.ndarray, norms: np.ndarray
) -> None:
    """norms[i] = 1 + |(x[rows[i]] - center) * scale|**2"""
    feature_count = x.shape[1]
    last, distance = (feature_count - 1) // VECTOR_WIDTH * VECTOR_WIDTH, 1024 // feature_count + 2
    for i in range(len(rows)):
        start = get_row(rows, i, len(rows)) * feature_count
        ahead = get_row(rows, i + distance, len(rows)) * feature_count
        n = feature_count - last
        value = (load(x, start + last, n) - load(center, last, n)) * load(scale, last, n)
        squares = value * value
        prefetch(x, ahead + last), prefetch(x, ahead + feature_count - 1)
        for j in range(0, last, VECTOR_WIDTH):
            prefetch(x, ahead + j)
            value = (load(x, start + j, VECTOR_WIDTH) - load(center, j, VECTOR_WIDTH)) * load(scale, j, VECTOR_WIDTH)
            squares = fma(value, value, squares)
        store_scalar(norms, i, 1.0 + reduce_sum(squares))


@kernel
def compute_sparse_norms(x: Csr, rows: np.ndarray, scale: np.ndarray, norms: np.ndarray) -> None:
    """norms[i] = 1 + |x[rows[i]] * scale|**2"""
    for i in range(len(rows)):
        squares, row = 1.0, get_row(rows, i, len(rows))
        for entry in range(load_scalar(x.indptr, row), load_scalar(x.indptr, row + 1)):
            squares += (load_scalar(x.values, entry) * load_scalar(scale, load_scalar(x.indices, entry))) ** 2
        store_scalar(norms, i, squares)


@kernel
def gather_dense_rows(
    x: np.ndarray, rows: np.ndarray, center: np.ndarray, factors: np.ndarray, scale: np.ndarray, out: np.ndarray
) -> None:
    """Let z[i] be (1, x[rows[i]] - center) * factors[i]. Write rint(z * scale) to the rows of `out`.

    If `out` has no rows, raise `scale` to the columns' largest |z| instead.
    """
    feature_count = x.shape[1]
    for i in range(len(rows)):
        start, factor = get_row(rows, i, len(rows)) * feature_count, factors[i]
        ahead = get_row(rows, i + 4, len(rows)) * feature_count
        if len(out):
            out[i, 0] = np.rint(factor * scale[0])
        else:
            scale[0] = max(scale[0], factor)
        for j in range(0, feature_count, VECTOR_WIDTH):
            prefetch(x, ahead + j)
            n = feature_count - j
            z = (load(x, start + j, n) - load(center, j, n)) * factor
            if len(out):
                store(out, i * out.shape[1] + 1 + j, n, quantize(z * load(scale, 1 + j, n), _INTEGER_CONSTANT))
            else:
                store(scale, 1 + j, n, maximum(load(scale, 1 + j, n), abs(z)))


@kernel
def extract_entries(
    x: Csr, rows: np.ndarray, factors: np.ndarray, slots: np.ndarray, center: np.ndarray, maxima: np.ndarray
) -> BlockEntries:
    """Return (x[rows] - center) * factors over the block's slots, and raise `maxima` to each slot's largest.

    slots: of each feature, or -1. The dense slots come first, and are those with a `center`.
    """
    dense_count = 0
    for value in center:
        dense_count += value != 0
    capacity = len(rows) * dense_count + VECTOR_WIDTH
    for row in rows:
        capacity += min(x.indptr[row + 1] - x.indptr[row], len(center))
    indptr, indices, values = np.zeros(len(rows) + 1, np.int64), np.empty(capacity, np.int32), np.empty(capacity)
    for i in range(len(rows)):
        prefetch_row(x, rows, i + 8, 64)
        start, row = indptr[i], get_row(rows, i, len(rows))
        for slot in range(dense_count):
            store_scalar(indices, start + slot, slot), store_scalar(values, start + slot, -load_scalar(center, slot))
        stop = start + dense_count
        for entry in range(load_scalar(x.indptr, row), load_scalar(x.indptr, row + 1)):
            slot = load_scalar(slots, load_scalar(x.indices, entry))
            if np.uint32(slot) < dense_count:
                store_scalar(values, start + slot, load_scalar(values, start + slot) + load_scalar(x.values, entry))
            else:  # without a branch on whether the feature is in the block
                store_scalar(indices, stop, slot), store_scalar(values, stop, load_scalar(x.values, entry))
                stop += slot >= 0
        for entry in range(start, stop):
            value, slot = load_scalar(values, entry) * load_scalar(factors, i), load_scalar(indices, entry)
            store_scalar(values, entry, value)
            store_scalar(maxima, slot, max(load_scalar(maxima, slot), abs(value)))
        indptr[i + 1] = stop
    return BlockEntries(indptr, indices, values, dense_count)


@kernel
def add_outer_products(entries: BlockEntries, scale: np.ndarray, gram: np.ndarray, dense_columns: np.ndarray) -> None:
    """Round the values times `scale` in place, and add the product of each pair of a row's.

    gram: (slots, slots) gets a pair of sparse slots in one of its two triangles, or on its diagonal.
    dense_columns: (slots, dense slots rounded up to 16) gets the pairs with a dense slot.
    """
    indptr, slots, values, dense_count = entries
    for i in range(len(indptr) - 1):
        start, stop = indptr[i], indptr[i + 1]
        for entry in range(start, stop):
            scaled = load_scalar(values, entry) * load_scalar(scale, load_scalar(slots, entry))
            store_scalar(values, entry, np.rint(scaled))
        for j in range(0, dense_count, VECTOR_WIDTH):
            dense_values = load(values, start + j, dense_count - j)
            for entry in range(start, stop):
                index = load_scalar(slots, entry) * dense_columns.shape[1] + j
                running = load(dense_columns, index, VECTOR_WIDTH)
                store(dense_columns, index, VECTOR_WIDTH, fma(dense_values, load_scalar(values, entry), running))
        for entry in range(start + dense_count, stop):
            value, offset = load_scalar(values, entry), load_scalar(slots, entry) * len(gram)
            for other in range(start + dense_count, entry + 1):
                index = offset + load_scalar(slots, other)
                store_scalar(gram, index, fma(value, load_scalar(values, other), load_scalar(gram, index)))
