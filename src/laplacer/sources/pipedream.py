"""PipeDream's graph.txt: layers with measured times, then the edges between them."""

import math
import re
import reprlib
import warnings
from dataclasses import dataclass, field

from laplacer.errors import LaplacerError, escape_controls, suggest
from laplacer.problem import Graph, GraphBuilder
from laplacer.problem.graph_data import check_op_count
from laplacer.sources.options import DEFAULT_OPTIMIZER, OPTIMIZER_COPIES, Options

_KEYS = ("forward_compute_time", "backward_compute_time", "activation_size", "parameter_size")
_LAYER_FORM = "nodeN -- description -- " + ", ".join(f"{key}=..." for key in _KEYS)


@dataclass
class _Layer:
    name: str
    kind: str
    forward_seconds: float
    backward_seconds: float
    output_bytes: float
    weight_bytes: float
    successors: list["_Layer"] = field(default_factory=list)

    @property
    def is_input(self) -> bool:
        return self.kind.rstrip("0123456789") == "Input"

    @property
    def backward_name(self) -> str:
        return f"{self.name}.backward"


def parse_pipedream(text: str, name: str, options: Options) -> Graph:
    """One group per layer: its forward op and, for training, its backward op."""
    training = options.training is not False
    optimizer = (options.optimizer or DEFAULT_OPTIMIZER) if training else None
    info = {"source": "pipedream", "training": training, "optimizer": optimizer}
    options.refuse_unless(info, "a PipeDream profile holds measured times and sizes. Leave that out.")
    copies = OPTIMIZER_COPIES[optimizer] if optimizer else 1
    check_op_count(text.count(_KEYS[0]) * (1 + training))
    layers, builder = _parse_layers(text), GraphBuilder()
    _warn_if_cut_short(layers, name)
    for layer in layers:
        builder.add_op(
            layer.name,
            seconds=0.0 if layer.is_input else layer.forward_seconds,
            state_bytes=layer.weight_bytes * copies,
            weight_bytes=layer.weight_bytes,
            op_type=layer.kind,
        )
    trained = [layer for layer in reversed(layers) if training and not layer.is_input]
    for layer in trained:
        builder.add_op(
            layer.backward_name,
            seconds=layer.backward_seconds,
            gradient_bytes=layer.weight_bytes,
            group=layer.name,
            backward=True,
            op_type=f"{layer.kind}.backward",
        )
    for layer in layers:
        readers = [successor.name for successor in layer.successors]
        if training:
            readers += [other.backward_name for other in (layer, *layer.successors) if not other.is_input]
        builder.add_tensor(layer.name, layer.output_bytes, readers)
    for layer in trained:
        for successor in layer.successors:
            builder.add_tensor(successor.backward_name, layer.output_bytes, [layer.backward_name])
    return builder.build(name=name, info=info)


def _parse_layers(text: str) -> list[_Layer]:
    """The layers by node number, which is the order in which the profiler saw them run."""
    layers: dict[str, _Layer] = {}
    edges = []
    for number, line in enumerate(text.split("\n"), 1):
        parts = [part.strip() for part in line.split(" -- ")]
        if len(parts) == 2:
            edges.append((number, parts))
        elif parts != [""]:
            if parts[0] in layers:
                raise LaplacerError(f"line {number}: layer {parts[0]!r} is given twice. Rename one.")
            layers[parts[0]] = _parse_layer(number, parts)
    for number, ends in edges:
        for end in ends:
            if end not in layers:
                raise LaplacerError(
                    f"line {number}: the edge names the unknown layer {reprlib.repr(end)}. "
                    f"{suggest(end, layers)} If the file was cut short, save it again."
                )
        if layers[ends[1]].is_input:
            raise LaplacerError(f"line {number}: the edge leads into the input {ends[1]}. Remove it.")
        layers[ends[0]].successors.append(layers[ends[1]])
    if not layers:
        raise LaplacerError(f"the file is empty. A layer of a PipeDream profile reads: {_LAYER_FORM}")
    if len(layers) > 1 and not edges:
        raise LaplacerError("there are layers but no edges. If the file was cut short, save it again.")
    return sorted(layers.values(), key=lambda layer: (len(layer.name), layer.name))


def _warn_if_cut_short(layers: list[_Layer], name: str) -> None:
    """The file has no end mark, but in a whole one each layer that works is fed from an `Input`."""
    fed = {successor.name for layer in layers for successor in layer.successors}
    unfed = [one.name for one in layers if one.forward_seconds and not one.is_input and one.name not in fed]
    if unfed and any(layer.is_input for layer in layers):
        message = f"{name}: no edge leads to {unfed[0]}. If the profile was cut short, save it again."
        warnings.warn(escape_controls(message), stacklevel=2)


def _parse_layer(number: int, parts: list[str]) -> _Layer:
    if len(parts) < 3:
        raise LaplacerError(
            f"line {number}: {reprlib.repr(parts[0])} is neither a layer ({_LAYER_FORM}) "
            "nor an edge (nodeA -- nodeB). Correct or remove it."
        )
    fields = ",".join(parts[2:]).split(",")
    values = {key.strip(): value.strip() for key, _, value in (item.partition("=") for item in fields)}
    if stray := [key for key, value in values.items() if key.isdigit() and not value]:
        raise LaplacerError(f"line {number}: {stray[0]!r} follows a comma. Write numbers like 1234.5.")
    forward, backward, output, weights = (_amount(number, key, values) for key in _KEYS)
    kind = re.split(r"\W", parts[1], maxsplit=1)[0]
    return _Layer(parts[0], kind, forward / 1e3, backward / 1e3, output, weights)


def _amount(number: int, key: str, values: dict[str, str]) -> float:
    """A number, or the sum of a list such as `[4.0; 8.0]`."""
    if key not in values:
        raise LaplacerError(f"line {number}: {key} is missing. A layer reads: {_LAYER_FORM}")
    try:
        terms = [float(term) for term in values[key].strip("[]").split(";")]
    except ValueError:
        terms = [math.nan]
    if not all(0 <= term < math.inf for term in terms):
        raise LaplacerError(
            f"line {number}: {key} = {reprlib.repr(values[key])}. Give a finite number, 0 or more."
        )
    return sum(terms)
