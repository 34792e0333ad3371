from pathlib import Path

import pytest
from instances import chain

import laplacer as lp
from laplacer.experiments import read_results

pytestmark = pytest.mark.slow

EXPERIMENT = """
graphs: {wide: {source: g.json}, long: {source: long.json}}
clusters: {two: c.yaml}
seeds: 2
groups: 3
budgets: [{evaluations: 20}]
methods:
  fixed: {placer: {_target_: own.Fixed}}
  random:
"""
KEPT = Path("o/plans/fixed/20-evaluations/seed-1/wide-on-two.json")


@pytest.fixture
def bench(laplacer, monkeypatch):
    monkeypatch.setattr("laplacer.experiments.plots.make_plots", lambda rows: {})
    chain(12).save("long.json")
    Path("experiment").mkdir()
    Path("experiment/mine.yaml").write_text(EXPERIMENT)
    return lambda *more: laplacer("bench", "experiment=mine", "workers=0", "out=o", "-cd", ".", *more)


def runs():
    return len(Path("calls.txt").read_text().splitlines())


def test_a_kept_plan_has_its_rows_step_time_on_the_uncoarsened_graph(bench):
    assert bench("keep=plans").status == 0
    rows = read_results("o")
    assert len(rows) == 8 and any(row.groups < row.ops for row in rows)
    for row in rows:
        graph = lp.load_graph("g.json" if row.graph == "wide" else "long.json")
        plan = lp.load_plan(f"o/plans/{row.placer}/20-evaluations/seed-{row.seed}/{row.graph}-on-two.json")
        again = lp.Simulator(graph, lp.load_cluster("c.yaml")).plan(*plan.resolve(graph))
        assert again.step_time == pytest.approx(row.step_time) and plan.seed == row.seed


def test_turning_it_on_runs_only_what_has_no_plan(bench):
    bench("keep=plans", "seeds=1"), bench()
    assert runs() == 4 and not KEPT.exists()
    assert bench("keep=plans").status == 0 and runs() == 6
    KEPT.unlink()
    assert bench("keep=plans").status == 0 and runs() == 6 and KEPT.exists()


def test_an_edited_plan_is_not_replaced(bench):
    bench("keep=plans")
    KEPT.write_text("mine")
    result = bench("keep=plans", "redo=fixed")
    assert result.status == 1 and KEPT.name in result.err and KEPT.read_text() == "mine" and runs() == 4


def test_labels_stay_in_the_folder_and_apart(bench):
    labels = ["../../up", "/root", "..", "a b", "a-b", "A-B", "é" * 300]
    methods = "".join(f"  '{label}': {{placer: single}}\n" for label in labels)
    Path("experiment/mine.yaml").write_text(EXPERIMENT + methods, "utf-8")
    assert bench("keep=plans", "seeds=1", "graphs=wide").status == 0
    found = list(Path().glob("o/plans/*/*/seed-0/*.json"))
    assert len({str(path).casefold() for path in found}) == len(labels) + 2


def test_a_mistyped_thing_to_keep_is_refused(bench):
    assert "'plans'" in bench("keep=plan").err and not Path("o").exists()
