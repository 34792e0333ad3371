"""The reserve in a plan, and plans that were made before there was one."""

import json
import shutil
from dataclasses import replace

import pytest
from public_api import ROOT

import laplacer as lp
from laplacer.cli import main
from laplacer.report import Report

FOLDER_V1 = ROOT / "tests/fixtures/folder-v1"


@pytest.fixture
def stored():
    return lp.load_plan(FOLDER_V1 / "plan.json"), lp.load_graph(FOLDER_V1 / "graph.json.gz")


@pytest.fixture
def without_snapshot(tmp_path):
    folder = shutil.copytree(FOLDER_V1, tmp_path / "o")
    (folder / ".laplacer-snapshot").unlink()
    return folder


def test_the_summary_and_the_file_hold_the_reserve(stored, tmp_path):
    lp.place(stored[1], lp.load_cluster("1xT4"), "single").save(tmp_path / "plan.json")
    assert "of 13.50 GiB (+ 1.50 GiB reserve)" in str(lp.load_plan(tmp_path / "plan.json"))
    assert "reserve" not in str(stored[0])


@pytest.mark.parametrize("name", ["2xV100-pcie", "2 x Tesla V100-PCIE-16GB"])
def test_an_older_plan_is_reported_on_its_preset(stored, name):
    with pytest.warns(UserWarning, match=r"took no reserve off their memory. .* Place the graph again to"):
        Report(*stored, lp.load_cluster(name))


@pytest.mark.parametrize("name", ["2xV100-nvlink", "2xA100-pcie", "4xV100-pcie", "2xV100-32GB-pcie"])
def test_it_is_still_refused_on_another(stored, name):
    with pytest.raises(lp.LaplacerError, match="another cluster"):
        Report(*stored, lp.load_cluster(name))


def test_a_new_plan_needs_its_very_cluster(stored):
    cluster = lp.load_cluster("2xV100-pcie")
    with pytest.raises(lp.LaplacerError, match="another cluster"):
        Report(lp.place(stored[1], cluster.with_memory("16 GiB"), "single"), stored[1], cluster)


def test_an_older_plan_is_evaluated_without_its_snapshot(without_snapshot, capsys):
    assert main(["evaluate", f"plan={without_snapshot}"]) == 0
    assert "GiB reserve)" in capsys.readouterr().out


def test_a_plan_that_only_the_reserve_keeps_from_fitting_is_told_so(stored):
    plan, graph = stored
    cluster = lp.load_cluster("2xV100-pcie")
    with pytest.warns(
        UserWarning, match=r"no longer fits. Device 0 keeps a reserve of 1.55 GiB .* leaves 1.00"
    ):
        Report(replace(plan, peak_memory=[15 * 2**30, 0]), graph, cluster)
    tight = lp.Cluster([{"count": 2, "memory": "2000 B", "reserve": "1500 B"}], {"bandwidth": 1e9})
    with pytest.raises(lp.NoFitError, match=r"has 500 B. Device 0 keeps a reserve .* lower `reserve`"):
        lp.Simulator(graph, tight).plan(*plan.resolve(graph))


def test_an_older_snapshots_own_kind_keeps_its_figures(tmp_path):
    folder = shutil.copytree(FOLDER_V1, tmp_path / "o")
    snapshot = json.loads((folder / ".laplacer-snapshot").read_text())
    own = {"count": 2, "kind": "h200", "memory": 1e9, "flops": 1e13, "memory_bandwidth": 1e12}
    snapshot["cluster"]["devices"] = [own]
    (folder / ".laplacer-snapshot").write_text(json.dumps(snapshot))
    assert main(["evaluate", f"plan={folder}", f"out={tmp_path / 'again'}"]) == 0
    assert lp.load_plan(tmp_path / "again/plan.json").device_kinds == ["h200"] * 2


def test_an_older_plan_that_no_longer_fits_is_evaluated_with_a_warning(stored, tmp_path, capsys):
    plan, graph = stored
    tight = lp.load_cluster("2xV100-pcie").with_memory(max(plan.peak_memory))
    tight.save(tmp_path / "tight.yaml")
    replace(graph, gradient_bytes=100 * graph.gradient_bytes).save(tmp_path / "graph.json")
    command = [
        "evaluate",
        f"plan={FOLDER_V1}",
        f"cluster={tmp_path / 'tight.yaml'}",
        f"graph={tmp_path / 'graph.json'}",
    ]
    assert main(command) == 0
    printed = capsys.readouterr()
    assert "step time" in printed.out and "now counts more memory" in printed.err
    assert main([*command, f"out={tmp_path / 'again'}"]) == 1
