"""The shapes of an ONNX model's tensors, worked out node by node from those of its inputs.

Exports with open dimensions compute shapes at run time, which ONNX's own inference follows only in part.
So small results are evaluated on the way, and each node is inferred with its inputs' values at hand.
"""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from laplacer.errors import LaplacerError, import_extra

# ruff: noqa: SIM905 (node types are kept as text to stay readable)

LARGEST_SHAPE_CONSTANT = 1024  # elements; a larger tensor is no shape, so its values are not needed
_LARGEST_EVALUATED = 2**16  # elements; older exports count out a range by way of a tensor of its length
# Older versions of an op give the same shapes as these, but ONNX has no inference for them before opset 6,
# and none for negative axes before opset 11.
_OLDEST_OPSET = 6
_OLDEST_OPSET_BY_OP = dict.fromkeys(("Concat", "Flatten", "Split", "Squeeze", "Unsqueeze"), 11)
_BITS = {"BOOL": 8, "FLOAT": 32, "DOUBLE": 64, "STRING": 64}  # the other names hold their width
_EVALUATED = set(
    "Constant Identity Cast CastLike Gather Slice Split Concat Unsqueeze Squeeze Reshape Flatten Transpose "
    "Add Sub Mul Div Mod Pow Neg Abs Min Max Clip Floor Ceil Round Sqrt Reciprocal Equal Less LessOrEqual "
    "Greater GreaterOrEqual Not And Or Where Range ConstantOfShape Expand Tile ScatterND NonZero ReduceProd "
    "ReduceSum ReduceMin ReduceMax".split()
)


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    bits: int
    is_float: bool
    dtype: str  # by PyTorch's name, where it has one

    @property
    def nbytes(self) -> float:
        return math.prod(self.shape) * self.bits / 8


def infer_tensors(model: Any, named: dict[str, int]) -> tuple[list[Any], dict[str, Tensor]]:
    """The nodes that run, with each `If` replaced by its branch, and the tensors whose shapes can be known.

    `named` has the sizes that were given to the inputs' open dimensions.
    """
    inference, nodes = _Inference(model, named), []
    waiting = deque(model.graph.node)
    while waiting:
        node = waiting.popleft()
        if missing := [name for name in node.input if name and name not in inference.types]:
            raise LaplacerError(
                f"node {label(node)!r} reads {missing[0]!r}, which no earlier node makes. Export it again."
            )
        if node.op_type == "If" and node.input[0] in inference.values:
            waiting.extendleft(reversed(inference.branch_taken(node)))
        elif any(attribute.HasField("g") or attribute.graphs for attribute in node.attribute):
            raise LaplacerError(
                f"the work of {node.op_type} node {label(node)!r} is decided at run time. Export the model "
                "without it: with loops unrolled, and a merged decoder as its two models."
            )
        else:
            inference.visit(node)
            nodes.append(node)
    return nodes, inference.tensors


def initializer_names(graph: Any) -> set[str]:
    return {weight.name for weight in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}


def label(node: Any) -> str:
    return node.name or next(name for name in (*node.output, node.op_type) if name)


class _Inference:
    def __init__(self, model: Any, named: dict[str, int]) -> None:
        self.onnx, self.named = import_extra("onnx", "onnx"), named
        self.evaluator = import_extra("onnx.reference", "onnx").ReferenceEvaluator
        self.opsets = {opset.domain: opset.version for opset in model.opset_import}
        self.opsets[""] = max(self.opsets.pop("ai.onnx", 0), self.opsets.get("", 0))
        self.types: dict[str, Any] = {}  # of every tensor so far, even if little is known of it
        self.tensors: dict[str, Tensor] = {}
        self.values: dict[str, Any] = {}
        # The file's own annotations may be stale, or name an output's size after an input's that differs.
        # They count only where nothing can be inferred, as after a custom op.
        self.declared = {value.name: value.type for value in (*model.graph.value_info, *model.graph.output)}
        for value in model.graph.input:
            self._set_type(value.name, value.type)
        for weight in model.graph.initializer:
            self._store(weight.name, weight)
        for weight in model.graph.sparse_initializer:
            self._store(weight.values.name, weight)

    def visit(self, node: Any) -> None:
        if node.domain == "ai.onnx":
            node.domain = ""
        kind, inputs = "" if node.domain else node.op_type, [name for name in node.input if name]
        if kind == "Constant" and (attribute := node.attribute[0]).name in ("value", "sparse_value"):
            self._store(node.output[0], self.onnx.helper.get_attribute_value(attribute))
        elif kind in ("Shape", "Size") and inputs[0] in self.tensors:
            ends = {attribute.name: attribute.i for attribute in node.attribute}
            shape = self.tensors[inputs[0]].shape[ends.get("start") : ends.get("end")]
            self._set_value(node.output[0], np.array(shape if kind == "Shape" else math.prod(shape), "int64"))
        else:
            self._infer(node, inputs)
            if kind in _EVALUATED and all(name in self.values for name in inputs):
                self._evaluate(node, inputs)
        if kind == "Reshape" and inputs[0] in self.tensors and node.output[0] in self.tensors:
            before, after = self.tensors[inputs[0]].shape, self.tensors[node.output[0]].shape
            if math.prod(before) != math.prod(after):  # which ONNX's inference does not check
                raise self._mismatch(node, f"it reshapes {before} to {after}")

    def branch_taken(self, node: Any) -> list[Any]:
        """The nodes that stand for an `If` whose condition is known. Its weights become `Constant` nodes."""
        make = self.onnx.helper.make_node
        side = "then_branch" if self.values[node.input[0]].item() else "else_branch"
        branch = {attribute.name: attribute.g for attribute in node.attribute}[side]
        nodes = [make("Constant", [], [weight.name], value=weight) for weight in branch.initializer]
        nodes += [make("Constant", [], [w.values.name], sparse_value=w) for w in branch.sparse_initializer]
        nodes += branch.node
        # Two branches may use one name for different tensors.
        names = {name: f"{node.output[0]}/{name}" for inner in nodes for name in inner.output if name}
        _rename(nodes, branch.output, names)
        self.declared |= {names.get(value.name, value.name): value.type for value in branch.value_info}
        results = zip(branch.output, node.output, strict=True)
        return nodes + [make("Identity", [inner.name], [outer]) for inner, outer in results]

    def _infer(self, node: Any, inputs: list[str]) -> None:
        helper, inferred, fault = self.onnx.helper, {}, None
        small = {n: self.values[n] for n in inputs if n in self.values}
        stored = [
            self.onnx.numpy_helper.from_array(v, n)
            for n, v in small.items()
            if v.size <= LARGEST_SHAPE_CONSTANT
        ]
        if all(self.types[name].WhichOneof("value") for name in inputs):
            described = [helper.make_value_info(name, self.types[name]) for name in dict.fromkeys(inputs)]
            alone = self._model(helper.make_graph([node], "node", described, [], stored))
            try:
                graph = self.onnx.shape_inference.infer_shapes(alone, strict_mode=True).graph
                inferred = {value.name: value.type for value in graph.value_info}
            except self.onnx.shape_inference.InferenceError as error:
                # No size causes a wrong rank, and runtimes accept some, as in Kokoro's STFT.
                fault = (
                    None if "must have rank" in str(error) else str(error).strip().rpartition("Error] ")[2]
                )
        for name in filter(None, node.output):
            self._set_type(name, inferred.get(name, self.onnx.TypeProto()))
            # Annotations cannot excuse a fault that the sizes of the open dimensions may have caused.
            if name not in self.tensors and name in self.declared and not (fault and self.named):
                self._use_declared(name)
        if fault and node.output[0] not in self.tensors and all(name in self.tensors for name in inputs):
            raise self._mismatch(node, fault)

    def _use_declared(self, name: str) -> None:
        declared, known = self.declared[name].tensor_type, self.types[name].tensor_type
        if not declared.HasField("shape"):
            return
        shape = [
            d.dim_value if d.HasField("dim_value") else self.named.get(d.dim_param)
            for d in declared.shape.dim
        ]
        for axis, dim in enumerate(known.shape.dim[: len(shape)]):
            if dim.HasField("dim_value"):
                shape[axis] = dim.dim_value
        self._set_type(name, self.onnx.helper.make_tensor_type_proto(declared.elem_type, shape))

    def _evaluate(self, node: Any, inputs: list[str]) -> None:
        results = [self.tensors.get(name) for name in node.output]
        if node.op_type != "NonZero" and not all(
            tensor and math.prod(tensor.shape) <= _LARGEST_EVALUATED for tensor in results
        ):
            return
        helper = self.onnx.helper
        ends = [
            [helper.make_empty_tensor_value_info(n) for n in dict.fromkeys(s)] for s in (inputs, node.output)
        ]
        # Given a bare node, the evaluator would take it for one of the newest opset.
        alone = self._model(helper.make_graph([node], "node", *ends))
        # Most values decide no shape. Where one that failed does, the node that needs it is refused.
        with suppress(Exception), np.errstate(all="ignore"):
            values = self.evaluator(alone).run(None, {name: self.values[name] for name in inputs})
            for name, tensor, value in zip(node.output, results, values, strict=True):
                dtype = helper.tensor_dtype_to_np_dtype(self.types[name].tensor_type.elem_type)
                self._set_value(
                    name, np.asarray(value, dtype).reshape(tensor.shape if tensor else value.shape)
                )

    def _model(self, graph: Any) -> Any:
        version = max(self.opsets[""], _OLDEST_OPSET_BY_OP.get(graph.node[0].op_type, _OLDEST_OPSET))
        opsets = [self.onnx.helper.make_opsetid(*opset) for opset in (self.opsets | {"": version}).items()]
        return self.onnx.helper.make_model(graph, opset_imports=opsets)

    def _store(self, name: str, weight: Any) -> None:
        """A sparse weight counts as dense, which is how ONNX's ops read it."""
        to_array, is_sparse = self.onnx.numpy_helper.to_array, hasattr(weight, "indices")
        parts, shape = (weight.values, weight.indices) if is_sparse else (weight,), tuple(weight.dims)
        if min(shape, default=0) < 0:
            raise LaplacerError(f"weight {name!r} has the shape {shape}. Export the model again.")
        self._set_type(name, self.onnx.helper.make_tensor_type_proto(parts[0].data_type, shape))
        if math.prod(shape) > LARGEST_SHAPE_CONSTANT or any(p.data_location == p.EXTERNAL for p in parts):
            return
        values = self.values[name] = to_array(parts[0])
        if is_sparse:
            dense, places = np.zeros(shape, values.dtype), to_array(weight.indices)
            dense.flat[places if places.ndim == 1 else np.ravel_multi_index(places.T, shape)] = values
            self.values[name] = dense

    def _set_value(self, name: str, value: Any) -> None:
        element = self.onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        self._set_type(name, self.onnx.helper.make_tensor_type_proto(element, value.shape))
        self.values[name] = value

    def _set_type(self, name: str, described: Any) -> None:
        self.types[name], tensor = described, described.tensor_type
        shape = tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim)
        if tensor.elem_type and tensor.HasField("shape") and min(shape, default=0) >= 0:
            element = self.onnx.TensorProto.DataType.Name(tensor.elem_type)
            digits = element.lstrip("ABCDEFGHIJKLMNOPQRSTUVWXYZ").partition("E")[0]
            is_float = "FLOAT" in element or element == "DOUBLE"
            dtype = {"FLOAT": "float32", "DOUBLE": "float64"}.get(element, element.lower())
            self.tensors[name] = Tensor(shape, _BITS.get(element) or int(digits), is_float, dtype)

    def _mismatch(self, node: Any, fault: str) -> LaplacerError:
        shapes = ", ".join(str(self.tensors[name].shape) for name in node.input if name in self.tensors)
        sizes = ", ".join(f"{name} = {size}" for name, size in self.named.items())
        remedy = f"The model does not run with {sizes}. Give other sizes, or export" if sizes else "Export"
        return LaplacerError(
            f"{node.op_type} node {label(node)!r} cannot take inputs of shapes {shapes}: "
            f"{fault.rstrip('.')}. {remedy} it again."
        )


def _rename(nodes: Sequence[Any], results: Sequence[Any], names: dict[str, str]) -> None:
    for node in nodes:
        for ends in (node.input, node.output):
            ends[:] = [names.get(name, name) for name in ends]
        for inner in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            own = {weight.name for weight in inner.initializer}
            _rename(inner.node, inner.output, {old: new for old, new in names.items() if old not in own})
    for value in results:
        value.name = names.get(value.name, value.name)
