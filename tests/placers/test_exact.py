import numpy as np
import pytest
from enumeration import best_step_time, tiny_problem
from instances import (
    chain,
    fork_join,
    random_cluster,
    random_gpus,
    random_graph,
    traced_like,
    uniform_cluster,
)

import laplacer as lp
from laplacer.cost import COST_MODELS
from laplacer.cost.model import evaluator_of
from laplacer.placers.exact import Exact
from laplacer.search import Search, observing
from laplacer.search.exact import stretches
from laplacer.search.exact.order import OrderedFormulation
from laplacer.search.exact.stream import WholeFormulation

pytest.importorskip("ortools")
AMPLE = lp.Budget(evaluations=20_000)
COLD = Exact(warm_up=0)  # so that the solver, not annealing, finds the optimum


@pytest.mark.parametrize("seed", range(8))
def test_the_optimum_is_proved_with_a_host_and_workspaces(seed):
    graph = traced_like(random_graph(seed, 5))
    most = lp.Simulator(graph, random_gpus(seed, 1)).peak_memory([[0] * graph.num_groups]).max()
    cluster = random_gpus(seed, 2).with_memory(float(most * (0.9 if seed % 2 else 2)))
    if (best := best_step_time(lp.Simulator(graph, cluster))) == np.inf:
        with pytest.raises(lp.NoFitError) as caught:
            lp.place(graph, cluster, COLD, AMPLE)
        assert caught.value.proved
    else:
        plan = lp.place(graph, cluster, COLD, AMPLE)
        assert (plan.step_time, plan.lower_bound) == pytest.approx((best, best)) and plan.details["optimal"]


@pytest.mark.parametrize("cost_model", ["stream", "max_load"])
@pytest.mark.parametrize("seed", range(16))
def test_plan_and_bound_equal_enumeration(cost_model, seed):
    graph, cluster = tiny_problem(seed, 6)
    best = best_step_time(COST_MODELS[cost_model](graph, cluster))
    if best == np.inf:
        with pytest.raises(lp.NoFitError) as caught:
            lp.place(graph, cluster, COLD, AMPLE, cost_model=cost_model)
        assert caught.value.proved
    else:
        plan = lp.place(graph, cluster, COLD, AMPLE, cost_model=cost_model)
        assert (plan.step_time, plan.lower_bound) == pytest.approx((best, best))
        assert plan.details["optimal"]


@pytest.mark.parametrize("seed", range(16))
def test_each_formulation_alone_agrees_with_enumeration(seed):
    """Equal devices on one bus: symmetry is broken, and the order of transfers matters."""
    graph, devices = random_graph(100 + seed, 6), 2 + seed % 2
    memory = 1 + (graph.state_bytes.sum() + graph.tensor_bytes.sum()) * (0.55 + seed % 3 / 4)
    cluster = lp.Cluster([{"count": devices, "memory": memory}], {"bandwidth": 2e9, "shared": "bus"})
    sim = lp.Simulator(graph, cluster)
    best = best_step_time(sim)
    relaxed, full = (
        kind(evaluator_of(sim), 20.0).solve(Search(sim, evaluations=10**5))
        for kind in (WholeFormulation, OrderedFormulation)
    )
    assert relaxed.bound <= best * (1 + 1e-9)
    assert full.is_infeasible if best == np.inf else full.bound == pytest.approx(best, abs=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_stretches_never_add_up_to_more_than_a_plan(seed, monkeypatch):
    monkeypatch.setattr(stretches, "_FEWEST_OPS", 3)
    graph, cluster = random_graph(seed, 6), random_cluster(seed, 2)
    if seed % 2:
        graph = fork_join(2, 2, size=1e8 * seed).merge_groups([0, 1, 2, 3, 1, 4])
    search = Search(lp.Simulator(graph, cluster), evaluations=2000)
    stretches.bound_by_stretches(search, 50.0)
    assert search.proved_bound <= best_step_time(search.model) * (1 + 1e-9)
    assert search.proved_bound > 0 or seed % 2 == 0  # a random graph may be all one path


def test_a_packing_that_counting_misses_is_refuted():
    with pytest.raises(lp.NoFitError, match="CP-SAT proved") as caught:
        lp.place(chain(3, state=2e9), uniform_cluster(2, memory=3e9), "exact", AMPLE)
    assert caught.value.proved


def test_stretches_bound_a_graph_too_large_to_solve_whole():
    builder = lp.GraphBuilder()
    for block in range(31):
        builder.add_op(f"join{block}", seconds=1.0)
        for branch in [f"{side}{block}" for side in "abc"] * (block < 30):
            builder.add_op(branch, seconds=1.0)
            builder.add_tensor(f"join{block}", 0, [branch])
            builder.add_tensor(branch, 0, [f"join{block + 1}"])
    graph, cluster = builder.build(), uniform_cluster(2)
    plan = lp.place(graph, cluster, COLD, lp.Budget(evaluations=1000))
    assert lp.Simulator(graph, cluster).lower_bound() == pytest.approx(31 + 30 * 1.5)
    assert (plan.lower_bound, plan.step_time) == pytest.approx((31 + 30 * 2,) * 2, rel=1e-5)


def test_ctrl_c_stops_the_solver():
    calls = []

    def press_when_the_solver_is_running(search):
        calls.append(search.evaluations)
        if calls[-3:] == [search.evaluations] * 3:
            raise KeyboardInterrupt

    with observing(press_when_the_solver_is_running):
        plan = lp.place(random_graph(0, 75), random_cluster(0, 4), COLD, lp.Budget(evaluations=10**9))
    assert plan.interrupted


def test_what_it_cannot_solve_is_refused():
    with pytest.raises(lp.LaplacerError, match="limit of 5,000 ops"):
        lp.place(chain(5001), uniform_cluster(), "exact")
    with pytest.raises(lp.LaplacerError, match="cost model 'dataflow'"):
        lp.place(fork_join(), uniform_cluster(), "exact", cost_model="dataflow")
