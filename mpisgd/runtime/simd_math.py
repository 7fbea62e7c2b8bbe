"""exp and log on float64 lanes, with a relative error of about 1e-15. The C library's take one value at a time."""

import math

from mpisgd.runtime.jit import inline
from mpisgd.runtime.simd import (
    Vector,
    bitwise_and,
    bitwise_or,
    fma,
    maximum,
    minimum,
    shift_left,
    shift_right,
    where,
)

_LN2 = math.log(2)
_LN2_REMAINDER = 2.3190468138462996e-17  # ln 2 - _LN2
_BIASED_ROUNDING = 2.0**52 + 1023  # adding it leaves an integer's float64 exponent field in the low bits
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(12, -1, -1))
_ATANH_SERIES = tuple(2 / k for k in range(19, 0, -2))


@inline
def _evaluate_polynomial(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    value = fma(x, coefficients[0], coefficients[1])
    for k in range(2, len(coefficients)):
        value = fma(value, x, coefficients[k])
    return value


@inline
def exp(x: Vector) -> Vector:
    """e**x = 2**k * e**r with |r| <= ln(2)/2. Arguments are clamped to [-200, 200], which avoids denormals."""
    x = minimum(maximum(x, -200.0), 200.0)
    biased = fma(x, 1 / _LN2, _BIASED_ROUNDING)
    k = biased - _BIASED_ROUNDING
    return _evaluate_polynomial(fma(k, -_LN2_REMAINDER, fma(k, -_LN2, x)), _EXP_SERIES) * shift_left(biased, 52)


@inline
def log(x: Vector) -> Vector:
    """ln(2**k * m) = k ln 2 + 2 atanh((m - 1) / (m + 1)) with m near 1, for positive normal x."""
    k = bitwise_or(shift_right(x, 52), 0x433 << 52) - _BIASED_ROUNDING
    m = bitwise_or(bitwise_and(x, 2**52 - 1), 1023 << 52)
    high = m > 1.4142135623730951
    m = where(high, m * 0.5, m)
    s = (m - 1.0) / (m + 1.0)
    return fma(where(high, k + 1.0, k), _LN2, s * _evaluate_polynomial(s * s, _ATANH_SERIES))
