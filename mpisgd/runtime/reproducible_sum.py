"""Sums whose bits do not depend on the order of their terms, and so not on the number of ranks or threads.

Terms that are multiples of one power of two (the grid) add without rounding while the sum stays under
2**53 grid steps, and exact addition is associative. There are three forms:

- A kernel's accumulator starts at `compute_rounding_constant(bound)`, a number so large that float64's own spacing
  there is the grid. `fma(set_sticky_bit(a), x, accumulator)` then rounds a*x to the grid and adds it in one
  instruction. Subtracting the constant leaves a multiple of the grid, which Allreduce adds exactly.
- `quantize_columns` rounds an array, so that NumPy and Allreduce may add it in any order.
- `ExactSum` needs no bound, loses nothing, and is slower.
"""

from fractions import Fraction

import numpy as np

from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.jit import inline, kernel
from mpisgd.runtime.simd import VECTOR_WIDTH, Vector, bitwise_or, cast_like, load, maximum, reduce_sum, store, where


def compute_rounding_constant(bound: np.ndarray | float) -> np.ndarray:
    """Return the initial value of accumulators whose terms' magnitudes sum to at most `bound`.

    It is 1.5 * 2**e with bound < 2**(e - 2), so an accumulator never leaves [2**e, 2**(e + 1)),
    and the grid is 2**(e - 52).
    """
    if np.size(bound) < 2048:
        return np.ldexp(1.5, np.frexp(bound)[1] + 2)
    # The same from the exponent bits, ten times as fast. A bound of zero counts as 1/2, as in frexp.
    powers = (np.asarray(bound, np.float64).view(np.int64) & (0x7FF << 52)).view(np.float64)
    powers[powers == 0] = 0.5
    return np.multiply(powers, 12, out=powers)


@inline
def set_sticky_bit(value: Vector) -> Vector:
    """Set the last mantissa bit of float64 lanes that are not zero.

    A product with such a value has bits far below the grid, so it is never halfway between two grid points.
    A tie would round to even, and so depend on the accumulator's value.
    """
    return where(value == 0.0, 0.0, bitwise_or(value, 1))


@inline
def quantize(value: Vector, rounding_constant: Vector) -> Vector:
    """Round `value` to the grid of `rounding_constant`."""
    return (value + rounding_constant) - rounding_constant


def quantize_columns(values: np.ndarray, global_row_count: int, communicator: Communicator) -> np.ndarray:
    """Round float64 `values` (rows, ...) in place, so that sums over all ranks' rows are exact (collective)."""
    max_abs = np.atleast_1d(np.maximum(values.max(axis=0, initial=0), -values.min(axis=0, initial=0)))
    constant = compute_rounding_constant(global_row_count * communicator.allreduce_max(max_abs))
    values += constant
    values -= constant
    return values


@kernel
def _find_max_magnitudes(columns: np.ndarray) -> np.ndarray:
    """Return the largest magnitude of each of `columns` (columns, rows), ignoring NaN."""
    maxima, lanes, row_count = np.zeros(len(columns)), np.empty(VECTOR_WIDTH), columns.shape[1]
    for c in range(len(columns)):
        running = cast_like(0.0, columns)
        for i in range(0, row_count, VECTOR_WIDTH):
            running = maximum(running, abs(load(columns, c * row_count + i, row_count - i)))
        store(lanes, 0, VECTOR_WIDTH, running)
        for lane in lanes:
            maxima[c] = max(maxima[c], lane)
    return maxima


@kernel
def _sum_on_grids(columns: np.ndarray, constants: np.ndarray) -> np.ndarray:
    """Return the sum of each of `columns` (columns, rows), on the grid of its rounding constant."""
    sums, row_count = np.empty(len(columns)), columns.shape[1]
    for c in range(len(columns)):
        running = cast_like(0.0, columns)
        for i in range(0, row_count, VECTOR_WIDTH):
            running = running + quantize(load(columns, c * row_count + i, row_count - i), constants[c])
        sums[c] = reduce_sum(running)
    return sums


def sum_columns(values: np.ndarray, global_row_count: int, communicator: Communicator) -> np.ndarray:
    """Return the column sums of all ranks' `values`, on the grid of `quantize_columns` (collective)."""
    columns = np.require(np.atleast_2d(values.T), np.float64, ["C", "W"])
    max_abs = communicator.allreduce_max(_find_max_magnitudes(columns))
    return communicator.allreduce_sum(_sum_on_grids(columns, compute_rounding_constant(global_row_count * max_abs)))


_EXPONENT_COUNT = 2048
_LIMB_BITS = 18  # three limbs hold a mantissa, and leave int64 headroom for 2**45 terms


@kernel
def _add_by_exponent(bits: np.ndarray, bins: np.ndarray) -> None:
    for pattern in bits:
        exponent = (pattern >> 52) & (_EXPONENT_COUNT - 1)
        mantissa = (pattern & (2**52 - 1)) | (np.int64(exponent > 0) << 52)
        sign = 1 + 2 * (pattern >> 63) * (exponent < _EXPONENT_COUNT - 1)  # opposite infinities must not cancel
        for limb in range(3):
            bins[max(exponent, 1), limb] += sign * ((mantissa >> (_LIMB_BITS * limb)) & (2**_LIMB_BITS - 1))


class ExactSum:
    """The sum of float64 values added in any order on any ranks, rounded once at the end."""

    def __init__(self) -> None:
        self._bins = np.zeros((_EXPONENT_COUNT, 3), np.int64)

    def add(self, values: np.ndarray) -> None:
        _add_by_exponent(np.require(values, np.float64, ["C", "W"]).ravel().view(np.int64), self._bins)

    def total(self, communicator: Communicator) -> float:
        """Return the sum over all ranks (collective); infinity if a term or the sum is not finite."""
        bins = communicator.allreduce_sum(self._bins.copy())
        scaled = sum(int(bins[e, limb]) << int(e + _LIMB_BITS * limb) for e, limb in np.argwhere(bins).tolist())
        if bins[-1].any() or abs(scaled) >> (1075 + 1023):
            return float("inf")
        return float(Fraction(scaled, 1 << 1075))


def sum_exactly(values: np.ndarray, communicator: Communicator) -> float:
    """Return the correctly rounded sum of all ranks' `values` (collective)."""
    accumulator = ExactSum()
    accumulator.add(values)
    return accumulator.total(communicator)
