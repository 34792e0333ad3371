"""Any encoder in Placeto's loop, where it embeds many states of one graph at a time."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data

from laplacer.nn.graphsage import GraphSAGE
from laplacer.nn.grouped_data import GroupedData
from laplacer.nn.pgnn import PGNN
from laplacer.nn.spectral import laplacian_pca
from laplacer.nn.two_way_messages import TwoWayMessages
from laplacer.rl.encoders import encoder_named
from laplacer.rl.episodes import Features, NodeGraph
from laplacer.rl.instance import standardised
from laplacer.rl.outside_encoder import EncoderFactory, OutsideEncoder

_COMPONENTS = 8
_HEADS = 2  # of 8 channels each by default, as in the decoder
# These take x as `(nodes, states, features)`, which is quicker than a `Batch` of copies of the graph.
STACKED: dict[str, EncoderFactory] = {
    "placeto": TwoWayMessages,
    "graphsage": GraphSAGE,
    "pgnn": partial(PGNN, anchor_sets=8),
}


def make_encoder(name: str, in_channels: int, out_channels: int) -> nn.Module:
    make = STACKED.get(name) or encoder_named(name, _COMPONENTS, relations=("activation",), heads=_HEADS)
    return make(in_channels, out_channels)


def state_data(nodes: NodeGraph, x: Features) -> Data:
    """One state, `(nodes, features)`, with the fields that every loop gives its encoder."""
    positions = standardised(laplacian_pca(nodes.edge_index, nodes.num_nodes, _COMPONENTS))
    return GroupedData(
        x=torch.tensor(x, dtype=torch.float32),
        edge_index=torch.tensor(nodes.edge_index),
        edge_type=torch.zeros(nodes.edge_index.shape[1], dtype=torch.long),
        edge_attr=torch.tensor(nodes.edge_costs[:, None]),
        lpca=torch.tensor(positions, dtype=torch.float32),
        group=torch.arange(nodes.num_nodes),
    )


class StateEncoder(nn.Module):
    """From features `(nodes, states, features)` to embeddings `(states, nodes, width)`."""

    width: int


class StackedEncoder(StateEncoder):
    def __init__(self, make: EncoderFactory, nodes: NodeGraph, channels: int) -> None:
        super().__init__()
        self.module, self.width = make(nodes.num_features, channels), channels
        self.data = Data(edge_index=torch.from_numpy(nodes.edge_index))

    def forward(self, x: Features) -> Tensor:
        self.data.x = torch.from_numpy(x)
        embeddings: Tensor = self.module(self.data)
        return embeddings.transpose(0, 1)


class BatchEncoder(StateEncoder):
    """Gives the encoder a PyG `Batch`, with a copy of the graph for each state."""

    def __init__(self, source: str | EncoderFactory, nodes: NodeGraph, channels: int) -> None:
        super().__init__()
        on_one_device = nodes.features(np.zeros((1, nodes.num_nodes), np.uint32), 0)[:, 0]
        example = self.example = state_data(nodes, on_one_device)
        self.batches: dict[int, Batch] = {}
        self.module: nn.Module
        if isinstance(source, str):
            self.module, self.width = make_encoder(source, example.num_features, channels), channels
        else:
            self.module = OutsideEncoder(source, Batch.from_data_list([example]), channels)
            self.width = self.module.width

    def forward(self, x: Features) -> Tensor:
        nodes, states, features = x.shape
        if states not in self.batches:
            self.batches[states] = Batch.from_data_list([self.example] * states)
        batch = self.batches[states]
        batch.x = torch.from_numpy(x.transpose(1, 0, 2).reshape(-1, features))
        embeddings: Tensor = self.module(batch)
        return embeddings.reshape(states, nodes, -1)
