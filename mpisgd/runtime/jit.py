"""Declaring kernels, and calling them cheaply from Python or from each other."""

from collections.abc import Callable
from functools import lru_cache, partial, wraps
from typing import Any, cast

import numba
from llvmlite import ir
from numba.core import types
from numba.core.types.containers import BaseNamedTuple, StructRef
from numba.experimental import structref
from numba.extending import intrinsic, overload_method, register_jitable

from mpisgd.runtime.kernel_cache import KernelCache

_INLINE = {"forceinline": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` on first use, cached on disk.

    There is no fastmath: a row's rounding must not depend on its index in a rank's shard.
    """
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    dispatcher._cache = KernelCache(function)
    return cast(F, dispatcher)


def inline[F: Callable[..., Any]](function: F) -> F:
    """Inline `function` into the kernels that call it. In Python it remains an ordinary function.

    It does no reference counting, which would cost more than its work: it may not allocate or return arrays.
    """
    return cast(F, register_jitable(**_INLINE)(function))


def inline_methods[T](protocol: T) -> T:
    """Let kernels call a protocol's methods on named tuples, as if `@inline`: one kernel serves several classes."""

    def register(method: Callable[..., Any]) -> None:
        @wraps(method)  # numba reads the signature
        def select_implementation(self: Any, *arguments: Any) -> Any:
            return getattr(self.instance_class, method.__name__, None)

        overload_method(BaseNamedTuple, method.__name__, jit_options=_INLINE, strict=False)(select_implementation)

    for name, method in vars(protocol).items():
        if not name.startswith("_"):
            register(method)
    return protocol


@structref.register
class _KernelArgumentsType(StructRef):
    pass


class KernelArguments(structref.StructRefProxy):
    """A named tuple already in numba's native form, so that passing it costs nothing. Read it as `.arguments`."""

    arguments: Any


structref.define_proxy(KernelArguments, _KernelArgumentsType, ["arguments"])


@kernel
def pack_arguments(arguments: Any) -> KernelArguments:
    return KernelArguments(arguments)


@lru_cache(maxsize=None, typed=True)
def _compile_entry_point(function: Any, packed_type: Any, *example: float) -> Callable[..., Any]:
    return function.compile((packed_type, *map(numba.typeof, example)))


def bind_kernel(function: Callable[..., Any], packed: KernelArguments, *example: float) -> Callable[..., Any]:
    """Return `function(packed, ...)`, compiled for the types of `example` and called without numba's dispatch.

    A call takes about 0.1 microseconds, where one with a dozen arrays takes ten times that.
    """
    return partial(_compile_entry_point(function, packed._numba_type_, *example), packed)


def compile_function_pointer(function: Callable[..., Any], name: str, *example: object) -> int:
    """Compile `function` for arguments typed like `example`, and return its address for `call_function_pointer`.

    Calling losses and optimizers by address compiles each once, not once for every kernel that uses it.
    `name` distinguishes the closures of one function in the cache.
    """
    signature = tuple(numba.typeof(argument) for argument in example)
    if (name, signature) not in _addresses:
        function.__qualname__ = name
        compiled = cast(Any, kernel(function))
        compiled.compile(signature)
        result = compiled.overloads[signature]
        _addresses[name, signature] = (
            compiled,
            result.library.get_pointer_to_function(result.fndesc.mangled_name),
        )
    return _addresses[name, signature][1]


_addresses: dict[tuple[str, tuple], tuple[object, int]] = {}  # the dispatcher keeps the code alive


@intrinsic
def call_function_pointer(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the function at `address`, which returns nothing, with a tuple typed exactly as it was compiled for."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        argument_types = tuple(arguments)
        pointer = builder.inttoptr(
            values[0], ir.PointerType(context.call_conv.get_function_type(types.none, argument_types))
        )
        unpacked = [builder.extract_value(values[1], i) for i in range(len(argument_types))]
        context.call_conv.call_function(builder, pointer, types.none, argument_types, unpacked)
        return context.get_dummy_value()

    return types.none(address, arguments), generate
