import numpy as np
import pytest
import stream_twin
from hypothesis import given
from hypothesis import strategies as st
from instances import chain, fork_join, random_cluster, random_graph, random_order, uniform_cluster

import laplacer as lp

seeds = st.integers(0, 10**6)


def random_case(seed, devices=3, microbatches=1, batch=1):
    rng = np.random.default_rng(seed)
    sim = lp.Simulator(random_graph(seed, 1 + seed % 25), random_cluster(seed, devices), microbatches)
    chosen = rng.choice(devices, min(devices, 4), replace=False)
    return sim, rng.choice(chosen, (batch, sim.graph.num_groups)), random_order(sim.graph, rng)


@given(seeds, st.sampled_from([1, 2, 3, 70]), st.sampled_from([1, 3]), st.sampled_from([1, 3, 19]))
def test_step_times_equal_the_plain_twin(seed, devices, microbatches, batch):
    sim, assignments, order = random_case(seed, devices, microbatches, batch)
    for given_order, walked in ((order, order), (None, sim.order)):
        expected = [stream_twin.step_time(sim, row, walked) for row in assignments]
        assert sim.step_times(assignments, given_order) == pytest.approx(expected, rel=1e-12)


@given(seeds, st.sampled_from([1, 3, 70]), st.sampled_from([1, 2]))
def test_peak_memory_equals_the_plain_twin(seed, devices, microbatches):
    sim, assignments, order = random_case(seed, devices, microbatches, batch=2)
    expected = [stream_twin.peak_memory(sim, row, order) for row in assignments]
    np.testing.assert_allclose(sim.peak_memory(assignments, order), expected, atol=1e-3)


@given(seeds)
def test_the_critical_path_accounts_for_the_whole_step(seed):
    sim, (assignment,), order = random_case(seed)
    timeline = sim.timeline(assignment, order)
    ops, moves = timeline.critical_path()
    waited = (timeline.transfers.finish - timeline.transfers.start)[moves].sum()
    assert (timeline.finish - timeline.start)[ops].sum() + waited == pytest.approx(timeline.step_time)
    assert timeline.step_time == pytest.approx(sim.step_times([assignment], order)[0])


def test_threads_give_the_same_times_as_single_rows():
    sim, assignments, _ = random_case(24, batch=20_001)
    assert sim.step_times(assignments)[[0, 10_000, -1]] == pytest.approx(
        sim.step_times(assignments[[0, 10_000, -1]])
    )


def test_a_transfer_costs_latency_plus_bytes_over_bandwidth():
    sim = lp.Simulator(chain(2, size=2e9), uniform_cluster(bandwidth=1e9, latency=0.5))
    assert sim.step_times([[0, 0], [0, 1]]).tolist() == [2.0, 4.5]


def test_pairs_on_a_shared_link_take_turns():
    graph, devices = fork_join(width=2, depth=1, size=1e9), [{"count": 3, "memory": "1 TB"}]
    own = lp.Cluster(devices, {"bandwidth": 1e9})
    shared = lp.Cluster(devices, {"bandwidth": 1e9, "shared": True})
    assert lp.Simulator(graph, own).step_times([[0, 1, 2, 0]]) == 3.0
    assert lp.Simulator(graph, shared).step_times([[0, 1, 2, 0]]) == 4.0


def test_a_plan_fits_up_to_the_last_byte():
    graph = chain(3, size=10, state=100)
    assert lp.Simulator(graph, uniform_cluster(memory=320)).fits([[0, 0, 0]]).all()
    assert not lp.Simulator(graph, uniform_cluster(memory=319)).fits([[0, 0, 0]]).any()


def test_an_early_copy_raises_the_timeline_peak_and_the_plan_warns():
    builder = lp.GraphBuilder()
    for name, seconds in (("sender", 1), ("slow", 5), ("tidy", 1), ("reader", 1)):
        builder.add_op(name, seconds=seconds)
    builder.add_tensor("sender", 100, ["reader"])
    builder.add_tensor("slow", 100, ["tidy"])
    plan = lp.Simulator(builder.build(), uniform_cluster(memory=150)).plan([0, 1, 1, 1])
    assert (plan.peak_memory, plan.timeline_peak_memory) == ([100, 100], [100, 200])
    assert "Warning" in str(plan)


def test_roofline_and_microbatch_times():
    builder = lp.GraphBuilder()
    builder.add_op("compute", flops=8e9, bytes_moved=1e6)
    builder.add_op("half", flops=8e9, half=True)
    builder.add_op("memory", flops=1e6, bytes_moved=6e9)
    builder.add_op("measured", seconds={"toy": 0.5})
    builder.add_op("input")
    rates = {"flops": 2e9, "half_flops": 4e9, "memory_bandwidth": 2e9, "launch_overhead": 1}
    cluster = lp.Cluster([{"kind": "TOY", "memory": 1, **rates}])
    assert lp.Simulator(builder.build(), cluster).op_seconds[:, 0].tolist() == [5, 3, 4, 0.5, 0]
    assert lp.Simulator(builder.build(), cluster, 2).op_seconds[:5, 0].tolist() == [3, 2, 2.5, 0.5, 0]


@pytest.mark.parametrize(
    ("assignments", "order", "message"),
    [
        ([0, 0], None, r"shape \(batch, 2\)"),
        ([[0.0, 1.0]], None, "Give ints"),
        ([[0, 2]], None, r"assignments\[0, 1\] is 2"),
        ([[-1, 0]], None, r"assignments\[0, 0\] is -1"),
        ([[0, 2**32]], None, "is 4294967296"),
        ([[0, 0]], [0, 0], "exactly once"),
        ([[0, 0]], [1, 0], "'l1' comes before its input from 'l0'"),
    ],
)
def test_bad_arguments_are_refused(assignments, order, message):
    with pytest.raises(lp.LaplacerError, match=message):
        lp.Simulator(chain(2), uniform_cluster()).step_times(assignments, order)


def test_a_plan_that_overflows_or_breaks_a_pin_is_never_made():
    with pytest.raises(lp.NoFitError, match="device 0 needs 200 B and has 150 B"):
        lp.Simulator(chain(2, state=100), uniform_cluster(memory=150)).plan([0, 0])
    with pytest.raises(lp.NoFitError, match="'l1' may not run on device 0"):
        lp.Simulator(chain(2).pin("l1", 1), uniform_cluster()).plan([0, 0])
