import torch
from instances import chain, fork_join, uniform_cluster
from torch_geometric.data import Batch

import laplacer as lp
from laplacer.placers import LpcaGat


def test_with_a_cluster_it_is_what_an_encoder_gets():
    seen = []

    class Spy(torch.nn.Linear):
        def forward(self, data):
            seen.append(data.to_dict())
            return super().forward(data.x)

    graph, cluster = fork_join(), uniform_cluster()
    placer = LpcaGat(encoder=lambda in_channels, out_channels: Spy(in_channels, out_channels), refine=False)
    lp.place(graph, cluster, placer, lp.Budget(evaluations=20))
    assert len(seen) > 1
    for data in seen:
        torch.testing.assert_close(data, graph.to_pyg(cluster).to_dict())


def test_a_traced_graph_has_times_that_follow_its_flops():
    graph = lp.load_graph("vgg16")
    for data in (graph.to_pyg(), graph.to_pyg(lp.load_cluster("2xT4"))):
        assert data.x[:, 0].std() > 0.1
    microseconds, flops = graph.to_pyg().x[:, :2].T
    assert microseconds[flops.argmax()] > microseconds.median() > 0


def test_group_numbers_go_on_in_a_batch():
    graph = chain(3, training=True)
    for data in (graph.to_pyg(), graph.to_pyg(uniform_cluster())):
        batch = Batch.from_data_list([data, data])
        assert batch.group.bincount().tolist() == [2] * 6
        assert batch[1].group.equal(data.group)
