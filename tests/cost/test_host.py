"""The host issues ops, and every search feels it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from instances import chain, random_gpus, random_graph, random_order, replicated, rescored, traced_like

import laplacer as lp
from laplacer.cost.host_times import issue_seconds
from laplacer.report import Report

BUDGET = lp.Budget(evaluations=1500)


def gpus(count, host_overhead):
    return lp.Cluster([{"count": count, "kind": "V100", "host_overhead": host_overhead}], {"bandwidth": 1e12})


def layers(count=8):
    """Each takes the GPU about a tenth of a second."""
    graph = chain(count, seconds=0.1, size=1e3, training=True)
    return replace(traced_like(graph), batch_size=64)


def test_a_slow_host_sets_the_time_whatever_the_batch():
    def step_time(batch):
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(20)))
        graph = lp.trace(model, torch.ones(batch, 64))
        return lp.place(graph, lp.load_cluster("1xA100-40GB"), "single").step_time

    assert step_time(8) == pytest.approx(step_time(4), rel=0.02)
    assert step_time(2**20) > 10 * step_time(8)


def test_one_thread_serves_all_devices_and_a_process_only_its_own():
    builder = lp.GraphBuilder()
    for op in range(8):
        builder.add_op(f"op{op}", flops=1.0)
    graph, cluster, apart = builder.build(), gpus(4, 1.0), [np.arange(8) % 4]
    each = issue_seconds(graph, cluster)[0]
    assert lp.Simulator(graph, cluster).step_times(apart)[0] == pytest.approx(8 * each, rel=1e-4)
    in_processes = lp.Simulator(graph, cluster.with_processes("per_device"))
    assert in_processes.step_times(apart)[0] == pytest.approx(2 * each, rel=1e-4)
    assert in_processes.lower_bound() == pytest.approx(2 * each)


def test_measured_times_have_no_host():
    plan = lp.place(chain(4), gpus(2, 1.0), "single")
    assert (plan.step_time, plan.host_seconds, plan.processes) == (4, [], None)


@pytest.mark.parametrize("placer", ["anneal", "contiguous"])
def test_auto_pipelines_only_as_far_as_the_host_keeps_up(placer):
    fast, one, each = (
        lp.place(layers(), gpus(4, overhead), placer, BUDGET, microbatches="auto", processes=processes)
        for overhead, processes in ((1e-6, None), (4e-3, None), (4e-3, "per_device"))
    )
    assert one.microbatches < each.microbatches <= fast.microbatches
    assert one.step_time > each.step_time > fast.step_time
    assert one.lower_bound <= one.step_time and sum(one.host_seconds) <= one.step_time


def test_the_speed_up_is_against_one_device_with_the_whole_batch():
    whole, split = (lp.place(layers(), gpus(4, 0.05), "contiguous", microbatches=count) for count in (1, 8))
    assert split.single_device_time == whole.single_device_time < split.step_time


def test_the_plan_says_what_it_assumed_and_is_scored_again_by_that(tmp_path):
    graph, cluster = layers(), gpus(4, 0.05)
    one, each = (
        lp.place(graph, cluster, "contiguous", microbatches=4, processes=way) for way in (None, "per_device")
    )
    assert "one process for all devices" in str(one) and "processes=per_device" in str(one)
    assert "a process for each device" in str(each)
    assert "The host bounds the step" in Report(one, graph, cluster).bottleneck
    for plan in (one, each):
        plan.save(tmp_path / "plan.json")
        assert rescored(lp.load_plan(tmp_path / "plan.json"), graph, cluster).step_time == plan.step_time


def test_a_plan_for_processes_warns_when_one_runs_it():
    model, x = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(8))), torch.ones(8, 4)
    plan = lp.place(lp.trace(model, x), gpus(2, 1e-3), "contiguous", microbatches=8, processes="per_device")
    with pytest.warns(UserWarning, match="assumes a process for each device"):
        lp.apply(model, plan, ["cpu", "cpu"])


@pytest.mark.parametrize("seed", range(8))
def test_replicas_that_share_nothing_take_the_time_of_the_slowest_alone(seed):
    graph, rng = replace(traced_like(random_graph(seed, 30)), gradient_bytes=()), np.random.default_rng(seed)
    cluster, rows = random_gpus(seed, 6), np.arange(6).reshape(2, 3)
    step = replicated(graph, cluster, rows)
    assignment, order = rng.integers(3, size=graph.num_groups), random_order(graph, rng)
    alone = lp.Simulator(step.lowered.graph, cluster.with_processes("per_device"))
    timed, first = step.time(assignment, order), alone.timeline(assignment, order)
    assert timed.step_time == pytest.approx(alone.step_times(rows[:, assignment], order).max())
    assert timed.timeline.start == pytest.approx(first.start) and timed.timeline.finish == pytest.approx(
        first.finish
    )


@pytest.mark.parametrize(
    ("cluster", "options", "words"),
    [
        ("4xV100-pcie", {"processes": "two"}, "processes = 'two' is not known"),
        ("4xV100-pcie", {"processes": "one", "replicas": 2}, "replicas need a process"),
        ("two-host", {"processes": "one"}, "several hosts"),
    ],
)
def test_a_way_of_running_that_cannot_be_is_refused(cluster, options, words):
    with pytest.raises(lp.LaplacerError, match=words):
        lp.place(layers(), lp.load_cluster(cluster), "single", **options)


@pytest.mark.filterwarnings("error")
def test_a_slow_host_delays_only_its_own_devices():
    fast = {"count": 2, "kind": "V100", "host_overhead": 1e-6, "host": "a"}
    slow = {"kind": "V100", "speed": 0.5, "host_overhead": "1 s", "host": "b"}
    cluster = lp.Cluster([fast, slow], {"bandwidth": 1e12}, network={"bandwidth": 1e10})
    for options in ({"microbatches": 4}, {"replicas": 2}):
        plan, alone = (
            lp.place(layers(), each, "anneal", BUDGET, **options) for each in (cluster, gpus(2, 1e-6))
        )
        assert 0 < plan.lower_bound <= plan.step_time == pytest.approx(alone.step_time, rel=0.02)


def test_the_critical_path_begins_where_the_host_held_an_op_up():
    timeline = lp.Simulator(layers(), gpus(1, 1.0)).timeline([0] * 8)
    assert timeline.critical_path()[0].tolist() == [timeline.order[-1]]
