"""Sums whose bits do not depend on the order or the grouping of their terms."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpisgd.runtime.communicator import Communicator
from mpisgd.runtime.jit import kernel
from mpisgd.runtime.reproducible_sum import ExactSum, compute_rounding_constant, quantize, set_sticky_bit, sum_exactly
from mpisgd.runtime.simd import cast_like, fma, load, reduce_sum


@given(st.lists(st.floats(-1e300, 1e300), max_size=50), st.integers(1, 5))
def test_exact_sum_is_correctly_rounded_in_any_grouping(values, group_count):
    accumulator = ExactSum()
    for group in np.array_split(np.array(values[::-1]), group_count):
        accumulator.add(group)
    assert accumulator.total(Communicator()) == sum_exactly(np.array(values), Communicator()) == math.fsum(values)


@pytest.mark.parametrize("values", [[np.nan], [np.inf, 1], [np.inf, -np.inf], [1.7e308, 1.7e308]])
def test_exact_sum_is_not_finite_after_overflow_or_nan(values):
    assert not math.isfinite(sum_exactly(np.array(values), Communicator()))


@given(st.lists(st.floats(-1e100, 1e100), min_size=1, max_size=50))
def test_quantized_terms_add_without_rounding(values):
    bound = math.fsum(map(abs, values))
    terms = quantize(np.array(values), compute_rounding_constant(bound))
    assert np.cumsum(terms)[-1] == np.cumsum(terms[::-1])[-1] == math.fsum(terms)
    assert abs(terms - values).max() <= bound * 2.0**-50


@kernel
def accumulate_products(factors, values, rounding_constant):
    accumulator = cast_like(rounding_constant, values)
    for index in range(len(values)):
        accumulator = fma(set_sticky_bit(load(factors, index, 1)), load(values, index, 1), accumulator)
    return reduce_sum(accumulator - rounding_constant)


def test_accumulated_products_do_not_depend_on_order_or_partition():
    """Every product is halfway between two grid points, where rounding to even would depend on the accumulator."""
    rng = np.random.default_rng(0)
    rounding_constant = float(compute_rounding_constant(1.0))
    grid = np.spacing(rounding_constant)
    factors, values = rng.choice([-0.5, 0, 0.5], 1000), (2 * rng.integers(0, 1000, 1000) + 1) * grid
    totals = set()
    for rank_count in range(1, 9):
        shards = np.array_split(rng.permutation(1000), rank_count)
        totals.add(sum(accumulate_products(factors[rows], values[rows], rounding_constant) for rows in shards))
    [total] = totals
    assert abs(total - math.fsum(factors * values)) <= 500 * grid
