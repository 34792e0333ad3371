"""Graph attention over all relations of a heterogeneous graph in one pass."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from laplacer.errors import LaplacerError
from laplacer.nn.checks import check_counts
from laplacer.nn.fused.index import EdgeType, HeteroIndex, Metadata
from laplacer.nn.fused.layer import Edges, FusedLayer, check_aggr, glorot, widen
from laplacer.nn.fused.ops import attend, project
from laplacer.nn.fused.pyg import copy_gat_weights, gat_settings


class FusedHeteroGAT(FusedLayer):
    """PyG's `HeteroConv({relation: GATConv(...)})`, fused as in HiFuse (Wu et al., ICA3PP 2024).

        out_i = Σ_r (b_r + Σ_{j →r i} α_rij W_r x_j)
        α_rij = softmax_j LeakyReLU(a_r · W_r x_j + a′_r · W′_r x_i + a″_r · W″_r e_ij), for each head

    `metadata` is `data.metadata()`, and `aggr` joins the relations. `in_channels` may differ by node
    type and `edge_dim` by relation. `add_self_loops` (off by default) covers every relation within
    one type, or those listed. W′ is W, except in relations between types of unequal width and those in
    `bipartite`, which match a `GATConv` given a pair of widths. The rest is as in `GATConv`.
    """

    own_target: Tensor

    def __init__(
        self,
        metadata: Metadata,
        in_channels: int | Mapping[str, int],
        out_channels: int,
        heads: int = 1,
        *,
        edge_dim: int | Mapping[EdgeType, int] | None = None,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool | Collection[EdgeType] = False,
        bipartite: Collection[EdgeType] = (),
        bias: bool = True,
        aggr: str = "sum",
    ) -> None:
        super().__init__(metadata, in_channels)
        within = {kind for kind in self.edge_types if kind[0] == kind[2]}
        if isinstance(add_self_loops, bool):
            add_self_loops = within if add_self_loops else ()
        self.self_loops = frozenset(add_self_loops)
        for kind in self.self_loops - within:
            raise LaplacerError(f"add_self_loops lists {kind}. List only relations within one node type.")
        check_counts(1, out_channels=out_channels, heads=heads)
        if not 0 <= dropout <= 1:
            raise LaplacerError(f"dropout is {dropout!r}. Give a number from 0 to 1.")
        check_aggr(aggr)
        self.out_channels, self.heads, self.concat, self.aggr = out_channels, heads, concat, aggr
        self.negative_slope, self.dropout = negative_slope, dropout
        dims = edge_dim if isinstance(edge_dim, Mapping) else dict.fromkeys(self.edge_types, edge_dim or 0)
        self._check_relations("edge_dim", dims)
        self._check_relations("bipartite", bipartite)
        check_counts(0, **{f"edge_dim of {kind}": dim for kind, dim in dims.items()})
        self.edge_dims = {kind: dims.get(kind, 0) for kind in self.edge_types}
        self.edge_dim = max(self.edge_dims.values())
        own = [kind in bipartite or self.widths[kind[0]] != self.widths[kind[2]] for kind in self.edge_types]
        self.register_buffer("own_target", torch.tensor(own), persistent=False)

        def stacked(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(len(self.edge_types), *shape))

        width = heads * out_channels
        self.weight = stacked(self.in_channels, width)
        self.weight_dst = stacked(self.in_channels, width) if any(own) else None
        self.weight_edge = stacked(self.edge_dim, width) if self.edge_dim else None
        self.att_src, self.att_dst = stacked(heads, out_channels), stacked(heads, out_channels)
        self.att_edge = stacked(heads, out_channels) if self.edge_dim else None
        self.bias = stacked(width if concat else out_channels) if bias else None
        self.reset_parameters()

    @classmethod
    def from_pyg(cls, conv: nn.Module, metadata: Metadata | None = None) -> "FusedHeteroGAT":
        """A layer with the settings and a copy of the weights of a `HeteroConv` of `GATConv`s."""
        layer = cls(**gat_settings(conv, metadata)).to(next(conv.parameters()))
        copy_gat_weights(conv, layer)
        return layer.train(conv.training)

    def reset_parameters(self) -> None:
        for r, kind in enumerate(self.edge_types):
            glorot(self.weight[r, : self.widths[kind[0]]])
            if self.weight_dst is not None and self.own_target[r]:
                glorot(self.weight_dst[r, : self.widths[kind[2]]])
            if self.weight_edge is not None:
                glorot(self.weight_edge[r, : self.edge_dims[kind]])
        for vector in (self.att_src, self.att_dst, self.att_edge):
            if vector is not None:
                glorot(vector)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def pack_edges(self, edge_attr_dict: Mapping[EdgeType, Tensor], index: HeteroIndex) -> Tensor:
        """The (edges, edge_dim) matrix: relation after relation, with zeros where one has no features."""
        self._check_relations("edge_attr_dict", edge_attr_dict)
        parts = []
        for kind, count in zip(self.edge_types, index.edge_counts, strict=True):
            attr = edge_attr_dict.get(kind)
            if attr is None or not self.edge_dims[kind]:
                parts.append(self.weight.new_zeros(count, self.edge_dim))
            elif attr.shape[0] != count:
                raise LaplacerError(f"edge_attr of {kind} has {len(attr)} rows. Give one an edge: {count}.")
            elif count:
                attr = attr[:, None] if attr.dim() == 1 else attr
                parts.append(widen(attr, self.edge_dims[kind], self.edge_dim, f"edge_attr of {kind}"))
        return torch.cat(parts) if parts else self.weight.new_zeros(0, self.edge_dim)

    def forward(
        self,
        x: Tensor | Mapping[str, Tensor],
        edges: Edges,
        edge_attr_dict: Tensor | Mapping[EdgeType, Tensor] | None = None,
    ) -> Any:
        """A dict of features gives a dict, as in `HeteroConv`; the contiguous matrix gives a matrix.

        `edges` is an `edge_index_dict` or the result of `prepare`. Edge features are a dict or the
        result of `pack_edges`. In a matrix, the rows of a type that no relation ends at are zero.
        """
        matrix, index = self._inputs(x, edges)
        edge_attr = self._edge_features(edge_attr_dict, matrix, index)
        weight_dst: Tensor = self.weight
        if self.weight_dst is not None:
            weight_dst = torch.where(self.own_target[:, None, None], self.weight_dst, self.weight)
        if self.weight_edge is not None and self.att_edge is not None and edge_attr.shape[1]:
            edge_vector = _fold(self.weight_edge, self.att_edge)
        else:
            edge_vector = matrix.new_zeros(len(self.edge_types), self.heads, 0)
        out = attend(
            index,
            self.negative_slope,
            self.dropout if self.training else 0.0,
            *(matrix, project(matrix, self.weight, index), edge_attr),
            *(self.att_src, _fold(weight_dst, self.att_dst), edge_vector),
        )
        if not self.concat:
            out = out.view(-1, self.heads, self.out_channels).mean(1)
        node_type, receives = index.node_type.to(out.dtype), index.receives.to(out.dtype)
        if self.bias is not None:
            out = torch.addmm(out, node_type, receives @ self.bias)
        if self.aggr == "mean":
            out = out / (node_type @ receives.sum(1, keepdim=True).clamp(min=1))
        if isinstance(x, Tensor):
            return out
        return {name: rows for name, rows in index.split(out).items() if name in index.receiving_types}

    def _edge_features(
        self, given: Tensor | Mapping[EdgeType, Tensor] | None, x: Tensor, index: HeteroIndex
    ) -> Tensor:
        """A row for each given edge, then one for each added self-loop: the mean of its segment's others."""
        count = sum(index.edge_counts)
        if given is None or not self.edge_dim:
            return x.new_zeros(count + len(index.edge_row), 0)
        attr = (given if isinstance(given, Tensor) else self.pack_edges(given, index)).to(x.dtype)
        if attr.shape != (count, self.edge_dim):
            raise LaplacerError(
                f"edge_attr has shape {tuple(attr.shape)}. Give (edges, edge_dim) = {(count, self.edge_dim)}."
            )
        if not self.self_loops:
            return attr
        added = index.edge_row >= count
        sums = attr.new_zeros(len(index.segment_node), self.edge_dim)
        sums = sums.index_add(0, index.edge_segment[~added], attr.index_select(0, index.edge_row[~added]))
        means = sums / (index.segment_start.diff() - 1).clamp(min=1)[:, None]
        return torch.cat([attr, means.index_select(0, index.edge_segment[added])])


def _fold(weight: Tensor, att: Tensor) -> Tensor:
    """a · (W x) is (Wᵀ a) · x, so what is only scored is never projected: (relations, heads, in)."""
    by_head = torch.diag_embed(att.transpose(1, 2), dim1=1, dim2=2).flatten(2)  # (relations, heads, width)
    return torch.bmm(weight, by_head.transpose(1, 2)).transpose(1, 2)
