"""Sixteen floats as one value in a kernel, with the operators of a scalar.

Kernels spell out their vector code, for two reasons. LLVM's own vectoriser gives up on short rows.
And a sum is taken in one fixed order, so its bits do not depend on where a row lies. LLVM maps the
lanes to whatever vector registers the processor has. A scalar operand is converted to the lanes' type.

Memory is addressed by flat offsets from an array's first element, without any check.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

VECTOR_WIDTH = 16
type Vector = Any

_INT32 = ir.IntType(32)


class _VectorType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"lanes({dtype})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), VECTOR_WIDTH))


def _call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments)


def _get_type_suffix(kind: Any) -> str:
    return f"v{VECTOR_WIDTH}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


def _broadcast(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, VECTOR_WIDTH), ir.Undefined)
    first = builder.insert_element(empty, scalar, _INT32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_INT32, VECTOR_WIDTH)(None))


def _convert(context: Any, builder: Any, value: Any, source: Any, target: Any) -> Any:
    if not isinstance(target, _VectorType):
        return context.cast(builder, value, source, target)
    if not isinstance(source, _VectorType):
        return _broadcast(builder, context.cast(builder, value, source, target.dtype))
    if source == target:
        return value
    resize = builder.fpext if source.dtype.bitwidth < target.dtype.bitwidth else builder.fptrunc
    return resize(value, context.get_value_type(target))


def _get_common_type(*kinds: Any) -> Any:
    """Return the widest vector type among `kinds`, or else the widest float."""
    lanes = [kind for kind in kinds if isinstance(kind, _VectorType)]
    if lanes:
        return max(lanes, key=lambda kind: kind.dtype.bitwidth)
    return types.float32 if all(kind == types.float32 for kind in kinds) else types.float64


def _define_elementwise(emit: Callable[..., Any], *kinds: Any, result: Any = None) -> Any:
    """Return the signature and code of `emit(builder, *operands)`, on operands converted to their common type."""
    common = _get_common_type(*kinds)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = (_convert(context, builder, *pair, common) for pair in zip(values, kinds, strict=True))
        return emit(builder, *operands)

    return (result or common)(*kinds), generate


def _emit_math(name: str) -> Callable[..., Any]:
    return lambda builder, *values: _call_llvm(
        builder, f"{name}.{_get_type_suffix(values[0].type)}", values[0].type, *values
    )


def _define_operator(python: Callable[..., Any], emit: Callable[..., Any], result: Any = None) -> None:
    """Give lanes a Python operator, as bare instructions: numba's `overload` would compile a function for each."""

    @infer_global(python)
    class Typing(AbstractTemplate):
        def generic(self, kinds: Any, _: Any) -> Any:
            return _define_elementwise(emit, *kinds, result=result)[0] if _VectorType in map(type, kinds) else None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _define_elementwise(emit, *signature.args)[1](context, builder, signature, values)

    lanes, scalar = _VectorType, types.Number
    for kinds in ((lanes,), (lanes, lanes), (lanes, scalar), (scalar, lanes)):
        lower_builtin(python, *kinds)(generate)


def _emit_comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


_define_operator(operator.neg, ir.IRBuilder.fneg)
_define_operator(abs, _emit_math("fabs"))
_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
for _python, _symbol in ((operator.lt, "<"), (operator.gt, ">"), (operator.eq, "==")):
    _define_operator(_python, _emit_comparison(_symbol), _VectorType(types.boolean))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once. It takes scalars too."""
    return _define_elementwise(_emit_math("fma"), a, b, c)


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return _define_elementwise(_emit_math("sqrt"), a)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """Return the elementwise maximum, or `a` if either is NaN."""
    return _define_elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a), a, b)


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    """Return the elementwise minimum, or `a` if either is NaN."""
    return _define_elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a), a, b)


@intrinsic
def where(_: Any, condition: Any, a: Any, b: Any) -> Any:
    """`a` where a comparison of lanes holds, else `b`. Two scalars give float64 lanes."""
    common = _get_common_type(a, b) if _VectorType in (type(a), type(b)) else _VectorType(types.float64)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        yes, no = (_convert(context, builder, *pair, common) for pair in zip(values[1:], (a, b), strict=True))
        return builder.select(values[0], yes, no)

    return common(condition, a, b), generate


@intrinsic
def cast_like(_: Any, value: Any, array: Any) -> Any:
    """Convert a scalar or a vector to a vector of `array`'s element type."""
    target = _VectorType(array.dtype)
    return target(value, array), lambda context, builder, _, values: _convert(
        context, builder, values[0], value, target
    )


@intrinsic
def reduce_sum(_: Any, lanes: Any) -> Any:
    """Return the pairwise sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rest = values[0]
        while (half := rest.type.count // 2) > 0:
            picks = (ir.VectorType(_INT32, half)(list(range(first, first + half))) for first in (0, half))
            rest = builder.fadd(*(builder.shuffle_vector(rest, rest, pick) for pick in picks))
        return builder.extract_element(rest, _INT32(0))

    return lanes.dtype(lanes), generate


def _define_bitwise(operation: Callable[..., Any]) -> Any:
    """Return an intrinsic that applies an integer operation to the bit patterns of float64 lanes."""

    def define(_: Any, lanes: Any, operand: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            bits = builder.bitcast(values[0], ir.VectorType(ir.IntType(64), VECTOR_WIDTH))
            return builder.bitcast(operation(builder, bits, _broadcast(builder, values[1])), values[0].type)

        return lanes(lanes, types.int64), generate

    return intrinsic(define)


bitwise_and = _define_bitwise(ir.IRBuilder.and_)
bitwise_or = _define_bitwise(ir.IRBuilder.or_)
shift_left = _define_bitwise(ir.IRBuilder.shl)
shift_right = _define_bitwise(ir.IRBuilder.lshr)


def get_element_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Return the address of an element. The first two arguments are an array and a flat offset."""
    return builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]])


def _make_prefix_mask(builder: Any, count: Any) -> Any:
    """Return a mask of the first `count` lanes."""
    count = builder.select(builder.icmp_signed("<", count, count.type(VECTOR_WIDTH)), count, count.type(VECTOR_WIDTH))
    positions = ir.VectorType(_INT32, VECTOR_WIDTH)(list(range(VECTOR_WIDTH)))
    return builder.icmp_signed("<", positions, _broadcast(builder, builder.trunc(count, _INT32)))


@intrinsic
def load(_: Any, array: Any, offset: Any, count: Any) -> Any:
    """Load up to 16 of the `count` elements from `offset` on. Lanes past them are zero, and read no memory."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = context.get_value_type(signature.return_type)
        pointer = builder.bitcast(get_element_pointer(context, builder, signature, values), kind.as_pointer())
        mask = _make_prefix_mask(builder, values[2])
        return _call_llvm(
            builder, f"masked.load.{_get_type_suffix(kind)}.p0", kind, pointer, _INT32(1), mask, kind(None)
        )

    return _VectorType(array.dtype)(array, types.int64, types.int64), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, count: Any, value: Any) -> Any:
    """Write the first `count` lanes of `value` (all 16, if more) from `offset` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = _convert(context, builder, values[3], value, _VectorType(array.dtype))
        pointer = builder.bitcast(get_element_pointer(context, builder, signature, values), lanes.type.as_pointer())
        name, count = f"masked.store.{_get_type_suffix(lanes.type)}.p0", values[2]

        def write(count: Any) -> None:
            _call_llvm(builder, name, ir.VoidType(), lanes, pointer, _INT32(1), _make_prefix_mask(builder, count))

        if "+avx512f" in context.codegen().magic_tuple()[2]:
            write(count)
        else:  # AVX2's masked store is slow on AMD, and a constant mask becomes a plain store
            is_full = builder.icmp_signed(">=", count, count.type(VECTOR_WIDTH))
            with builder.if_else(is_full, likely=True) as (full, partial):
                with full:
                    write(count.type(VECTOR_WIDTH))
                with partial:
                    write(count)
        return context.get_dummy_value()

    return types.none(array, types.int64, types.int64, value), generate


@intrinsic
def load_scalar(_: Any, array: Any, offset: Any) -> Any:
    """Load one element, without the test for a negative index that numba's indexing makes."""
    return array.dtype(array, types.int64), lambda *call: call[1].load(get_element_pointer(*call))


@intrinsic
def store_scalar(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """Write one element."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], get_element_pointer(context, builder, signature, values))
        return context.get_dummy_value()

    return types.none(array, types.int64, array.dtype), generate


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch an element's cache line. An offset outside the array does not fault."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.bitcast(get_element_pointer(context, builder, signature, values), cgutils.voidptr_t)
        _call_llvm(builder, "prefetch.p0", ir.VoidType(), pointer, _INT32(0), _INT32(3), _INT32(1))
        return context.get_dummy_value()

    return types.none(array, types.int64), generate
