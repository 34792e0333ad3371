"""The network that says, for each edge between groups, how likely a good plan is to cut it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from laplacer.cost.evaluator import Evaluator
from laplacer.nn.spectral import Reading, laplacian_pca, rough_smooth_components
from laplacer.problem.arrays import Floats, floats
from laplacer.rl.cuts.features import EDGE_FEATURES, NODE_FEATURES, cut_features
from laplacer.rl.encoders import encoder_named
from laplacer.rl.example_problem import PREPARING_SECONDS, example_problem, most_nodes
from laplacer.rl.graph_tensors import GraphTensors
from laplacer.rl.instance import MAX_ENCODED_GROUPS, prepare, standardised
from laplacer.rl.outside_encoder import EncoderFactory, OutsideEncoder
from laplacer.rl.policy import WIDTH
from laplacer.search.multilevel.contraction import GroupGraph, by_traffic, contract

_WIDTH, _LAYERS = 48, 3
_POSITION_SCALE = 0.3  # positions say less than the other inputs, and are easier to memorise
TILTS = EDGE_FEATURES + 2  # with the times of the edge's two groups


class CutNetwork(nn.Module):
    """log-odds(u, v) = head(W h[u] + W' h[v] + W'' edge) + tilt · features, with h from the encoder.

    Imitation trains all but `tilt`, which is left to the policy gradient.
    """

    tilt: Tensor
    seconds_per_node = 0.0  # that an outside encoder was found to take

    def __init__(self, encoder: str | EncoderFactory, components: int, reading: Reading) -> None:
        super().__init__()
        self.components = components if isinstance(encoder, str) and "lpca" in encoder else 0
        self.reading = reading
        self.embed = nn.Sequential(nn.Linear(NODE_FEATURES, _WIDTH), nn.ReLU())
        self.encoder: nn.Module
        if isinstance(encoder, str):
            make = encoder_named(encoder, components, _LAYERS, ("exchange",), EDGE_FEATURES)
            self.encoder = make(in_channels=_WIDTH, out_channels=_WIDTH)
        else:
            self.encoder = _FromOutside(encoder, components, reading)
        self.ends, self.edge = nn.Linear(_WIDTH, 2 * _WIDTH), nn.Linear(EDGE_FEATURES + 1, _WIDTH)
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, 1))
        self.register_buffer("tilt", torch.zeros(TILTS))
        self.eval()

    def prepare(self, evaluator: Evaluator, groups: GroupGraph) -> GraphTensors:
        nodes, edges = cut_features(evaluator, groups)
        ends = np.stack([groups.source, groups.target]).astype(np.int64)
        data = GraphTensors(
            features=torch.tensor(nodes, dtype=torch.float32),
            edge_index=torch.from_numpy(ends),
            edge_type=torch.zeros(len(edges), dtype=torch.long),
            edge_attr=torch.tensor(edges, dtype=torch.float32),
            lpca=torch.tensor(_POSITION_SCALE * self._positions(groups, ends), dtype=torch.float32),
        )
        if isinstance(self.encoder, _FromOutside):
            data.outside, data.node_of_group = self.encoder.prepare(evaluator)
        return data.to(self.tilt.device)

    def _positions(self, groups: GroupGraph, ends: np.ndarray) -> Floats:
        """In a large graph, neighbouring groups share one."""
        if not self.components:
            return np.zeros((len(groups.seconds), 0))
        labels = contract(groups, by_traffic(groups), MAX_ENCODED_GROUPS)
        graph = labels[ends], int(labels.max()) + 1, self.components
        scores = (
            rough_smooth_components(*graph)
            if self.reading == "smooth"
            else laplacian_pca(*graph, self.reading)
        )
        return standardised(scores)[labels]

    def forward(self, data: GraphTensors, tilted: bool = True) -> Tensor:
        source, target = data.edge_index
        data.x = self.embed(data.features)
        sending, receiving = self.ends(self.encoder(data).relu()).chunk(2, dim=1)  # (groups, width) each
        del data.x  # it would keep this pass's autograd graph alive
        distance = (data.lpca[source] - data.lpca[target]).abs().sum(1, keepdim=True)
        edge = torch.cat([data.edge_attr, (distance / (distance.mean() + 1e-6)).log1p()], dim=1)
        hidden = sending.index_select(0, source) + receiving.index_select(0, target) + self.edge(edge)
        odds: Tensor = self.head(hidden)[:, 0]
        return odds + tilt_features(data) @ self.tilt if tilted else odds

    @torch.no_grad()
    def predict(self, evaluator: Evaluator, groups: GroupGraph) -> Floats:
        """The log-odds of a cut, by edge."""
        return floats(self(self.prepare(evaluator, groups)).cpu().numpy())


class _FromOutside(nn.Module):
    """h = x + W e[node of the group], where an outside encoder makes e from the decoder's `Data`."""

    def __init__(self, source: EncoderFactory, components: int, reading: Reading) -> None:
        super().__init__()
        self.components, self.reading = components, reading
        self.outside = OutsideEncoder(source, example_problem(components, reading).data, WIDTH)
        self.project = nn.Linear(self.outside.width, _WIDTH)

    def prepare(self, evaluator: Evaluator) -> tuple[Any, Tensor]:
        instance = prepare(evaluator, self.components, self.reading)
        return instance.data.to(self.project.weight.device), instance.node_of_group

    def forward(self, data: GraphTensors) -> Tensor:
        hidden: Tensor = data.x + self.project(self.outside(data.outside).index_select(0, data.node_of_group))
        return hidden


def tilt_features(data: GraphTensors) -> Tensor:
    """`(edges, TILTS)`, centred, so that a tilt changes which edges are likeliest cut and not how many."""
    features = torch.cat([data.edge_attr, data.features[data.edge_index.T, 0]], dim=1)
    return features - features.mean(0)


def prediction_seconds(evaluator: Evaluator, network: CutNetwork | None = None) -> float:
    """Roughly how long `CutNetwork.predict` takes."""
    graph = evaluator.graph
    seconds = 5e-6 * min(graph.num_groups, MAX_ENCODED_GROUPS)
    seconds += 2e-6 * (graph.num_ops + len(graph.whole.read_op))
    if network and isinstance(network.encoder, _FromOutside):
        seconds += PREPARING_SECONDS * graph.num_ops + network.seconds_per_node * most_nodes(evaluator)
    return seconds
