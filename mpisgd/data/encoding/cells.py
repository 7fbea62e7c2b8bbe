"""Kernels over the cells of an Arrow string array, given as `arrow.text_buffers` returns it."""

from typing import Any

import numpy as np

from mpisgd.data import arrow
from mpisgd.data.bits import count_trailing_zeros, load_byte, load_word
from mpisgd.data.decimals import read_decimal
from mpisgd.runtime.jit import inline, kernel

MISSING_KEY = 0
_SPACE, _QUOTE, _ZERO, _NINE, _MINUS = b' "09-'
_BYTE_ONES = 0x0101010101010101
_TOP_BITS = np.uint64(0x80 * _BYTE_ONES)
_POWERS_OF_TEN = 10.0 ** np.arange(9)
_NO = int.from_bytes(b"no", "little")
_FILTER_SIZE = 4096
_LENGTH_FACTOR = np.uint64(0xD6E8FEB86659FD93)


def is_ascii(cells: arrow.Array) -> bool:
    text, offsets = arrow.text_buffers(cells)
    return bool(text[offsets[0] : offsets[-1]].max(initial=0) < 128)


@inline
def _load_offsets(offsets: np.ndarray, cell: int) -> tuple[Any, Any]:
    return np.int64(offsets[np.uint64(cell)]), np.int64(offsets[np.uint64(cell + 1)])


@inline
def find_cell_bounds(text: np.ndarray, offsets: np.ndarray, cell: int) -> tuple[Any, Any]:
    """Return where a cell starts and stops, without padding, control characters or quotes at its ends."""
    start, stop = _load_offsets(offsets, cell)
    while start < stop and ((text[np.uint64(start)] <= _SPACE) | (text[np.uint64(start)] == _QUOTE)):
        start += 1
    while start < stop and ((text[np.uint64(stop - 1)] <= _SPACE) | (text[np.uint64(stop - 1)] == _QUOTE)):
        stop -= 1
    return start, stop


@inline
def _is_digits(text: np.ndarray, start: int, stop: int) -> bool:
    while start < stop and _ZERO <= load_byte(text, start) <= _NINE:
        start += 1
    return start == stop


@inline
def _mask_bytes(count: int) -> np.uint64:
    """Return a mask of the low `count` bytes, for 0 <= count <= 8. A single shift by 64 would be undefined."""
    return ~(~np.uint64(0) << np.uint64(4 * count) << np.uint64(4 * count))


@inline
def _parse_short_decimal(text: np.ndarray, start: int, stop: int, decimal_point: int) -> tuple[float, bool]:
    """Parse a blank, or an optional minus and up to eight digits and points, in one word and without branches.

    Return the value, and whether the cell has that form and no zero padding. Nine bytes must be readable.
    """
    first = load_byte(text, start)
    is_negative = (first == _MINUS) & (start < stop)
    length = min(stop - start - is_negative, 8)
    # The last character goes to the top byte, so that the cleared low bytes are leading zeros.
    digits = load_word(text, start + is_negative) ^ np.uint64(_ZERO * _BYTE_ONES)
    digits = digits << np.uint64(32 - 4 * length) << np.uint64(32 - 4 * length)
    non_digits = (((digits + np.uint64(0x76 * _BYTE_ONES)) | digits) & _TOP_BITS) >> np.uint64(7)
    has_point = non_digits != 0
    is_valid = (digits & (non_digits * np.uint64(255))) == non_digits * np.uint64(decimal_point ^ _ZERO)
    is_valid &= (non_digits & (non_digits - np.uint64(1)) == 0) & (stop - start - is_negative <= 8)
    is_valid &= ((length > has_point) | (start == stop)) & (has_point | (first != _ZERO) | (length <= 1))
    integer_part = digits & (non_digits - np.uint64(has_point))
    digits = (digits & ~(non_digits * np.uint64(255))) + integer_part * np.uint64(255)  # moves it over the point
    digits = (digits * np.uint64(10 * 2**8 + 1) >> np.uint64(8)) & np.uint64(0x00FF00FF00FF00FF)
    digits = (digits * np.uint64(100 * 2**16 + 1) >> np.uint64(16)) & np.uint64(0x0000FFFF0000FFFF)
    digits = digits * np.uint64(10000 * 2**32 + 1) >> np.uint64(32)
    fraction_length = 7 - (count_trailing_zeros(non_digits | np.uint64(2**63)) >> 3)
    # A blank gives 0 / 0, which is NaN.
    divisor = _POWERS_OF_TEN[np.uint64(fraction_length)] * ((start < stop) - 2 * is_negative)
    return np.int64(digits) / divisor, is_valid


@kernel
def parse_decimals(
    text: np.ndarray, offsets: np.ndarray, decimal_point: int, values: np.ndarray, irregular: np.ndarray
) -> int:
    """Fill `values`, with NaN for all but plain finite numbers.

    List in `irregular` the other non-blank cells and the zero-padded integers, and return their count.
    """
    count = 0
    for cell in range(len(values)):
        start, stop = _load_offsets(offsets, cell)
        if (stop - start <= 9) & (start + 9 <= len(text)):
            values[cell], is_valid = _parse_short_decimal(text, start, stop, decimal_point)
            if is_valid:
                continue
        start, stop = find_cell_bounds(text, offsets, cell)
        value = np.nan
        if start < stop:
            value, end = read_decimal(text, start, stop, decimal_point)
            if end != stop or np.isinf(value):
                value, irregular[count] = np.nan, cell
                count += 1
            elif (load_byte(text, start) == _ZERO) & (value >= 1) and _is_digits(text, start, stop):
                irregular[count] = cell
                count += 1
        values[cell] = value
    return count


@inline
def _strip_zero_fraction(text: np.ndarray, start: int, stop: int, decimal_point: int) -> int:
    """Return the end of the cell without a fraction of zeros, so that `12.00` equals `12`."""
    point = stop - 1
    while point > start and load_byte(text, point) == _ZERO:
        point -= 1
    if point == start or load_byte(text, point) != decimal_point:
        return stop
    return point if _is_digits(text, start + (load_byte(text, start) == _MINUS), point) else stop


@inline
def _load_prefix(text: np.ndarray, position: int, stop: int) -> np.uint64:
    """Return up to eight bytes of text[position:stop], little-endian, padded with zeros."""
    count = min(stop - position, 8)
    if position + 8 <= len(text):
        return load_word(text, position) & _mask_bytes(count)
    word = np.uint64(0)
    for byte in range(count):
        word |= np.uint64(load_byte(text, position + byte)) << np.uint64(8 * byte)
    return word


@inline
def _lower_word(word: np.uint64) -> np.uint64:
    """Lowercase A to Z in eight bytes. Each sum sets a byte's top bit if the byte is at least `A`, or above `Z`."""
    low = word & np.uint64(0x7F * _BYTE_ONES)
    from_a, past_z = low + np.uint64((0x80 - 65) * _BYTE_ONES), low + np.uint64((0x80 - 91) * _BYTE_ONES)
    return word | ((from_a & ~past_z & ~word & _TOP_BITS) >> np.uint64(2))


@inline
def mix_bits(key: np.uint64) -> np.uint64:
    key = (key ^ (key >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    key = (key ^ (key >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return key ^ (key >> np.uint64(32))


@inline
def _is_foldable(lowered_prefix: np.uint64, length: int) -> bool:
    """Codes of one or two letters, such as Co and CO, keep their case. `No` is not a code."""
    return (length > 2) | (lowered_prefix == np.uint64(_NO))


@inline
def _hash_cell(text: np.ndarray, offsets: np.ndarray, cell: int, fold_case: bool, decimal_point: int) -> np.uint64:
    """Return a cell's key, which is MISSING_KEY for a blank."""
    start, stop = find_cell_bounds(text, offsets, cell)
    is_folded = fold_case and _is_foldable(_lower_word(_load_prefix(text, start, stop)), stop - start)
    if stop - start > 2 and load_byte(text, stop - 1) == _ZERO:
        stop = _strip_zero_fraction(text, start, stop, decimal_point)
    key = np.uint64(stop - start) * _LENGTH_FACTOR
    while start < stop:
        word = _load_prefix(text, start, stop)
        key = mix_bits(key ^ (_lower_word(word) if is_folded else word))
        start += 8
    return key


@kernel
def compute_keys(
    text: np.ndarray,
    offsets: np.ndarray,
    fold_case: bool,
    decimal_point: int,
    missing_keys: np.ndarray,
    keys: np.ndarray,
) -> None:
    """Fill `keys`, with MISSING_KEY in place of those in `missing_keys`. Saved models rely on these values."""
    may_be_missing = np.zeros(_FILTER_SIZE, np.uint8)
    for missing_key in missing_keys:
        may_be_missing[missing_key % np.uint64(_FILTER_SIZE)] |= missing_key != MISSING_KEY
    for cell in range(len(keys)):
        start, stop = _load_offsets(offsets, cell)
        word = _load_prefix(text, start, stop)
        # A short cell without a byte below `/` has no padding, quote or decimal point, and needs no other branch.
        low_bytes = (word - np.uint64(ord("/") * _BYTE_ONES)) & ~word & _TOP_BITS & _mask_bytes(min(stop - start, 8))
        if (stop - start <= 8) & (low_bytes == 0):
            lowered = _lower_word(word)
            word = lowered if fold_case & _is_foldable(lowered, stop - start) else word
            key = mix_bits(np.uint64(stop - start) * _LENGTH_FACTOR ^ word)
        else:
            key = _hash_cell(text, offsets, cell, fold_case, decimal_point)
        if may_be_missing[key % np.uint64(_FILTER_SIZE)]:
            for missing_key in missing_keys:
                key = np.uint64(MISSING_KEY) if key == missing_key else key
        keys[cell] = key
