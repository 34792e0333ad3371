"""Position-aware graph neural network (You, Ying and Leskovec, ICML 2019)."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import dijkstra
from torch import Tensor, nn

from laplacer.nn.checks import check_counts, check_features, edges_of, graphs_of
from laplacer.nn.weighted_sums import WeightedSums

if TYPE_CHECKING:
    from torch_geometric.data import Data


def nearest_anchors(edge_index: Tensor, nodes: int, sets: int, seed: int) -> tuple[Tensor, Tensor]:
    """For each random anchor set and node: the nearest anchor, and 1 / (1 + hops), or 0 with no path.

    The sets' sizes grow geometrically from one node to half of them. Edges count in both directions.
    """
    rng, ends = np.random.default_rng(seed), edge_index.cpu().numpy()
    adjacency = csr_matrix((np.ones(ends.shape[1]), tuple(ends)), shape=(nodes, nodes))
    nearest, closeness = np.empty((sets, nodes), np.int64), np.empty((sets, nodes), np.float32)
    for row, size in enumerate(np.geomspace(1, max(1, nodes // 2), sets).round().astype(int)):
        anchors = rng.choice(nodes, min(size, nodes), replace=False)
        hops, _, origin = dijkstra(
            adjacency, False, anchors, return_predecessors=True, unweighted=True, min_only=True
        )
        nearest[row], closeness[row] = np.maximum(origin, 0), 1 / (1 + hops)
    return torch.from_numpy(nearest).to(edge_index.device), torch.from_numpy(closeness).to(edge_index.device)


class PGNN(nn.Module):
    """Anchor set `k` sends node `v` the message `M[k, v] = relu(W1 h[v] + W2 h[u] / (1 + hops(u, v)))`.

    `u` is the set's nearest member. A layer's output is the mean of `M` over the sets. The last layer
    also gives `v` a position, `w · M[k, v]` for each set, and the embedding is a linear map of both.
    The anchors follow from a seed that is drawn and saved with the weights. `edge_attr` is not read.
    `data.x` is `(nodes, in_channels)`, or `(nodes, batch, in_channels)` for many sets of features.
    """

    seed: Tensor

    def __init__(
        self, in_channels: int, out_channels: int, num_layers: int = 2, anchor_sets: int = 16
    ) -> None:
        super().__init__()
        check_counts(
            1,
            in_channels=in_channels,
            out_channels=out_channels,
            num_layers=num_layers,
            anchor_sets=anchor_sets,
        )
        widths = [in_channels] + [out_channels] * (num_layers - 1)
        self.own = nn.ModuleList(nn.Linear(width, out_channels) for width in widths)
        self.anchor = nn.ModuleList(nn.Linear(width, out_channels, bias=False) for width in widths)
        self.position = nn.Parameter(torch.randn(out_channels) / out_channels**0.5)
        self.output = nn.Linear(out_channels + anchor_sets, out_channels)
        self.register_buffer("seed", torch.randint(2**31, ()))
        self.in_channels, self.anchor_sets = in_channels, anchor_sets
        self._cached: tuple[Tensor, tuple[int, int], WeightedSums] | None = None

    def _from_anchors(self, data: "Data", nodes: int) -> WeightedSums:
        """Each graph of a `Batch` has anchors of its own, the same as it would have alone."""
        edge_index, seed = edges_of(data), int(self.seed)
        if self._cached is None or self._cached[0] is not edge_index or self._cached[1] != (seed, nodes):
            parts = []
            for first, count, edges in graphs_of(data, nodes):
                anchors, closeness = nearest_anchors(edges, count, self.anchor_sets, seed)
                parts.append((anchors + first, closeness))
            nearest, closeness = (torch.cat(part, dim=1) for part in zip(*parts, strict=True))
            slots = torch.arange(nearest.numel(), device=nearest.device)
            sums = WeightedSums(nearest.flatten(), slots, closeness.flatten(), nodes, len(slots))
            self._cached = edge_index, (seed, nodes), sums
        return self._cached[2]

    def forward(self, data: "Data") -> Tensor:
        h = check_features(data.x, self.in_channels)
        from_anchors = self._from_anchors(data, len(h))
        for own, anchor in zip(self.own, self.anchor, strict=True):
            received = from_anchors(anchor(h)).unflatten(0, (self.anchor_sets, len(h)))
            messages = (received + own(h)).relu_()  # (sets, nodes, ..., channels)
            h = messages.sum(0) / self.anchor_sets
        positions = (messages @ self.position).movedim(0, -1)
        embedding: Tensor = self.output(torch.cat([h, positions], -1))
        return embedding
