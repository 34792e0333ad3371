"""The processor's prefetch hint, which numba does not offer. benchmarks/results/spmv.md has its gain."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function, voidptr_t
from numba.extending import intrinsic

_I32 = ir.IntType(32)


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start reading a contiguous array's element into the cache. An offset past its end is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.gep(data, [context.cast(builder, args[1], offset, types.intp)])
        kind = ir.FunctionType(ir.VoidType(), [voidptr_t, _I32, _I32, _I32])
        hint = get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(
            hint, [builder.bitcast(address, voidptr_t), _I32(0), _I32(3), _I32(1)]
        )  # read, keep, data

    return types.void(array, offset), emit
