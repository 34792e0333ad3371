"""Schedules of micro-batches, against the closed forms of a uniform pipeline."""

import heapq

import numpy as np
import pytest
from instances import chain, random_cluster, random_graph, uniform_cluster

import laplacer as lp
from laplacer.cost.model import evaluator_of
from laplacer.cost.tables import index
from laplacer.problem.plan import check_order
from laplacer.search import Search
from laplacer.search.pipeline import one_f_one_b, score_schedules
from laplacer.search.scheduling.dispatch import dispatch_order

SHAPES = pytest.mark.parametrize(("stages", "count"), [(2, 2), (4, 8), (4, 2), (3, 7)])


def uniform_pipeline(stages, count, memory=1e15):
    """One layer per device, on links so fast that transfers take no time to speak of."""
    cluster = uniform_cluster(stages, memory=memory, bandwidth=1e24)
    return lp.Simulator(chain(stages, size=1e9, training=True), cluster, count), index(range(stages))


@SHAPES
def test_gpipe_and_1f1b_have_the_closed_form_bubble(stages, count):
    sim, assignment = uniform_pipeline(stages, count)
    for order in (sim.order, one_f_one_b(evaluator_of(sim), assignment)):
        idle = 1 - 2 / sim.step_times([assignment], order)[0]
        assert idle == pytest.approx((stages - 1) / (count + stages - 1))


@SHAPES
def test_1f1b_holds_one_micro_batch_for_each_later_stage_and_gpipe_holds_all(stages, count):
    sim, assignment = uniform_pipeline(stages, count)
    stage = np.arange(stages)
    gradients = (stage > 0) * 1 + (stage < stages - 1)  # one made and one received, during a backward op
    for order, in_flight in (
        (None, count),
        (one_f_one_b(evaluator_of(sim), assignment), np.minimum(stages - stage, count)),
    ):
        tensors = sim.peak_memory([assignment], order)[0] * count / 1e9
        assert tensors == pytest.approx(in_flight + gradients)


def test_1f1b_alternates_after_its_warm_up():
    sim, assignment = uniform_pipeline(3, 5)
    order = one_f_one_b(evaluator_of(sim), assignment)
    passes = ["".join("FB"[int(sim.graph.backward[op])] for op in order if sim.graph.group_of[op] == stage)
              for stage in range(3)]  # fmt: skip
    assert passes == ["FFFBFBFBBB", "FFBFBFBFBB", "FBFBFBFBFB"]


@pytest.mark.parametrize("seed", range(5))
def test_every_schedule_of_any_assignment_is_topological(seed):
    graph = chain(9, size=1e8, training=True) if seed % 2 else random_graph(seed)
    sim = lp.Simulator(graph, random_cluster(seed), 5)
    assignment = index(np.random.default_rng(seed).integers(3, size=graph.num_groups))
    one_at_a_time = (graph.order + graph.num_ops * np.arange(5)[:, None]).ravel()
    memory = 1.2 * sim.peak_memory([assignment], one_at_a_time).max()
    search, orders = Search(lp.Simulator(graph, sim.cluster.with_memory(memory), 5)), []
    score = search.score
    search.score = lambda row, order: (orders.append(order), score(row, order))[1]
    score_schedules(search, assignment, sim.order)
    assert search.fits
    assert len(orders) >= 6
    for order in orders:
        check_order(sim.graph, order)


def dispatch_twin(sim, assignment, priority, in_flight):
    """The same rule for a graph whose tensors are empty."""
    graph, (producers, readers) = sim.graph, sim.graph.edges
    size, finish, free, order = graph.whole.num_ops, {}, {}, []
    while len(order) < graph.num_ops:
        options = []
        for op in set(range(graph.num_ops)) - finish.keys():
            earlier = (op // size - in_flight) * size
            needs = [*producers[readers == op], *(range(earlier, earlier + size) if earlier >= 0 else ())]
            if all(other in finish for other in needs):
                device = assignment[graph.group_of[op]]
                start = max([free.get(device, 0), *(finish[other] for other in needs)])
                heapq.heappush(options, (start, device, priority[op], op))
        start, device, _, op = options[0]
        finish[op] = free[device] = start + sim.op_seconds[op, device]
        order.append(op)
    return order


@pytest.mark.parametrize("in_flight", [1, 2, 4])
def test_dispatch_equals_its_plain_twin(in_flight):
    sim, rng = lp.Simulator(chain(5, training=True), random_cluster(1), 4), np.random.default_rng(in_flight)
    assignment, priority = index([0, 1, 2, 0, 1]), rng.random(40)
    found = dispatch_order(evaluator_of(sim), assignment, priority, in_flight)
    assert found.tolist() == dispatch_twin(sim, assignment, priority, in_flight)


def test_short_memory_gets_a_schedule_between_1f1b_and_no_overlap():
    sim, assignment = uniform_pipeline(4, 8, memory=4.1e9 / 8)
    assert not sim.fits([assignment], one_f_one_b(evaluator_of(sim), assignment))[0]
    search = Search(sim)
    score_schedules(search, assignment)
    assert search.fits
    assert search.best.step_time < 0.7 * 8


@pytest.mark.parametrize("evaluations", [1, 2, 3, 7])
def test_schedules_keep_to_the_budget(evaluations):
    sim, assignment = uniform_pipeline(4, 8, memory=4.1e9 / 8)
    search = Search(sim, evaluations=evaluations)
    score_schedules(search, assignment)
    assert search.evaluations == evaluations


def test_a_placer_that_searches_only_devices_ends_by_trying_the_other_schedules():
    graph, cluster = chain(4, size=1e9, training=True), uniform_cluster(1, memory=2e9)
    assert not lp.Simulator(graph, cluster, 4).fits([[0] * 4])[0]
    assert lp.place(graph, cluster, "single", lp.Budget(evaluations=50), microbatches=4).step_time == 8
