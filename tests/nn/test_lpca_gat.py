import torch
from instances import fork_join
from torch_geometric.data import Batch, Data

from laplacer.nn import GAT, LPCAGAT


def path(nodes, **columns):
    return Data(
        edge_index=torch.stack([torch.arange(nodes - 1), torch.arange(1, nodes)]), num_nodes=nodes, **columns
    )


def test_gat_hears_both_directions_and_edge_sizes():
    torch.manual_seed(0)
    data = path(5, x=torch.randn(5, 3).requires_grad_(), edge_attr=torch.rand(4).requires_grad_())
    GAT(3, 6, num_layers=1, edge_dim=1)(data)[2].square().sum().backward()
    assert data.x.grad.any(dim=1).tolist() == [False, True, True, True, False]
    assert data.edge_attr.grad[1:3].all()


def test_positions_tell_apart_nodes_that_a_gat_cannot():
    torch.manual_seed(0)
    data = path(20, x=torch.ones(20, 1))
    plain, positioned = GAT(1, 8)(data), LPCAGAT(1, 8)(data)
    assert torch.allclose(plain[8], plain[11], atol=1e-6)
    assert not torch.allclose(positioned[8], positioned[11], atol=1e-2)


def test_a_batch_equals_its_graphs_alone_and_needs_no_features():
    torch.manual_seed(0)
    encoder, graphs = LPCAGAT(0, 5, k=3), [path(4), path(9)]
    alone = torch.cat([encoder(graph) for graph in graphs])
    assert torch.allclose(encoder(Batch.from_data_list(graphs)), alone, atol=1e-5)


def test_it_encodes_a_laplacer_graph():
    data = fork_join().to_pyg()
    embeddings = LPCAGAT(data.num_features, 16, edge_dim=1)(data)
    assert embeddings.shape == (14, 16)
    assert embeddings.isfinite().all()


def test_training_may_follow_validation_in_inference_mode():
    encoder, data = LPCAGAT(0, 4, k=2), path(6)
    with torch.inference_mode():
        expected = encoder(data)
    embeddings = encoder(data)
    embeddings.sum().backward()
    assert torch.equal(embeddings, expected) and encoder.skip.weight.grad.any()
