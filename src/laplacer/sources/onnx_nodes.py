"""The nodes of an ONNX graph that do work at each step, with what they read, write and cost."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from laplacer.errors import LaplacerError
from laplacer.sources import onnx_costs
from laplacer.sources.onnx_shapes import Tensor

_INDEX_BYTES = 1024  # an integer constant up to this size is an index or a shape, not a weight
_NORMS_WITH_STATISTICS = {"BatchNormalization": 3}  # inputs from this one on are not trained


@dataclass
class Node:
    """An op. Its tensors are named by the memory under them, with views seen through."""

    name: str
    kind: str
    reads: list[str] = field(default_factory=list)  # activations
    weights: list[str] = field(default_factory=list)
    trained: list[str] = field(default_factory=list)  # of `weights`
    writes: list[str] = field(default_factory=list)
    flops: float | None = 0.0
    bytes_moved: float = 0.0
    half: bool = False

    @property
    def backward_name(self) -> str:
        return f"{self.name}.backward"


def working_nodes(onnx: Any, graph: Any, tensors: dict[str, Tensor]) -> tuple[list[Node], list[str]]:
    """The ops, and the tensors that the model returns.

    Views are no ops. Nor is what needs neither an input's values nor a weight's, such as arithmetic
    on shapes: a runtime works that out once.
    """
    constants = {weight.name: tensors[weight.name] for weight in graph.initializer}
    weights = {name for name, t in constants.items() if (t.is_float and t.shape) or t.nbytes > _INDEX_BYTES}
    inputs = [value.name for value in graph.input if value.name not in constants]
    under = {name: name for name in (*weights, *inputs)}
    defined = {"", *inputs, *constants}
    nodes, names = [Node(name, "Input", writes=[name]) for name in inputs], Counter(inputs)
    used = {name for node in graph.node for name in node.input} | {value.name for value in graph.output}
    for node in graph.node:
        label, kind = node.name or node.output[0], node.op_type
        if any(attribute.HasField("g") or attribute.graphs for attribute in node.attribute):
            raise LaplacerError(f"node {label!r} is a {kind}, whose work depends on data. Export without it.")
        if missing := [name for name in node.input if name not in defined]:
            raise LaplacerError(
                f"node {label!r} reads {missing[0]!r}, which no earlier node makes. Export it again."
            )
        defined.update(node.output)
        live = [name for name in node.input if name in under]
        if not live or kind in ("Shape", "Size"):
            continue
        if kind in onnx_costs.VIEWS:
            if node.input[0] in under:
                under[node.output[0]] = under[node.input[0]]
            continue
        given, writes = (
            [name for name in node.input if name],
            [name for name in node.output if name and name in used],
        )
        if not writes:
            continue
        if unknown := [name for name in (*given, *writes) if name not in tensors]:
            raise LaplacerError(
                f"the shape of {unknown[0]!r}, at {kind} node {label!r}, cannot be inferred. "
                "Export the model with fixed shapes, or with its value_info."
            )
        under |= {name: name for name in writes}
        read, written = [tensors[name] for name in given], sum(tensors[name].nbytes for name in writes)
        sizes = [min(read[0].nbytes, written) if kind in onnx_costs.LOOKUPS else read[0].nbytes]
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        shapes = [tensor.shape for tensor in read], [tensors[name].shape for name in writes]
        stored = list(dict.fromkeys(under[name] for name in live))
        learned = {under.get(name) for name in node.input[: _NORMS_WITH_STATISTICS.get(kind)]}
        nodes.append(
            Node(
                name=f"{label}.{names[label]}" if names[label] else label,
                kind=kind,
                reads=[name for name in stored if name not in weights],
                weights=[name for name in stored if name in weights],
                trained=[name for name in stored if name in weights & learned and tensors[name].is_float],
                writes=writes,
                flops=None if node.domain else onnx_costs.flops(kind, *shapes, attributes),
                bytes_moved=sum(sizes) + sum(tensor.nbytes for tensor in read[1:]) + written,
                half=next((tensor.bits <= 16 for tensor in read if tensor.is_float), False),
            )
        )
        names[label] += 1
    if unknown := [name for name in inputs if name not in tensors]:
        raise LaplacerError(f"input {unknown[0]!r} has no shape. Export the model with one.")
    return nodes, [under[value.name] for value in graph.output if value.name in under]
