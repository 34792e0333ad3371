import networkx as nx
import pytest
import torch
from instances import chain, random_graph
from torch_geometric.data import Data
from torch_geometric.nn import SAGEConv

from laplacer.nn.graphsage import GraphSAGE
from laplacer.nn.pgnn import PGNN, nearest_anchors
from laplacer.nn.weighted_sums import WeightedSums


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_weighted_sums_have_the_gradient_of_their_matrix():
    sums = WeightedSums(torch.randint(5, (12,)), torch.randint(7, (12,)), torch.rand(12), 5, 7)
    assert torch.autograd.gradcheck(sums, torch.randn(5, 2, 3, dtype=torch.float64, requires_grad=True))


def test_graphsage_equals_pyg_layers():
    data, ours = random_graph(0).to_pyg(), GraphSAGE(6, 8)
    h, edges = data.x, torch.cat([data.edge_index, data.edge_index.flip(0)], 1)
    for own, neighbours in zip(ours.own, ours.neighbours, strict=True):
        layer = SAGEConv(h.shape[1], 8)
        layer.load_state_dict(
            {"lin_l.weight": neighbours.weight, "lin_l.bias": own.bias, "lin_r.weight": own.weight}
        )
        h = layer(h, edges).relu()
    torch.testing.assert_close(ours(data), torch.nn.functional.normalize(h), atol=1e-4, rtol=1e-4)


def test_anchors_are_the_nearest_of_their_set():
    data = random_graph(1, 40).to_pyg()
    undirected = nx.Graph(data.edge_index.T.tolist())
    undirected.add_nodes_from(range(40))
    for nearest, closeness in zip(*nearest_anchors(data.edge_index, 40, 6, seed=0), strict=True):
        hops = nx.multi_source_dijkstra_path_length(
            undirected, set((closeness == 1).nonzero().flatten().tolist())
        )
        assert closeness.tolist() == pytest.approx([1 / (1 + hops.get(v, float("inf"))) for v in range(40)])
        assert all(nx.shortest_path_length(undirected, v, int(nearest[v])) == hops[v] for v in hops)


def test_only_pgnn_tells_apart_nodes_that_look_alike():
    data = Data(x=torch.ones(20, 3), edge_index=chain(20).to_pyg().edge_index)
    assert torch.pdist(GraphSAGE(3, 8)(data)).max() < 1e-6
    assert torch.pdist(PGNN(3, 8)(data)).min() > 1e-4


@pytest.mark.parametrize("kind", [GraphSAGE, PGNN])
def test_a_batch_of_features_equals_one_at_a_time(kind):
    encoder, edges, x = kind(4, 8), random_graph(2).to_pyg().edge_index, torch.randn(20, 3, 4)
    apart = [encoder(Data(x=x[:, row], edge_index=edges)) for row in range(3)]
    torch.testing.assert_close(encoder(Data(x=x, edge_index=edges)), torch.stack(apart, 1))


@pytest.mark.parametrize("kind", [GraphSAGE, PGNN])
def test_one_encoder_serves_several_graphs(kind):
    encoder = kind(6, 8)
    for graph in (chain(1), chain(5), random_graph(3)):
        embedding = encoder(graph.to_pyg())
        embedding.sum().backward()
        assert embedding.shape == (graph.num_ops, 8) and embedding.isfinite().all()
