"""An encoder of your own: pretrained, tested zero-shot against LPCA-GAT on three seeds, and put in LaTeX.

cd examples
laplacer bench experiment=zero_shot --config-dir configs keep=weights out=../out/zero_shot

The table is in out/zero_shot/tables.tex. configs/experiment/zero_shot.yaml says what runs.
"""

import torch
from torch_geometric.nn import MLP, GINEConv


class Gine(torch.nn.Module):
    """Each group of ops hears from those that it reads, and from those that read it."""

    def __init__(self, in_channels, out_channels, layers=2):
        super().__init__()
        self.lift = torch.nn.Linear(in_channels, out_channels)
        self.convs = torch.nn.ModuleList(
            GINEConv(MLP([out_channels] * 3, norm=None), edge_dim=2) for _ in range(layers)
        )

    def forward(self, data):
        edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], dim=1)
        edge_attr = torch.block_diag(data.edge_attr, data.edge_attr)  # a column for each direction
        x = self.lift(data.x)
        for conv in self.convs:
            x = x + conv(x, edge_index, edge_attr)
        return x
