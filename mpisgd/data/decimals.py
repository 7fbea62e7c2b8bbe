"""Decimal text to the nearest float64, inside kernels.

Short numbers take one exact multiplication or division (Clinger). The rest take the Eisel-Lemire method,
which is exact for up to 19 significant digits. Later digits are ignored, and subnormals read as zero.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from mpisgd.data.bits import count_leading_zeros, load_byte
from mpisgd.runtime.jit import inline

_MAX_DIGIT_COUNT = 19  # what a uint64 holds
_MIN_POWER, _MAX_POWER = -342, 308  # powers of ten beyond these give zero and infinity
_EXACT_POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])
_PLUS, _MINUS, _ZERO, _LOWER_E = b"+-0e"


def _compute_power_of_five(power: int) -> tuple[int, int]:
    """Return the leading 128 bits of 5**power as two words, rounded as the Eisel-Lemire proof requires."""
    five = 5 ** abs(power)
    if power >= 0:
        bits = five << 128
    else:
        bits = (1 << (five.bit_length() + 127 if power >= -27 else 2 * five.bit_length() + 128)) // five + 1
    return divmod(bits >> (bits.bit_length() - 128), 1 << 64)


_POWERS_OF_FIVE = np.array([_compute_power_of_five(power) for power in range(_MIN_POWER, _MAX_POWER + 1)], np.uint64)


@intrinsic
def _multiply_high(typing_context: Any, left: Any, right: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(builder.zext(values[0], wide), builder.zext(values[1], wide))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.uint64(types.uint64, types.uint64), generate_code


@inline
def _round_to_float(digits: np.uint64, power: int) -> float:
    """Return digits * 10**power, correctly rounded."""
    if digits == 0 or power < _MIN_POWER:
        return 0.0
    if power > _MAX_POWER:
        return np.inf
    shift = count_leading_zeros(digits)
    digits <<= np.uint64(shift)
    high = _multiply_high(digits, _POWERS_OF_FIVE[power - _MIN_POWER, 0])
    low = digits * _POWERS_OF_FIVE[power - _MIN_POWER, 0]
    carry = _multiply_high(digits, _POWERS_OF_FIVE[power - _MIN_POWER, 1])
    if high & np.uint64(0x1FF) == 0x1FF:
        low += carry
        high += np.uint64(low < carry)
    extra_bit_count = np.uint64(9) + (high >> np.uint64(63))
    mantissa = np.int64(high >> extra_bit_count)  # 54 bits: the last one decides the rounding
    exponent = ((217706 * power) >> 16) + np.int64(extra_bit_count) - shift + 1077
    if low <= 1 and -4 <= power <= 23 and mantissa & 3 == 1 and np.uint64(mantissa) << extra_bit_count == high:
        mantissa -= 1  # exactly halfway: round to even
    if exponent <= 0:
        return 0.0
    if exponent >= 2047:
        return np.inf
    return np.int64(((exponent - 1) << 52) + ((mantissa + 1) >> 1)).view(np.float64)


@inline
def read_digits(text: np.ndarray, position: int, stop: int, number: np.uint64) -> tuple[np.uint64, int]:
    """Return `number` with the digits at `position` appended, modulo 2**64, and the position after them."""
    while position < stop:
        digit = np.uint64(load_byte(text, position) - _ZERO)
        if digit > np.uint64(9):
            break
        number = number * np.uint64(10) + digit
        position += 1
    return number, position


@inline
def _read_leading_digits(text: np.ndarray, start: int, stop: int) -> tuple[np.uint64, int]:
    """Return the leading significant digits of a long number, and the count of the remaining ones."""
    number, dropped_count = np.uint64(0), 0
    for position in range(start, stop):
        digit = np.uint64(load_byte(text, position) - _ZERO)
        if digit <= np.uint64(9):
            if number < np.uint64(10 ** (_MAX_DIGIT_COUNT - 1)):
                number = number * np.uint64(10) + digit
            else:
                dropped_count += 1
    return number, dropped_count


@inline
def read_decimal(text: np.ndarray, start: int, stop: int, decimal_separator: int) -> tuple[float, int]:
    """Return the number at the start of the non-empty text[start:stop] and its end, or `start` if there is none."""
    sign = load_byte(text, start)
    digits_start = start + ((sign == _MINUS) | (sign == _PLUS))
    digits, position = read_digits(text, digits_start, stop, np.uint64(0))
    digit_count, power = position - digits_start, 0
    if position < stop and load_byte(text, position) == decimal_separator:
        digits, end = read_digits(text, position + 1, stop, digits)
        power = position + 1 - end
        digit_count -= power
        position = end
    if digit_count == 0:
        return 0.0, start
    if digit_count > _MAX_DIGIT_COUNT:
        digits, dropped_count = _read_leading_digits(text, digits_start, position)
        power += dropped_count
    if position + 1 < stop and load_byte(text, position) | 32 == _LOWER_E:
        exponent_sign = load_byte(text, position + 1)
        digits_start = position + 1 + ((exponent_sign == _MINUS) | (exponent_sign == _PLUS))
        exponent, end = read_digits(text, digits_start, min(stop, digits_start + 9), np.uint64(0))
        if end > digits_start:
            power += np.int64(exponent) * (1 - 2 * (exponent_sign == _MINUS))
            position = end
    if digits <= np.uint64(2**53) and -22 <= power <= 0:
        value = np.int64(digits) / _EXACT_POWERS_OF_TEN[np.uint64(-power)]
    else:
        value = _round_to_float(digits, power)
    return value * (1 - 2 * (sign == _MINUS)), position
