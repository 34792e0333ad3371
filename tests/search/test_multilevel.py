import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from instances import (
    chain,
    fork_join,
    random_cluster,
    random_gpus,
    random_graph,
    random_order,
    traced_like,
    uniform_cluster,
)

import laplacer as lp
from laplacer.cost.model import evaluator_of
from laplacer.cost.tables import index
from laplacer.problem.plan import check_order
from laplacer.search import Search, observing
from laplacer.search.annealing import anneal, anneal_layout
from laplacer.search.classical import score_classical
from laplacer.search.contiguous.looped import score_looped_splits
from laplacer.search.multilevel.coarse_model import CoarseModel
from laplacer.search.multilevel.contraction import by_pair, by_traffic, contract, group_graph
from laplacer.search.multilevel.descent import search_in_levels
from laplacer.search.multilevel.repeats import score_repeats
from laplacer.search.side_search import SideSearch
from laplacer.search.stray_groups import without_strays
from laplacer.sources.generators import generate_graph

FOUR = uniform_cluster(4, bandwidth=3e9)


def contracted(simulator, count):
    evaluator = evaluator_of(simulator)
    groups = group_graph(evaluator)
    return CoarseModel(evaluator, contract(groups, by_traffic(groups), count))


def line(sizes):
    builder = lp.GraphBuilder()
    for op in range(len(sizes) + 1):
        builder.add_op(f"op{op}", seconds=1)
    for op, size in enumerate(sizes):
        builder.add_tensor(f"op{op}", size, [f"op{op + 1}"])
    return builder.build()


def test_the_thinnest_edges_stay_uncontracted():
    model = contracted(lp.Simulator(line([9, 9, 1, 9, 9, 9, 2, 9]), uniform_cluster()), 3)
    assert model.group_of.tolist() == [0, 0, 0, 1, 1, 1, 1, 2, 2]
    assert model.graph.num_ops == 3 and model.graph.tensor_bytes.tolist() == [2, 1]


def test_groups_with_different_pins_stay_apart():
    graph = line([9, 9, 9]).pin("op0", 0).pin("op1", 1)
    assert contracted(lp.Simulator(graph, uniform_cluster()), 1).group_of.tolist() == [0, 1, 2, 2]


def test_values_of_edges_are_averaged_between_clusters():
    groups = group_graph(evaluator_of(lp.Simulator(fork_join(2, 1), uniform_cluster())))
    values = np.where(groups.source == 0, groups.target, 0.0)
    assert by_pair(groups, values, np.array([0, 1, 1, 1])).toarray().tolist() == [[0, 1.5], [1.5, 0]]


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.sampled_from([1, 2]), st.integers(1, 30))
def test_plans_stay_valid_on_the_way_down_and_up_and_no_work_is_lost(seed, microbatches, count):
    graph, rng = random_graph(seed, 40), np.random.default_rng(seed)
    problem = (traced_like(graph), random_gpus(seed)) if seed % 2 else (graph, random_cluster(seed))
    simulator = lp.Simulator(*problem, microbatches)
    model = contracted(simulator, count)
    real = index(rng.integers(3, size=graph.num_groups)), index(random_order(simulator.graph, rng))
    assignment, order = model.project(*real)
    check_order(model.graph, order)
    check_order(simulator.graph, model.expand(assignment, order)[1])
    assert model.op_seconds.sum(axis=0) == pytest.approx(simulator.op_seconds.sum(axis=0))
    for column in ("state", "update"):
        assert getattr(model.tables, column).sum() == pytest.approx(getattr(simulator.tables, column).sum())
    assert model.tables.host.seconds.sum() == pytest.approx(simulator.tables.host.seconds.sum())


@pytest.mark.parametrize("family", ["branches", "random_wiring", "long_skips"])
def test_a_far_smaller_problem_predicts_the_real_one(family):
    simulator = lp.Simulator(generate_graph(family, 400, 3), FOUR)
    model = contracted(simulator, 100)
    plan = lp.place(model.graph, FOUR, "anneal", lp.Budget(evaluations=3000), cost_model=lambda *_: model)
    real = simulator.plan(*model.expand(*plan.resolve(model.graph)))
    assert model.graph.num_ops < 0.6 * simulator.graph.num_ops
    assert plan.step_time == pytest.approx(real.step_time, rel=0.03)
    assert max(plan.peak_memory) == pytest.approx(max(real.peak_memory), rel=0.15)


def test_levels_beat_plain_annealing_on_a_short_budget():
    def plain(search):
        score_classical(search)
        anneal(search)

    def step_time(run, seed):
        search = Search(lp.Simulator(generate_graph("towers", 600, seed), FOUR), seed, evaluations=20_000)
        run(search)
        assert search.evaluations <= 20_000
        return search.best.step_time

    assert np.mean([step_time(search_in_levels, seed) / step_time(plain, seed) for seed in range(3)]) < 0.98


def test_a_coarse_levels_plans_reach_observers_only_as_real_ones():
    simulator, seen = lp.Simulator(generate_graph("branches", 200), FOUR), set()
    search = Search(simulator, evaluations=5000)
    with observing(lambda one: seen.add((one, len(one.best.order)))):
        search_in_levels(search)
    assert seen == {(search, simulator.graph.num_ops)}
    assert simulator.step_times([search.best.assignment], search.best.order)[0] == search.best.step_time


def test_one_good_block_is_copied_to_its_repeats():
    builder, blocks = lp.GraphBuilder(), 6
    for block in range(blocks):
        for name, seconds in (("fork", 1), ("left", 10), ("right", 11)):
            builder.add_op(f"{name}{block}", seconds=seconds)
    builder.add_op(f"fork{blocks}", seconds=1)
    for block in range(blocks):
        builder.add_tensor(f"fork{block}", 1e9, [f"left{block}", f"right{block}"])
        for name in ("left", "right"):
            builder.add_tensor(f"{name}{block}", 1e6, [f"fork{block + 1}"])
    search = Search(lp.Simulator(builder.build(), uniform_cluster()), evaluations=1000)
    assert search.score(np.arange(19) == 7)[0] == pytest.approx(123, abs=0.01)
    score_repeats(search)
    assert search.best.step_time < 84


def test_a_looped_pipeline_beats_the_best_contiguous_one():
    graph, cluster = chain(32, training=True), uniform_cluster(4)
    search = Search(lp.Simulator(graph, cluster, 4), evaluations=1000)
    score_looped_splits(search)
    assert search.best.step_time < 0.8 * lp.place(graph, cluster, "contiguous", microbatches=4).step_time


def test_a_cut_that_gains_nothing_is_taken_back_and_a_useful_one_is_kept():
    builder = lp.GraphBuilder()
    for name, seconds in {"first": 0, "long": 10, "other": 6, "short": 1, "tail": 1}.items():
        builder.add_op(name, seconds=seconds)
    builder.add_tensor("first", 1, ["long", "other"])
    builder.add_tensor("other", 1, ["short"])
    builder.add_tensor("short", 1, ["tail"])
    search = Search(lp.Simulator(builder.build(), uniform_cluster(3)))
    search.score([0, 0, 1, 2, 1])
    tidy = without_strays(search, group_graph(search.evaluator), search.best)
    assert (tidy.assignment.tolist(), tidy.step_time) == ([0, 0, 1, 1, 1], 10)


@pytest.mark.parametrize("placer", ["anneal", "lpca_gat"])
@pytest.mark.parametrize(("name", "microbatches", "memory"), [("llama7b", 4, "5 GiB"), ("gpt2", 8, "3 GiB")])
@pytest.mark.slow
def test_a_search_does_not_lose_to_a_simple_placer(placer, name, microbatches, memory):
    graph, cluster = lp.load_graph(name), lp.load_cluster("4xV100-pcie").with_memory(memory)

    def step_time(placer):
        budget = lp.Budget(evaluations=30_000)
        return lp.place(graph, cluster, placer, budget, microbatches=microbatches).step_time

    # A search may give up 1% for a plan with more room.
    assert step_time(placer) <= 1.01 * min(map(step_time, ("contiguous", "layers")))


def test_a_small_budget_of_evaluations_still_matches_the_contiguous_search():
    graph, cluster = lp.load_graph("inception_v3"), lp.load_cluster("4xV100-nvlink")
    ours, split = (
        lp.place(graph, cluster, placer, lp.Budget(evaluations=3000), microbatches=4).step_time
        for placer in ("anneal", "contiguous")
    )
    assert ours <= 1.01 * split


@pytest.mark.parametrize("seed", range(3))
def test_a_pipelines_layout_is_found_where_the_splits_estimate_misleads(seed):
    simulator = lp.Simulator(lp.load_graph("vgg16"), lp.load_cluster("4xT4"), 8)
    search = Search(simulator, seed, evaluations=200_000)
    score_classical(search)
    start = search.best.step_time
    anneal_layout(search, 0.5)
    assert search.best.step_time < 0.97 * start and search.evaluations < 2000


@pytest.mark.parametrize("placer", ["anneal", "lpca_gat", "pretrained"])
@pytest.mark.parametrize("tensors", [0, 60])
def test_a_graph_without_edges_is_spread_out(placer, tensors):
    seconds = np.random.default_rng(0).random(60)
    outputs = {"tensor_producer": np.arange(tensors), "tensor_bytes": np.ones(tensors)}
    graph = lp.Graph(op_names=tuple(map(str, range(60))), seconds=seconds, **outputs)
    assert (
        lp.place(graph, uniform_cluster(), placer, lp.Budget(evaluations=2000)).step_time
        < 0.6 * seconds.sum()
    )


def test_a_side_search_hands_over_each_plan_at_once():
    search = Search(lp.Simulator(fork_join(2, 1), uniform_cluster()), evaluations=2)
    search.score([0, 0, 0, 0])
    side = SideSearch(search)
    times, _ = side.score([[0, 0, 1, 0], [0, 1, 0, 0]])
    assert times[0] == search.best.step_time < times[1] == np.inf and search.evaluations == 2
