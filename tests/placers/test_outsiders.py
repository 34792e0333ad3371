"""Placers, encoders and cost models from outside the library, and their mistakes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytest
import torch
from instances import chain, fork_join, uniform_cluster

import laplacer as lp
from laplacer.placers import LpcaGat, SearchPlacer

BUDGET = lp.Budget(evaluations=10)


@dataclass(frozen=True, kw_only=True)
class Scores(SearchPlacer):
    rows: Any
    orders: Any = None

    def run(self, search):
        search.score(self.rows, self.orders)


def answering(times):
    class Model:
        def __init__(self, graph, cluster):
            pass

        def step_times(self, assignments, order=None):
            return times(len(assignments))

        def fits(self, assignments, order=None):
            return [True] * len(assignments)

    return Model


@pytest.mark.parametrize(
    ("rows", "orders", "message"),
    [
        ([0, 0, 2], None, r"assignments\[0, 2\] is 2"),
        ([[0, -1, 0]], None, r"assignments\[0, 1\] is -1"),
        ([0, 0], None, r"Give ints of shape \(batch, 3\)"),
        ([[0, 0, 0], [0]], None, r"Give ints of shape \(batch, 3\)"),
        ([0.5, 0, 0], None, "are float64"),
        ([0, 0, 0], [0, 1, 10**6], "each of the 3 ops exactly once"),
        ([0, 0, 0], [2, 1, 0], "'l1' comes before its input"),
        ([[0, 0, 0]] * 3, [[0, 1, 2]] * 2, "2 orders for 3 assignments"),
    ],
)
def test_a_bad_candidate_never_reaches_a_kernel(rows, orders, message):
    with pytest.raises(lp.LaplacerError, match=message):
        lp.place(chain(3), uniform_cluster(2), Scores(rows=rows, orders=orders), BUDGET)


def test_good_candidates_are_scored():
    placer = Scores(rows=[[0, 1, 0], [1, 1, 1]], orders=[[0, 1, 2]] * 2)
    plan = lp.place(chain(3, size=1e9), uniform_cluster(2), placer, BUDGET)
    assert (plan.devices.tolist(), plan.step_time, plan.evaluations) == ([1, 1, 1], 3.0, 2)


def test_the_simulator_takes_an_empty_list():
    sim = lp.Simulator(chain(3), uniform_cluster(2))
    assert (sim.step_times([]).shape, sim.fits([]).shape) == ((0,), (0,))


def test_details_from_numpy_are_saved(tmp_path):
    class Zeros:
        def place(self, simulator, budget, seed):
            return replace(simulator.plan([0, 0, 0]), details={"row": np.int64(2), "times": np.ones(2)})

    lp.place(chain(3), uniform_cluster(2), Zeros()).save(tmp_path / "plan.json")
    assert lp.load_plan(tmp_path / "plan.json").details == {"row": 2, "times": [1.0, 1.0]}


def test_a_cost_model_needs_only_its_two_methods_and_claims_no_gap():
    plan = lp.place(chain(3), uniform_cluster(2), "anneal", BUDGET, cost_model=answering(np.ones))
    assert (plan.step_time, plan.gap) == (1.0, np.inf)
    assert "lower bound  none is known" in str(plan)


def test_a_cost_model_may_give_a_bound_which_ends_the_search():
    def bounded(seconds):
        return type("Bounded", (answering(np.ones),), {"lower_bound": lambda self: seconds})

    plan = lp.place(chain(3), uniform_cluster(2), "anneal", BUDGET, cost_model=bounded(1))
    assert (plan.lower_bound, plan.gap, plan.evaluations) == (1.0, 0, 1)
    with pytest.raises(lp.LaplacerError, match="lower_bound returned nan"):
        lp.place(chain(3), uniform_cluster(2), "anneal", BUDGET, cost_model=bounded(np.nan))


def test_a_plan_that_only_the_cost_model_refuses_is_not_blamed_on_bytes():
    class Zeros:
        def place(self, simulator, budget, seed):
            return simulator.plan([0, 0, 0])

    picky = type("Picky", (answering(np.ones),), {"fits": lambda self, rows, order: [False] * len(rows)})
    with pytest.raises(lp.NoFitError, match="by its cost model's `fits`"):
        lp.place(chain(3), uniform_cluster(2), Zeros(), cost_model=picky)


@pytest.mark.parametrize(
    ("cost_model", "message"),
    [
        (answering(lambda count: [np.nan] * count), r"Model.step_times returned \[nan\]"),
        (answering(lambda count: 1.0), "Model.step_times returned 1.0 for 1 rows"),
        (lambda graph, cluster: None, "has no `step_times`"),
        (lp.Simulator(chain(3), uniform_cluster(2)), "cost_model is a Simulator"),
    ],
)
def test_a_bad_cost_model_is_refused(cost_model, message):
    with pytest.raises(lp.LaplacerError, match=message):
        lp.place(chain(3), uniform_cluster(2), "single", BUDGET, cost_model=cost_model)


def test_an_encoder_may_use_doubles_and_its_class_must_take_the_channels():
    class Doubles(torch.nn.Module):
        def forward(self, data):
            return data.x.double()

    plan = lp.place(fork_join(), uniform_cluster(), LpcaGat(encoder=Doubles(), refine=False), BUDGET)
    assert plan.details["episodes"] == 8  # of 10 evaluations, one is one device and two the greedy pass
    with pytest.raises(lp.LaplacerError, match="take in_channels and out_channels"):
        lp.place(fork_join(), uniform_cluster(), LpcaGat(encoder=Doubles, refine=False), BUDGET)


def test_a_split_graph_keeps_its_microbatches():
    assert lp.place(chain(3).split_batch(4), uniform_cluster(2), "heft", BUDGET).microbatches == 4


def test_exact_refuses_more_bytes_than_it_can_count():
    with pytest.raises(lp.LaplacerError, match=r"3e\+20 bytes are past exact's limit"):
        lp.place(chain(3, state=1e20), uniform_cluster(2, memory=1e30), "exact", BUDGET)


@dataclass(frozen=True, kw_only=True)
class OneStagePerDevice(SearchPlacer):
    def run(self, search):
        search.score(np.arange(search.model.graph.num_groups))


def test_nothing_searches_on_after_a_placer():
    graph, cluster = chain(4, size=4e9, training=True), uniform_cluster(4)
    plan = lp.place(graph, cluster, OneStagePerDevice(), microbatches=4)
    assert plan.evaluations == 1
    assert plan.resolve(graph)[1].tolist() == graph.split_batch(4).order.tolist()


def test_a_placer_that_knows_nothing_of_pipelines_still_fits_and_is_told():
    graph, cluster = chain(4, size=1e9, training=True), uniform_cluster(4, memory=0.8e9)
    with pytest.warns(UserWarning, match="fewer micro-batches in flight"):
        plan = lp.place(graph, cluster, OneStagePerDevice(), microbatches=8)
    assert plan.evaluations == 1 and max(plan.peak_memory) <= 0.8e9
