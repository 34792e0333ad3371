"""From ops' sizes to the kernels that they launch, and to the time that those take on a device."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from laplacer.cost.gpu import products
from laplacer.cost.gpu.coefficients import coefficients_for
from laplacer.cost.gpu.convolutions import CONVOLUTIONS, convolution_kernels
from laplacer.cost.gpu.formulas import Rates, kernel_seconds
from laplacer.cost.gpu.kernels import Attention, Kernel, Product, Stream, Target
from laplacer.cost.gpu.streams import stream_kernels
from laplacer.problem.arrays import Floats, Ints, ints
from laplacer.problem.hardware import Datasheet
from laplacer.problem.op_sizes import OpSizes

_READERS = dict.fromkeys(products.LEFT_OPERAND, products.product_kernels)
_READERS |= dict.fromkeys(products.GROUPED, products.grouped_kernels)
_READERS |= dict.fromkeys(products.ATTENTION, products.attention_kernels)
_READERS |= dict.fromkeys(products.RECURRENT_LAYERS, products.recurrent_kernels)
_READERS |= dict.fromkeys(CONVOLUTIONS, convolution_kernels)
_MOST_STREAMED_FLOPS = 16  # for each element. An op of unknown type with more is taken for a product


class Cost(NamedTuple):
    seconds: Floats  # at speed 1, without launches
    launches: Floats  # the fixed cost, in multiples of the device's `launch_overhead`


def is_product(op_type: str) -> bool:
    """Whether it is a matrix product, a convolution or attention."""
    return op_type.removesuffix("_") in _READERS


@lru_cache(maxsize=2**14)
def kernels_of(op: OpSizes, target: Target) -> Sequence[Kernel]:
    if not op.bytes_moved:
        return []
    try:
        if reader := _READERS.get(op.op_type.removesuffix("_")):
            return reader(op, target)
        elements = max(tensor.numel for tensor in (*op.operands, *op.results) if tensor)
        if op.flops <= _MOST_STREAMED_FLOPS * elements:
            return stream_kernels(op)
    except (ArithmeticError, LookupError, StopIteration, TypeError, ValueError):
        pass  # an empty tensor, or a file whose sizes do not suit the op's type
    dtype = target.math_dtype(op.operands[0].dtype if op.operands else "float32")
    return [usual_product(dtype, target, op.flops, op.bytes_moved)]


def usual_product(dtype: str, target: Target, flops: float, nbytes: float) -> Product:
    """A product of square matrices, which stands for an op of which only FLOPs and bytes are known."""
    on_tensor_cores = dtype in target.tensor_dtypes
    variant, side = "product" if on_tensor_cores else "plain_product", math.cbrt(flops / 2)
    return Product(variant, dtype, nbytes, flops, 1, side, side, side, on_tensor_cores)


def by_form(launched: Iterable[Sequence[Kernel]]) -> Iterator[tuple[Ints, Any]]:
    """For each form, the op that each such kernel belongs to, and those kernels with arrays as fields."""
    listed = [(op, kernel) for op, kernels in enumerate(launched) for kernel in kernels]
    for form in (Product, Attention, Stream):
        if chosen := [(op, *kernel) for op, kernel in listed if type(kernel) is form]:
            ops, variants, dtypes, *sizes = zip(*chosen, strict=True)
            yield ints(ops), form(variants, dtypes, *np.array(sizes, float))


def cost_of(launched: Sequence[Sequence[Kernel]], sheet: Datasheet) -> Cost:
    """The cost of each op, given the kernels that it launches."""
    cost = Cost(np.zeros(len(launched)), np.zeros(len(launched)))
    for ops, kernels in by_form(launched):
        fit = coefficients_for(sheet, kernels.variant)
        np.add.at(cost.seconds, ops, kernel_seconds(kernels, Rates.of(sheet, kernels.dtype), fit))
        np.add.at(cost.launches, ops, fit["start"] * fit["launch"])
    return cost
