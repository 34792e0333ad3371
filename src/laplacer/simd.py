"""Fixed-width vectors of floats for numba, whose own vectoriser gives up on short or gathered loops.

Offsets count elements from the start of a C-contiguous array and are not checked. LLVM maps a vector
to whatever registers the machine has.
benchmarks/results/hifuse.md and graph_kernel.md show what this gains over plain numba.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, overload, register_model

_I32 = ir.IntType(32)
_literal = intrinsic(prefer_literal=True)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(
            manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.lanes)
        )


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """The address of the element that the first two arguments, an array and an offset, name."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(data, [context.cast(builder, args[1], signature.args[1], types.intp)])


def _shuffle(builder: Any, vector: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))


def _as_vector(context: Any, builder: Any, value: Any, given: Any, kind: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    scalar = context.cast(builder, value, given, kind.dtype)
    return _shuffle(
        builder, builder.insert_element(context.get_value_type(kind)(None), scalar, _I32(0)), [0] * kind.lanes
    )


@_literal
def full(_: Any, array: Any, value: Any, lanes: Any) -> Any:
    """`value` in every lane, in the precision of `array`."""
    kind = Vector(array.dtype, lanes.literal_value)
    return kind(array, value, lanes), lambda c, builder, _, args: _as_vector(c, builder, args[1], value, kind)


@_literal
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    kind = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = context.get_value_type(kind).as_pointer()
        return builder.load(builder.bitcast(_address(context, builder, signature, args), pointer), align=4)

    return kind(array, offset, lanes), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args)
        builder.store(args[2], builder.bitcast(address, args[2].type.as_pointer()), align=4)

    return (types.void(array, offset, vector), emit) if vector.dtype == array.dtype else None


@_literal
def gather(_: Any, array: Any, offset: Any, indices: Any, first: Any, lanes: Any) -> Any:
    """Lane k is `array[offset + indices[first + k]]`."""
    kind = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        base = _address(context, builder, signature, args)
        index = _address(context, builder, types.void(*signature.args[2:]), args[2:])
        vector = context.get_value_type(kind)(None)
        for lane in map(_I32, range(kind.lanes)):
            value = builder.load(builder.gep(base, [builder.load(builder.gep(index, [lane]))]))
            vector = builder.insert_element(vector, value, lane)
        return vector

    return kind(array, offset, indices, first, lanes), emit


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes, whose number is a power of two."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = args[0]
        while half := sums.type.count // 2:
            sums = builder.fadd(
                _shuffle(builder, sums, range(half)), _shuffle(builder, sums, range(half, 2 * half))
            )
        return builder.extract_element(sums, _I32(0))

    return vector.dtype(vector), emit


def _lanewise(rule: Any) -> Any:
    """A function of two operands, vectors or a vector and a scalar, from `rule(builder, a, b)`."""

    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        kind = a if isinstance(a, Vector) else b

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pairs = zip(args, signature.args, strict=True)
            return rule(
                builder, *(_as_vector(context, builder, value, given, kind) for value, given in pairs)
            )

        return kind(a, b), emit

    return apply


def _overload(instruction: str, *operators: Any) -> None:
    apply = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",)))

    def choose(a, b):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202 (numba compares signatures)
        return (lambda a, b: apply(a, b)) if isinstance(a, Vector) or isinstance(b, Vector) else None

    for function in operators:
        overload(function)(choose)


_overload("fadd", operator.add, operator.iadd)
_overload("fsub", operator.sub, operator.isub)
_overload("fmul", operator.mul, operator.imul)
_overload("fdiv", operator.truediv)


def _splat(like: Any, value: float) -> Any:
    return ir.Constant(like.type, [like.type.element(value)] * like.type.count)


one_if_zero = _lanewise(  # 1 where a is 0, and b elsewhere
    lambda builder, a, b: builder.select(builder.fcmp_ordered("==", a, _splat(a, 0)), _splat(a, 1), b)
)


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.sqrt.v{vector.lanes}f{vector.dtype.bitwidth}"
        kind = ir.FunctionType(args[0].type, [args[0].type])
        return builder.call(get_or_insert_function(builder.module, kind, name), args)

    return vector(vector), emit


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """e^x for x <= 0, as 2^k e^r with a Taylor series in r.

    It is 0 below e^-25 (float32) or e^-250, so that products of results never turn into slow subnormals.
    """
    bits = vector.dtype.bitwidth
    mantissa, bias, degree, floor = (52, 1023, 12, -250.0) if bits == 64 else (23, 127, 7, -25.0)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def multiply_add(a: Any, b: Any, c: Any) -> Any:
            return builder.fadd(builder.fmul(a, b, flags=("contract",)), c, flags=("contract",))

        (x,) = args
        rounder = _splat(x, 1.5 * 2**mantissa)  # adding it leaves k in the lowest bits
        shifted = multiply_add(x, _splat(x, 1 / math.log(2)), rounder)
        r = multiply_add(builder.fsub(shifted, rounder), _splat(x, -math.log(2)), x)
        series = _splat(x, 1 / math.factorial(degree))
        for power in reversed(range(degree)):
            series = multiply_add(series, r, _splat(x, 1 / math.factorial(power)))
        k = builder.bitcast(shifted, ir.VectorType(ir.IntType(bits), vector.lanes))
        scale = builder.bitcast(builder.shl(builder.add(k, _splat(k, bias)), _splat(k, mantissa)), x.type)
        tiny = builder.fcmp_ordered("<", x, _splat(x, floor))
        return builder.select(tiny, _splat(x, 0), builder.fmul(series, scale))

    return vector(vector), emit
