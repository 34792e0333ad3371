"""The work of one ONNX node, from the shapes of its tensors. A multiply-add is two FLOPs."""

import math
from collections.abc import Sequence
from typing import Any

Shape = tuple[int, ...]

# Node types, in sets that are kept as text to stay readable.
# ruff: noqa: SIM905

# These return their first input's memory under another shape.
VIEWS = set("Reshape Flatten Squeeze Unsqueeze Identity".split())
# These read only the entries that they return.
LOOKUPS = set("Gather GatherElements GatherND Slice".split())
PRODUCTS = set(
    "MatMul MatMulInteger Gemm Einsum Conv ConvInteger ConvTranspose Attention RNN GRU LSTM".split()
)
_MOVES = LOOKUPS | set(
    "Transpose Concat Split Expand Tile Pad Cast CastLike Trilu Range ConstantOfShape OneHot EyeLike "
    "DepthToSpace SpaceToDepth ScatterND ScatterElements".split()
)
# Rough FLOPs per element of the largest tensor, by a part of the node's type. Memory bounds all of these.
_PER_ELEMENT = {"Normalization": 8, "Softmax": 5, "Dropout": 2, "Pool": 2, "Resize": 4, "Loss": 2, "LRN": 8}
_PER_ELEMENT |= dict.fromkeys(("Reduce", "Arg", "Random", "QuantizeLinear", "Dequantize", "Bitwise"), 1)
_PER_ELEMENT["Upsample"] = _PER_ELEMENT["Resize"]  # its name before opset 10
_ONE_PER_ELEMENT = set(
    "Add Sub Mul Div Pow Mod Neg Abs Sign Sqrt Reciprocal Exp Log Erf Sin Cos Tan Tanh Floor Ceil Round Clip "
    "Min Max Sum Mean CumSum Relu LeakyRelu PRelu Elu Selu Celu Gelu Mish Swish Sigmoid HardSigmoid "
    "HardSwish Softplus Softsign Where Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor Not IsNaN "
    "IsInf RotaryEmbedding".split()
)


def flops(
    kind: str, inputs: Sequence[Shape], outputs: Sequence[Shape], attributes: dict[str, Any]
) -> float | None:
    """A node's FLOPs, or `None` if there is no formula. Its time then comes from its bytes alone."""
    if kind in PRODUCTS:
        return 2 * _multiply_adds(kind, inputs, math.prod(outputs[0]), attributes)
    if kind in _MOVES:
        return 0
    elements = max(map(math.prod, (*inputs, *outputs)))
    if kind in _ONE_PER_ELEMENT:
        return elements
    return next((rate * elements for part, rate in _PER_ELEMENT.items() if part in kind), None)


def _multiply_adds(kind: str, inputs: Sequence[Shape], results: int, attributes: dict[str, Any]) -> float:
    left = inputs[0]
    if kind.startswith("MatMul"):
        return results * left[-1]
    if kind == "Gemm":
        return results * left[0 if attributes.get("transA") else 1]
    if kind.startswith("Conv"):
        return (math.prod(left) if kind == "ConvTranspose" else results) * math.prod(inputs[1][1:])
    if kind == "Attention":  # scores, then values; keys are the last axis but one in both layouts
        return (math.prod(left) + results) * inputs[1][-2] / (2 if attributes.get("is_causal") else 1)
    if kind == "Einsum":
        extents: dict[object, int] = {}
        terms = attributes["equation"].decode().replace(" ", "").partition("->")[0].split(",")
        for term, shape in zip(terms, inputs, strict=True):
            front, _, back = term.partition("...")
            axes = [*front, *range(len(front) + len(back) - len(shape), 0), *back]
            extents |= {axis: max(size, extents.get(axis, 0)) for axis, size in zip(axes, shape, strict=True)}
        return math.prod(extents.values())
    return left[0] * left[1] * (math.prod(inputs[1]) + math.prod(inputs[2]))  # a recurrent layer
