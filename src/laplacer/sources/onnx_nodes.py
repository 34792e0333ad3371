"""The nodes of an ONNX graph that do work at each step, with what they read, write and cost."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from laplacer.errors import LaplacerError
from laplacer.problem.op_sizes import MAX_DIMS, Operand, OpSizes
from laplacer.problem.op_sizes_file import stored_attributes
from laplacer.sources import onnx_costs
from laplacer.sources.onnx_shapes import Tensor, initializer_names, label

_INDEX_BYTES = 1024  # an integer constant up to this size is an index or a shape, not a weight
_TRAINED_INPUTS = {"BatchNormalization": 3, "Resize": 1, "Upsample": 1}  # the rest are statistics or scales


@dataclass
class Node:
    """A node that does work. Where it reads a view, the view's base tensor is listed instead."""

    name: str
    kind: str
    reads: list[str] = field(default_factory=list)  # activations
    weights: list[str] = field(default_factory=list)
    trained: list[str] = field(default_factory=list)  # of `weights`
    writes: list[str] = field(default_factory=list)
    flops: float | None = 0.0
    bytes_moved: float = 0.0
    half: bool = False
    sizes: OpSizes | None = None

    @property
    def backward_name(self) -> str:
        return f"{self.name}.backward"


def working_nodes(
    onnx: Any, graph: Any, running: list[Any], tensors: dict[str, Tensor]
) -> tuple[list[Node], list[str]]:
    """The ops among the `running` nodes, and the tensors that the model returns.

    Views are no ops. Nor is what makes a small result without an input's values or a weight's, such as
    arithmetic on shapes: a runtime works that out once.
    """
    initializers = initializer_names(graph)
    inputs = [value.name for value in graph.input if value.name not in initializers]
    if unknown := [name for name in inputs if name not in tensors]:
        raise LaplacerError(f"input {unknown[0]!r} has no shape. Export the model with one.")
    weights = _weights(initializers, inputs, running, tensors)
    base_of = {name: name for name in (*weights, *inputs)}
    nodes, names = [Node(name, "Input", writes=[name]) for name in inputs], Counter(inputs)
    used = {name for node in running for name in node.input} | {value.name for value in graph.output}
    for node in running:
        title, kind = label(node), node.op_type
        given = [name for name in node.input if name]
        writes = [name for name in node.output if name and name in used and name not in weights]
        live = [name for name in given if name in base_of]
        if kind in onnx_costs.VIEWS:
            if node.input[0] in base_of:
                base_of[node.output[0]] = base_of[node.input[0]]
            continue
        is_large = any(tensors[name].nbytes > _INDEX_BYTES for name in writes if name in tensors)
        if not writes or not (live or is_large) or kind in ("Shape", "Size"):
            continue
        if unknown := [name for name in (*given, *writes) if name not in tensors]:
            raise _unknown_shape(unknown[0], running, tensors)
        base_of |= {name: name for name in writes}
        read = [tensors[name] for name in given]
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        shapes = [tensor.shape for tensor in read], [tensors[name].shape for name in writes]
        flops = None if node.domain else onnx_costs.flops(kind, *shapes, attributes)
        operands = [_operand(tensors[name], base_of.get(name) in weights) for name in given]
        if kind in onnx_costs.LOOKUPS:
            operands[0] = operands[0]._replace(is_looked_up=True)
        results = tuple(_operand(tensors[name], False) for name in writes)
        texts = {
            key: text.decode(errors="replace") for key, text in attributes.items() if type(text) is bytes
        }
        sizes = OpSizes(
            kind, tuple(operands), results, stored_attributes(attributes | texts), float(flops or 0)
        )
        stored = list(dict.fromkeys(base_of[name] for name in live))
        learned = {base_of.get(name) for name in node.input[: _TRAINED_INPUTS.get(kind)]}
        nodes.append(
            Node(
                name=f"{title}.{names[title]}" if names[title] else title,
                kind=kind,
                reads=[name for name in stored if name not in weights],
                weights=[name for name in stored if name in weights],
                trained=[name for name in stored if name in weights & learned and tensors[name].is_float],
                writes=writes,
                flops=flops,
                bytes_moved=sizes.bytes_moved,
                half=next((tensor.bits <= 16 for tensor in read if tensor.is_float), False),
                sizes=sizes if all(len(each.shape) <= MAX_DIMS for each in (*operands, *results)) else None,
            )
        )
        names[title] += 1
    return nodes, [base_of[value.name] for value in graph.output if value.name in base_of]


def _operand(tensor: Tensor, is_weight: bool) -> Operand:
    return Operand(tensor.shape, tensor.dtype, tensor.bits, is_weight=is_weight)


def _weights(
    initializers: set[str], inputs: list[str], running: list[Any], tensors: dict[str, Tensor]
) -> set[str]:
    """The tensors that stay resident: initializers, and the results of nodes that make constants."""
    constants, from_inputs = set(initializers), set(inputs)
    for node in running:
        if from_inputs.intersection(node.input):
            from_inputs.update(filter(None, node.output))
        # A single number in a node is part of a formula. As a weight it would join its users in one group.
        elif node.op_type in ("Constant", "ConstantOfShape"):
            constants.update(n for n in node.output if n in tensors and math.prod(tensors[n].shape) > 1)
    described = ((name, tensors[name]) for name in constants)
    return {name for name, t in described if (t.is_float and t.shape) or t.nbytes > _INDEX_BYTES}


def _unknown_shape(name: str, running: list[Any], tensors: dict[str, Tensor]) -> LaplacerError:
    """Names the node at which the shape was lost, which may be well before the one that needs it."""
    for node in reversed(running):
        if name in node.output:
            if not (earlier := [one for one in node.input if one and one not in tensors]):
                break
            name = earlier[0]
    return LaplacerError(
        f"the shape of {name!r}, made by {node.op_type} node {label(node)!r}, cannot be inferred. It depends "
        "on the data, or ONNX has no rule for that op. Export the model with fixed shapes, or state the "
        "tensor's largest shape in its value_info."
    )
