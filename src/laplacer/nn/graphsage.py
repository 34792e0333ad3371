"""GraphSAGE (Hamilton, Ying and Leskovec, NeurIPS 2017) with the mean aggregator."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from laplacer.nn.checks import check_counts, check_features, edges_of
from laplacer.nn.weighted_sums import WeightedSums

if TYPE_CHECKING:
    from torch_geometric.data import Data


class GraphSAGE(nn.Module):
    """Each layer is `h[v] = relu(W1 h[v] + W2 mean(h[u] for u next to v))`; the output has unit length.

    Edges count in both directions and `edge_attr` is not read. `data.x` is `(nodes, in_channels)`,
    or `(nodes, batch, in_channels)` for many sets of features on one graph.
    """

    def __init__(self, in_channels: int, out_channels: int, num_layers: int = 2) -> None:
        super().__init__()
        check_counts(1, in_channels=in_channels, out_channels=out_channels, num_layers=num_layers)
        self.in_channels = in_channels
        widths = [in_channels] + [out_channels] * (num_layers - 1)
        self.own = nn.ModuleList(nn.Linear(width, out_channels) for width in widths)
        self.neighbours = nn.ModuleList(nn.Linear(width, out_channels, bias=False) for width in widths)
        self._cached: tuple[Tensor, int, WeightedSums] | None = None

    def forward(self, data: "Data") -> Tensor:
        h, edges = check_features(data.x, self.in_channels), edges_of(data)
        if self._cached is None or self._cached[0] is not edges or self._cached[1] != len(h):
            self._cached = edges, len(h), WeightedSums.mean(edges.flatten(), edges.flip(0).flatten(), len(h))
        mean = self._cached[2]
        for own, neighbours in zip(self.own, self.neighbours, strict=True):
            h = (own(h) + neighbours(mean(h))).relu_()
        return h * ((h * h).sum(-1, keepdim=True) + 1e-6).rsqrt()
