"""Reading an ONNX file and giving its tensors shapes. Weights in other files are never opened."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from laplacer.errors import LaplacerError, import_extra
from laplacer.sources.options import Options

# ruff: noqa: SIM905 (node types are kept as text to stay readable)

MAX_BYTES = 2**31  # protobuf's own limit
_LARGEST_SHAPE_CONSTANT = 1024  # elements; larger initializers cannot be shapes, so their values are dropped
_PASSES = 64
_BITS = {"BOOL": 8, "FLOAT": 32, "DOUBLE": 64, "STRING": 64}  # the other names hold their width


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    bits: int
    is_float: bool

    @property
    def nbytes(self) -> float:
        return math.prod(self.shape) * self.bits / 8


def read_model(path: Path) -> Any:
    onnx = import_extra("onnx", "onnx")
    protobuf, inliner = import_extra("google.protobuf.message", "onnx"), import_extra("onnx.inliner", "onnx")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise LaplacerError("larger than ONNX's limit of 2 GiB. Save the weights as external data.")
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise LaplacerError(f"cannot be read ({error.strerror}). Check the path.") from None
    except protobuf.DecodeError:
        raise LaplacerError("not an ONNX model, or cut short. Export it again.") from None
    if not model.graph.node or not model.opset_import:
        raise LaplacerError("the model has no nodes or no opset. If it was cut short, export it again.")
    for weight in model.graph.initializer:
        if math.prod(weight.dims) > _LARGEST_SHAPE_CONSTANT:
            weight.CopyFrom(onnx.TensorProto(name=weight.name, dims=weight.dims, data_type=weight.data_type))
    return inliner.inline_local_functions(model) if model.functions else model


def fix_inputs(graph: Any, options: Options) -> dict[str, int]:
    """Set each input's open dimensions: the first is the batch, the others the sequence length.

    Returns the sizes that the model now has, by option.
    """
    weights, sizes, named = {weight.name for weight in graph.initializer}, {}, dict[str, int]()
    inputs = [value for value in graph.input if value.name not in weights]
    for value in inputs:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                key = "sequence_length" if axis or "seq" in dim.dim_param.casefold() else "batch_size"
                key = "batch_size" if "batch" in dim.dim_param.casefold() else key
                if (size := getattr(options, key)) is None:
                    raise LaplacerError(
                        f"dimension {axis} ({dim.dim_param or 'unnamed'}) of input {value.name!r} is open. "
                        f"Give {key}, or export the model with fixed shapes."
                    )
                named[dim.dim_param] = sizes[key] = size
                dim.dim_value = size
    for value in (*graph.value_info, *graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param and dim.dim_param in named:
                dim.dim_value = named[dim.dim_param]
            elif not dim.HasField("dim_value") or dim.dim_value < 0:
                dim.Clear()
    leading = {dims[0].dim_value for value in inputs if (dims := value.type.tensor_type.shape.dim)}
    return ({"batch_size": leading.pop()} if len(leading) == 1 else {}) | sizes


def infer_tensors(model: Any) -> dict[str, Tensor]:
    """The tensors whose shapes can be known.

    Exports with open dimensions compute shapes at run time, which ONNX's inference follows only in
    part. So small integer results are worked out and put back as constants, until nothing changes.
    """
    onnx = import_extra("onnx", "onnx")
    values = {
        weight.name: onnx.numpy_helper.to_array(weight)
        for weight in model.graph.initializer
        if weight.data_location != weight.EXTERNAL and math.prod(weight.dims) <= _LARGEST_SHAPE_CONSTANT
    }
    for _ in range(_PASSES):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        tensors = _known(onnx, model.graph)
        used = [name for node in model.graph.node for name in node.input if name]
        if all(name in tensors for name in used) or not _fold(onnx, model, tensors, values):
            break
    return tensors


def _known(onnx: Any, graph: Any) -> dict[str, Tensor]:
    def described(shape: Any, element: int) -> Tensor:
        name = onnx.TensorProto.DataType.Name(element)
        digits = name.lstrip("ABCDEFGHIJKLMNOPQRSTUVWXYZ").partition("E")[0]
        return Tensor(tuple(shape), _BITS.get(name) or int(digits), "FLOAT" in name or name == "DOUBLE")

    tensors = {}
    for value in (*graph.input, *graph.value_info, *graph.output):
        kind = value.type.tensor_type
        if kind.elem_type and kind.HasField("shape") and all(d.HasField("dim_value") for d in kind.shape.dim):
            tensors[value.name] = described((dim.dim_value for dim in kind.shape.dim), kind.elem_type)
    return tensors | {weight.name: described(weight.dims, weight.data_type) for weight in graph.initializer}


_FOLDED = set(
    "Constant Identity Cast Gather Slice Concat Unsqueeze Squeeze Reshape Transpose Add Sub Mul Div Mod Neg "
    "Min Max Floor Ceil Sqrt Equal Less Greater Not Where Range ConstantOfShape Expand ReduceProd".split()
)


def _fold(onnx: Any, model: Any, tensors: dict[str, Tensor], values: dict[str, Any]) -> bool:
    """Replace the nodes that only do arithmetic on shapes with constants. Says whether there were any."""
    evaluator = import_extra("onnx.reference", "onnx").ReferenceEvaluator
    opsets, changed = {opset.domain: opset.version for opset in model.opset_import}, False
    for node in model.graph.node:
        output, inputs = node.output[0], [name for name in node.input if name]
        if node.domain or output in values or output not in tensors:
            continue
        if node.op_type == "Shape" and inputs[0] in tensors:
            ends = {attribute.name: attribute.i for attribute in node.attribute}
            values[output] = np.array(tensors[inputs[0]].shape[ends.get("start") : ends.get("end")], "int64")
        elif (
            node.op_type in _FOLDED
            and math.prod(tensors[output].shape) <= _LARGEST_SHAPE_CONSTANT
            and all(name in values for name in inputs)
            and not any(attribute.t.external_data for attribute in node.attribute)
        ):
            (values[output],) = evaluator(node, opsets=opsets).run(None, {n: values[n] for n in inputs})
        else:
            continue
        constant = onnx.numpy_helper.from_array(np.asarray(values[output]))
        changed |= node.op_type != "Constant"
        node.CopyFrom(onnx.helper.make_node("Constant", [], [output], value=constant))
    return changed
