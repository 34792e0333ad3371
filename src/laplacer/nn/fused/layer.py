"""What the fused layers share: their schema and the contiguous feature matrix."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from laplacer.errors import LaplacerError, suggest
from laplacer.nn.checks import check_counts
from laplacer.nn.fused.index import EdgeType, HeteroIndex, Metadata, build_index

Edges = HeteroIndex | Mapping[EdgeType, Tensor]


class FusedLayer(nn.Module):
    """A layer over fixed node types and relations, whose features lie in one matrix, type after type."""

    self_loops: frozenset[EdgeType] = frozenset()

    def __init__(self, metadata: Metadata, in_channels: int | Mapping[str, int]) -> None:
        super().__init__()
        if not isinstance(metadata, Sequence) or len(metadata) != 2:
            raise LaplacerError(f"metadata is a {type(metadata).__name__}. Give data.metadata().")
        self.node_types = tuple(metadata[0])
        self.edge_types = tuple((source, name, target) for source, name, target in metadata[1])
        if not self.edge_types:
            raise LaplacerError("metadata lists no relation. Give (node_types, edge_types) with one or more.")
        for name, count in Counter([*self.node_types, *self.edge_types]).items():
            if count > 1:
                raise LaplacerError(f"metadata lists {name!r} {count} times. List it once.")
        for kind in self.edge_types:
            for name in {kind[0], kind[2]} - set(self.node_types):
                raise LaplacerError(
                    f"Relation {kind} names the unknown node type {name!r}. {suggest(name, self.node_types)}"
                )
        widths = in_channels if isinstance(in_channels, Mapping) else dict.fromkeys(metadata[0], in_channels)
        check_counts(1, **{f"in_channels of {name!r}": widths.get(name) for name in self.node_types})
        self.widths = {name: widths[name] for name in self.node_types}
        self.in_channels = max(self.widths.values())

    def prepare(self, data: Any, edge_index_dict: Mapping[EdgeType, Tensor] | None = None) -> HeteroIndex:
        """Index a `HeteroData`, or `(nodes per type, edge_index_dict)`, on the CPU.

        The index suits every layer with the same metadata and self-loops.
        """
        if edge_index_dict is None:
            if not hasattr(data, "edge_items"):
                raise LaplacerError(
                    f"data is a {type(data).__name__}. Give a HeteroData, or node counts and edge_index_dict."
                )
            edge_index_dict = {kind: s.edge_index for kind, s in data.edge_items() if "edge_index" in s}
            data = {name: store.num_nodes or 0 for name, store in data.node_items()}
        self._check_relations("edge_index_dict", edge_index_dict)
        return build_index((self.node_types, self.edge_types), data, edge_index_dict, self.self_loops)

    def pack(self, x_dict: Mapping[str, Tensor]) -> Tensor:
        """The contiguous (nodes, in_channels) matrix. Narrower types are padded with zeros."""
        parts = [
            widen(x_dict[name], width, self.in_channels, f"x of {name!r}")
            for name, width in self.widths.items()
            if name in x_dict
        ]
        if not parts:
            raise LaplacerError(f"x has types {list(x_dict)}. Give features for {list(self.node_types)}.")
        return torch.cat(parts)

    def _check_relations(self, what: str, kinds: Iterable[EdgeType]) -> None:
        for kind in set(kinds) - set(self.edge_types):
            remedy = suggest(str(kind), map(str, self.edge_types))
            raise LaplacerError(f"{what} has the relation {kind}, which is not in metadata. {remedy}")

    def _inputs(self, x: Tensor | Mapping[str, Tensor], edges: Edges) -> tuple[Tensor, HeteroIndex]:
        """The feature matrix and its index, checked: the compiled loops trust both."""
        if not isinstance(edges, HeteroIndex | Mapping):
            raise LaplacerError(
                f"edges is a {type(edges).__name__}. Give an edge_index_dict or prepare(data)."
            )
        if not isinstance(x, Tensor):
            counts = {name: rows.shape[0] for name, rows in x.items()}
            x = self.pack(x)
            if not isinstance(edges, HeteroIndex):
                edges = self.prepare(counts, edges)
            if tuple(counts.get(name, 0) for name in edges.node_types) != edges.node_counts:
                indexed = dict(zip(edges.node_types, edges.node_counts, strict=True))
                raise LaplacerError(f"x has {counts} nodes and the index {indexed}. Prepare it again.")
        elif not isinstance(edges, HeteroIndex):
            raise LaplacerError(
                "One feature matrix does not tell the types' sizes. Pass layer.prepare(data)."
            )
        schema = (edges.node_types, edges.edge_types, edges.self_loops)
        if schema != (self.node_types, self.edge_types, self.self_loops):
            raise LaplacerError("The index has other metadata or self-loops. Use this layer's prepare(data).")
        if x.shape != (edges.num_nodes, self.in_channels):
            raise LaplacerError(
                f"x has shape {tuple(x.shape)}. Give (nodes, in_channels) = "
                f"{(edges.num_nodes, self.in_channels)}, as layer.pack(x_dict) does."
            )
        return x, edges if edges.slot_node.device == x.device else edges.to(x.device)


def widen(x: Tensor, width: int, padded: int, what: str) -> Tensor:
    if x.dim() != 2 or x.shape[1] != width:
        raise LaplacerError(f"{what} has shape {tuple(x.shape)}. Give {width} columns, as the layer expects.")
    return x if width == padded else nn.functional.pad(x, (0, padded - width))


def check_aggr(aggr: object) -> None:
    if aggr not in ("sum", "add", "mean"):
        raise LaplacerError(f"aggr={aggr!r} cannot be fused into one pass. Use 'sum' or 'mean'.")


def glorot(weight: Tensor) -> None:
    """PyG's initialisation, over the last two dimensions."""
    bound = (6 / max(weight.shape[-2] + weight.shape[-1], 1)) ** 0.5
    nn.init.uniform_(weight, -bound, bound)
