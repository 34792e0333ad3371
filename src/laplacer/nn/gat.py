"""A graph attention network for directed graphs with sized edges."""

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import GATConv

from laplacer.errors import LaplacerError


class GAT(nn.Module):
    """Multi-head attention (Veličković et al., 2018) along every edge and against it.

    Each layer computes h + ELU(along(norm(h)) + against(norm(h))). The two directions have weights of
    their own, so producers and consumers are told apart. With `edge_dim`, `data.edge_attr` (tensor
    sizes, say) enters the attention, and its mean over each node's edges enters the input.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        num_layers: int = 2,
        heads: int = 4,
        edge_dim: int | None = None,
    ) -> None:
        super().__init__()
        self.edge_dim, head_width = edge_dim, -(-out_channels // heads)
        width = heads * head_width
        self.embed = nn.Linear(in_channels + 2 * (edge_dim or 0), width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(num_layers))
        self.along, self.against = (
            nn.ModuleList(GATConv(width, head_width, heads, edge_dim=edge_dim) for _ in range(num_layers))
            for _ in range(2)
        )
        self.project = nn.Linear(width, out_channels)

    def forward(self, data: Data, x: Tensor | None = None) -> Tensor:
        """Node embeddings, `(nodes, out_channels)`. `x` stands in for `data.x`."""
        x, edges, sizes = data.x if x is None else x, data.edge_index, None
        if x is None:
            raise LaplacerError(
                "the graph has no node features. Set data.x, or use LPCAGAT(in_channels=0, ...)."
            )
        if self.edge_dim:
            if data.edge_attr is None:
                raise LaplacerError(
                    f"edge_dim = {self.edge_dim}, but the graph has none. Set data.edge_attr."
                )
            sizes = data.edge_attr.reshape(-1, self.edge_dim)
            x = torch.cat([x, *(_mean_at(ends, sizes, len(x)) for ends in edges)], dim=1)
        hidden = self.embed(x)  # (nodes, width)
        for norm, along, against in zip(self.norms, self.along, self.against, strict=True):
            normed = norm(hidden)
            hidden = hidden + nn.functional.elu(
                along(normed, edges, sizes) + against(normed, edges.flip(0), sizes)
            )
        embeddings: Tensor = self.project(hidden)
        return embeddings


def _mean_at(nodes: Tensor, values: Tensor, count: int) -> Tensor:
    totals = values.new_zeros(count, values.shape[1]).index_add(0, nodes, values)
    return totals / torch.bincount(nodes, minlength=count).clamp(min=1)[:, None]
