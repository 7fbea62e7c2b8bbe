"""LLVM intrinsics for text-parsing kernels that numba does not provide."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from mpisgd.runtime.jit import inline

WINDOW = 64  # bytes, one for each bit of a mask


@inline
def load_byte(text: np.ndarray, position: int) -> Any:
    """Return `text[position]` without numba's negative-index check."""
    return np.int64(text[np.uint64(position)])


def _make_zero_counter(instruction: str) -> Any:
    def count_zeros(typing_context: Any, word: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return getattr(builder, instruction)(values[0], ir.IntType(1)(0))

        return types.int64(types.uint64), generate_code

    return intrinsic(count_zeros)


count_leading_zeros, count_trailing_zeros = _make_zero_counter("ctlz"), _make_zero_counter("cttz")


@intrinsic
def load_word(typing_context: Any, text: Any, position: Any) -> Any:
    """Return text[position : position + 8] as one uint64, without a bounds check."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.gep(context.make_array(text)(context, builder, values[0]).data, [values[1]])
        return builder.load(builder.bitcast(pointer, ir.IntType(64).as_pointer()), align=1)

    return types.uint64(text, types.int64), generate_code


@intrinsic
def _match_full_window(typing_context: Any, text: Any, position: Any, byte: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector_type = ir.VectorType(ir.IntType(8), WINDOW)
        pointer = builder.gep(context.make_array(text)(context, builder, values[0]).data, [values[1]])
        window = builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=1)
        pattern = builder.insert_element(vector_type(None), values[2], ir.IntType(32)(0))
        pattern = builder.shuffle_vector(pattern, pattern, ir.VectorType(ir.IntType(32), WINDOW)(None))
        return builder.bitcast(builder.icmp_unsigned("==", window, pattern), ir.IntType(WINDOW))

    return types.uint64(text, types.int64, types.uint8), generate_code


@inline
def match_byte(byte: int, text: np.ndarray, position: int) -> np.uint64:
    """Return a bit mask whose bit i is set if text[position + i] == byte, for i < WINDOW."""
    if position + WINDOW <= len(text):
        return _match_full_window(text, position, np.uint8(byte))
    mask = np.uint64(0)
    for index in range(len(text) - position):
        mask |= np.uint64(load_byte(text, position + index) == byte) << np.uint64(index)
    return mask
