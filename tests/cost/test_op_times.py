"""Many devices that differ only in speed share a column, and lose nothing by it."""

from dataclasses import replace

import numpy as np
import pytest
import stream_twin
from enumeration import best_step_time
from instances import chain, random_graph, rescored

import laplacer as lp
from laplacer.cost import DataflowSimulator, MaxLoad, op_times

LINK = {"bandwidth": 1e9, "latency": 0.01}


def unequal(seed, count=12, memory=1e15):
    """Two kinds, whose launch overheads are as long as some of the ops."""
    rng = np.random.default_rng(seed)
    kinds = [{"flops": 1e9, "launch_overhead": 0.4}, {"flops": 3e9, "launch_overhead": 0.0}]
    common = {"memory": memory, "memory_bandwidth": 1e9}
    return lp.Cluster([common | kinds[d % 2] | {"speed": rng.uniform(0.3, 4)} for d in range(count)], LINK)


def partly_measured(seed, ops=20):
    graph, rng = random_graph(seed, ops), np.random.default_rng(seed)
    seconds = np.where(rng.random(ops) < 0.5, np.nan, graph.seconds)
    return replace(graph, seconds=seconds, flops=graph.seconds * 1e9)


@pytest.mark.parametrize("graph", [chain(300), partly_measured(0, 300)])
def test_tables_do_not_grow_with_ops_times_devices(graph):
    tables = lp.Simulator(graph.pin(graph.op_names[0], 3), unequal(0, 200)).tables
    assert tables.times.seconds.shape == (300, 2) and tables.allowed.shape == (2, 200)


@pytest.mark.parametrize("microbatches", [1, 3])
def test_measured_times_are_divided_by_the_speed_exactly(microbatches):
    graph, speeds = random_graph(0), 1 + np.arange(40) / 7
    sim = lp.Simulator(graph, lp.Cluster([{"memory": 1e15, "speed": s} for s in speeds], LINK), microbatches)
    assert sim.tables.times.is_scaled
    assert np.array_equal(sim.op_seconds[: graph.num_ops], graph.seconds[:, None] / speeds / microbatches)
    rows = np.random.default_rng(0).integers(40, size=(5, graph.num_groups))
    assert sim.step_times(rows) == pytest.approx([stream_twin.step_time(sim, row, sim.order) for row in rows])


@pytest.mark.parametrize("kind", [lp.Simulator, DataflowSimulator, MaxLoad])
@pytest.mark.parametrize("seed", range(6))
def test_shared_columns_score_as_a_column_for_each_device_does(kind, seed, monkeypatch):
    graph, cluster = partly_measured(seed).split_batch(1 + seed % 3), unequal(seed)
    shared = kind(graph, cluster)
    monkeypatch.setattr(op_times, "_MOST_COLUMNS", 1000)
    listed = kind(graph, cluster)
    assert shared.tables.times.is_scaled and not listed.tables.times.is_scaled
    rows = np.random.default_rng(seed).integers(12, size=(20, graph.num_groups))
    assert shared.op_seconds == pytest.approx(listed.op_seconds)
    assert shared.step_times(rows) == pytest.approx(listed.step_times(rows))
    ours, theirs = shared.plan(rows[0]), listed.plan(rows[0])
    for figure in ("step_time", "busy_seconds", "single_device_time"):
        assert getattr(ours, figure) == pytest.approx(getattr(theirs, figure))


@pytest.mark.parametrize("seed", range(6))
def test_sums_over_runs_of_ops_are_exact(seed):
    times = op_times.op_times(partly_measured(seed).split_batch(4), unequal(seed))
    starts, devices = np.array([0, 1, 7, 30]), np.random.default_rng(seed).integers(12, size=(9, 4))
    expected = np.add.reduceat(times.by_device(), starts)[np.arange(4), devices]
    assert times.sums(starts, devices) == pytest.approx(expected)


@pytest.mark.parametrize("kind", [lp.Simulator, MaxLoad])
@pytest.mark.parametrize("seed", range(12))
def test_no_plan_beats_the_bound_on_shared_columns(kind, seed, monkeypatch):
    monkeypatch.setattr(op_times, "_MOST_COLUMNS", 1)
    graph = partly_measured(seed, 5)
    graph = graph.bar("n1", [0, 2]) if seed % 2 else graph.pin("n2", 2)
    model = kind(graph, unequal(seed, 4))
    assert 0 < model.lower_bound() <= best_step_time(model) * (1 + 1e-9)


def test_the_bound_knows_the_speed_of_all_devices_and_of_a_pin():
    builder, speeds = lp.GraphBuilder(), np.arange(1.0, 21)
    for op in range(2100):
        builder.add_op(f"op{op}", seconds=1.0)
    cluster = lp.Cluster([{"memory": 1e15, "speed": speed} for speed in speeds], LINK)
    assert lp.Simulator(builder.build(), cluster).lower_bound() == pytest.approx(2100 / speeds.sum())
    assert lp.Simulator(chain(2).pin("l0", 1), cluster).lower_bound() == pytest.approx(1 / 2 + 1 / 20)


def test_replicas_run_at_their_own_devices_speeds(monkeypatch):
    graph, cluster = partly_measured(1), unequal(1)
    graph = replace(graph, gradient_bytes=np.full(graph.num_ops, 1e6))
    plan = lp.place(graph, cluster, "heft", lp.Budget(evaluations=50), replicas=4, microbatches=2)
    monkeypatch.setattr(op_times, "_MOST_COLUMNS", 1000)
    listed = rescored(plan, graph, cluster)
    assert (plan.step_time, *plan.busy_seconds) == pytest.approx((listed.step_time, *listed.busy_seconds))
