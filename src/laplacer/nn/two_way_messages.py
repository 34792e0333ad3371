"""The encoder of Placeto (Addanki et al., NeurIPS 2019)."""

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from laplacer.nn.weighted_sums import WeightedSums


class TwoWayMessages(nn.Module):
    """Placeto's encoder: rounds of `h[v] += G mean(relu(h[u]))`, over parents and, apart, over children.

    The rounds share `G`. Each direction fills half of `out_channels`; both run as one batch.
    """

    def __init__(self, in_channels: int, out_channels: int, rounds: int = 8) -> None:
        super().__init__()
        width, self.rounds = out_channels // 2, rounds
        self.embed = nn.Parameter(torch.randn(2, in_channels, width) / in_channels**0.5)
        self.g = nn.Parameter(torch.randn(2, width, width) / width**0.5 / rounds)
        self._cached: tuple[Tensor, WeightedSums] | None = None

    def forward(self, data: Data) -> Tensor:
        x, edges, nodes = data.x, data.edge_index, len(data.x)
        if self._cached is None or self._cached[0] is not edges:
            source, target = torch.cat([edges, edges.flip(0) + nodes], 1)
            self._cached = edges, WeightedSums.mean(source, target, 2 * nodes)
        h = torch.bmm(x.flatten(0, -2).expand(2, -1, -1), self.embed)  # (directions, nodes * batch, width)
        # Narrow products are slow, so rows go two at a time through a block-diagonal copy of `g`.
        together = 2 - h.shape[1] % 2
        g = torch.kron(torch.eye(together)[None], self.g)
        for _ in range(self.rounds):
            received = self._cached[1](h.view(2 * nodes, -1).relu())
            h = h + torch.bmm(received.view(2, -1, g.shape[1]), g).view_as(h)
        return torch.cat(h.unbind(), -1).view(*x.shape[:-1], -1)
