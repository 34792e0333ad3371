"""A search goes by what a cost model says it can do, and not by its class."""

import numpy as np
import pytest
from instances import chain, fork_join, uniform_cluster

import laplacer as lp
from laplacer.cost import Capabilities, DataflowSimulator, MaxLoad

GRAPH, CLUSTER = fork_join(3, 3, size=2e8, state=1e6), uniform_cluster(3)
BUDGET = lp.Budget(evaluations=2000, threads=1)


def wrapper(base, says=None, factor=1):
    class Counting:
        """No subclass of a built-in model."""

        rows, orders = 0, set()

        def __init__(self, graph, cluster):
            self.inner = base(graph, cluster)
            if says:
                self.capabilities = says

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def step_times(self, assignments, order=None):
            Counting.rows += len(assignments)
            Counting.orders.add(tuple(self.inner.order if order is None else order))
            return factor * self.inner.step_times(assignments, order)

    return Counting


@pytest.mark.parametrize("base", [lp.Simulator, MaxLoad])
@pytest.mark.parametrize("placer", ["anneal", "exact"])
def test_a_model_that_names_its_rules_is_searched_as_the_built_in_one(base, placer):
    model = wrapper(base, base(GRAPH, CLUSTER).capabilities)
    ours, built_in = (lp.place(GRAPH, CLUSTER, placer, BUDGET, cost_model=kind) for kind in (model, base))
    assert (ours.step_time, ours.op_names) == (built_in.step_time, built_in.op_names)
    assert model.rows <= ours.evaluations / 4


def test_forwarded_attributes_promise_nothing():
    model = wrapper(lp.Simulator, factor=2)
    plan = lp.place(GRAPH, CLUSTER, "anneal", BUDGET, cost_model=model)
    assert model.rows >= plan.evaluations == 2000


def test_a_model_without_an_order_is_not_asked_to_pipeline_or_to_reorder():
    model = wrapper(DataflowSimulator, Capabilities(uses_order=False))
    plan = lp.place(GRAPH, CLUSTER, "m_topo", BUDGET, cost_model=model, microbatches="auto")
    assert plan.microbatches == 1
    model.orders.clear()
    lp.place(GRAPH, CLUSTER, "m_topo", BUDGET, cost_model=model)
    assert len(model.orders) == 1


def test_a_known_count_of_memory_refuses_at_once():
    model = wrapper(lp.Simulator, Capabilities(memory_rule="state"))
    with pytest.raises(lp.NoFitError) as caught:
        lp.place(chain(4, state=1e9), uniform_cluster(2, memory=1e9), "anneal", BUDGET, cost_model=model)
    assert caught.value.proved and model.rows == 0


def test_a_false_claim_is_warned_of_and_the_plan_has_the_models_own_time():
    model = wrapper(lp.Simulator, Capabilities(time_rule="stream", memory_rule="stream"), factor=2)
    with pytest.warns(UserWarning, match="the search was misled"):
        plan = lp.place(GRAPH, CLUSTER, "anneal", BUDGET, cost_model=model)
    assignment, order = plan.resolve(GRAPH)
    assert plan.step_time == 2 * lp.Simulator(GRAPH, CLUSTER).step_times([assignment], order)[0]


def test_a_subclass_drops_the_rule_that_it_replaces_unless_it_says_otherwise():
    class Logged(lp.Simulator):
        def step_times(self, assignments, order=None):
            return super().step_times(assignments, order)

    class Vouched(Logged):
        capabilities = Capabilities(time_rule="stream", memory_rule="stream")

    assert Logged(GRAPH, CLUSTER).capabilities == Capabilities(memory_rule="stream")
    assert lp.place(GRAPH, CLUSTER, "anneal", BUDGET, cost_model=Logged).lower_bound == 0
    assert lp.place(GRAPH, CLUSTER, "anneal", BUDGET, cost_model=Vouched).lower_bound > 0
    assert (
        len(lp.place(GRAPH, CLUSTER, "anneal", BUDGET, cost_model=Vouched, replicas=3).replica_devices) == 3
    )


def test_a_subclass_may_use_the_name_for_something_else():
    class Sm(lp.Simulator):
        capabilities = np.array([7.0, 8.0, 9.0])

    assert lp.place(GRAPH, CLUSTER, "anneal", BUDGET, cost_model=Sm).cost_model == "stream"


def test_an_unknown_rule_is_refused():
    with pytest.raises(lp.LaplacerError, match=r"time_rule = 'streams'.*'stream'"):
        Capabilities(time_rule="streams")
