"""Giving sizes to the open dimensions of an ONNX model's inputs, by what each one stands for."""

import ast
import operator
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from laplacer.errors import LaplacerError
from laplacer.sources.onnx_shapes import initializer_names
from laplacer.sources.options import Options

# Matched against names in lower case.
_SEQUENCE = re.compile(r"seq|len\b|length|token|time|step|frame|sample|word|position")
_SPATIAL = re.compile(r"height|width|depth|\b(h|w|rows|cols)\b")
_FEATURES = re.compile(r"chan|feat|hidden|embed|head|class|label|choice|\b(n_?|num_)?mels?\b|\bc\b")
_LENGTH_OF_FEATURES = re.compile(r"seq|len|(time|step|frame|token)s?$")  # as in `feature_frames`
_FOLDED_INTO_BATCH = re.compile(r"head|choice|chan")  # as in Bloom's `batch_size x num_heads`
_NUMBERED = re.compile(r"_(dynamic_axes|dim)_?\d+$")  # exporters put this after the input's own name
_CACHE = re.compile(r"past|cache")
_KEEP_THE_SHAPE = {"Cast", "Identity", "Add", "Sub", "Mul", "Div", "QuantizeLinear", "DequantizeLinear"}
_KEEP_THE_SHAPE |= {"DynamicQuantizeLinear"}
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_OPERATORS |= {ast.Div: operator.floordiv, ast.FloorDiv: operator.floordiv}


@dataclass
class _Dimension:
    input: str
    axis: int
    dims: Any  # all of the input's, in the model itself
    name: str

    def __str__(self) -> str:
        return f"dimension {self.axis} ({self.name or 'unnamed'}) of input {self.input!r}"

    def role(self) -> str:
        """One of batch, sequence, past, spatial and other."""
        name, owner = self.name.casefold(), self.input.casefold()
        if _NUMBERED.sub("", name) == owner != name:
            name = ""
        if "batch" in name:
            return "other" if _FOLDED_INTO_BATCH.search(name) else "batch"
        if _FEATURES.search(name) and not _LENGTH_OF_FEATURES.search(name):
            return "other"
        if _SPATIAL.search(name) and any(map(_is_open, self.dims[1:])):  # a table's `rows` are its batch
            return "spatial"
        names_a_batch = any("batch" in dim.dim_param.casefold() for dim in self.dims)
        if self.axis == 0 and not names_a_batch and "seq" not in name:
            return "batch"
        if "mask" in owner:
            return "sequence"
        if self._is_in_a_cache() and "encoder" not in f"{owner} {name}":
            return "past"
        free = [dim for dim in self.dims[1:] if _is_open(dim) and not re.search(r"[+*/]| - ", dim.dim_param)]
        is_alone = len(free) <= 1  # a formula follows from the others
        if _SEQUENCE.search(name) or _CACHE.search(owner) or len(self.dims) <= 2 or is_alone:
            return "sequence"
        return "spatial" if self.axis > 1 or len(self.dims) == 3 else "other"

    def _is_in_a_cache(self) -> bool:
        """Whether the input is a key-value cache, which has a dimension for heads or a telling name.

        "past" in the name is not enough: a forecasting model's `past_values` are no cache.
        """
        owner = self.input.casefold()
        has_its_form = len(self.dims) >= 4 or re.search(r"key|kv|cache|\d", owner)
        return bool(has_its_form and _CACHE.search(f"{owner} {self.name.casefold()}"))


def fix_inputs(graph: Any, options: Options, path: Path) -> tuple[dict[str, int], dict[str, int]]:
    """Set each input's open dimensions.

    Returns the sizes that the model now has by option, and the size of each dimension that has a name.
    """
    stored = initializer_names(graph)
    inputs = {
        value.name: value.type.tensor_type.shape.dim for value in graph.input if value.name not in stored
    }
    opened = [
        _Dimension(name, axis, dims, dim.dim_param.strip())
        for name, dims in inputs.items()
        for axis, dim in enumerate(dims)
        if _is_open(dim)
    ]
    roles = [dimension.role() for dimension in opened]
    new_tokens, cached_tokens = _token_counts(inputs)
    sizes, named = dict[str, int](), dict[str, int]()

    def option(key: str, dimension: _Dimension) -> int:
        if getattr(options, key) is None:
            raise LaplacerError(f"{dimension} is open. Give {key}, or export the model with fixed shapes.")
        return sizes.setdefault(key, getattr(options, key))

    def cache_length(dimension: _Dimension) -> int:
        # An open number of new tokens is the prompt's, and nothing comes before a prompt.
        return cached_tokens or (option("sequence_length", dimension) if new_tokens else 0)

    def size_of(dimension: _Dimension, role: str) -> int:
        # Some exporters give a cache and its mask one name, though the mask is longer.
        if dimension.name in named and "past" not in dimension.name.casefold():
            return named[dimension.name]
        is_mask = "mask" in dimension.input.casefold() and "encoder" not in dimension.input.casefold()
        has_cache = "past" in roles or cached_tokens
        # Exporters call this length `past_sequence_length + 1`, however many tokens are new.
        if role == "sequence" and is_mask and has_cache and dimension.axis == len(dimension.dims) - 1:
            return cache_length(dimension) + (new_tokens or option("sequence_length", dimension))
        if role == "past":
            if not cache_length(dimension):
                notes.add("its key-value cache is counted as empty: the graph is the pass over a prompt.")
            return cache_length(dimension)
        if (size := _evaluate(dimension.name, named)) is not None:
            return size
        if role == "batch":
            return option("batch_size", dimension)
        if (size := _required_by_a_weight(graph, dimension)) is not None:
            if role == "sequence" and options.sequence_length == size:
                sizes["sequence_length"] = size
            return size
        if role == "sequence":
            return option("sequence_length", dimension)
        if role == "spatial" and options.sequence_length and "sequence" not in roles:
            notes.add(
                f"it reads no sequence, so sequence_length = {options.sequence_length} is used for each open "
                f"side of {dimension.input!r}. For other sizes, export the model with fixed shapes."
            )
            return option("sequence_length", dimension)
        raise LaplacerError(
            f"{dimension} is open, and is neither the batch nor a sequence length. Export the model with "
            "that dimension fixed, or fix it with `python -m onnxruntime.tools.make_dynamic_shape_fixed`."
        )

    def priority(pair: tuple[_Dimension, str]) -> tuple[bool, bool]:
        """Sizes that may follow from others come last."""
        dimension, role = pair
        is_derived = role not in ("batch", "sequence") or "mask" in dimension.input.casefold()
        return not (dimension.name or "unnamed").isidentifier(), is_derived

    notes: set[str] = set()
    for dimension, role in sorted(zip(opened, roles, strict=True), key=priority):
        size = dimension.dims[dimension.axis].dim_value = size_of(dimension, role)
        if dimension.name not in ("", "?", "None"):
            named[dimension.name] = size
    for note in sorted(notes):
        warnings.warn(f"{path}: {note}", stacklevel=1)
    leading = {dims[0].dim_value for dims in inputs.values() if dims}
    return ({"batch_size": leading.pop()} if len(leading) == 1 else {}) | sizes, named


def _is_open(dim: Any) -> bool:
    return not dim.HasField("dim_value") or dim.dim_value < 0


def _token_counts(inputs: dict[str, Any]) -> tuple[int, int]:
    """How many new tokens a decoder takes, and how many its cache holds. 0 stands for an open number."""
    own = {name.casefold(): dims for name, dims in inputs.items() if "encoder" not in name.casefold()}
    cache = [dims[-2] for name, dims in own.items() if _CACHE.search(name) and len(dims) == 4]
    new = [dims[1] for name, dims in own.items() if not re.search("past|cache|mask", name) and len(dims) > 1]
    return max(new[0].dim_value, 0) if new else 0, max(cache[0].dim_value, 0) if cache else 0


def _evaluate(name: str, named: dict[str, int]) -> int | None:
    """The size of a dimension that is named by a formula, such as `2*s0 + 1`."""

    def value(term: ast.expr) -> int:
        if isinstance(term, ast.BinOp):
            return _OPERATORS[type(term.op)](value(term.left), value(term.right))
        return (
            term.value
            if isinstance(term, ast.Constant) and type(term.value) is int
            else named[ast.unparse(term)]
        )

    try:
        size = value(ast.parse(name[:200], mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None
    return size if 0 <= size < 2**63 else None


def _required_by_a_weight(graph: Any, dimension: _Dimension) -> int | None:
    """The size that a weight forces on this dimension, if any.

    That is the channels of a convolution, or the features of a matrix product, that reads the input.
    """
    shapes = {weight.name: weight.dims for weight in graph.initializer}
    axes = {dimension.input: dimension.axis}  # where each tensor has this dimension
    rank = len(dimension.dims)
    for node in graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "Constant" and "value" in attributes:
            shapes[node.output[0]] = attributes["value"].t.dims
        if not node.input or (axis := axes.get(node.input[0])) is None:
            continue
        if node.op_type in _KEEP_THE_SHAPE:
            axes[node.output[0]] = axis
        elif node.op_type == "Transpose" and "perm" in attributes and len(attributes["perm"].ints) == rank:
            axes[node.output[0]] = list(attributes["perm"].ints).index(axis)
        elif len(node.input) > 1 and len(weight := shapes.get(node.input[1], ())) > 1:
            numbers = {name: attribute.i for name, attribute in attributes.items()}
            if node.op_type in ("Conv", "ConvInteger") and axis == 1 and len(weight) == rank:
                return weight[1] * numbers.get("group", 1)
            if node.op_type in ("MatMul", "Gemm") and axis == rank - 1 and not numbers.get("transA"):
                return weight[-1 if numbers.get("transB") else -2]
    return None
