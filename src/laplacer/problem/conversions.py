"""Graphs to and from networkx, and to PyG."""

from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from numbers import Integral
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np

from laplacer.errors import LaplacerError
from laplacer.problem.builder import OP_COLUMNS, GraphBuilder, check_amount
from laplacer.problem.graph import AMOUNT_COLUMNS, FLAG_COLUMNS, Graph

if TYPE_CHECKING:
    from torch_geometric.data import Data

_GRAPH_ATTRIBUTES = ("name", "batch_size", "info", "pinned", "barred")
_TIME_ATTRIBUTES = ("seconds", "flops", "bytes_moved", "kind_seconds")


def from_networkx(digraph: nx.DiGraph) -> Graph:
    """Nodes carry `Op`'s fields and `output_bytes`, one tensor that all successors read.

    For several outputs, `output_bytes` is a list and each edge's `outputs` lists those it carries.
    """
    if not isinstance(digraph, nx.DiGraph):
        raise LaplacerError(f"a {type(digraph).__name__} has no directions. Give a networkx DiGraph.")
    builder, by_kind = GraphBuilder(), dict[str, Any]()
    for number, (node, attributes) in enumerate(digraph.nodes(data=True)):
        if not attributes.keys() & set(_TIME_ATTRIBUTES):
            hint = f" It has {list(attributes)}." if attributes else ""
            raise LaplacerError(f"node {node!r} has no time.{hint} Give it `seconds` or `flops`.")
        columns = {key: attributes[key] for key in attributes.keys() & OP_COLUMNS}
        builder.add_op(str(node), **columns)
        if not isinstance(times := attributes.get("kind_seconds", {}), Mapping):
            raise LaplacerError(
                f"node {node!r} has kind_seconds = {times!r}. Give a dict from kinds to times."
            )
        for kind, seconds in zip(map(str, times), times.values(), strict=True):
            check_amount(str(node), f"seconds on {kind}", seconds)
            if kind not in by_kind:
                by_kind[kind] = np.full(len(digraph), np.nan)
            by_kind[kind][number] = seconds
        _add_outputs(builder, digraph, node)
    graph = builder.build(**{key: digraph.graph[key] for key in _GRAPH_ATTRIBUTES if key in digraph.graph})
    return replace(graph, kind_seconds={**graph.kind_seconds, **by_kind}) if by_kind else graph


def _add_outputs(builder: GraphBuilder, digraph: nx.DiGraph, node: Any) -> None:
    attributes = digraph.nodes[node]
    if "output_bytes" not in attributes:
        for key in get_close_matches("output_bytes", map(str, attributes), cutoff=0.8):
            raise LaplacerError(f"node {node!r} has the attribute {key!r}. Did you mean 'output_bytes'?")
    sizes = attributes.get("output_bytes", 0.0)
    sizes = sizes if isinstance(sizes, list | tuple) else [sizes]
    readers: dict[int, list[str]] = {output: [] for output in range(len(sizes))}
    for _, successor, outputs in digraph.out_edges(node, data="outputs", default=None):
        carried = list(readers) if outputs is None else np.ravel(np.array(outputs, object)).tolist()
        if not carried or not all(isinstance(one, Integral) and one in readers for one in carried):
            raise LaplacerError(
                f"edge {node!r} -> {successor!r} has outputs = {outputs!r}, "
                f"but its source has {len(sizes)} in `output_bytes`. Number them from 0."
            )
        for output in carried:
            readers[output].append(str(successor))
    for output, size in enumerate(sizes):
        builder.add_tensor(str(node), size, readers[output])


def to_networkx(graph: Graph) -> nx.DiGraph:
    """The inverse of `from_networkx`. Each edge also has the `bytes` that it carries."""
    digraph = nx.DiGraph(**{key: getattr(graph, key) for key in _GRAPH_ATTRIBUTES})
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


def to_pyg(graph: Graph) -> "Data":
    """`x`: log(1 + v) of microseconds, FLOPs, bytes moved, state and output bytes, then the backward flag.

    `edge_attr` is log(1 + bytes) of the tensor read, and `group` each op's group.
    """
    import torch
    from torch_geometric.data import Data

    output_bytes = np.bincount(graph.tensor_producer, graph.tensor_bytes, graph.num_ops)
    sizes = [np.nan_to_num(graph.seconds) * 1e6, graph.flops, graph.bytes_moved, graph.state_bytes]
    return Data(
        x=torch.tensor(np.column_stack([*np.log1p([*sizes, output_bytes]), graph.backward])).float(),
        edge_index=torch.tensor(np.stack(graph.edges)).long(),
        edge_attr=torch.tensor(np.log1p(graph.tensor_bytes[graph.read_tensor, None])).float(),
        group=torch.tensor(graph.group_of).long(),
    )
