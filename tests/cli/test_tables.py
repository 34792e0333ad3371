import shutil
from pathlib import Path

import pytest

from laplacer.experiments import Row, read_results, write_results


@pytest.fixture
def tables(laplacer, monkeypatch):
    monkeypatch.setattr("laplacer.experiments.plots.make_plots", lambda rows: {})  # slow; tested apart
    return lambda *arguments: laplacer("tables", *arguments)


def run(placer, **columns):
    usual = {"graph": "g", "cluster": "c", "seed": 0, "step_time": 1, "fits": True, "budget": "2 s"}
    return Row(placer=placer, **usual | columns)


def save(folder, *rows):
    write_results(rows, Path(folder, "results.csv"))


@pytest.mark.parametrize("results", ["[a b,x,[1]]", "['a b', \"x,[1]\"]", "[ a b/results.csv , x,[1]]"])
def test_folders_merge_and_a_shared_run_counts_once(tables, results):
    save("a b", run("heft", search_seconds=1, ops=5), run("one", step_time=None, fits=False, error="broke"))
    save("x,[1]", run("heft", search_seconds=2), run("one", step_time=0.5), run("two"))
    assert tables(f"results={results}", "out=o").status == 0
    assert [(row.placer, row.step_time) for row in read_results("o")] == [
        ("heft", 1),
        ("one", 0.5),
        ("two", 1),
    ]
    assert "| two | heft |" in Path("o/tables.md").read_text()
    assert tables(f"results={results}", "out=o").status == 0


def test_a_folder_that_looks_like_a_list_is_one_folder(tables):
    save("[a,b]", run("heft"))
    assert tables("results=[a,b]").status == 0 and Path("[a,b]/tables.md").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"step_time": 2, "seed": 0}, "different results for heft on g with seed 0 at 2 s"),
        ({"settings": {"x": 2}}, "settings of heft: x = 1 against 2. Give one of them another label"),
        ({"groups": 9}, "groups of heft on g"),
        ({"fingerprint": "b"}, "fingerprint of g on c"),
        ({"memory": 2}, "memory of g on c"),
        ({"cost_model": "dataflow"}, "share a cost model"),
    ],
)
def test_results_that_contradict_each_other_are_not_merged(tables, change, words):
    save("a", run("heft", settings={"x": 1}, groups=5, fingerprint="a", memory=1))
    save("b", run("heft", **{"seed": 1} | change))
    assert words in tables("results=[a,b]", "out=o").err and not Path("o").exists()


def test_merging_replaces_no_results_of_a_run(tables):
    for folder in "abc":
        save(folder, run(folder))
    Path("c/config.yaml").touch()
    assert "Add out=" in tables("results=[a,b]").err
    assert "empty item" in tables("results=[a,,b]", "out=o").err
    for out in ("a", "c"):
        assert "Choose a new folder" in tables("results=[a,b]", f"out={out}").err
        assert [row.placer for row in read_results(out)] == [out]


@pytest.mark.parametrize("has_manifest", [True, False])
def test_stale_tables_go_and_the_users_stay(tables, has_manifest):
    save("a", run("heft"))
    tables("results=a")
    shutil.copy("a/table-step-time-2-s.tex", "a/table-mine.tex")
    Path("a/convergence-mine.pdf").write_text("mine")
    if not has_manifest:
        Path("a/.laplacer-manifest").unlink()
    save("a", run("heft", budget="3 s"))
    assert tables("results=a").status == 0 and Path("a/convergence-mine.pdf").exists()
    assert {path.name for path in Path("a").glob("table-*")} == {"table-mine.tex", "table-step-time-3-s.tex"}
    Path("a/table-step-time-3-s.tex").write_text(
        edited := Path("a/table-step-time-3-s.tex").read_text() + "%"
    )
    if not has_manifest:
        Path("a/.laplacer-manifest").unlink()
    assert "table-step-time-3-s.tex" in tables("results=a").err
    assert Path("a/table-step-time-3-s.tex").read_text() == edited
