from dataclasses import dataclass, replace

import networkx as nx
import numpy as np
import pytest
import torch
from instances import chain, fork_join, random_cluster, random_graph, uniform_cluster
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GINEConv, global_mean_pool

import laplacer as lp
from laplacer.cost.model import evaluator_of
from laplacer.nn.two_way_messages import TwoWayMessages
from laplacer.placers import Placeto, PlacetoPGNN
from laplacer.rl.episodes import CountedScore, Episodes, NodeGraph
from laplacer.rl.outside_encoder import OutsideEncoder
from laplacer.rl.stepwise_encoders import STACKED, BatchEncoder, StackedEncoder
from laplacer.rl.stepwise_learner import advantages
from laplacer.rl.stepwise_policy import pooling_weights
from laplacer.rl.stepwise_trainer import has_converged
from laplacer.search import Search

pytestmark = pytest.mark.slow

BUDGET = lp.Budget(evaluations=10**6, threads=1)


@pytest.mark.parametrize("name", ["placeto", "graphsage", "pgnn", "gat", "lpca", "lpca_gat"])
def test_training_lowers_the_cost_of_an_episode(name):
    graph, cluster = chain(16, size=1e9), uniform_cluster(4)  # every cut costs as much as an op
    trained, untrained = (
        lp.place(
            graph, cluster, Placeto(encoder=name, learn=learn, episodes=160, batch=16, entropy=0.03), BUDGET
        )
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


@pytest.mark.parametrize("seed", range(6))
def test_amended_ledgers_give_the_cost_models_own_overflow(seed):
    graph, cluster = random_graph(seed, 40), random_cluster(seed)
    peak = lp.Simulator(graph, cluster).peak_memory(np.zeros((1, graph.num_groups), int)).max()
    search = Search(lp.Simulator(graph, cluster.with_memory(peak / 5), 1 + seed % 2), seed)
    nodes = NodeGraph(search.evaluator, search.rng.integers(12, size=graph.num_groups))
    episodes = Episodes(nodes, CountedScore(search, 5), nodes.random_placements(5, search.rng))
    while not episodes.done:
        episodes.step(search.rng.integers(cluster.num_devices, size=5))
        times, overflow = search.score(episodes.placements[:, nodes.node_of_group])
        assert episodes.step_time == pytest.approx(times) and episodes.overflow == pytest.approx(overflow)
        assert overflow.any()


class Gine(torch.nn.Module):
    """It has dropout, a width of its own, and PyG's habit of assigning to `data.x`."""

    seen = None

    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.conv = GINEConv(torch.nn.Linear(in_channels, 7), edge_dim=1)

    def forward(self, data):
        Gine.seen = data.clone()
        data.x = torch.nn.functional.dropout(data.x, 0.1, self.training)
        return self.conv(data.x, data.edge_index, data.edge_attr).relu()


def test_an_outside_encoder_learns_on_batches_with_the_fields_of_every_loop():
    graph, cluster = chain(16, size=1e9), uniform_cluster(4)
    plan, again = (
        lp.place(graph, cluster, Placeto(encoder=Gine, episodes=160, batch=16, entropy=0.03), BUDGET)
        for _ in range(2)
    )
    costs = plan.details["batch_costs"]
    assert costs[-1] < 0.8 * costs[0] and costs == again.details["batch_costs"]
    assert isinstance(Gine.seen, Batch) and Gine.seen.x.shape == (16 * 16, 9)
    assert set(Gine.seen.keys()) == {*graph.to_pyg(cluster).keys(), "batch", "ptr"}


class Centred(torch.nn.Linear):
    """Takes each graph's mean from its nodes."""

    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels)

    def forward(self, data):
        hidden = super().forward(data.x)
        return hidden - global_mean_pool(hidden, data.batch)[data.batch]


def test_an_outside_encoder_may_index_by_batch_in_every_loop():
    graph, cluster = fork_join(), uniform_cluster()
    plan = lp.place(graph, cluster, Placeto(encoder=Centred, episodes=8, batch=4), BUDGET)
    assert plan.details["episodes"] == 8
    data = graph.to_pyg(cluster)
    embeddings = OutsideEncoder(Centred, data, 4)(data)
    assert embeddings.shape == (data.num_nodes, 4) and embeddings.mean(0).abs().max() < 1e-5


def test_a_finished_module_of_the_wrong_width_is_refused():
    with pytest.raises(lp.LaplacerError, match=r"failed on 7 input features.*Give its class"):
        lp.place(chain(4), uniform_cluster(2), Placeto(encoder=Gine(24, 8)), BUDGET)


@pytest.mark.parametrize("name", STACKED)
def test_stacked_states_and_a_batch_of_graphs_give_the_same_embeddings(name):
    nodes = NodeGraph(evaluator_of(lp.Simulator(random_graph(4), uniform_cluster())))
    stacked = StackedEncoder(STACKED[name], nodes, 8)
    x = nodes.features(nodes.random_placements(3, np.random.default_rng(0)), 2)
    torch.testing.assert_close(BatchEncoder(stacked.module, nodes, 8)(x), stacked(x), atol=1e-4, rtol=1e-4)


def test_encoder_still_makes_a_module_and_a_subclass_may_define_it():
    shapes = set()

    @dataclass(frozen=True, kw_only=True)
    class Mine(Placeto):
        def encoder(self, in_channels, out_channels):
            module = super().encoder(in_channels, out_channels)
            module.register_forward_hook(lambda _, given, __: shapes.add(given[0].x.dim()))
            return module

    assert type(PlacetoPGNN().encoder(3, 8)).__name__ == "PGNN"
    assert replace(Placeto(encoder="gat"), episodes=3).encoder == "gat"
    lp.place(fork_join(), uniform_cluster(), replace(Mine(), episodes=2), BUDGET)
    assert shapes == {3}


def test_episodes_with_one_start_are_each_others_baseline():
    rewards = np.array([[0, 1.0], [0, 2], [0, 3], [0, 6], [1, 4]])
    assert advantages(rewards, 0.5)[:, 0] == pytest.approx([-4 / 3, -2 / 3, 0, 2, 3])


def test_only_a_flat_curve_of_a_certain_policy_has_converged():
    flat, falling = np.r_[np.linspace(3, 1, 10), np.ones(20)], np.linspace(3, 1, 30)
    assert has_converged(flat, 0.95)
    assert not (has_converged(falling, 0.95) or has_converged(flat, 0.3) or has_converged(flat[-3:], 0.95))


def test_a_run_says_whether_it_converged():
    graph, cluster = chain(4, size=1e9, state=1e9), uniform_cluster(2, memory=5.5e9)
    short, long = (
        lp.place(graph, cluster, Placeto(episodes=count, entropy=0.03), BUDGET) for count in (64, 1600)
    )
    assert (short.details["converged"], long.details["converged"]) == (False, True)
