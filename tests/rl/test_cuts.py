import itertools

import numpy as np
import pytest
import torch
from instances import chain, fork_join, random_cluster, random_graph, uniform_cluster

import laplacer as lp
from laplacer.cost.model import evaluator_of
from laplacer.placers import LpcaGat
from laplacer.rl.cuts import network as networks
from laplacer.rl.cuts import training
from laplacer.rl.cuts.features import EDGE_FEATURES, NODE_FEATURES, cut_features
from laplacer.rl.cuts.searches import cuts_of_long_search
from laplacer.rl.policy import isolated_torch
from laplacer.rl.policy_file import Design, SavedPolicy, load_policy, shipped_policy
from laplacer.search.multilevel.contraction import group_graph
from laplacer.sources.generators import generate_graph

pytestmark = pytest.mark.slow

FOUR = uniform_cluster(4, bandwidth=3e9)


def odds_of(network, model):
    evaluator = evaluator_of(model)
    return network.predict(evaluator, group_graph(evaluator))


def ranking_quality(scores, is_cut):
    """The chance that a cut edge scores above an uncut one."""
    return (scores[is_cut, None] > scores[~is_cut]).mean()


@pytest.mark.parametrize(
    "model",
    [
        *(lp.Simulator(random_graph(seed), random_cluster(seed), 1 + seed % 2) for seed in range(6)),
        lp.Simulator(chain(3, seconds=0), uniform_cluster()),
        lp.Simulator(chain(1), uniform_cluster(1)),
    ],
)
def test_features_are_finite_and_of_order_one(model):
    evaluator = evaluator_of(model)
    nodes, edges = cut_features(evaluator, group_graph(evaluator))
    assert (nodes.shape[1], edges.shape[1]) == (NODE_FEATURES, EDGE_FEATURES)
    assert np.abs(np.r_[nodes.ravel(), edges.ravel()]).max() < 10


def test_a_long_search_cuts_a_fork_at_its_ends_and_is_read_back(tmp_path):
    model = lp.Simulator(fork_join(2, 20, size=1e9), uniform_cluster())
    is_cut = cuts_of_long_search(model, 0, tmp_path / "kept.json")
    assert is_cut.sum() == 2
    assert cuts_of_long_search(None, 0, tmp_path / "kept.json").tolist() == is_cut.tolist()


@pytest.mark.parametrize("encoder", ["none", "lpca_gat", "graphsage"])
def test_imitation_carries_over_to_another_graph(encoder, tmp_path):
    models = [lp.Simulator(generate_graph("towers", 100, seed), FOUR) for seed in range(5)]
    *searched, (unseen, is_cut) = (
        (model, cuts_of_long_search(model, 0, tmp_path / f"{number}.json"))
        for number, model in enumerate(models)
    )
    with isolated_torch(0):
        network = Design(encoder=encoder).build_cuts()
        examples = training.examples_for(network, searched)
        training.imitate(network, examples, itertools.repeat(3e-3, 60), 2, np.random.default_rng(0))
    assert ranking_quality(odds_of(network, unseen), is_cut) > 0.75


def test_the_policy_gradient_moves_the_tilt_to_where_searches_end_lower(monkeypatch):
    model, network = lp.Simulator(generate_graph("branches", 40), FOUR), Design(encoder="none").build_cuts()
    evaluator = evaluator_of(model)
    features = networks.tilt_features(network.prepare(evaluator, group_graph(evaluator))).numpy()
    wanted = odds_of(network, model) + features[:, 0]

    def cost(model, seed, odds):
        return 0.02 * np.mean((odds - wanted) ** 2)

    monkeypatch.setattr(training, "short_search_cost", cost)
    before, rng = cost(model, 0, odds_of(network, model)), np.random.default_rng(0)
    for number in range(1, 9):
        network.tilt, _ = training.improved_tilt(network, [model] * 16, number, rng)
    assert cost(model, 0, odds_of(network, model)) < 0.6 * before


def test_the_shipped_network_foresees_cuts_better_than_traffic_does(tmp_path):
    model = lp.Simulator(lp.load_graph("pnasnet"), lp.load_cluster("4xT4"))
    is_cut, traffic = (
        cuts_of_long_search(model, 0, tmp_path / "a.json"),
        group_graph(evaluator_of(model)).traffic,
    )
    assert ranking_quality(odds_of(shipped_policy().cuts, model), is_cut) > 0.1 + ranking_quality(
        -traffic, is_cut
    )


def test_a_large_graph_shares_positions_and_still_gets_odds_for_every_edge(monkeypatch):
    monkeypatch.setattr(networks, "MAX_ENCODED_GROUPS", 20)
    evaluator = evaluator_of(lp.Simulator(generate_graph("branches", 200), FOUR))
    data = shipped_policy().cuts.prepare(evaluator, group_graph(evaluator))
    assert len(data.lpca.unique(dim=0)) < 50 < len(shipped_policy().cuts(data).unique())


def test_a_policy_file_keeps_its_cut_network_and_the_placer_follows_it(tmp_path):
    graph, plans = generate_graph("branches", 200), []
    for sign in (1, -1):
        saved = load_policy()
        with torch.no_grad():
            saved.cuts.head[-1].weight *= sign
        SavedPolicy(saved.policy, saved.design, {}, {}, saved.cuts).save(tmp_path / "p.safetensors")
        placer = LpcaGat(pretrained=str(tmp_path / "p.safetensors"))
        plans.append(lp.place(graph, FOUR, placer, lp.Budget(evaluations=4000)))
    shipped = lp.place(graph, FOUR, budget=lp.Budget(evaluations=4000))
    assert [np.array_equal(plan.devices, shipped.devices) for plan in plans] == [True, False]
    assert shipped.details["episodes"] == 1 and shipped.step_time < shipped.details["policy_step_time"]


def test_where_annealing_starves_the_decoders_plan_of_the_real_problem_is_a_start():
    graph, cluster = generate_graph("layered", 600), uniform_cluster(16, bandwidth=1e10)
    ours, unlearned = (
        lp.place(graph, cluster, name, lp.Budget(evaluations=1000)) for name in ("lpca_gat", "anneal")
    )
    assert ours.step_time <= ours.details["policy_step_time"] < unlearned.step_time
