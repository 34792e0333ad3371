"""ONNX models as graphs: one op per node that does work, and for training an estimated backward op too."""

import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from networkx.utils import UnionFind

from laplacer.errors import LaplacerError, import_extra
from laplacer.problem import Graph, GraphBuilder
from laplacer.problem.files import located
from laplacer.problem.op_sizes import size_columns
from laplacer.sources import onnx_costs
from laplacer.sources.onnx_inputs import fix_inputs
from laplacer.sources.onnx_nodes import Node, working_nodes
from laplacer.sources.onnx_shapes import LARGEST_SHAPE_CONSTANT, Tensor, infer_tensors
from laplacer.sources.options import DEFAULT_OPTIMIZER, OPTIMIZER_COPIES, Options

MAX_BYTES = 2**31  # protobuf's own limit
# The gradients of these need none of their inputs' values.
_LINEAR = {"Add", "Sub", "Sum", "Neg", "Transpose", "Concat", "Split", "Slice", "Expand", "Pad", "Cast"}
_FROM_OUTPUT = {"Relu", "Sigmoid", "Tanh", "Softmax", "LogSoftmax", "Exp", "Sqrt"}
# Protobuf hands over any field that parses: a missing input, an unknown type, a name that is bytes.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError)


def read_onnx(path: Path, options: Options) -> Graph:
    onnx, training = import_extra("onnx", "onnx"), bool(options.training)
    optimizer = (options.optimizer or DEFAULT_OPTIMIZER) if training else None
    with located(path):
        try:
            model = _read_model(path)
            info: dict[str, Any] = {"source": "onnx", "training": training, "optimizer": optimizer}
            sizes, named = fix_inputs(model.graph, options, path)
            running, tensors = infer_tensors(model, named)
            nodes, results = working_nodes(onnx, model.graph, running, tensors)
            info |= _dtype_fact([tensors[weight] for node in nodes for weight in node.weights])
            options.refuse_unless(
                info | sizes, "the file fixes that. Leave it out, or export the model again."
            )
            builder = _build(nodes, results, tensors, OPTIMIZER_COPIES[optimizer] if optimizer else None)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, *_MALFORMED) as error:
            raise LaplacerError(f"not a valid ONNX model ({error}). Export it again.") from None
        info["ops_without_formula"] = dict(Counter(node.kind for node in nodes if node.flops is None))
        info["dimensions"] = named
        of_node = {node.name: node.sizes for node in nodes}  # backward ops are estimates, and have none
        columns = size_columns(of_node.get(op.name) for op in builder.ops)
        return builder.build(name=path.stem, batch_size=sizes.get("batch_size"), info=info, **columns)


def _read_model(path: Path) -> Any:
    """The model, without the values of its large weights. Weights in other files are never opened."""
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
        if math.prod(weight.dims) > LARGEST_SHAPE_CONSTANT:
            weight.CopyFrom(onnx.TensorProto(name=weight.name, dims=weight.dims, data_type=weight.data_type))
    return inliner.inline_local_functions(model) if model.functions else model


def _dtype_fact(weights: list[Tensor]) -> dict[str, str]:
    """`dtype` for the graph's info: that of most of the weights' bytes, or none if they are quantised.

    The estimated backward ops are timed at the rate of this dtype.
    """
    nbytes = Counter[str]()
    for weight in weights:
        nbytes[weight.dtype] += math.ceil(weight.nbytes)
    dtype = max(nbytes, key=nbytes.__getitem__, default="")
    return {"dtype": dtype} if dtype in ("float16", "bfloat16", "float32", "float64") else {}


def _differentiated(
    nodes: list[Node], results: list[str], tensors: dict[str, Tensor]
) -> tuple[list[Node], set[str]]:
    """The ops between a trained weight and a result, last first, and the tensors that get a gradient."""
    varies: set[str] = set()
    for node in nodes:
        if node.trained or varies.intersection(node.reads):
            varies.update(name for name in node.writes if tensors[name].is_float)
    wanted, chosen = varies.intersection(results), []
    for node in reversed(nodes):
        if wanted.intersection(node.writes):
            chosen.append(node)
            wanted.update(varies.intersection(node.reads))
    if not chosen:
        raise LaplacerError(
            "training = true, but no output depends on a floating-point weight. Leave it out."
        )
    return chosen, wanted


def _build(
    nodes: list[Node], results: list[str], tensors: dict[str, Tensor], copies: int | None
) -> GraphBuilder:
    """Add the ops and tensors. `copies` of each trained weight stay resident, and `None` means inference."""
    builder, groups, holder = GraphBuilder(), UnionFind(), dict[str, str]()
    backward, has_gradient = _differentiated(nodes, results, tensors) if copies else ([], set())
    completed_by = {weight: node.name for node in backward for weight in node.trained}
    readers: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        groups.union(node.name, *(holder.setdefault(weight, node.name) for weight in node.weights))
        for name in node.reads:
            readers[name].append(node.name)

    def add(node: Node, name: str, op_type: str, **columns: Any) -> None:
        module = ".".join(node.name.strip("/").split("/")[:-1])
        builder.add_op(
            name, group=groups[node.name], half=node.half, op_type=op_type, module=module, **columns
        )

    for node in nodes:
        held = {weight: tensors[weight].nbytes for weight in node.weights if holder[weight] == node.name}
        state = sum(size * (copies or 1 if weight in completed_by else 1) for weight, size in held.items())
        work = {"flops": node.flops or 0, "bytes_moved": node.bytes_moved}
        add(node, node.name, node.kind, state_bytes=state, weight_bytes=sum(held.values()), **work)
    producer = {name: node for node in nodes for name in node.writes}
    for node in backward:
        inputs = [name for name in node.reads if name in has_gradient]
        # A product costs itself again for each of its two factors that needs a gradient.
        passes = min(2, len(inputs) + bool(node.trained)) if node.kind in onnx_costs.PRODUCTS else 1
        done = sum(tensors[weight].nbytes for weight in node.trained if completed_by[weight] == node.name)
        work = {"flops": passes * (node.flops or 0), "bytes_moved": passes * node.bytes_moved}
        add(node, node.backward_name, f"{node.kind}.backward", backward=True, gradient_bytes=done, **work)
        for name in node.writes if node.kind in _FROM_OUTPUT else [] if node.kind in _LINEAR else node.reads:
            readers[name].append(node.backward_name)
        for name in inputs:
            builder.add_tensor(node.backward_name, tensors[name].nbytes, [producer[name].backward_name])
    for name, node in producer.items():
        if name in readers or name not in results:
            builder.add_tensor(node.name, tensors[name].nbytes, readers.get(name, ()))
        if name in results:  # a tensor that nothing reads lives to the end, as an output must
            builder.add_tensor(node.name, tensors[name].nbytes)
    if backward:  # the loss is not in the file: it costs nothing here, but waits for every result
        ends = list(dict.fromkeys(producer[name].name for name in results if name in has_gradient))
        for end in ends:
            builder.add_tensor(end, 0, [f"{other}.backward" for other in ends])
    return builder
