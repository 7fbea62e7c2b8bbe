"""The SIMD vector type and its exp and log, against NumPy."""

import numpy as np
import pytest

from mpisgd.runtime import simd, simd_math
from mpisgd.runtime.jit import kernel
from mpisgd.runtime.simd import VECTOR_WIDTH, load, store

DTYPES = [np.float32, np.float64]


@kernel
def apply_operations(a, b, results):
    x, y, n = load(a, 0, VECTOR_WIDTH), load(b, 0, VECTOR_WIDTH), VECTOR_WIDTH
    selected = simd.where(x < y, x, 7.0) + simd.where(x > y, 1.0, y) + simd.where(x == y, x, y)
    vectors = x + y, x - y, x * y, 2.0 / y, -x, simd.sqrt(abs(x)), simd.maximum(x, y), simd.minimum(x, y), selected
    for index, vector in enumerate(vectors):
        store(results, index * n, n, vector)
    return simd.reduce_sum(y)


@pytest.mark.parametrize("dtype", DTYPES)
def test_operations_match_numpy_bit_for_bit(dtype):
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((2, VECTOR_WIDTH)) * 10.0 ** rng.integers(-4, 4, VECTOR_WIDTH)).astype(dtype)
    x[0], x[1] = y[0], np.nan
    selected = np.where(x < y, x, 7) + np.where(x > y, 1, y) + np.where(x == y, x, y)
    expected = np.array([x + y, x - y, x * y, 2 / y, -x, np.sqrt(abs(x)), np.maximum(x, y), np.minimum(x, y), selected])
    total = apply_operations(x, y, results := np.empty_like(expected))
    np.testing.assert_array_equal(results, expected)
    while len(y) > 1:
        y = y[: len(y) // 2] + y[len(y) // 2 :]
    assert total == y[0]


@kernel
def copy_partial_vector(source, count, loaded, stored):
    store(loaded, 0, VECTOR_WIDTH, load(source, 1, count))
    store(stored, 1, count, load(source, 1, VECTOR_WIDTH))
    simd.store_scalar(stored, len(stored) - 1, simd.load_scalar(source, 2))
    simd.prefetch(source, 2**40)


@pytest.mark.parametrize("dtype", DTYPES)
def test_load_and_store_touch_only_count_elements(dtype):
    source = np.arange(1, 41, dtype=dtype)
    for count in [*range(-1, VECTOR_WIDTH + 2), 2**32]:
        loaded, stored = np.full(VECTOR_WIDTH, -1.0), np.full(40, -1, dtype)
        copy_partial_vector(source, count, loaded, stored)
        copied = source[1 : 1 + np.clip(count, 0, VECTOR_WIDTH)].tolist()
        assert loaded.tolist() == copied + [0] * (VECTOR_WIDTH - len(copied))
        assert stored.tolist() == [-1, *copied] + [-1] * (38 - len(copied)) + [3]


@kernel
def apply_fma(values):
    x = load(values, 0, len(values))
    store(values, 0, len(values), simd.fma(x, x, -1.0))


def test_fma_rounds_once():
    apply_fma(values := np.array([1 + 2.0**-30]))
    assert values[0] == 2.0**-29 + 2.0**-60


@kernel
def apply_exp_and_log(exponents, arguments):
    for start in range(0, len(exponents), VECTOR_WIDTH):
        count = len(exponents) - start
        store(exponents, start, count, simd_math.exp(load(exponents, start, count)))
        store(arguments, start, count, simd_math.log(load(arguments, start, count)))


def test_exp_and_log_are_accurate_to_a_few_ulps():
    rng = np.random.default_rng(0)
    exponents = np.concatenate([rng.uniform(-200, 200, 5000), rng.normal(0, 1e-3, 5000), [0, -200, 200]])
    arguments = np.concatenate([10 ** rng.uniform(-300, 300, 5000), rng.normal(1, 1e-3, 5000), [1, 2**0.5, 2]])
    expected = np.exp(exponents), np.log(arguments)
    apply_exp_and_log(exponents, arguments)
    np.testing.assert_allclose([exponents, arguments], expected, rtol=1e-15)


def test_exp_saturates_instead_of_overflowing():
    apply_exp_and_log(exponents := np.array([-np.inf, -1e4, 1e4, np.inf]), np.ones(4))
    np.testing.assert_allclose(exponents, np.exp([-200, -200, 200, 200]), rtol=1e-15)
