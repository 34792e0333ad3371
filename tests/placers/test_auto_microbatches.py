"""`microbatches="auto"`."""

from dataclasses import replace

import pytest
from instances import chain, uniform_cluster

import laplacer as lp
from laplacer.placers.choices.prospects import counts_to_try
from laplacer.search import observing

BUDGET = lp.Budget(evaluations=600)


def place(graph, cluster, placer="contiguous", budget=BUDGET, **options):
    return lp.place(graph, cluster, placer, budget, microbatches="auto", **options)


def test_the_count_stops_growing_when_the_bubble_is_small():
    plan = place(chain(2, training=True), uniform_cluster(2))
    assert plan.microbatches == 16  # 32 would gain only 3%
    assert plan.step_time == pytest.approx(2 * (16 + 1) / 16)


@pytest.mark.parametrize("batch", [1, 6, 7, 12])
def test_the_count_divides_the_batch(batch):
    plan = place(replace(chain(4, training=True), batch_size=batch), uniform_cluster(4))
    assert plan.microbatches == batch


def test_counts_are_few_and_bounded_by_the_ops():
    assert list(counts_to_try(replace(chain(2), batch_size=60))) == [1, 2, 4, 10, 20, 60]
    assert max(counts_to_try(chain(10_000))) == 256


def test_the_batch_stays_whole_where_splitting_gains_nothing():
    assert place(chain(4, training=True), uniform_cluster(1)).microbatches == 1
    assert place(chain(4), uniform_cluster(2), cost_model="max_load").microbatches == 1


def test_launch_overhead_limits_the_count():
    cluster = lp.Cluster([{"count": 2, "memory": 1e15, "launch_overhead": 0.05}], {"bandwidth": 1e9})
    assert place(chain(2, training=True), cluster).microbatches == 4


@pytest.mark.parametrize(("memory", "count"), [(2e9, 4), (5e7, 128)])
def test_a_graph_that_fits_only_when_split_is_rescued(memory, count):
    graph, cluster = chain(4, size=1e9, training=True), uniform_cluster(1, memory=memory)
    with pytest.raises(lp.NoFitError):
        lp.place(graph, cluster, "contiguous", BUDGET)
    assert place(graph, cluster).microbatches == count


@pytest.mark.parametrize("graph", [chain(4, state=1e9), replace(chain(4, size=1e10), batch_size=2)])
def test_what_no_count_can_fit_is_refused_with_proof(graph):
    with pytest.raises(lp.NoFitError) as caught:
        place(graph, uniform_cluster(2, memory=1e9))
    assert caught.value.proved


@pytest.mark.parametrize("evaluations", [1, 2, 5, 200])
def test_the_probes_are_paid_from_the_budget(evaluations):
    searches = set()
    with observing(searches.add):
        plan = place(chain(8, size=1e7), uniform_cluster(4), "random", lp.Budget(evaluations=evaluations))
    assert plan.evaluations == sum(search.evaluations for search in searches) <= evaluations
    assert len(plan.details["microbatch_probes"]) == len(searches) - 1
    assert plan.curve[-1].seconds <= plan.search_seconds


def test_the_shortest_time_still_gives_a_plan():
    assert place(chain(4), uniform_cluster(2), budget=lp.Budget(seconds=1e-6)).step_time == 4


def test_ctrl_c_during_the_probes_keeps_the_best_one():
    def press_ctrl_c(search):
        if search.model.graph.microbatches == 4:
            raise KeyboardInterrupt

    with observing(press_ctrl_c):
        plan = place(chain(4, training=True), uniform_cluster(2))
    assert (plan.interrupted, plan.microbatches) == (True, 2)


def test_another_word_is_refused():
    with pytest.raises(lp.LaplacerError, match=r"'many'.*'auto'"):
        lp.place(chain(), uniform_cluster(), "single", microbatches="many")


@pytest.mark.parametrize("options", [{}, {"replicas": "auto"}])
def test_a_deep_pipeline_is_found_where_shallow_ones_gain_nothing(options):
    """A copy takes so long that one device is best up to four micro-batches."""
    graph = replace(chain(2, size=1.7e9), batch_size=64, gradient_bytes=[1e12, 1e12])
    plan = place(graph, uniform_cluster(2), **options)
    assert plan.microbatches >= 32 and plan.step_time < 1.8
