"""Placeto's policy (Addanki et al., NeurIPS 2019): embed the nodes, pool around one, choose its device."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from laplacer.nn.weighted_sums import WeightedSums
from laplacer.rl.episodes import NodeGraph

EncoderFactory = Callable[[int, int], nn.Module]  # from in_channels and out_channels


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


def pooling_weights(nodes: NodeGraph) -> Tensor:
    """`[v, s, u]`: u's weight in v's set s. The sets: v itself, its ancestors, its descendants, the rest."""
    itself = np.eye(nodes.num_nodes, dtype=bool)
    reaches = itself.copy()
    for source, target in nodes.edge_index.T[::-1].tolist():  # latest source first, so targets are complete
        reaches[source] |= reaches[target]
    sets = np.stack([itself, reaches.T & ~itself, reaches & ~itself, ~(reaches | reaches.T)], axis=1)
    return torch.from_numpy(sets / np.array([1, *[nodes.num_nodes] * 3])[:, None]).float()


class StepwisePolicy(nn.Module):
    """From features `(nodes, batch, channels)` and each one's current node to logits `(batch, devices)`."""

    def __init__(self, nodes: NodeGraph, encoder: EncoderFactory, channels: int, hidden: int) -> None:
        super().__init__()
        self.encoder = encoder(nodes.num_features, channels)
        self.head = nn.Sequential(
            nn.Linear(4 * channels, hidden), nn.Tanh(), nn.Linear(hidden, nodes.num_devices)
        )
        for parameter in self.head[-1].parameters():  # so that every device starts out equally likely
            nn.init.zeros_(parameter)
        self.pooling = pooling_weights(nodes)
        self.barred = torch.from_numpy(np.where(nodes.allowed, 0, -1e9)).float()
        self.data = Data(edge_index=torch.from_numpy(nodes.edge_index))
        self.shift, self.scale = torch.zeros(4 * channels), torch.ones(4 * channels)

    def pooled(self, x: Tensor, current: Tensor) -> Tensor:
        self.data.x = x
        return torch.bmm(self.pooling[current], self.encoder(self.data).transpose(0, 1)).flatten(1)

    def forward(self, x: Tensor, current: Tensor) -> Tensor:
        logits: Tensor = self.head((self.pooled(x, current) - self.shift) * self.scale)
        return logits + self.barred[current]

    @torch.no_grad()
    def calibrate(self, x: Tensor, current: Tensor) -> None:
        """Standardise the head's inputs on these states, once: pooled sums differ widely in scale."""
        pooled = self.pooled(x, current)
        self.shift, self.scale = pooled.mean(0), 1 / (pooled.std(0) + 0.1)
