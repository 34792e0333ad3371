"""What counts against a budget's seconds, on a clock that moves only when a test says so."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
from instances import chain, fork_join, random_cluster, random_graph, uniform_cluster

import laplacer as lp
from laplacer.cost import model as cost_model
from laplacer.cost import plans
from laplacer.lowering import modules
from laplacer.placers import SearchPlacer
from laplacer.placers.choices import reductions
from laplacer.search import clock, observing
from laplacer.search.scheduling import heft

OPTIONS = [
    {},
    {"microbatches": 2},
    {"microbatches": "auto"},
    {"replicas": 2},
    {"replicas": "auto"},
    {"granularity": "module"},
]
RAN_OUT = "The budget ran out before the search tried"


@pytest.fixture
def time(monkeypatch):
    """`time.charge(owner, name, seconds)` makes each call of a function take that long."""
    time = SimpleNamespace(now=0.0, perf_counter=lambda: time.now)

    def advance(seconds):
        time.now += seconds

    def charge(owner, name, seconds):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **named: advance(seconds) or function(*args, **named))

    time.advance, time.charge = advance, charge
    monkeypatch.setattr(clock, "time", time)
    return time


def trained(length, gradient=1e6, **options):
    graph = chain(length, training=True, **options)
    return replace(graph, gradient_bytes=gradient * graph.backward)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("placer", ["anneal", "lpca_gat", "heft"])
def test_search_seconds_cover_building_bounds_and_the_plan(time, placer, options):
    time.charge(cost_model, "build_tables", 1)
    time.charge(plans, "new_plan", 1)
    time.charge(lp.Simulator, "_lower_bound", 1)
    time.charge(modules, "_shared_weights", 1)
    plan = lp.place(trained(4), uniform_cluster(4), placer, lp.Budget(evaluations=30), **options)
    assert plan.search_seconds == pytest.approx(time.now) and time.now >= 3
    assert 1 - 1e-9 <= plan.curve[0].seconds <= plan.curve[-1].seconds <= plan.search_seconds


@pytest.mark.parametrize("options", OPTIONS)
def test_building_the_model_leaves_less_for_the_search(time, options):
    time.charge(cost_model, "build_tables", 2)
    with observing(lambda search: time.advance(0.25)):
        plan = lp.place(fork_join(), uniform_cluster(4), "random", lp.Budget(seconds=20), **options)
    assert plan.search_seconds <= 22.5  # the last building may begin just before the end


def test_a_placer_from_outside_gets_what_is_left(time):
    class Zeros:
        def place(self, simulator, budget, seed):
            return replace(simulator.plan([0, 0]), details={"seconds": budget.seconds})

    time.charge(cost_model, "build_tables", 2)
    plan = lp.place(chain(2), uniform_cluster(), Zeros(), lp.Budget(seconds=5))
    assert (plan.details["seconds"], plan.search_seconds) == pytest.approx((3, 2))


@pytest.mark.parametrize("options", OPTIONS)
def test_imports_are_free(time, options):
    @dataclass(frozen=True, kw_only=True)
    class Importing(SearchPlacer):
        def load(self):
            time.advance(100)

        def run(self, search):
            search.score([0] * search.model.graph.num_groups)

    plan = lp.place(trained(4), uniform_cluster(4), Importing(), lp.Budget(seconds=1), **options)
    assert plan.search_seconds == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("placer", "step"),
    [("heft", "HEFT"), ("m_etf", "m-ETF"), ("pretrained", "the policy"), ("anneal", "HEFT")],
)
def test_a_step_too_long_for_the_budget_gives_way_to_a_quick_plan(time, placer, step, monkeypatch):
    monkeypatch.delattr(heft, "_earliest_finish")
    graph, cluster = chain(10_000, state=1e6), uniform_cluster(512, memory=1e9)
    with observing(lambda search: time.advance(0.1)):
        plan = lp.place(graph, cluster, placer, lp.Budget(seconds=0.05))
    assert step in plan.details["untried"] and max(plan.peak_memory) <= 1e9
    assert RAN_OUT in str(plan) and "budget.seconds" in str(plan)


@pytest.mark.parametrize("option", ["replicas", "microbatches"])
@pytest.mark.parametrize("budget", [lp.Budget(seconds=0.5), lp.Budget(evaluations=1)])
def test_auto_says_when_it_ran_out_and_still_matches_one_device(time, option, budget, tmp_path):
    graph = trained(8, gradient=1e11, size=1e11)
    with observing(lambda search: time.advance(1)):
        plan = lp.place(graph, uniform_cluster(16), "random", budget, **{option: "auto"})
    assert (plan.step_time, plan.microbatches, plan.replica_devices) == (16, 1, None)
    plan.save(tmp_path / "plan.json")
    assert RAN_OUT in str(lp.load_plan(tmp_path / "plan.json")) and "micro-batches" in str(plan)


@pytest.mark.parametrize("option", ["replicas", "microbatches"])
def test_auto_with_enough_budget_says_nothing_of_it(option):
    graph = replace(trained(4), batch_size=4)
    plan = lp.place(graph, uniform_cluster(2), "anneal", lp.Budget(evaluations=3000), **{option: "auto"})
    assert RAN_OUT not in str(plan)


def test_ctrl_c_before_the_placer_has_a_plan_keeps_the_probes():
    class Interrupted:
        def place(self, simulator, budget, seed):
            raise KeyboardInterrupt

    plan = lp.place(
        trained(4), uniform_cluster(4), Interrupted(), lp.Budget(evaluations=500), microbatches="auto"
    )
    assert plan.interrupted and plan.placer == "probe" and plan.step_time < 8


def test_a_short_budget_does_not_tune_the_reduction_of_many_replicas(time, monkeypatch):
    monkeypatch.delattr(reductions, "_best_of")
    plan = lp.place(trained(4, 1e8), uniform_cluster(512), "anneal", lp.Budget(seconds=0.2), replicas=512)
    assert len(plan.replica_devices) == 512 and plan.reduction.segment_bytes is None
    assert "reduce the gradients" in str(plan)


@pytest.mark.parametrize("seed", range(40))
def test_rounding_never_lifts_the_bound_of_whole_modules_above_their_plan(seed):
    builder, rng = lp.GraphBuilder(), np.random.default_rng(seed)
    for op in range(12):
        builder.add_op(f"op{op}", seconds=rng.random(), module=f"block.{op // 3}", state_bytes=1)
    plan = lp.place(builder.build(), uniform_cluster(1), "heft", granularity="module")
    assert plan.lower_bound <= plan.step_time and plan.gap < 1e-12


@pytest.mark.parametrize("options", [*OPTIONS[:-1], {"cost_model": "dataflow"}, {"cost_model": "max_load"}])
@pytest.mark.parametrize("seed", range(4))
def test_the_bound_is_sound_under_every_option(options, seed):
    cluster = random_cluster(seed, count=2 + 4 * seed)
    plan = lp.place(random_graph(seed), cluster, "anneal", lp.Budget(evaluations=200), **options)
    assert 0 < plan.lower_bound <= plan.step_time
