"""A graph attention network for directed graphs with sized edges."""

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import GATConv

from laplacer.errors import LaplacerError
from laplacer.nn.checks import check_counts, check_features, edges_of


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
        check_counts(1, out_channels=out_channels, heads=heads)
        check_counts(0, in_channels=in_channels, num_layers=num_layers, edge_dim=edge_dim or 0)
        self.in_channels, self.edge_dim, head_width = in_channels, edge_dim or None, -(-out_channels // heads)
        width = heads * head_width
        self.embed = nn.Linear(in_channels + 2 * (edge_dim or 0), width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(num_layers))
        self.along, self.against = (
            nn.ModuleList(
                GATConv(width, head_width, heads, edge_dim=self.edge_dim) for _ in range(num_layers)
            )
            for _ in range(2)
        )
        self.project = nn.Linear(width, out_channels)

    def forward(self, data: Data, x: Tensor | None = None) -> Tensor:
        """Node embeddings, `(nodes, out_channels)`. `x` stands in for `data.x`."""
        x, edges, sizes = check_features(data.x if x is None else x, self.in_channels), edges_of(data), None
        if self.edge_dim:
            shape = edges.shape[1], self.edge_dim
            if data.edge_attr is None or data.edge_attr.numel() != shape[0] * shape[1]:
                given = "is not set" if data.edge_attr is None else f"has shape {tuple(data.edge_attr.shape)}"
                raise LaplacerError(f"data.edge_attr {given}. Give (edges, edge_dim) = {shape}.")
            sizes = data.edge_attr.reshape(shape)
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
