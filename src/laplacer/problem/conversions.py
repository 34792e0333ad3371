"""Graphs to and from networkx."""

import math
import reprlib
import warnings
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from laplacer.errors import LaplacerError
from laplacer.problem.graph_data import AMOUNT_COLUMNS, FLAG_COLUMNS, GraphData, SomeGraph
from laplacer.problem.graph_rows import OP_COLUMNS, GraphRows, build_graph, check_amount
from laplacer.problem.networkx_attributes import GRAPH_ATTRIBUTES, Attributes, possible_size

if TYPE_CHECKING:  # slow to import, so only the functions that need it do
    import networkx as nx

_TIME_ATTRIBUTES = ("seconds", "flops", "bytes_moved", "kind_seconds")
_Edges = list[tuple[Any, dict[Any, Any]]]  # a node's successors, each with the attributes of its edge


def from_networkx(digraph: "nx.DiGraph", graph_class: type[SomeGraph]) -> SomeGraph:
    """Nodes carry `Op`'s fields and `output_bytes`, one tensor that all successors read.

    For several outputs, `output_bytes` is a list and each edge's `outputs` lists those it carries.
    Without `output_bytes`, each edge's `bytes` is a tensor of its own.
    """
    import networkx as nx

    if not isinstance(digraph, nx.DiGraph):
        raise LaplacerError(f"a {type(digraph).__name__} has no directions. Give a networkx DiGraph.")
    builder, by_kind, reader = GraphRows(), dict[str, Any](), Attributes(digraph.graph)
    for number, (node, given) in enumerate(digraph.nodes(data=True)):
        attributes = reader.read("node", f"node {node!r}", given)
        _add_op(builder, node, attributes)
        if not isinstance(times := attributes.get("kind_seconds", {}), Mapping):
            raise LaplacerError(
                f"node {node!r} has kind_seconds = {times!r}. Give a dict from kinds to times."
            )
        for kind, seconds in zip(map(str, times), times.values(), strict=True):
            check_amount(str(node), f"seconds on {kind}", seconds)
            if kind not in by_kind:
                by_kind[kind] = np.full(len(digraph), np.nan)
            by_kind[kind][number] = seconds
        edges = [
            (successor, reader.read("edge", _edge(node, successor), data))
            for _, successor, data in digraph.out_edges(node, data=True)
        ]
        if "output_bytes" in attributes or not any(_has_a_size(data) for _, data in edges):
            _add_outputs(builder, node, attributes.get("output_bytes", 0.0), edges)
        else:
            _add_transfers(builder, node, edges)
    facts = reader.read("graph", "the graph", digraph.graph)
    graph = build_graph(builder, graph_class, {key: facts[key] for key in GRAPH_ATTRIBUTES if key in facts})
    reader.warn_of_unread()
    for kind, times in graph.kind_seconds.items():  # from the nodes whose `seconds` is a dict
        by_kind[kind] = np.where(np.isnan(own := by_kind.get(kind, times)), times, own)
    return replace(graph, kind_seconds=by_kind) if by_kind else graph


def _edge(node: Any, successor: Any) -> str:
    return f"edge {node!r} -> {successor!r}"


def _has_a_size(edge: dict[Any, Any]) -> bool:
    return "bytes" in edge or possible_size(edge) is not None


def _add_op(builder: GraphRows, node: Any, attributes: dict[Any, Any]) -> None:
    if all(attributes.get(key) is None for key in _TIME_ATTRIBUTES):
        hint = f" It has {list(attributes)}." if attributes else ""
        raise LaplacerError(f"node {node!r} has no time.{hint} Give it `seconds` or `flops`.")
    for key in FLAG_COLUMNS:
        if isinstance(flag := attributes.get(key), str):  # as it stands, "false" would count as true
            if flag.casefold() not in ("true", "false", ""):
                raise LaplacerError(f"node {node!r} has {key} = {flag!r}. Give True or False.")
            attributes[key] = flag.casefold() == "true"
    builder.add_op(str(node), **{key: attributes[key] for key in attributes.keys() & OP_COLUMNS})


def _add_outputs(builder: GraphRows, node: Any, sizes: Any, edges: _Edges) -> None:
    sizes = sizes if isinstance(sizes, list | tuple) else [sizes]
    for size in sizes:
        check_amount(str(node), "output bytes", size)
    readers: dict[int, list[str]] = {output: [] for output in range(len(sizes))}
    for successor, edge in edges:
        outputs = edge.get("outputs")
        carried = list(readers) if outputs is None else np.ravel(np.array(outputs, object)).tolist()
        if not carried or not all(isinstance(one, Integral) and one in readers for one in carried):
            raise LaplacerError(
                f"{_edge(node, successor)} has outputs = {outputs!r}, "
                f"but its source has {len(sizes)} in `output_bytes`. Number them from 0."
            )
        for output in carried:
            readers[output].append(str(successor))
        total = sum(sizes[output] for output in carried)
        if "bytes" in edge and not math.isclose(_edge_bytes(node, successor, edge), total):
            conflict = (
                f"{_edge(node, successor)} has bytes = {edge['bytes']:g}, but by its source's `output_bytes` "
                f"it carries {total:g}."
            )
            if outputs is None:
                raise LaplacerError(f"{conflict} Give the sizes on the nodes or on the edges, not on both.")
            # `to_networkx` writes both, so this is a graph of its making with one of the two changed.
            warnings.warn(f"{conflict} The latter counts. Delete the one that you do not mean.", stacklevel=4)
    for output, size in enumerate(sizes):
        builder.add_tensor(str(node), size, readers[output])


def _add_transfers(builder: GraphRows, node: Any, edges: _Edges) -> None:
    """Sizes on edges, as in the task graphs of scheduling research: each edge is sent separately."""
    for successor, edge in edges:
        if "bytes" not in edge and (key := possible_size(edge)) is not None:
            raise LaplacerError(
                f"{_edge(node, successor)} has {key} = {reprlib.repr(edge[key])}, and no size in bytes. "
                "If that is the size of what it carries, give it as `bytes`. If not, give the edge "
                "`bytes` or its source `output_bytes`, which may be 0."
            )
        builder.add_tensor(str(node), _edge_bytes(node, successor, edge), [str(successor)])


def _edge_bytes(node: Any, successor: Any, edge: dict[Any, Any]) -> float:
    check_amount(str(node), f"bytes on its edge to {successor!r}", size := edge.get("bytes", 0.0))
    return float(size)


def to_networkx(graph: GraphData) -> "nx.DiGraph":
    """A digraph that `from_networkx` reads. Each edge also has the `bytes` that it carries.

    Op sizes and batch dimensions are left out, so ops that come back are timed by FLOPs and bytes alone.
    """
    import networkx as nx

    digraph = nx.DiGraph(**{key: getattr(graph, key) for key in GRAPH_ATTRIBUTES})
    sizes: list[list[float]] = [[] for _ in graph.op_names]
    slots = []
    for producer, size in zip(graph.tensor_producer.tolist(), graph.tensor_bytes.tolist(), strict=True):
        slots.append(len(sizes[producer]))
        sizes[producer].append(size)
    for op, name in enumerate(graph.op_names):
        attributes = {key: getattr(graph, key)[op].item() for key in (*AMOUNT_COLUMNS, *FLAG_COLUMNS)}
        attributes |= {"group": int(graph.group_of[op]), "op_type": graph.op_types[op]}
        attributes |= {"module": graph.modules[op]}
        attributes["output_bytes"] = sizes[op][0] if len(sizes[op]) == 1 else sizes[op]
        if not np.isnan(graph.seconds[op]):
            attributes["seconds"] = float(graph.seconds[op])
        if times := {kind: float(t[op]) for kind, t in graph.kind_seconds.items() if not np.isnan(t[op])}:
            attributes["kind_seconds"] = times
        digraph.add_node(name, **attributes)
    for tensor, reader in zip(graph.read_tensor.tolist(), graph.read_op.tolist(), strict=True):
        ends = graph.op_names[graph.tensor_producer[tensor]], graph.op_names[reader]
        edge = digraph.get_edge_data(*ends, default={"outputs": [], "bytes": 0.0})
        size = edge["bytes"] + float(graph.tensor_bytes[tensor])
        digraph.add_edge(*ends, outputs=[*edge["outputs"], slots[tensor]], bytes=size)
    return digraph
