"""Spin-waiting between the threads of a kernel. An SGD step is shorter than a thread takes to wake up."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from mpisgd.runtime.jit import inline
from mpisgd.runtime.simd import get_element_pointer

_SPINS_PER_YIELD = 2**14


@intrinsic
def _load_acquire(_: Any, counters: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(get_element_pointer(context, builder, signature, values), "acquire", 8)

    return types.int64(counters, types.int64), generate


@intrinsic
def publish_counter(_: Any, counters: Any, index: Any, value: Any) -> Any:
    """Set the int64 `counters[index]`. A thread that sees `value` also sees all earlier writes of this one."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store_atomic(values[2], get_element_pointer(context, builder, signature, values), "release", 8)
        return context.get_dummy_value()

    return types.none(counters, types.int64, types.int64), generate


@intrinsic
def _yield_processor(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.IntType(32), []), "sched_yield")
        return builder.call(function, [])

    return types.int32(), generate


@inline
def wait_for_counter(counters: np.ndarray, index: int, minimum: int) -> None:
    """Spin until `counters[index]` is at least `minimum`, yielding now and then in case cores are oversubscribed."""
    spin_count = 0
    while _load_acquire(counters, index) < minimum:
        spin_count += 1
        if spin_count % _SPINS_PER_YIELD == 0:
            _yield_processor()
