"""Writing rows as LIBSVM, Vowpal Wabbit or CSV text with six decimals, which is too slow in plain Python."""

from pathlib import Path

import numba
import numpy as np

from benchmarks.synthetic import Matrix, convert_to_csr

_BLOCK_ENTRY_COUNT = 2_000_000
_MAX_ENTRY_BYTES = 32
_SPACE, _COMMA, _COLON, _BAR, _MINUS, _POINT, _ZERO, _NEWLINE = b" ,:|-.0\n"


# Each _write function stores at `offset`, and returns the offset after what it stored.
@numba.njit
def _write_byte(text: np.ndarray, offset: int, byte: int) -> int:
    text[offset] = byte
    return offset + 1


@numba.njit
def _write_integer(text: np.ndarray, offset: int, number: int, digit_count: int) -> int:
    """Pad with zeros to at least `digit_count` digits."""
    while number >= 10**digit_count:
        digit_count += 1
    for index in range(offset + digit_count - 1, offset - 1, -1):
        text[index] = _ZERO + number % 10
        number //= 10
    return offset + digit_count


@numba.njit
def _write_decimal(text: np.ndarray, offset: int, value: float) -> int:
    integer_part, millionths = divmod(round(abs(value) * 1e6), 10**6)
    offset = _write_integer(text, _write_byte(text, offset, _MINUS) if value < 0 else offset, integer_part, 1)
    return _write_integer(text, _write_byte(text, offset, _POINT), millionths, 6) if millionths else offset


@numba.njit
def _format_rows(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, labels: np.ndarray, is_csv: bool, is_vowpal: bool
) -> np.ndarray:
    text, offset = np.empty(_MAX_ENTRY_BYTES * (len(values) + len(labels)), np.uint8), 0
    for row, label in enumerate(labels):
        offset = _write_decimal(text, offset, label)
        if is_vowpal:
            offset = _write_byte(text, _write_byte(text, offset, _SPACE), _BAR)
        for entry in range(indptr[row], indptr[row + 1]):
            offset = _write_byte(text, offset, _COMMA if is_csv else _SPACE)
            if not is_csv:
                offset = _write_byte(text, _write_integer(text, offset, indices[entry] + 1, 1), _COLON)
            offset = _write_decimal(text, offset, values[entry])
        offset = _write_byte(text, offset, _NEWLINE)
    return text[:offset]


def write_text_file(path: Path, X: Matrix, labels: np.ndarray) -> None:
    """The suffix selects the format: .svm, .vw, or .csv, which requires a dense `X` and names the labels y."""
    is_csv, is_vowpal = path.suffix == ".csv", path.suffix == ".vw"
    step = max(1, _BLOCK_ENTRY_COUNT * len(labels) // X.size)
    with path.open("wb") as file:
        if is_csv:
            file.write(",".join(["y", *(f"x{column}" for column in range(X.shape[1]))]).encode() + b"\n")
        for start in range(0, len(labels), step):
            block, targets = convert_to_csr(X[start : start + step]), labels[start : start + step].astype(np.float32)
            file.write(_format_rows(block.indptr, block.indices, block.data, targets, is_csv, is_vowpal))
