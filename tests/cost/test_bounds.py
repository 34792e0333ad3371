from dataclasses import replace

import numpy as np
import pytest
from enumeration import best_step_time, tiny_problem
from hypothesis import given, settings
from hypothesis import strategies as st
from instances import chain, fork_join, random_cluster, random_graph, random_order, uniform_cluster

import laplacer as lp
from laplacer.cost import DataflowSimulator, bounds
from laplacer.cost.critical_path import CriticalPath

seeds = st.integers(0, 10**6)
SLACK = 1 + 1e-9


def bound(graph, cluster, microbatches=1):
    return lp.Simulator(graph, cluster, microbatches).lower_bound()


@settings(max_examples=150)
@given(seeds)
def test_no_plan_of_a_tiny_problem_beats_the_bound(seed):
    sim = lp.Simulator(*tiny_problem(seed))
    assert sim.lower_bound() <= best_step_time(sim) * SLACK


@settings(max_examples=80)
@given(seeds, st.sampled_from([(2, 2), (3, 1), (5, 1)]), st.floats(0.4, 1.1))
def test_no_plan_of_a_tight_training_chain_beats_the_bound(seed, shape, room):
    rng, (layers, microbatches) = np.random.default_rng(seed), shape
    graph = chain(layers, training=True)
    graph = replace(
        graph,
        kind_seconds={"other": rng.integers(0, 3, graph.num_ops)},
        seconds=rng.integers(0, 4, graph.num_ops),
        state_bytes=rng.integers(0, 3, graph.num_ops) * 1e9,
        tensor_bytes=rng.integers(0, 4, graph.num_tensors) * 1e9,
    )
    memory = 1 + room * (graph.state_bytes.sum() + graph.tensor_bytes.sum())
    devices = [{"count": 2, "memory": memory}, {"kind": "other", "memory": memory}][: 1 + seed % 2]
    sim = lp.Simulator(graph, lp.Cluster(devices, {"bandwidth": 1e9, "latency": 0.1}), microbatches)
    for model in (sim, DataflowSimulator(sim.graph, sim.cluster, op_gap=0, bus_gap=0)):
        assert model.lower_bound() <= best_step_time(model) * SLACK


@given(seeds, st.integers(1, 3))
def test_the_bound_lies_between_the_plain_one_and_many_plans(seed, microbatches):
    sim = lp.Simulator(random_graph(seed, 14), random_cluster(seed), microbatches)
    graph, rng, fastest = sim.graph, np.random.default_rng(seed), sim.op_seconds.min(axis=1)
    length = np.empty(graph.num_ops)
    bounds.longest_paths(
        sim.tables, graph.order.astype(np.uint32), fastest, np.zeros(graph.num_tensors), length
    )
    best = sim.step_times(rng.integers(3, size=(2000, graph.num_groups)), random_order(graph, rng)).min()
    assert max(length.max(), fastest.sum() / 3) / SLACK <= sim.lower_bound() <= best * SLACK


@given(seeds)
def test_the_split_bound_matches_a_plain_reading(seed):
    sim = lp.Simulator(random_graph(seed, 60), uniform_cluster(2))
    critical = CriticalPath.of(sim.graph, sim.tables)
    finish = [0.0]
    for j, own in enumerate([*critical.fastest[critical.path], 0.0], 1):
        inside = [
            (critical.after >= i) & (critical.before > i) & (critical.before <= j) & (critical.after < j)
            for i in range(j)
        ]
        finish.append(own + max(finish[i] + critical.fastest[inside[i]].sum() / 2 for i in range(j)))
    assert bounds._split_bound(critical, sim.tables) == pytest.approx(finish[-1])


def test_a_bottleneck_adds_to_the_work_beside_it():
    graph = fork_join(width=6, depth=1, size=0)
    graph = replace(graph, seconds=np.where(graph.seconds == 0, 2, graph.seconds))
    assert bound(graph, uniform_cluster(2)) == pytest.approx(2 + 3 + 2)


def test_slow_devices_count_for_less():
    cluster = lp.Cluster([{"memory": 1e9}, {"memory": 1e9, "speed": 0.25}], {"bandwidth": 1e9})
    assert bound(fork_join(width=10, depth=1, size=0), cluster) == pytest.approx(8)


def test_groups_and_pins_cannot_be_spread():
    graph = fork_join(width=4, depth=1, size=0)
    assert bound(graph, uniform_cluster(3)) == 2
    assert bound(graph.merge_groups([0, 1, 1, 1, 2, 3]), uniform_cluster(4)) == 3
    assert bound(graph.pin("op0.0", 1).pin("op1.0", 1).pin("op2.0", 1), uniform_cluster(4)) == 3


@pytest.mark.parametrize("training", [False, True])
def test_a_uniform_pipeline_pays_its_bubble(training):
    expected = (1 + training) * (8 + 4 - 1) / 8
    assert bound(chain(4, training=training), uniform_cluster(4), 8) == pytest.approx(expected)


def test_memory_and_pins_force_transfers():
    assert bound(chain(6, size=1e6, state=1e9), uniform_cluster(3, 2.5e9, 1e6)) == pytest.approx(6 + 2)
    assert bound(chain(6, size=1e9, training=True), uniform_cluster(2, 5e9)) == pytest.approx(12 + 2)
    assert bound(chain(2, size=1e9).pin("l0", 0).pin("l1", 1), uniform_cluster(2)) == pytest.approx(2 + 1)
