from dataclasses import dataclass, replace

import numpy as np
import pytest
from instances import chain, rescored, uniform_cluster

import laplacer as lp
from laplacer.cost.threads import num_threads
from laplacer.placers import SearchPlacer
from laplacer.search import observing
from laplacer.search.classical import score_classical

BUDGET = lp.Budget(evaluations=1500)
TWO_HOSTS = lp.Cluster(
    [{"count": 2, "memory": 1e12, "host": host, "launch_overhead": 0.01} for host in "ab"],
    {"bandwidth": 1e11},
    network={"bandwidth": 1e9},
)


def trained(gradient, batch=8, **options):
    graph = chain(4, training=True, **options)
    return replace(graph, gradient_bytes=gradient * graph.backward, batch_size=batch)


def place(graph, cluster=TWO_HOSTS, placer="contiguous", budget=BUDGET, **options):
    plan = lp.place(graph, cluster, placer, budget, **options)
    assert plan.lower_bound <= plan.step_time
    assert (np.array(plan.peak_memory) <= cluster.memory).all()
    if plan.replica_devices:
        assert rescored(plan, graph, cluster).step_time == plan.step_time
    return plan


def test_the_network_carries_the_lighter_of_gradients_and_activations():
    assert place(trained(1e6, size=4e9), replicas=2, microbatches=4).replica_devices == [[0, 1], [2, 3]]
    assert place(trained(4e9, size=1e6), replicas=2, microbatches=4).replica_devices == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    ("gradient", "replicas", "words"),
    [(1e6, 4, "plain data parallelism"), (4e9, 2, "replicas of a placement"), (1e12, 1, "placement without")],
)
def test_auto_finds_each_kind_and_never_loses_to_a_pure_one(gradient, replicas, words):
    graph, cluster = trained(gradient, batch=4, size=1e6), TWO_HOSTS.with_memory(1e15)
    plan = place(graph, cluster, replicas="auto")
    assert len(plan.replica_devices or [0]) == replicas
    assert f"Best found: {words}" in str(plan)
    assert ("DistributedDataParallel" in str(plan)) == (replicas == 4)
    assert plan.step_time <= place(graph, cluster, replicas=4).step_time
    assert plan.step_time <= place(graph, cluster, microbatches="auto").step_time


def test_auto_keeps_a_given_count_of_microbatches():
    assert place(trained(4e9), replicas="auto").microbatches > 1
    assert place(trained(4e9), replicas="auto", microbatches=1).microbatches == 1
    assert place(trained(4e9), replicas=2, microbatches="auto").microbatches == 4


def test_a_model_too_large_for_one_device_is_split_within_each_replica():
    graph, cluster = trained(1e6, state=1e9), TWO_HOSTS.with_memory(2.1e9)
    assert np.shape(place(graph, cluster, replicas="auto").replica_devices) == (2, 2)
    with pytest.raises(lp.NoFitError, match="each of 4 replicas"):
        place(graph, cluster, replicas=4)
    with pytest.raises(lp.NoFitError, match=r"no plan can fit.* 4 devices has"):
        place(graph, cluster.with_memory(0.9e9), replicas="auto")


def test_auto_accumulates_gradients_where_activations_do_not_fit():
    plan = place(trained(1e6, size=8e9), TWO_HOSTS.with_memory(6e9), replicas="auto")
    assert len(plan.replica_devices) == 4 and plan.microbatches == 2


def test_inference_replicas_reduce_nothing():
    plan = place(chain(4), uniform_cluster(4), replicas=4)
    assert plan.step_time == plan.lower_bound == 1 and plan.reduction is None


def test_devices_that_are_left_over_stay_idle():
    plan = place(trained(1e6), uniform_cluster(5), replicas=2)
    assert plan.replica_devices == [[0, 1], [2, 3]] and plan.peak_memory[4] == 0


def test_pins_and_bars_hold_for_a_whole_data_parallel_group():
    plan = place(trained(1e6, size=4e9).pin("l0", 3).bar("l3", 1), placer="random", replicas=2)
    dp_group = {device: row.index(device) for row in plan.replica_devices for device in row}
    where = dict(zip(plan.op_names, plan.devices.tolist(), strict=True))
    assert dp_group[where["l0"]] == dp_group[3] and dp_group[where["l3"]] != dp_group[1]
    with pytest.raises(lp.LaplacerError, match="pinned to device 4"):
        place(trained(1e6).pin("l0", 4), uniform_cluster(5), replicas=2)


def test_a_placer_from_outside_sees_one_replica_and_its_plan_is_kept():
    class LastSeat:
        def place(self, simulator, budget, seed):
            assert simulator.cluster.num_devices == 2 and simulator.graph.batch_size == 4
            return simulator.plan([1] * simulator.graph.num_groups)

    plan = place(trained(1e6), placer=LastSeat(), replicas=2, microbatches=2)
    assert plan.placer == "LastSeat" and set(plan.devices) == {plan.replica_devices[0][1]}


@pytest.mark.parametrize("evaluations", [1, 5, 40, 400])
@pytest.mark.parametrize("replicas", [2, 4, "auto"])
def test_evaluations_are_kept_to_and_repeat(evaluations, replicas):
    budget = lp.Budget(evaluations=evaluations)
    first, second = (place(trained(4e9), placer="random", budget=budget, replicas=replicas) for _ in range(2))
    assert first.evaluations <= evaluations
    assert (first.step_time, first.op_names) == (second.step_time, second.op_names)
    assert first.curve[-1].step_time == first.step_time


def test_ctrl_c_keeps_the_best_plan_so_far():
    def interrupt(search):
        if search.model.graph.replicas < 4:
            raise KeyboardInterrupt

    with observing(interrupt):
        plan = place(trained(1e6), replicas="auto")
    assert plan.interrupted and len(plan.replica_devices) == 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(({"replicas": bad}, "1 to 4") for bad in (0, 5, 1.0, True, "many", None)),
        ({"replicas": 3}, r"batch of 8. Choose replicas from \[1, 2, 4\]"),
        ({"replicas": 4, "microbatches": 4}, r"Choose replicas from \[1, 2\]"),
        ({"replicas": "auto", "microbatches": 3}, "does not divide"),
        ({"replicas": 2, "cost_model": "dataflow"}, "stream model only"),
    ],
)
def test_bad_counts_are_refused(options, words):
    with pytest.raises(lp.LaplacerError, match=words):
        place(trained(1e6), **options)


def test_the_long_run_goes_on_from_its_trial_run():
    @dataclass(frozen=True, kw_only=True)
    class Watcher(SearchPlacer):
        uses_start = True

        def run(self, search):
            starts.append(search.best and search.best.step_time)
            score_classical(search)
            ends.append(search.best.step_time)

    starts, ends = [], []
    place(trained(4e9), placer=Watcher(), replicas=2, microbatches="auto")
    assert len(starts) > 1 and not any(starts[:-1])
    assert starts[-1] in ends[:-1]


def test_a_placer_from_outside_gets_the_budgets_threads_and_is_charged_once():
    class Counts:
        def place(self, simulator, budget, seed):
            threads.append(num_threads())
            rows = [[0] * simulator.graph.num_groups] * budget.evaluations
            return simulator.plan(rows[simulator.step_times(rows).argmin()])

    threads, budget = [], lp.Budget(evaluations=1500, threads=1)
    plan = place(trained(4e9), placer=Counts(), budget=budget, replicas=2, microbatches="auto")
    assert len(threads) > 1 and 1490 <= plan.evaluations <= 1500
    place(trained(1e6), placer=Counts(), budget=budget)
    assert set(threads) == {1}
