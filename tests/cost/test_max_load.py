import itertools

import numpy as np
import pytest
from instances import chain, random_cluster, random_graph, uniform_cluster

import laplacer as lp
from laplacer.cost import MaxLoad


def twin_loads(model, assignment):
    graph, cluster = model.graph, model.cluster
    device = assignment[graph.group_of]
    loads = np.bincount(device, model.op_seconds[np.arange(graph.num_ops), device], cluster.num_devices)
    for tensor, size in enumerate(graph.tensor_bytes):
        home = device[graph.tensor_producer[tensor]]
        targets = set(device[graph.read_op[graph.read_tensor == tensor]]) - {home} if size else set()
        paid = {t: cluster.latency[home, t] + size / cluster.bandwidth[home, t] for t in targets}
        for payer, seconds in (paid | {home: max(paid.values(), default=0)}).items():
            loads[payer] += seconds * (cluster.devices[payer].kind != "cpu")
    return loads


@pytest.mark.parametrize("seed", range(6))
def test_loads_match_a_plain_reading(seed):
    mixed = lp.Cluster([{"count": 2, "memory": 1e15}, {"kind": "cpu", "memory": 1e15}], {"bandwidth": 1e9})
    model = MaxLoad(random_graph(seed), random_cluster(seed) if seed else mixed, microbatches=1 + seed % 2)
    rows = np.random.default_rng(seed).integers(3, size=(10, model.graph.num_groups))
    expected = np.array([twin_loads(model, row) for row in rows])
    assert model.loads(rows) == pytest.approx(expected)
    assert model.step_times(rows) == pytest.approx(expected.max(axis=1))


def test_only_state_counts_as_memory():
    model = MaxLoad(chain(3, size=1e12, state=1e9), uniform_cluster(2, memory=2e9))
    assert model.peak_memory([[0, 0, 1]]).tolist() == [[2e9, 1e9]]
    assert model.fits([[0, 0, 1], [1, 1, 1]]).tolist() == [True, False]


def test_a_plan_reports_each_load():
    plan = MaxLoad(chain(3, size=5e8), uniform_cluster(2)).plan([0, 0, 1])
    assert (plan.cost_model, plan.step_time, plan.busy_seconds) == ("max_load", 2.5, [2.5, 1.5])


@pytest.mark.parametrize("seed", range(20))
def test_the_bound_is_below_every_plan(seed):
    graph = random_graph(seed, 7)
    model = MaxLoad(graph.pin("n3", seed % 3) if seed % 2 else graph, random_cluster(seed))
    rows = np.array(list(itertools.product(range(3), repeat=model.graph.num_groups)))
    assert 0 < model.lower_bound() <= model.step_times(rows)[model.fits(rows)].min() * (1 + 1e-12)
