"""Every placer, under every cost model, on the smallest and the oddest problems."""

import json

import pytest
from instances import chain, fork_join, uniform_cluster

import laplacer as lp
from laplacer.cost import COST_MODELS
from laplacer.cost.threads import num_threads
from laplacer.placers import PLACERS, SearchPlacer
from laplacer.problem.hardware import usable_cores
from laplacer.report import Report


def loose_ops(count, read_by=None):
    builder = lp.GraphBuilder()
    for op in range(count):
        builder.add_op(f"op{op}", seconds=1.0)
        builder.add_tensor(f"op{op}", 0, read_by or ())
    if read_by:
        builder.add_op(read_by, seconds=0.0)
    return builder.build()


# The graph, the devices, and the least and the most that a step can take when transfers are free.
PROBLEMS = {
    "one op": (loose_ops(1), 2, 1, 1),
    "one device": (fork_join(size=0), 1, 12, 12),
    "more devices than ops": (chain(2), 8, 2, 2),
    "zero times": (fork_join(seconds=0.0, size=0), 2, 0, 0),
    "disconnected": (loose_ops(6), 3, 2, 6),
}


@pytest.mark.parametrize("placer", PLACERS)
@pytest.mark.parametrize("cost_model", COST_MODELS)
def test_a_plan_is_found(placer, cost_model):
    if (placer, cost_model) == ("exact", "dataflow"):
        pytest.skip("exact has no formulation of it")
    for name, (graph, devices, least, most) in PROBLEMS.items():
        cluster, budget = uniform_cluster(devices), lp.Budget(evaluations=3)
        plan = lp.place(graph, cluster, placer, budget, cost_model=cost_model)
        least = least / 2 if (cost_model, name) == ("max_load", "more devices than ops") else least
        assert least <= plan.step_time <= most + 1e-3, name  # the dataflow model idles between ops
        assert plan.lower_bound <= plan.step_time, name


@pytest.mark.parametrize("name", PROBLEMS)
def test_its_report_holds_only_finite_numbers(tmp_path, name):
    graph, cluster = PROBLEMS[name][0], uniform_cluster(PROBLEMS[name][1])
    report = Report(lp.place(graph, cluster, "heft"), graph, cluster)
    report.save_html(tmp_path / "report.html")
    report.save_trace(tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text(), parse_constant=pytest.fail)
    assert "nan%" not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("cost_model", COST_MODELS)
def test_an_op_may_have_ten_thousand_inputs(cost_model):
    plan = lp.place(loose_ops(10_000, read_by="sum"), uniform_cluster(4), "heft", cost_model=cost_model)
    assert plan.step_time == pytest.approx(2500, rel=1e-3)


def test_threads_past_the_cores_count_as_the_cores():
    class Counting(SearchPlacer):
        def run(self, search):
            search.details["threads"] = num_threads()
            search.score([0])

    plan = lp.place(loose_ops(1), uniform_cluster(), Counting(), lp.Budget(threads=1024))
    assert plan.details["threads"] == usable_cores()


def test_ctrl_c_after_the_search_keeps_its_plan(monkeypatch):
    def interrupt_once(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr("laplacer.search.Search.plan", interrupt_once)
    plan = lp.place(chain(3), uniform_cluster(), "single")
    assert plan.interrupted and plan.step_time == 3


def test_a_graph_needs_an_op():
    with pytest.raises(lp.LaplacerError, match="has 0 ops"):
        loose_ops(0)
