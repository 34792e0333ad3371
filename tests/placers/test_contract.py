"""What every placer promises."""

import numpy as np
import pytest
import stream_twin
from instances import chain, fork_join, random_cluster, random_graph, uniform_cluster

import laplacer as lp
from laplacer.placers import PLACERS
from laplacer.search import observing

pytestmark = pytest.mark.parametrize("placer", sorted(PLACERS))
BUDGET = lp.Budget(evaluations=150)


def assert_true_to_the_twin(plan, graph, cluster):
    sim = lp.Simulator(graph, cluster, plan.microbatches)
    assignment, order = plan.resolve(graph)
    assert plan.step_time == pytest.approx(stream_twin.step_time(sim, assignment, order))
    assert plan.peak_memory == pytest.approx(stream_twin.peak_memory(sim, assignment, order), abs=1e-3)
    assert (plan.peak_memory <= cluster.memory).all()
    assert 0 <= plan.lower_bound <= plan.step_time


@pytest.mark.parametrize("seed", range(3))
def test_the_plan_is_valid_and_within_budget(placer, seed):
    graph, cluster = random_graph(seed), random_cluster(seed)
    plan = lp.place(graph, cluster, placer, BUDGET, seed)
    assert_true_to_the_twin(plan, graph, cluster)
    assert (plan.placer, plan.seed) == (placer, seed)
    assert 1 <= plan.evaluations <= BUDGET.evaluations
    assert plan.curve[-1].step_time == pytest.approx(plan.step_time)


def test_a_seed_and_evaluations_fix_the_plan(placer):
    first, second = (lp.place(random_graph(5, 30), random_cluster(5), placer, BUDGET, 7) for _ in range(2))
    assert (first.op_names, first.devices.tolist()) == (second.op_names, second.devices.tolist())


@pytest.mark.parametrize("budget", [lp.Budget(evaluations=1), lp.Budget(seconds=1e-6)])
def test_the_smallest_budget_gives_a_plan(placer, budget):
    plan = lp.place(fork_join(), uniform_cluster(), placer, budget)
    assert 1 <= plan.evaluations <= (budget.evaluations or np.inf)


def test_memory_forces_a_split(placer):
    graph, cluster = chain(6, size=1e6, state=1e9, training=True), uniform_cluster(3, memory=3.5e9)
    if placer == "single":
        with pytest.raises(lp.NoFitError, match="one may exist") as caught:
            lp.place(graph, cluster, placer, BUDGET)
        assert not caught.value.proved
    else:
        assert_true_to_the_twin(lp.place(graph, cluster, placer, BUDGET), graph, cluster)


def test_too_little_memory_is_proved(placer):
    with pytest.raises(lp.NoFitError, match=r"needs at least 4\.00 GiB.* has 2\.00 GiB") as caught:
        lp.place(chain(4, state=2**30), uniform_cluster(2, memory=2**30), placer, BUDGET)
    assert caught.value.proved


def test_pins_and_bars_are_obeyed(placer):
    graph = fork_join().pin("op0.1", 2).bar("op1.0", [0, 2]).bar("sink", 1)
    plan = lp.place(graph, uniform_cluster(3), placer, BUDGET)
    device = dict(zip(plan.op_names, plan.devices, strict=True))
    assert (device["op0.1"], device["op1.0"]) == (2, 1)
    assert device["sink"] != 1


def test_microbatches(placer):
    graph, cluster = chain(4, size=1e8, training=True), uniform_cluster(2)
    plan = lp.place(graph, cluster, placer, BUDGET, microbatches=3)
    assert (plan.microbatches, len(plan.op_names)) == (3, 24)
    assert_true_to_the_twin(plan, graph, cluster)


@pytest.mark.parametrize(
    ("graph", "devices"),
    [
        (chain(1), 1),
        (chain(1), 3),
        (chain(3), 1),
        (chain(3, seconds=0.0), 2),
        (lp.Graph(op_names=("a", "b")), 5),
    ],
    ids=["one op", "more devices than ops", "one device", "zero times", "no edges"],
)
def test_extremes(placer, graph, devices):
    plan = lp.place(graph, uniform_cluster(devices), placer, BUDGET)
    assert plan.step_time == np.nansum(graph.seconds)


def test_a_cost_model_from_outside(placer):
    class BusiestDevice:
        def __init__(self, graph, cluster):
            self.graph, self.cluster = graph, cluster

        def step_times(self, assignments, order=None):
            return np.array([np.bincount(row).max() for row in assignments], float)

        def fits(self, assignments, order=None):
            return np.ones(len(assignments), bool)

    if placer == "exact":
        with pytest.raises(lp.LaplacerError, match="cost model"):
            lp.place(chain(6), uniform_cluster(3), placer, BUDGET, cost_model=BusiestDevice)
    else:
        plan = lp.place(chain(6), uniform_cluster(3), placer, BUDGET, cost_model=BusiestDevice)
        assert plan.step_time == np.bincount(plan.devices).max()


def test_ctrl_c_keeps_the_best_plan(placer):
    def press_ctrl_c(search):
        raise KeyboardInterrupt

    with observing(press_ctrl_c):
        plan = lp.place(fork_join(), uniform_cluster(), placer, lp.Budget(seconds=60))
    assert plan.interrupted
    assert_true_to_the_twin(plan, fork_join(), uniform_cluster())
