import csv
import re
import sys
from pathlib import Path

import pytest
import yaml
from instances import chain, fork_join

from laplacer.experiments import Experiment, read_results

pytestmark = pytest.mark.slow

EXPERIMENT = """
graphs:
  wide: {source: g.json}
clusters: [c.yaml]
seeds: 3
budgets: [{evaluations: 20}]
also_score: [dataflow]
methods:
  fixed: {placer: {_target_: own.Fixed}}
  random:
"""
TROUBLE = "+experiment.methods.fixed.settings.trouble="


@pytest.fixture
def bench(laplacer, monkeypatch):
    monkeypatch.setattr("laplacer.experiments.plots.make_plots", lambda rows: {})  # slow; tested apart
    Path("configs/experiment").mkdir(parents=True)
    Path("configs/experiment/mine.yaml").write_text(EXPERIMENT)
    return lambda *more: laplacer("bench", "experiment=mine", "workers=0", "out=o", "-cd", "configs", *more)


def calls():
    """The runs of own.Fixed since the last look."""
    path = Path("calls.txt")
    lines = path.read_text().splitlines() if path.exists() else []
    path.unlink(missing_ok=True)
    return sorted(lines)


def test_bench_writes_a_row_per_run_and_tables_rebuilds_its_report(bench, laplacer):
    result = bench()
    rows = list(csv.DictReader(Path("o/results.csv").read_text().splitlines()))
    assert result.status == 0 and "Paired comparisons" in result.out
    assert [(row["placer"], row["seed"]) for row in rows] == [
        (p, s) for p in ("fixed", "random") for s in "012"
    ]
    assert (rows[0]["step_time"], rows[0]["fits"], rows[3]["evaluations"]) == ("12.0", "true", "20")
    assert 12 < float(rows[0]["step_time_dataflow"]) < 12.001
    Path("alone").mkdir()
    Path("o/results.csv").rename("alone/results.csv")
    assert laplacer("tables", "results=alone").status == 0
    for name in ("tables.md", "tables.tex"):
        assert Path("alone", name).read_text() == Path("o", name).read_text()


def test_titled_budgets_are_separate_comparisons_and_rows_say_how_to_remake_them(bench):
    budgets = "[{evaluations: 20, title: One}, {evaluations: 20, title: Two, methods: [fixed]}]"
    content = EXPERIMENT.replace("[{evaluations: 20}]", budgets) + "    versus: [[fixed, random]]"
    Path("configs/experiment/mine.yaml").write_text(content)
    assert bench("seeds=[0,1]", "data=my data", "redo=fixed").status == 0 and calls() == ["0 0", "0 1"]
    command = "laplacer bench experiment=mine 'seeds=[0,1]' data=DIR --config-dir CONFIGS"
    assert [(row.budget_title, row.command) for row in read_results("o")[3:5]] == [
        ("One", command),
        ("Two", command),
    ]
    text = Path("o/tables.md").read_text()
    assert command in text and "## Two, at 20 evaluations: step time" in text


def test_an_interrupted_run_resumes_with_no_cell_lost_or_repeated(bench):
    Path("broken").touch()
    assert bench(TROUBLE + "interrupt").status == 130
    assert calls() == ["0 0", "0 1"] and [row.seed for row in read_results("o") if row.placer == "fixed"] == [
        0
    ]
    Path("broken").unlink()
    assert bench(TROUBLE + "interrupt").status == 0
    assert calls() == ["0 1", "0 2"] and len(read_results("o")) == 6


@pytest.mark.parametrize(("trouble", "workers", "words"), [("raise", 0, "no luck"), ("die", 1, "status 7")])
def test_a_failed_cell_is_reported_and_alone_is_retried(bench, trouble, workers, words):
    Path("broken").touch()
    result = bench(TROUBLE + trouble, f"workers={workers}")
    assert result.status == 1 and words in result.err and words in Path("o/tables.md").read_text()
    assert [bool(row.error) for row in read_results("o")] == [False, True, False, False, False, False]
    assert len(calls()) == 3
    Path("broken").unlink()
    assert bench(TROUBLE + trouble).status == 0 and calls() == ["0 1"]


def test_only_what_a_change_touches_runs_again(bench):
    bench()
    calls()
    assert bench("seeds=4").status == 0 and calls() == ["0 3"]
    assert bench("seeds=1").status == 0 and calls() == [] and len(read_results("o")) == 2
    changes = ["experiment.methods.fixed.placer.device=1", "budget.evaluations=21", "cost_model=dataflow"]
    for change in [*changes, "+experiment.graphs.wide.memory_share=2", "redo=fixed"]:
        assert bench("seeds=1", change).status == 0 and len(calls()) == 1, change
    fork_join(state=1e6, seconds=2.0).save("g.json")
    assert bench("seeds=1").status == 0 and len(calls()) == 1 and read_results("o")[0].step_time == 24
    Path("own.py").write_text(Path("own.py").read_text() + "# edited\n")
    assert bench("seeds=1").status == 0 and len(calls()) == 1


TWO_BUDGETS = (
    "+experiment.methods.ordering.placer._target_=own.Ordering",
    "experiment.budgets=[{evaluations:20,without:[random]},{evaluations:20,reorder:true}]",
    "seeds=1",
)


@pytest.mark.parametrize("count", [20, 30])
def test_a_budget_can_reorder_and_leave_methods_out(bench, count):
    assert bench(*TWO_BUDGETS, *["budget.evaluations=30"] * (count == 30)).status == 0
    plain, reordering = f"{count} evaluations", f"{count} evaluations with reordering"
    rows = {(row.budget, row.placer): row.settings.get("reorder") for row in read_results("o")}
    assert (plain, "random") not in rows and (reordering, "random") in rows
    assert (rows[plain, "ordering"], rows[reordering, "ordering"]) == (False, True)
    assert rows[reordering, "fixed"] is None and calls() == ["0 0"]  # one run serves both budgets


def test_a_budget_keeps_its_groups_when_its_limit_is_replaced(bench):
    assert bench("experiment.budgets=[{evaluations:20,groups:2}]", "seeds=1").status == 0
    groups = [row.groups for row in read_results("o")]
    assert (
        bench("experiment.budgets=[{evaluations:20,groups:2}]", "seeds=1", "budget.evaluations=9").status == 0
    )
    assert [row.groups for row in read_results("o")] == groups == [2, 2]


def test_a_parent_may_name_what_its_heir_drops(bench):
    parent = EXPERIMENT.replace("{evaluations: 20}", "{evaluations: 9, without: [heft]}, BOTH")
    parent = parent.replace("BOTH", "{evaluations: 8, methods: [heft, single]}")
    parent += "  heft: {}\n  single: {versus: [heft, [heft], [heft, fixed]], graphs: [wide, more]}\n"
    parent += "baseline: heft\n"
    Path("configs/experiment/parent.yaml").write_text(parent)
    heir = "defaults: [parent, _self_]\nmethods: {heft: false, random: false}\ngraphs: {more: false}"
    Path("configs/experiment/mine.yaml").write_text(heir)
    assert bench("seeds=1").status == 0
    rows = [(row.placer, row.versus, row.baseline) for row in read_results("o")]
    assert rows == [("fixed", [], "fixed"), *[("single", [["fixed"]], "fixed")] * 2]


def test_all_that_a_placer_imports_counts_as_its_code():
    from laplacer.experiments.fingerprints import _library_files

    files = _library_files()
    text = "".join(path.read_text("utf-8") for path in files if path.suffix == ".py")
    imported = set(re.findall(r"^ *from laplacer\.(\w+)", text, re.M))
    counted = {part.removesuffix(".py") for path in files for part in path.parts}
    assert imported - counted <= {"errors", "interrupts", "sources"}  # a cell holds the graph itself
    assert {"gpus.yaml", "coefficients.yaml", "nccl.yaml"} <= counted


def test_a_damaged_cell_runs_again(bench):
    bench("methods=fixed", "seeds=1")
    next(Path("o/cells").iterdir()).write_text('{"fits": tr')
    assert bench("methods=fixed", "seeds=1").status == 0 and calls() == ["0 0", "0 0"]


def test_finding_no_fit_is_a_result(bench):
    chain(8, state=1e9).save("g.json")
    assert bench("+experiment.graphs.wide.memory_share=0.7").status == 0
    assert [(row.fits, row.error) for row in read_results("o")] == [(False, "")] * 3 + [(True, "")] * 3
    assert "| fixed | - (0/3 fit) |" in Path("o/tables.md").read_text()


@pytest.mark.parametrize(("launcher", "extra"), [("joblib", "joblib"), ("submitit_local", "submitit")])
def test_a_launchers_jobs_share_the_cells(bench, launcher, extra):
    pytest.importorskip(f"hydra_plugins.hydra_{extra}_launcher")
    assert bench(f"hydra/launcher={launcher}", "workers=2", "methods=fixed").status == 0
    assert calls() == ["0 0", "0 1", "0 2"] and len(read_results("o")) == 3
    assert bench("methods=fixed").status == 0 and calls() == []


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("methods=[randon]", "'random'"),
        ("graphs=wid", "'wide'"),
        ("+experiment.baseline=fix", "'fixed'"),
        ("+experiment.seed=1", "'seeds'"),
        ("+experiment.methods.hefty={}", "'heft'"),
        ("+experiment.graphs.more.find='*.txt'", "Add data="),
        ("experiment.budgets=[{seconds:1,without:[fix]}]", "'fixed'"),
        ("seeds=999999", "limit"),
        ("workers=-1", "workers = -1"),
    ],
)
def test_a_mistake_is_refused_before_any_run(bench, argument, words):
    result = bench(argument)
    assert result.status == 1 and words in result.err and not Path("o").exists()


SHIPPED = [path.stem for path in (Path(__file__).parents[2] / "configs/experiment").glob("*.yaml")]


@pytest.mark.parametrize("name", sorted(set(SHIPPED) - {"reduce", "fidelity"}))  # which have no placers
def test_every_method_of_a_shipped_experiment_can_be_built(laplacer, name):
    from laplacer.placers import PLACERS

    shown = laplacer("bench", f"experiment={name}", "--cfg", "job").out
    for label, method in Experiment(**yaml.safe_load(shown)["experiment"]).methods.items():
        placer = PLACERS[method.placer or label](**method.settings)
        assert all(getattr(placer, setting) == value for setting, value in method.settings.items())


def test_the_manuals_placer_and_encoder_meet_the_baselines_in_a_latex_table(laplacer, monkeypatch):
    monkeypatch.setattr("laplacer.experiments.plots.make_plots", lambda rows: {})
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text("utf-8")
    for name, content in re.findall(r"^```\w+\n# (\S+)\n(.*?)^```", page, re.M | re.S):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    command = re.search(r"^laplacer (bench .*)", page, re.M)[1].split()
    result = laplacer(*command, "experiment.graphs=[g.json]", "seeds=1", "budget.evaluations=40", "workers=1")
    rows = {row.placer: row for row in read_results("out/mine")}
    assert result.status == 0 and rows["gine"].episodes > 1 and rows["stripes"].step_time == 12
    latex = Path("out/mine/tables.tex").read_text()
    assert all(words in latex for words in ("stripes & 12000", "gine & heft & 1", r"gine & lpca\_gat & 1"))
    sys.modules.pop("mine"), sys.modules.pop("my_encoder")


def test_an_edit_to_the_library_or_its_weights_runs_cells_again(bench, monkeypatch):
    monkeypatch.setattr("laplacer.experiments.fingerprints._LIBRARY", Path("library"))
    monkeypatch.setattr("laplacer.experiments.fingerprints._DECISIVE", ("search", "rl"))
    for edited, runs in (
        ("search/a.py", 1),
        ("search/b/c.py", 1),
        ("rl/d.safetensors", 1),
        ("rl/f.yaml", 1),
        ("report/e.py", 0),
    ):
        Path("library", edited).parent.mkdir(parents=True, exist_ok=True)
        Path("library", edited).write_text(edited)
        assert bench("seeds=1", "methods=fixed").status == 0 and len(calls()) == runs, edited


def test_no_cell_sees_what_another_did_to_the_placer(bench):
    assert bench("methods=fixed", TROUBLE + "drift").status == 0
    assert calls() == ["0 0", "0 1", "0 2"]


def test_a_pasted_topology_takes_its_kind_of_gpu(bench):
    Path("topo.txt").write_text("\tGPU0\tGPU1\nGPU0\tX\tNV4\nGPU1\tNV4\tX\n")
    content = EXPERIMENT.replace("[c.yaml]", "{lab: {source: topo.txt, gpu: A100}}")
    Path("configs/experiment/mine.yaml").write_text(content)
    assert bench("methods=fixed", "seeds=1").status == 0 and read_results("o")[0].bandwidth == 80e9


@pytest.mark.parametrize(
    ("start", "words"),
    [
        ("defaults: paper", "mine.yaml: Hydra cannot use it"),
        ("defaults: [mine]", "includes itself"),
        ("about: ${", "mine.yaml: Hydra cannot use it"),
        (f"threads: 0x{'f' * 4300}", "mine.yaml: not usable YAML: line 1"),
    ],
    ids=lambda text: text[:16],
)
def test_a_bad_experiment_file_is_refused(bench, start, words):
    Path("configs/experiment/mine.yaml").write_text(start + EXPERIMENT)
    assert words in bench().err
