"""No verb loses a user's file or its own result, and no folder mixes two runs."""

import errno
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import yaml
from instances import chain

import laplacer as lp
from laplacer.cli import folders, plan_folder
from laplacer.cli.folders import OutputFolder, sole_writer
from laplacer.cli.manifest import reading_one_run
from laplacer.experiments import read_results

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED_TABLES = Path(__file__).parents[1] / "fixtures/tables-v1"
PLACE = ("place", "graph=g.json", "cluster=c.yaml", "placer=heft", "out=o")
OWN = (*PLACE, "placer._target_=own.Fixed")
REDUCE = ("bench", "experiment=reduce", "experiment.ranks=[4]", "experiment.sizes=[8]", "out=o")
BENCH = ("bench", "experiment=quick", "graphs=resnet50", "methods=heft", "seeds=1", "workers=0", "out=o")
TRAIN = ("train", "steps=1", "problems=1", "validation_problems=1", "graphs=[]", "families=[towers]", "out=o")
PLOTS = ("convergence.png", "quality.png", "scaling.png")
WRITES = {
    OWN: ("plan.json", "config.yaml", "graph.json.gz", "report.html", "trace.json"),
    (*OWN, "--multirun", "seed=0,1"): ("multirun.yaml",),
    ("evaluate", "plan=lone.json", "graph=g.json", "cluster=c.yaml", "out=o"): ("plan.json", "graph.json.gz"),
    BENCH: ("results.csv", "config.yaml", "environment.json", "tables.md", "tables.tex", "cells", *PLOTS),
    REDUCE: ("results.csv", "tables.md"),
    ("tables", f"results={FIXTURES / 'v1'}", "out=o"): ("tables.md", "tables.tex", *PLOTS),
    ("profile", "graph=small_models:profiled", "out=o"): ("graph.json.gz", "link.yaml"),
    TRAIN: ("policy.safetensors", "checkpoint.safetensors", "validation.csv"),
}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def visible(folder):
    return {name: content for name, content in contents(folder).items() if not name.startswith(".")}


def as_the_release_left_it(folder):
    for path in Path(folder).rglob(".laplacer-*"):
        path.unlink()


@pytest.mark.parametrize("command", WRITES, ids=lambda command: f"{command[0]}-{WRITES[command][0]}")
def test_a_users_file_stops_a_verb_before_its_work(laplacer, command):
    lp.place(lp.load_graph("g.json"), lp.load_cluster("c.yaml"), "single").save("lone.json")
    for name in WRITES[command]:
        Path("o").mkdir()
        Path("o", name).write_text("graph: mine\nout: runs\n")
        result = laplacer(*command)
        assert result.status == 1 and name in result.err and "another" in result.err
        assert os.listdir("o") == [name] and contents("o")[name] == b"graph: mine\nout: runs\n"  # noqa: PTH208
        assert not Path("calls.txt").exists()
        shutil.rmtree("o")


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("graph.json.gz", lambda path, _: chain().save(path)),
        ("config.yaml", lambda path, run: path.write_text(run(*PLACE, "seed=9", "--cfg", "job").out)),
        ("plan.json", lambda path, _: path.symlink_to(FIXTURES / "v1/plan.json")),
        ("plan.json", lambda path, _: path.symlink_to("nowhere")),
        ("trace.json", lambda path, _: os.mkfifo(path)),
        ("report.html", lambda path, _: path.mkdir()),
    ],
)
def test_what_only_looks_like_a_verbs_file_is_the_users(laplacer, name, make):
    Path("o").mkdir()
    make(Path("o", name), laplacer)
    assert f"did not write its {name}" in laplacer(*PLACE).err


def test_a_file_that_was_edited_is_the_users(laplacer):
    laplacer(*REDUCE)
    Path("o/tables.md").write_text(Path("o/tables.md").read_text() + "My notes.\n")
    before = contents("o")
    for command in (REDUCE, ("tables", "results=o")):
        assert "tables.md has changed" in laplacer(*command).err and contents("o") == before


def test_files_that_a_run_does_not_need_stay_if_they_are_the_users(laplacer):
    laplacer(*PLACE)
    Path("o/trace.json").write_text("mine")
    Path("o/notes.txt").write_text("mine")
    assert laplacer(*PLACE, "report=false").status == 0
    assert visible("o").keys() == {"plan.json", "config.yaml", "graph.json.gz", "trace.json", "notes.txt"}
    assert "trace.json" in laplacer(*PLACE).err and contents("o")["trace.json"] == b"mine"


def test_an_edited_config_repeats_its_run_in_place_and_stays(laplacer):
    laplacer(*PLACE)
    edited = "# mine\n" + Path("o/config.yaml").read_text().replace("seed: 0", "seed: 4")
    Path("o/config.yaml").write_text(edited)
    assert laplacer("place", "--config-dir", "o", "--config-name", "config").status == 0
    assert lp.load_plan("o/plan.json").seed == 4
    assert laplacer(*PLACE).status == 1 and Path("o/config.yaml").read_text() == edited


def test_a_graph_that_was_the_input_stays_the_users(laplacer):
    chain().save("o/graph.json.gz")
    mine = contents("o")["graph.json.gz"]
    assert [laplacer(*PLACE, "graph=o/graph.json.gz").status for _ in range(2)] == [0, 0]
    assert laplacer(*PLACE).status == 1 and contents("o")["graph.json.gz"] == mine


@pytest.mark.parametrize(
    "command",
    [PLACE, (*PLACE, "--multirun", "seed=0,1"), REDUCE, BENCH, TRAIN],
    ids=["place", "sweep", "reduce", "bench", "train"],
)
def test_a_folder_without_a_manifest_is_used_again(laplacer, command):
    assert laplacer(*command).status == 0
    as_the_release_left_it("o")
    assert laplacer(*command).status == 0


def test_plots_without_a_manifest_are_told_from_a_users(laplacer, monkeypatch):
    from matplotlib.figure import Figure

    monkeypatch.setattr("laplacer.experiments.plots.make_plots", lambda rows: {})
    for folder in ("ours", "theirs"):
        shutil.copytree(RELEASED_TABLES, folder)
    Figure().savefig("theirs/quality.png")
    assert "did not write its quality.png" in laplacer("tables", "results=theirs").err
    assert laplacer("tables", "results=ours").status == 0 and not list(Path("ours").glob("*.png"))


def test_a_version_1_manifest_opens_and_a_newer_one_is_refused(laplacer):
    of_nothing = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    stored = {"format": "laplacer-manifest", "checksums": {"plan.json": [of_nothing]}, "unfinished": []}
    Path("o").mkdir()
    Path("o/plan.json").touch()
    Path("o/.laplacer-manifest").write_text(json.dumps(stored | {"version": 2}))
    assert "Upgrade laplacer" in laplacer(*PLACE).err
    Path("o/.laplacer-manifest").write_text(json.dumps(stored | {"version": 1}))
    assert laplacer(*PLACE).status == 0


def test_a_file_that_appears_during_the_search_stays_and_the_plan_goes_beside(laplacer, monkeypatch):
    def write_then_place(*args, **kwargs):
        Path("o").mkdir()
        Path("o/plan.json").write_text("mine")
        return lp.place(*args, **kwargs)

    monkeypatch.setattr("laplacer.cli.place.place", write_then_place)
    result = laplacer(*PLACE)
    (kept,) = Path.cwd().glob("o-kept-*")
    assert result.status == 1 and str(kept) in result.err and contents("o") == {"plan.json": b"mine"}
    assert "(+0.0% now)" in laplacer("evaluate", f"plan={kept}").out


def test_results_go_beside_a_file_that_appears_during_a_bench(laplacer, monkeypatch):
    def measure(cell, plan_folder):
        Path("o/results.csv").write_text("mine")
        return {"fits": True, "step_time": 2.0}

    monkeypatch.setattr("laplacer.experiments.runner.measure", measure)
    monkeypatch.setattr("laplacer.cli.bench._SECONDS_BETWEEN_SAVES", -1)
    result = laplacer(*BENCH, "seeds=2")
    (kept,) = Path.cwd().glob("o-kept-*")
    assert str(kept) in result.err and Path("o/results.csv").read_text() == "mine"
    assert [row.step_time for row in read_results(kept)] == [2, 2]


def test_a_kill_at_any_moment_leaves_one_run_or_a_refusal(laplacer, monkeypatch):
    """A copy of the folder before each change is what a kill just then would leave."""
    second = (*PLACE, "graph=other.json", "cluster=2xV100-pcie")
    chain().save("other.json")
    laplacer(*PLACE)
    as_the_release_left_it("o")
    Path("o/notes.txt").write_text("mine")
    old, moments = visible("o"), []

    def copying_first(change):
        def copy_and_change(path, *args, **kwargs):
            moments.append(shutil.copytree("o", f"killed/{len(moments)}"))
            return change(path, *args, **kwargs)

        return copy_and_change

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying_first(Path.replace))
        patch.setattr(Path, "unlink", copying_first(Path.unlink))
        laplacer(*second)
    new, seen, states = visible("o"), set(), {str(sorted(contents(one).items())): one for one in moments}
    for folder in states.values():
        left = visible(folder)
        assert left.keys() >= {"plan.json", "notes.txt"}
        assert left.items() <= old.items() or left.items() <= new.items()
        result = laplacer("evaluate", f"plan={folder}")
        if result.status:
            assert "was killed" in result.err
        else:
            assert result.out.startswith(str(lp.load_plan(f"{folder}/plan.json"))) and not result.err
        seen.add((result.status, left["plan.json"] == new["plan.json"]))
        assert laplacer(*second, f"out={folder}", "report=false").status == 0
        assert not list(Path(folder).glob(".laplacer-new-*"))
    assert len(seen) == 4


def test_a_reader_notices_a_run_that_saves_meanwhile(laplacer):
    laplacer(*PLACE)
    with pytest.raises(lp.LaplacerError, match="another run replaced"), reading_one_run(Path("o/plan.json")):
        laplacer(*PLACE, "seed=1")


@pytest.mark.parametrize("room", range(6))
def test_on_a_full_disk_the_earlier_result_stays_and_the_plan_goes_elsewhere(laplacer, monkeypatch, room):
    laplacer(*PLACE)
    before, write, written = contents("o"), Path.write_bytes, []
    (other_disk := Path("temporary").absolute()).mkdir()

    def write_or_fail(path, data):
        written.append(path)
        if len(written) > room and not path.is_relative_to(other_disk):
            write(path, data[: len(data) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, data)

    monkeypatch.setattr(tempfile, "tempdir", str(other_disk))
    monkeypatch.setattr(Path, "write_bytes", write_or_fail)
    result = laplacer(*PLACE, "seed=7")
    (kept,) = other_disk.iterdir()
    assert result.status == 1 and "No space left" in result.err and str(kept) in result.err
    assert lp.load_plan(kept).seed == 7 and "step time" in result.out
    assert contents("o") == before and not list(Path().glob("o-kept-*"))


def test_a_report_that_fails_leaves_the_plan_and_nothing_of_the_earlier_run(laplacer, monkeypatch):
    def fail(*_):
        raise lp.LaplacerError("no room.")

    laplacer(*PLACE)
    monkeypatch.setattr(plan_folder.Report, "save_trace", fail)
    assert "The plan itself is in o/plan.json" in laplacer(*PLACE, "seed=7").err
    assert visible("o").keys() == {"plan.json", "config.yaml", "graph.json.gz"}
    assert lp.load_plan("o/plan.json").seed == 7


@pytest.mark.parametrize("command", [PLACE, REDUCE], ids=["place", "bench"])
def test_a_run_waits_for_another_that_is_writing_to_its_folder(laplacer, monkeypatch, command):
    other, seen = OutputFolder("o"), []
    other.reserve()

    def let_go(message):
        with other:
            seen.append((message.split()[0], contents("o")))

    monkeypatch.setattr(folders, "tell", let_go)
    assert laplacer(*command).status == 0
    assert seen == [("Waiting", {})] and "config.yaml" in contents("o")
    with sole_writer(Path("o")):
        assert len(seen) == 1


def test_a_folder_named_as_a_bundled_graph_is_not_recorded_as_the_graph(laplacer):
    laplacer(*PLACE, "graph=vgg16", "out=vgg16", "report=false")
    assert yaml.safe_load(Path("vgg16/config.yaml").read_text())["graph"] == "vgg16"
