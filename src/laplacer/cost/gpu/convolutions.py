"""The kernels of a convolution: an implicit matrix product for each pass, or a depthwise kernel."""

import math
from typing import NamedTuple

from laplacer.cost.gpu.kernels import Kernel, Product, Stream, Target, round_up
from laplacer.cost.gpu.streams import is_channels_last
from laplacer.problem.op_sizes import Operand, OpSizes

CONVOLUTIONS = ("convolution", "convolution_backward", "Conv", "ConvInteger", "ConvTranspose")
FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = "", "_input_gradient", "_weight_gradient"
_CHANNEL_MULTIPLE, _FEW_CHANNELS = 8, 4  # tensor cores need the first; a first layer is padded to the second
_USUAL_GROUP_WIDTHS = (4, 8, 16, 32)  # those for which cuDNN has kernels of their own
_PLANE_MULTIPLE = 4


class _Convolution(NamedTuple):
    input: Operand
    weight: Operand
    output: Operand
    groups: int
    stride: int  # over all dimensions
    dtype: str
    on_tensor_cores: bool

    @property
    def taps(self) -> int:
        return math.prod(self.weight.shape[2:])

    @property
    def channels_last(self) -> bool:
        return is_channels_last(self.input) or is_channels_last(self.weight)

    @property
    def nbytes(self) -> float:
        return self.input.nbytes + self.weight.nbytes + self.output.nbytes

    @property
    def flops(self) -> float:
        return 2.0 * self.output.numel * math.prod(self.weight.shape[1:])


def convolution_kernels(op: OpSizes, target: Target) -> list[Kernel]:
    if op.op_type == "convolution_backward":
        output, input, weight = op.operands[:3]
        *wanted, has_bias = op.attribute("output_mask")
        passes = [name for name, on in zip((INPUT_GRADIENT, WEIGHT_GRADIENT), wanted, strict=True) if on]
    else:
        (input, weight), output = op.operands[:2], next(filter(None, op.results))
        passes, has_bias = [FORWARD], len(op.operands) > 2
    # PyTorch adds the bias, and sums its gradient, apart from cuDNN's kernel.
    bias = ("strided", 2) if passes == [FORWARD] else ("column_reduction", 1)
    kernels: list[Kernel] = [Stream(bias[0], "float32", bias[1] * output.nbytes, 0, output.numel)] * has_bias
    if op.attribute("transposed") or op.op_type == "ConvTranspose":
        input, output = output, input
        passes = [{FORWARD: INPUT_GRADIENT, INPUT_GRADIENT: FORWARD}.get(name, name) for name in passes]
    dtype = target.math_dtype(weight.dtype, is_convolution=True)
    groups = op.attribute("groups") or op.attribute("group", 1)
    stride = math.prod(op.attribute("stride") or op.attribute("strides", ()))
    layer = _Convolution(input, weight, output, groups, stride, dtype, dtype in target.tensor_dtypes)
    is_depthwise = groups > 1 and weight.shape[1] == 1
    for name in passes:
        kernels += [_depthwise(layer, name)] if is_depthwise else _implicit_product(layer, name)
    return kernels


def _depthwise(layer: _Convolution, name: str) -> Stream:
    """Its rows are the entries that it writes, or for the weights' gradient those that it sums over."""
    variant = "depthwise" + "_channels_last" * layer.channels_last + name
    if layer.taps > 9 and name == FORWARD:
        variant += "_wide"
    rows = layer.input.numel if name == INPUT_GRADIENT else layer.output.numel
    return Stream(variant, layer.dtype, layer.nbytes, layer.flops, layer.flops / 2, rows)


def _implicit_product(layer: _Convolution, name: str) -> list[Kernel]:
    inputs, outputs = layer.weight.shape[1], layer.weight.shape[0] / layer.groups
    pixels, taps = layer.output.numel / layer.weight.shape[0], layer.taps
    is_padded = layer.on_tensor_cores and bool(inputs % _CHANNEL_MULTIPLE or outputs % _CHANNEL_MULTIPLE)
    if layer.on_tensor_cores:
        inputs = int(round_up(inputs, _FEW_CHANNELS if inputs <= _FEW_CHANNELS else _CHANNEL_MULTIPLE))
    m, n, k = {
        FORWARD: (pixels, outputs, inputs * taps),
        INPUT_GRADIENT: (pixels * layer.stride, inputs, outputs * max(taps / layer.stride, 1)),
        WEIGHT_GRADIENT: (outputs, inputs * taps, pixels),
    }[name]
    variant, sizes = _variant(layer), (layer.groups, m, n, k, layer.on_tensor_cores)
    kernels: list[Kernel] = [Product(variant + name, layer.dtype, layer.nbytes, layer.flops, *sizes)]
    if variant == "winograd":  # it first turns each 3 × 3 filter into one of 6 × 6
        kernels.append(Stream("winograd_filters", "float32", 5 * layer.weight.nbytes, 0, layer.weight.numel))
    # Tensor cores want channels that are innermost and aligned, so cuDNN copies tensors that are not.
    is_planar = not layer.channels_last and variant != "planar_convolution"
    if layer.on_tensor_cores and (is_planar or (is_padded and layer.groups == 1)):
        elements = layer.input.numel + layer.weight.numel + layer.output.numel
        kernels.append(Stream("layout_change", "float32", layer.nbytes, 0, elements))
    return kernels


def _variant(layer: _Convolution) -> str:
    if not layer.on_tensor_cores:
        is_winograd = layer.weight.shape[2:] == (3, 3) and layer.stride == layer.groups == 1
        return "winograd" if is_winograd else "plain_convolution"
    if layer.groups > 1:
        is_usual = layer.weight.shape[1] in _USUAL_GROUP_WIDTHS
        return "grouped_convolution" if is_usual else "odd_grouped_convolution"
    if layer.weight.shape[1] <= _FEW_CHANNELS:
        return "first_convolution"
    is_aligned = math.prod(layer.input.shape[2:]) % _PLANE_MULTIPLE == 0
    # With a 1 × 1 window, each sample is a plain matrix product in either layout.
    is_product = layer.taps == layer.stride == 1 and is_aligned and not layer.channels_last
    return "planar_convolution" if is_product else "convolution"
