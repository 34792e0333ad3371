"""What a subclass of a built-in cost model overrides steers the search, and is what the plan reports."""

from functools import cached_property

import numpy as np
import pytest
from instances import chain, fork_join, uniform_cluster

import laplacer as lp
from laplacer.cost import DataflowSimulator, MaxLoad
from laplacer.search import annealing

BUDGET = lp.Budget(evaluations=400, threads=1)
GRAPH, CLUSTER = fork_join(3, 2, state=1e6), uniform_cluster(3)
SEARCHERS = ["anneal", "cem", "brkga", "random", "lpca_gat", "placeto"]


def taxed(base):
    class Taxed(base):
        """Each group on device 0 costs 100 s."""

        def step_times(self, assignments, order=None):
            return super().step_times(assignments, order) + 100 * (np.asarray(assignments) == 0).sum(axis=1)

    return Taxed


class Halved(lp.Simulator):
    def step_times(self, assignments, order=None):
        return super().step_times(assignments, order) / 2


class Picky(lp.Simulator):
    def fits(self, assignments, order=None):
        return super().fits(assignments, order) & (np.asarray(assignments)[:, 1] != 0)


class Crowded(lp.Simulator):
    """Whatever runs on device 0 takes ten billion times the room."""

    def peak_memory(self, assignments, order=None):
        return super().peak_memory(assignments, order) * [1e10, 1, 1]


class Throttled(lp.Simulator):
    @cached_property
    def op_seconds(self):
        return super().op_seconds * [100, 1, 1]


def own_time(kind, plan, graph=GRAPH):
    assignment, order = plan.resolve(graph)
    return kind(graph.split_batch(plan.microbatches), CLUSTER).step_times([assignment], order)[0]


@pytest.mark.parametrize("placer", [*SEARCHERS, "single"])
@pytest.mark.parametrize("kind", [taxed(lp.Simulator), Crowded, Throttled])
def test_overrides_steer_every_search(placer, kind):
    graph = fork_join(2, 1, size=1e7, state=1e6)
    plan = lp.place(graph, CLUSTER, placer, BUDGET, cost_model=kind)
    assert 0 not in plan.devices[[name.startswith("op") for name in plan.op_names]]
    assert plan.lower_bound <= plan.step_time == pytest.approx(own_time(kind, plan, graph))
    assert plan.cost_model == kind.__name__


@pytest.mark.parametrize("base", [DataflowSimulator, MaxLoad])
def test_the_other_cost_models_may_be_subclassed_too(base):
    plan = lp.place(GRAPH, CLUSTER, "anneal", BUDGET, cost_model=taxed(base))
    assert 0 not in plan.devices and plan.step_time == own_time(taxed(base), plan)


def test_the_largest_load_is_that_of_a_subclass():
    class Doubled(MaxLoad):
        def loads(self, assignments):
            return 2 * super().loads(assignments)

    plan = lp.place(GRAPH, CLUSTER, "anneal", BUDGET, cost_model=Doubled)
    assert plan.step_time == max(plan.busy_seconds) == 2 * own_time(MaxLoad, plan)


@pytest.mark.parametrize("placer", SEARCHERS)
def test_a_stricter_fits_is_obeyed(placer):
    plan = lp.place(GRAPH, CLUSTER, placer, BUDGET, cost_model=Picky)
    assert plan.resolve(GRAPH)[0][1] != 0
    with pytest.raises(lp.NoFitError, match="by its cost model's `fits`"):
        Picky(GRAPH, CLUSTER).plan([0] * GRAPH.num_groups)


def test_a_smaller_count_of_memory_voids_the_built_in_proofs():
    class Compressed(lp.Simulator):
        def peak_memory(self, assignments, order=None):
            return super().peak_memory(assignments, order) / 10

    graph, cluster = chain(4, size=1e9, state=1e9), uniform_cluster(2, memory=2e9)
    plan = lp.place(graph, cluster, "anneal", BUDGET, cost_model=Compressed)
    assert (plan.step_time, plan.lower_bound, max(plan.peak_memory)) == (4, 4, 6e8)
    assert not plan.timeline_peak_memory


@pytest.mark.parametrize(
    "options", [{}, {"microbatches": 2}, {"microbatches": "auto"}, {"granularity": "module"}]
)
def test_every_option_reports_the_subclass_figures(options):
    plan = lp.place(GRAPH, CLUSTER, "anneal", BUDGET, cost_model=Halved, **options)
    assert plan.step_time == own_time(Halved, plan) == own_time(lp.Simulator, plan) / 2
    assert (plan.lower_bound, plan.single_device_time) == (0, pytest.approx(3))


def test_a_warm_start_is_scored_by_the_subclass(tmp_path):
    GRAPH.save(tmp_path / "graph.json.gz")
    lp.place(GRAPH, CLUSTER, "heft").save(tmp_path / "plan.json")
    plan = lp.place(GRAPH, CLUSTER, "anneal", BUDGET, cost_model=taxed(lp.Simulator), warm_start=tmp_path)
    assert 0 not in plan.devices and plan.step_time == own_time(taxed(lp.Simulator), plan)


def test_a_placer_from_outside_gets_the_subclass_itself():
    class Zeros:
        def place(self, simulator, budget, seed):
            assert type(simulator) is Halved
            return simulator.plan([0] * GRAPH.num_groups)

    plan = lp.place(GRAPH, CLUSTER, Zeros(), cost_model=Halved)
    assert (plan.step_time, plan.evaluations, plan.busy_seconds) == (3, 0, [])


def test_a_subclass_may_build_its_bound_on_the_built_in_one():
    class Bounded(Halved):
        def lower_bound(self):
            return super().lower_bound() / 2

    plan = lp.place(GRAPH, CLUSTER, "anneal", BUDGET, cost_model=Bounded)
    assert plan.lower_bound == lp.Simulator(GRAPH, CLUSTER).lower_bound() / 2


def test_a_bound_that_a_plan_beats_is_dropped_and_ends_no_search():
    class Boastful(lp.Simulator):
        def lower_bound(self):
            return 100.0

    with pytest.warns(UserWarning, match=r"lower_bound\(\) is 100 s, but a plan takes 2"):
        plan = lp.place(GRAPH, CLUSTER, "anneal", BUDGET, cost_model=Boastful)
    assert plan.lower_bound == 0 and plan.step_time < 3


@pytest.mark.parametrize(
    ("kind", "member"), [(Halved, "step_times"), (Crowded, "peak_memory"), (Throttled, "op_seconds")]
)
def test_replicas_refuse_what_they_would_ignore(kind, member):
    with pytest.raises(lp.LaplacerError, match=f"{kind.__name__} overrides its {member}. Use cost_model"):
        lp.place(GRAPH, CLUSTER, "anneal", BUDGET, cost_model=kind, replicas="auto")


def test_exact_refuses_other_rules():
    with pytest.raises(lp.LaplacerError, match="no formulation of the cost model 'Halved'"):
        lp.place(GRAPH, CLUSTER, "exact", BUDGET, cost_model=Halved)


def test_an_override_without_an_order_is_refused_and_a_fault_inside_one_keeps_its_traceback():
    class Unordered(lp.Simulator):
        def step_times(self, assignments):
            return super().step_times(assignments)

    class Faulty(lp.Simulator):
        def step_times(self, assignments, order=None):
            return len(None)

    with pytest.raises(lp.LaplacerError, match=r"Define it as step_times\(self, assignments, order=None\)"):
        lp.place(GRAPH, CLUSTER, "anneal", BUDGET, cost_model=Unordered)
    with pytest.raises(TypeError, match="has no len"):
        lp.place(GRAPH, CLUSTER, "anneal", BUDGET, cost_model=Faulty)


def test_a_wrong_answer_is_refused():
    class Flat(lp.Simulator):
        def peak_memory(self, assignments, order=None):
            return np.zeros(len(assignments))

    with pytest.raises(lp.LaplacerError, match=r"Flat.peak_memory returned .* for each row and device"):
        lp.place(GRAPH, CLUSTER, "anneal", BUDGET, cost_model=Flat)


@pytest.mark.parametrize("options", [{}, {"replicas": 3}, {"placer": "exact"}])
def test_a_subclass_that_changes_no_rule_keeps_the_fast_paths(options, monkeypatch):
    class Described(lp.Simulator):
        def __init__(self, graph, cluster):
            super().__init__(graph, cluster)
            self.longest = self.op_seconds.max()

    monkeypatch.delattr(annealing, "BatchAnnealer")
    options = {"placer": "anneal", "budget": BUDGET} | options
    ours, plain = (lp.place(GRAPH, CLUSTER, cost_model=kind, **options) for kind in (Described, "stream"))
    assert (ours.step_time, ours.lower_bound, ours.cost_model) == (
        plain.step_time,
        plain.lower_bound,
        "stream",
    )


def test_attributes_of_a_subclass_are_its_own():
    class Busy(lp.Simulator):
        def __init__(self, graph, cluster):
            super().__init__(graph, cluster)
            self.timeline, self._rules, self._replaced = [], {}, None

    assert lp.place(GRAPH, CLUSTER, "anneal", BUDGET, cost_model=Busy).cost_model == "stream"


def test_op_times_may_be_replaced_after_the_model_was_used():
    class Late(lp.Simulator):
        def __init__(self, graph, cluster):
            super().__init__(graph, cluster)
            self.lower_bound(), self.step_times([[0] * graph.num_groups] * 8)
            self.op_seconds = 2 * self.op_seconds

    assert lp.place(GRAPH, CLUSTER, "single", cost_model=Late).step_time == 12
    assert Late(GRAPH, CLUSTER).step_times([[0] * GRAPH.num_groups] * 8)[0] == 12
