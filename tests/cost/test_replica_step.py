import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from instances import chain, random_cluster, random_graph, random_order, replicated, rescored, uniform_cluster

import laplacer as lp
from laplacer.collectives import cost
from laplacer.lowering.replicas import grids, topology_order
from laplacer.problem.replication import Reduction

GB = 10**9


def trained(length=2, gradient=GB, **options):
    graph = chain(length, training=True, **options)
    return replace(graph, gradient_bytes=gradient * graph.backward)


def wires(count, **link):
    """Devices whose arithmetic is free, so that times can be worked out by hand."""
    return lp.Cluster([{"count": count, "memory": 1e12, "kind": "ideal"}], {"bandwidth": GB} | link)


def step_of(graph, cluster, layout, assignment, reduction, microbatches=1, order=None):
    step = replicated(graph, cluster, layout, microbatches)
    return step.time(np.array(assignment), step.model.order if order is None else order, reduction)


def plan_of(graph, cluster, layout, assignment, reduction, microbatches=1):
    step = replicated(graph, cluster, layout, microbatches)
    return step.plan(np.array(assignment), step.model.order, reduction)


@pytest.mark.parametrize("seed", range(6))
def test_one_replica_is_the_stream_model(seed):
    graph, cluster, rng = random_graph(seed, 30), random_cluster(seed), np.random.default_rng(seed)
    stream = lp.Simulator(graph, cluster, 2)
    assignment, order = rng.integers(3, size=graph.num_groups), random_order(stream.graph, rng)
    expected = stream.timeline(assignment, order)
    step = step_of(graph, cluster, [[0, 1, 2]], assignment, Reduction(GB, "ring"), 2, order)
    assert step.step_time == pytest.approx(expected.step_time)
    assert step.timeline.start == pytest.approx(expected.start)
    assert step.timeline.transfers.finish == pytest.approx(expected.transfers.finish)


def test_the_placer_sees_a_bus_as_one_link_that_the_replicas_divide():
    sets = replicated(trained(), wires(6, shared="bus"), np.arange(6).reshape(2, 3)).model.cluster
    apart = ~np.eye(3, dtype=bool)
    assert len(set(sets.link_of[apart])) == 1 and set(sets.bandwidth[apart]) == {GB / 2}


def test_a_replica_gets_its_share_of_the_work_but_every_launch():
    cluster = lp.Cluster([{"count": 4, "memory": 1e12, "launch_overhead": 0.2}], {"bandwidth": GB})
    step = step_of(chain(2, size=GB), cluster, [[0, 1], [2, 3]], [0, 1], Reduction(GB, "ring"))
    assert step.step_time == pytest.approx(2 * (0.2 + 0.8 / 2) + 0.5)


def test_the_slowest_replica_sets_the_time():
    cluster = lp.Cluster([{"memory": 1e12}, {"memory": 1e12, "speed": 0.25}], {"bandwidth": GB})
    assert step_of(chain(2), cluster, [[0], [1]], [0, 0], Reduction(GB, "ring")).step_time == 4


def test_buckets_are_reduced_behind_the_backward_pass():
    """Each op takes 1 s. The first gradient is ready after 3 s, the second after 4 s."""
    graph, cluster = trained(seconds=2.0, gradient=GB / 2), wires(2)
    eager = step_of(graph, cluster, [[0], [1]], [0, 0], Reduction(GB // 2, "ring"))
    assert eager.collective_spans == pytest.approx(np.array([[3, 3.5], [4, 4.5]]))
    late = step_of(graph, cluster, [[0], [1]], [0, 0], Reduction(GB, "ring"))
    assert late.step_time == pytest.approx(4 + cost("all_reduce", GB, cluster, "ring"))


def test_buckets_queue_and_wait_for_the_last_microbatch():
    graph = trained(seconds=4.0, gradient=3 * GB)
    step = step_of(graph, wires(2), [[0], [1]], [0, 0], Reduction(2 * GB, "ring"), 2)
    assert step.collective_spans == pytest.approx(np.array([[7, 9], [9, 11], [11, 13]]))
    swapped = step_of(
        graph, wires(2), [[0], [1]], [0, 0], Reduction(2 * GB, "ring"), 2, [4, 5, 6, 7, 0, 1, 2, 3]
    )
    assert swapped.collective_spans == pytest.approx(step.collective_spans)


def test_gradients_and_activations_share_a_link():
    """With links of their own: 4 s of ops, two copies of 1 s, and the last gradient's 1 s."""
    graph, reduction = trained(seconds=2.0, size=2 * GB), Reduction(GB, "binomial")
    free = step_of(graph, wires(4), [[0, 1], [2, 3]], [0, 1], Reduction(GB, "ring"))
    assert (free.compute_time, free.step_time) == pytest.approx((6, 7))
    # The second replica's copy back shares a link with the gradient that it sends up the tree.
    bus = {"from": 3, "to": [1, 2], "bandwidth": GB, "shared": True, "both_ways": False}
    devices = [{"count": 4, "memory": 1e12, "kind": "ideal"}]
    shared = step_of(
        graph, lp.Cluster(devices, {"bandwidth": GB}, links=[bus]), [[0, 1], [2, 3]], [0, 1], reduction
    )
    alone = step_of(graph, wires(4), [[0, 1], [2, 3]], [0, 1], reduction)
    assert shared.collective_spans[1, 1] == pytest.approx(alone.collective_spans[1, 1] + 1)


def test_replicas_queue_for_a_link_that_they_share():
    step = step_of(
        chain(2, size=2 * GB), wires(4, shared=True), [[0, 1], [2, 3]], [0, 1], Reduction(GB, "ring")
    )
    assert step.step_time == pytest.approx(0.5 + 2 + 0.5)


def test_the_cluster_is_divided_along_its_topology():
    devices = [{"memory": 1e9, "host": host} for host in "abab"]
    cluster = lp.Cluster(devices, {"bandwidth": 1e11}, network={"bandwidth": 1e9})
    packed, spread = grids(topology_order(cluster, np.ones(4)), 2, 2)
    assert packed.tolist() == [[0, 2], [1, 3]] and spread.tolist() == [[0, 1], [2, 3]]
    switches = topology_order(lp.load_cluster("8xV100-pcie"), np.arange(8) != 3)
    assert switches[0] == 3 and (switches[::2] // 2 == switches[1::2] // 2).all()


@pytest.mark.parametrize("seed", range(3))
def test_no_placement_beats_the_lower_bound(seed):
    graph, cluster = trained(3, size=1e8, gradient=1e7), random_cluster(seed, 4)
    for layout in ([[0, 1], [2, 3]], [[3, 1], [0, 2]]):
        plans = [
            plan_of(graph, cluster, layout, sets, Reduction(10**7, "ring"), 2)
            for sets in product(range(2), repeat=3)
        ]
        assert 0 < max(plan.lower_bound for plan in plans) <= min(plan.step_time for plan in plans)


def test_memory_counts_whole_state_a_share_of_the_tensors_and_the_buffers():
    graph, reduction = trained(state=4 * GB, size=2 * GB), Reduction(GB, "ring")
    plan = plan_of(graph, wires(3), [[0], [2]], [0, 0], reduction)
    assert plan.peak_memory == [(8 + 3 + 1.5) * GB, 0, (8 + 3 + 1.5) * GB]
    with pytest.raises(lp.NoFitError, match="device 0 needs"):
        rescored(plan, graph, wires(3).with_memory(12 * GB))


@pytest.fixture
def saved(tmp_path):
    graph, cluster = trained(4, size=1e8, gradient=1e8), uniform_cluster(4, latency=1e-3)
    plan = plan_of(graph, cluster, [[2, 0], [1, 3]], [0, 0, 1, 1], Reduction(10**7, "knomial", 3, 10**6), 2)
    plan.save(tmp_path / "plan.json")
    return graph, cluster, plan, tmp_path / "plan.json"


def test_a_plan_is_scored_again_from_its_file(saved):
    graph, cluster, plan, path = saved
    again = rescored(lp.load_plan(path), graph, cluster)
    for name in ("step_time", "lower_bound", "peak_memory", "reduction", "replica_devices", "op_names"):
        assert getattr(again, name) == getattr(plan, name)
    assert set(again.devices) == {2, 0}
    assert "knomial all-reduce of radix 3" in str(again)
    assert rescored(plan, graph, uniform_cluster(4, bandwidth=1e8)).step_time > plan.step_time
    assert rescored(replace(plan, reduction=None), graph, cluster).reduction.bucket_bytes > 0
    with pytest.raises(lp.LaplacerError, match="uses device 3"):
        rescored(plan, graph, uniform_cluster(3))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"replica_devices": [[2, 0], [1]]}, "all of one length"),
        ({"replica_devices": [[2, 0], [1, 2]]}, "device 2 twice"),
        ({"replica_devices": [[2, 0], [1, 4]]}, "device 4"),
        ({"replica_devices": [[1, 3], [2, 0]]}, "first replica's"),
        ({"reduction": {"bucket_bytes": 0, "algorithm": "ring"}}, "bucket_bytes"),
        ({"reduction": {"bucket_bytes": 8, "algorithm": "tree"}}, "algorithm"),
        ({"reduction": {"bucket_bytes": 8, "algorithm": "ring", "radx": 2}}, "radx"),
        ({"reduction": {"bucket_bytes": 1, "algorithm": "ring"}}, "past the limit"),
    ],
)
def test_a_damaged_plan_is_refused(saved, change, words):
    graph, cluster, _, path = saved
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(lp.LaplacerError, match=words):
        rescored(lp.load_plan(path), graph, cluster)
