"""Zero-copy conversion between Arrow and NumPy.

`pyarrow.array` and related functions import pandas if it is installed, which takes longer than a small job.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

type Array = Any  # a pyarrow.Array, which has no type stubs


def from_numpy(values: np.ndarray) -> Array:
    """Return a 1-D numeric array as an Arrow array."""
    values = np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def to_numpy(array: Array, dtype: Any) -> np.ndarray:
    """Return a view of an Arrow array whose elements have `dtype`. Nulls have arbitrary values."""
    return np.frombuffer(array.buffers()[1] or b"", dtype)[array.offset : array.offset + len(array)]


def to_mask(array: Array) -> np.ndarray:
    """Return an Arrow boolean array without nulls as a NumPy mask."""
    return to_numpy(array.cast(pa.uint8()), bool)


def from_strings(items: Sequence[str]) -> Array:
    encoded = [item.encode(errors="replace") for item in items]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


def repeat_string(text: str, count: int) -> Array:
    return take(from_strings([text]), np.zeros(count, np.int32))


def scalar(text: str) -> Any:
    return from_strings([text])[0]


def take(array: Array, indices: np.ndarray) -> Array:
    return array.take(from_numpy(indices))


def text_buffers(cells: Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the read-only `text` and `offsets` of a string array: cell i is text[offsets[i]:offsets[i + 1]]."""
    _, offsets, text = cells.buffers()
    views = np.frombuffer(text or b"", np.uint8), np.frombuffer(offsets or bytes(4), np.int32)
    for view in views:
        view.flags.writeable = False  # so that a kernel is compiled for one array type only
    return views[0], views[1][cells.offset : cells.offset + len(cells) + 1]
