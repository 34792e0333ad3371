"""Placeto's policy (Addanki et al., NeurIPS 2019): embed the nodes, pool around one, choose its device."""

import numpy as np
import torch
from torch import Tensor, nn

from laplacer.rl.episodes import Features, NodeGraph
from laplacer.rl.stepwise_encoders import StateEncoder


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

    def __init__(self, nodes: NodeGraph, encoder: StateEncoder, hidden: int) -> None:
        super().__init__()
        self.encoder, width = encoder, 4 * encoder.width
        self.head = nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, nodes.num_devices))
        for parameter in self.head[-1].parameters():  # so that every device starts out equally likely
            nn.init.zeros_(parameter)
        self.pooling = pooling_weights(nodes)
        self.barred = torch.from_numpy(np.where(nodes.allowed, 0, -1e9)).float()
        self.shift, self.scale = torch.zeros(width), torch.ones(width)

    def pooled(self, x: Features, current: Tensor) -> Tensor:
        return torch.bmm(self.pooling[current], self.encoder(x)).flatten(1)

    def forward(self, x: Features, current: Tensor) -> Tensor:
        logits: Tensor = self.head((self.pooled(x, current) - self.shift) * self.scale)
        return logits + self.barred[current]

    @torch.no_grad()
    def calibrate(self, x: Features, current: Tensor) -> None:
        """Standardise the head's inputs on these states, once: pooled sums differ widely in scale."""
        pooled = self.pooled(x, current)
        self.shift, self.scale = pooled.mean(0), 1 / (pooled.std(0) + 0.1)
