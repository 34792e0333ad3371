import networkx as nx
import pytest
import torch
from instances import chain, fork_join, random_graph, uniform_cluster
from torch_geometric.data import Data

import laplacer as lp
from laplacer.cost.model import evaluator_of
from laplacer.nn.two_way_messages import TwoWayMessages
from laplacer.placers import PLACERS, Placeto
from laplacer.rl.episodes import NodeGraph
from laplacer.rl.stepwise_policy import pooling_weights

BUDGET = lp.Budget(evaluations=10**6, threads=1)


@pytest.mark.parametrize("name", ["placeto", "graphsage", "pgnn"])
def test_training_lowers_the_cost_of_an_episode(name):
    graph, cluster = chain(16, size=1e9), uniform_cluster(4)  # every cut costs as much as an op
    trained, untrained = (
        lp.place(graph, cluster, PLACERS[name](learn=learn, episodes=160, batch=16), BUDGET)
        for learn in (True, False)
    )
    assert trained.details["best_batch_cost"] < 0.8 * untrained.details["best_batch_cost"]


def test_it_stops_after_its_episodes_and_leaves_torch_as_it_was():
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    torch.set_num_threads(3)
    budget = lp.Budget(evaluations=10**6, threads=1)
    plan = lp.place(fork_join(), uniform_cluster(), Placeto(episodes=11), budget)
    left = torch.get_num_threads()
    torch.set_num_threads(threads)
    assert plan.details["episodes"] == 11
    assert torch.equal(state, torch.get_rng_state()) and left == 3


def test_a_large_graph_is_coarsened():
    plan = lp.place(fork_join(4, 20), uniform_cluster(), Placeto(episodes=1, groups=10), BUDGET)
    assert plan.evaluations <= 11 and len(plan.op_names) == 82


def test_the_pools_are_ancestors_descendants_and_the_rest():
    nodes = NodeGraph(evaluator_of(lp.Simulator(random_graph(4), uniform_cluster())))
    digraph = nx.DiGraph(nodes.edge_index.T.tolist())
    digraph.add_nodes_from(range(nodes.num_nodes))
    for node, weights in enumerate(pooling_weights(nodes)):
        above, below = nx.ancestors(digraph, node), nx.descendants(digraph, node)
        expected = [{node}, above, below, set(digraph) - above - below - {node}]
        assert [set(row.nonzero().flatten().tolist()) for row in weights] == expected


@pytest.mark.parametrize("batch", [1, 2])
def test_messages_travel_eight_hops_each_way(batch):
    torch.manual_seed(0)
    encoder, x = TwoWayMessages(3, 32).double(), torch.rand(21, batch, 3).double().requires_grad_()
    embedding = encoder(Data(x=x, edge_index=chain(21).to_pyg().edge_index))
    for half, heard in zip(embedding[10, 0].chunk(2), (range(2, 11), range(10, 19)), strict=True):
        (gradient,) = torch.autograd.grad(half.sum(), x, retain_graph=True)
        assert gradient.abs().sum(2).nonzero().tolist() == [[node, 0] for node in heard]
