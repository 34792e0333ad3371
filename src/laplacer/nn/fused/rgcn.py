"""Relational graph convolution over all relations in one pass."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from laplacer.errors import LaplacerError
from laplacer.nn.checks import check_counts
from laplacer.nn.fused.index import Metadata
from laplacer.nn.fused.layer import Edges, FusedLayer, check_aggr, glorot
from laplacer.nn.fused.ops import project, sum_messages


class FusedRGCN(FusedLayer):
    """PyG's `RGCNConv` on `data.to_homogeneous()`, fused as in HiFuse (Wu et al., ICA3PP 2024).

        out_i = W_root x_i + b + Σ_r mean_{j →r i} W_r x_j

    `metadata` is `data.metadata()`: relation r is its r-th edge type. `in_channels` may differ by node
    type. The other arguments, and the parameters' names and shapes, are those of `RGCNConv`.
    """

    def __init__(
        self,
        metadata: Metadata,
        in_channels: int | Mapping[str, int],
        out_channels: int,
        *,
        num_bases: int | None = None,
        num_blocks: int | None = None,
        aggr: str = "mean",
        root_weight: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__(metadata, in_channels)
        check_counts(1, out_channels=out_channels, num_bases=num_bases or 1, num_blocks=num_blocks or 1)
        check_aggr(aggr)
        self.out_channels, self.num_blocks, self.aggr = out_channels, num_blocks, aggr
        relations, width = len(self.edge_types), self.in_channels
        shape: tuple[int, ...] = (num_bases or relations, width, out_channels)
        if num_blocks:
            if num_bases or width % num_blocks or out_channels % num_blocks:
                raise LaplacerError(
                    f"num_blocks={num_blocks} must divide {width} and {out_channels}, without num_bases."
                )
            shape = (relations, num_blocks, width // num_blocks, out_channels // num_blocks)
        self.weight = nn.Parameter(torch.empty(shape))
        self.comp = nn.Parameter(torch.empty(relations, num_bases)) if num_bases else None
        self.root = nn.Parameter(torch.empty(width, out_channels)) if root_weight else None
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    @classmethod
    def from_pyg(cls, conv: Any, metadata: Metadata) -> "FusedRGCN":
        """A layer with the settings and a copy of the weights of an `RGCNConv`."""
        if not hasattr(conv, "in_channels_l"):
            raise LaplacerError(f"conv is a {type(conv).__name__}. Give an RGCNConv.")
        if conv.num_relations != len(metadata[1]):
            raise LaplacerError(
                f"The RGCNConv has {conv.num_relations} relations and metadata {len(metadata[1])}. "
                "Give the metadata of the graph it was made for."
            )
        layer = cls(
            metadata,
            conv.in_channels_l,
            conv.out_channels,
            num_bases=conv.num_bases,
            num_blocks=conv.num_blocks,
            aggr=conv.aggr,
            root_weight=conv.root is not None,
            bias=conv.bias is not None,
        ).to(conv.weight)
        layer.load_state_dict(conv.state_dict())
        return layer

    def reset_parameters(self) -> None:
        for weight in (self.weight, self.comp, self.root):
            if weight is not None:
                glorot(weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor | Mapping[str, Tensor], edges: Edges) -> Any:
        """A dict of features gives a dict; the contiguous matrix gives a matrix.

        `edges` is an `edge_index_dict` or the result of `prepare`.
        """
        matrix, index = self._inputs(x, edges)
        sizes = index.segment_start.diff().to(torch.promote_types(matrix.dtype, torch.float32))
        shares = sizes.reciprocal() if self.aggr == "mean" else torch.ones_like(sizes)
        out = sum_messages(project(matrix, self._weights(), index), shares[index.edge_segment], index)
        if self.root is not None:
            out = torch.addmm(out, matrix, self.root)
        if self.bias is not None:
            out = out + self.bias
        if isinstance(x, Tensor):
            return out
        return {name: rows for name, rows in index.split(out).items() if name in x}

    def _weights(self) -> Tensor:
        """Each relation's full matrix, (relations, in, out)."""
        shape = (len(self.edge_types), self.in_channels, self.out_channels)
        if self.comp is not None:
            return (self.comp @ self.weight.flatten(1)).view(shape)
        if self.num_blocks:
            return torch.diag_embed(self.weight.permute(0, 2, 3, 1), dim1=1, dim2=3).reshape(shape)
        return self.weight
