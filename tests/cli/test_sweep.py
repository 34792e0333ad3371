from importlib.util import find_spec
from pathlib import Path

import pytest
from instances import chain, fork_join, uniform_cluster

from laplacer import load_plan
from laplacer.experiments import read_results

pytestmark = pytest.mark.slow

SWEEP = ("place", "--multirun", "graph=g.json", "cluster=c.yaml", "placer=heft", "report=false", "out=o")
OWN = (*SWEEP, "placer._target_=own.Fixed")
HAS_JOBLIB = find_spec("hydra_plugins") and find_spec("hydra_plugins.hydra_joblib_launcher")


def calls():
    """The device and the seed of each run of own.Fixed since the last look."""
    path = Path("calls.txt")
    lines = path.read_text().splitlines() if path.exists() else []
    path.unlink(missing_ok=True)
    return sorted(lines)


def test_a_sweep_may_grow_shrink_and_be_reordered(laplacer):
    assert laplacer(*OWN, "seed=0,1").status == 0 and calls() == ["0 0", "0 1"]
    first, written = Path("o/0/plan.json").read_bytes(), Path("o/0/plan.json").stat().st_ino
    assert "Skipped" in laplacer(*OWN, "seed=0,1").out and calls() == []
    assert Path("o/0/plan.json").stat().st_ino == written
    assert laplacer(*OWN, "seed=5,1").status == 0 and calls() == ["0 5"]
    # The launcher's own processes are slow to start; test_signals.py has them.
    launcher = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=1") if HAS_JOBLIB else ()
    assert laplacer(*OWN, "seed=1,5,0", *launcher).status == 0 and calls() == []
    assert [load_plan(f"o/{job}/plan.json").seed for job in range(3)] == [1, 5, 0]
    assert [row.seed for row in read_results("o")] == [1, 5, 0]
    assert Path("o/2/plan.json").read_bytes() == first and laplacer("evaluate", "plan=o/2").status == 0


def test_a_job_runs_again_only_if_its_inputs_or_code_change(laplacer):
    laplacer(*OWN)
    for change in (
        lambda: fork_join(state=1e6, seconds=2.0).save("g.json"),
        lambda: uniform_cluster(3).save("c.yaml"),
        lambda: Path("own.py").write_text(Path("own.py").read_text() + "# edited\n"),
        lambda: [path.write_text("{") for path in Path("o/jobs").glob("*.plan")],
    ):
        calls(), change()
        assert laplacer(*OWN).status == 0 and len(calls()) == 1
    Path("o/0/graph.json.gz").unlink()
    assert laplacer(*OWN, "report=true").status == 0 and calls() == []
    assert Path("o/0/graph.json.gz").exists() and Path("o/0/report.html").exists()


def test_an_interrupted_or_failed_job_runs_again(laplacer):
    Path("broken").touch()
    assert laplacer(*OWN, "placer.trouble=interrupt", "seed=0,1").status == 130
    assert [row.seed for row in read_results("o")] == [0]
    with pytest.raises(RuntimeError, match="no luck"):
        laplacer(*OWN, "placer.trouble=raise", "seed=1")
    assert [row.error for row in read_results("o")] == ["RuntimeError: no luck"]
    calls(), Path("broken").unlink()
    assert laplacer(*OWN, "placer.trouble=interrupt,raise", "seed=1").status == 0 and calls() == ["0 1"] * 2
    cut_short = (*SWEEP, "placer._target_=own.Interrupted")
    assert [laplacer(*cut_short).status for _ in range(2)] == [130, 130]


def test_rows_tell_the_swept_values_apart_and_make_tables(laplacer, monkeypatch):
    monkeypatch.setattr("laplacer.experiments.plots.make_plots", lambda rows: {})
    swept = ("placer.device=0,1", "cost_model=stream,dataflow")
    assert laplacer(*OWN, *swept).status == 0
    rows = read_results("o")
    assert len(rows) == 4 and {row.graph for row in rows} == {"g.json"} and rows[0].step_time == 12
    assert {row.placer for row in rows} == {"own.Fixed device=0", "own.Fixed device=1"}
    assert {row.cluster for row in rows} == {"c.yaml cost_model=stream", "c.yaml cost_model=dataflow"}
    assert laplacer("tables", "results=o").status == 0
    assert "| own.Fixed device=1 |" in Path("o/tables.md").read_text()
    laplacer(*SWEEP, "tf32=true,false", "budget.seconds=1,1000ms,2")
    labels = [(row.graph, row.placer, row.budget) for row in read_results("o")]
    assert labels == [(f"g.json tf32={on}", "heft", f"{n} s") for on in (True, False) for n in (1, 2)]


def test_a_job_with_no_fit_is_a_row_and_leaves_no_other_jobs_plan(laplacer):
    chain(8, state=1e15).save("big.json")
    laplacer(*OWN)
    for _ in range(2):
        result = laplacer(*OWN, "graph=big.json,g.json")
        assert result.status == 1 and "1 of 2 jobs failed" in result.err
        assert [(row.fits, row.error) for row in read_results("o")] == [(False, ""), (True, "")]
    assert not Path("o/0/plan.json").exists() and len(calls()) <= 2


def test_a_users_results_file_stays(laplacer):
    Path("o").mkdir()
    Path("o/results.csv").write_text("mine")
    result = laplacer(*OWN)
    assert result.status == 0 and "did not write its results.csv" in result.err
    assert Path("o/results.csv").read_text() == "mine"


def test_a_sweep_prints_its_folders_as_they_were_typed(laplacer):
    assert f"Wrote {Path('o/0/plan.json')}" in laplacer(*OWN).out
    assert f"Skipped: {Path('o/0/plan.json')}" in laplacer(*OWN).out
