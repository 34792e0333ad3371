import json
from dataclasses import replace

import dataflow_twin
import networkx as nx
import numpy as np
import pytest
from instances import chain, fork_join, random_cluster, random_graph, uniform_cluster

import laplacer as lp
from laplacer.cost import DataflowSimulator


def test_every_reference_case(shared_data):
    reference = json.loads((shared_data / "reference" / "dataflow.json").read_text())
    assert reference["cases"]
    for case in reference["cases"]:
        listed = reference["graphs"][case["graph"]] if isinstance(case["graph"], str) else case["graph"]
        digraph = nx.DiGraph()
        for node in listed["nodes"]:
            digraph.add_node(node["id"], seconds=node["time_us"] * 1e-6, output_bytes=node["output_bytes"])
        digraph.add_edges_from(edge[:2] for edge in listed["edges"])
        sim = DataflowSimulator(
            lp.Graph.from_networkx(digraph),
            uniform_cluster(case["devices"], bandwidth=case["bandwidth_bytes_per_us"] * 1e6),
            op_gap=case["delta1_us"] * 1e-6,
            bus_gap=case["delta2_us"] * 1e-6,
        )
        expected = pytest.approx(case["makespan_us"], rel=1e-12)
        assert sim.step_times([case["placement"]])[0] * 1e6 == expected, case["label"]


def test_gaps_trail_and_consumers_do_not_wait_for_them():
    sim = DataflowSimulator(chain(2, size=1e9), uniform_cluster(latency=9.0), op_gap=0.25, bus_gap=2.0)
    assert sim.step_times([[0, 0], [0, 1]]).tolist() == [1 + 0.25 + 1 + 0.25, 1 + 1 + 2.0]


@pytest.mark.parametrize("seed", range(12))
def test_it_equals_the_twin(seed):
    graph, cluster = random_graph(seed, 30), random_cluster(seed)
    if seed % 2:  # whole seconds, so that many events tie
        graph = replace(graph, seconds=graph.seconds.round(), tensor_bytes=graph.tensor_bytes // 6e8 * 1e9)
    sim = DataflowSimulator(graph, cluster, op_gap=seed % 3 / 2, bus_gap=1.0)
    rows = np.random.default_rng(seed).integers(3, size=(20, graph.num_groups))
    times = sim.step_times(rows)
    assert times == pytest.approx([dataflow_twin.step_time(sim, row) for row in rows])
    assert times.min() >= sim.lower_bound()


def test_placing_under_it_with_microbatches():
    graph, cluster = fork_join(state=1e9), uniform_cluster(3, memory=6e9)
    plan = lp.place(
        graph, cluster, "random", lp.Budget(evaluations=200), cost_model="dataflow", microbatches=2
    )
    sim = DataflowSimulator(graph, cluster, microbatches=2)
    assert plan.cost_model == "dataflow" and max(plan.peak_memory) <= 6e9
    assert plan.step_time == sim.step_times([plan.resolve(graph)[0]])[0]


@pytest.mark.parametrize("gap", [-1.0, float("nan"), "5us"])
def test_a_bad_gap_is_refused(gap):
    with pytest.raises(lp.LaplacerError, match="bus_gap = "):
        DataflowSimulator(chain(), uniform_cluster(), bus_gap=gap)
