import pytest
import torch
from instances import fork_join
from torch_geometric.data import Batch, Data

from laplacer import LaplacerError
from laplacer.nn import GAT, LPCAGAT, PGNN, GraphSAGE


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


@pytest.mark.parametrize("kind", [GAT, LPCAGAT, GraphSAGE, PGNN])
def test_an_encoder_takes_any_number_of_nodes_on_the_same_edges(kind):
    encoder, edges = kind(2, 4), torch.zeros(2, 0, dtype=torch.long)
    for nodes in (3, 1, 0):
        embeddings = encoder(Data(x=torch.ones(nodes, 2), edge_index=edges))
        assert embeddings.shape == (nodes, 4) and embeddings.isfinite().all()


@pytest.mark.parametrize("kind", [GAT, LPCAGAT, GraphSAGE, PGNN])
def test_an_encoder_names_what_is_wrong(kind):
    refusals = {
        "in_channels is -1": lambda: kind(-1, 4),
        "out_channels is 2.5": lambda: kind(2, 2.5),
        "no node features": lambda: kind(2, 4)(path(3)),
        r"shape \(3, 5\). Give in_channels = 2": lambda: kind(2, 4)(path(3, x=torch.ones(3, 5))),
        "no edge_index": lambda: kind(2, 4)(Data(x=torch.ones(3, 2))),
    }
    for message, call in refusals.items():
        with pytest.raises(LaplacerError, match=message):
            call()
