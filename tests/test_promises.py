"""Programs written against a release keep working, and its files keep opening."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors
import torch
import yaml
from fixtures.make import Model
from public_api import ROOT, arguments, broken_calls, broken_promises, current, pinned

import laplacer as lp
from laplacer.cli import main
from laplacer.experiments import read_results, write_results
from laplacer.placers import Pretrained
from laplacer.problem.files import read_json
from laplacer.rl.policy_file import load_policy
from laplacer.spmv import DeviceModel

V1, FOLDER_V1 = ROOT / "tests/fixtures/v1", ROOT / "tests/fixtures/folder-v1"
V2 = V1.with_name("v2")
PLANS = ("plan.json", "plan-replicas.json", "plan-modules.json")


@pytest.fixture
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))


def test_no_public_name_or_argument_has_gone_or_moved():
    assert broken_promises(pinned(), current()) == []


def test_every_public_name_and_argument_is_pinned():
    promised = pinned()
    unpinned = [name for name, spelled in current().items() if promised.get(name, "new") != spelled]
    assert unpinned == [], "Make these private, or promise them for good with: python tests/public_api.py"


@pytest.mark.parametrize(
    ("before", "after", "reasons"),
    [
        (lambda a, b=1, *, c=2: 0, lambda a=0, b=3, c=2, *more, d=4, **others: 0, []),
        (lambda *, a, b: 0, lambda *, b, a: 0, []),
        (lambda a, b: 0, lambda b, a: 0, ["moved a", "moved b"]),
        (lambda a, b=1: 0, lambda a, *, b=1: 0, ["moved b"]),
        (lambda a: 0, lambda a, /: 0, ["lost a"]),
        (lambda *, a=1: 0, lambda *, b=1: 0, ["lost a"]),
        (lambda a=1: 0, lambda a, *, b: 0, ["now requires a", "now requires b"]),
        (lambda *more, **others: 0, lambda *, a=1: 0, ["lost **", "moved *"]),
        (lambda: 0, 0, ["can no longer be called"]),
    ],
)
def test_the_pin_tells_a_breaking_change_from_an_addition(before, after, reasons):
    assert broken_calls(arguments(before), arguments(after)) == reasons


def content(path):
    """A file's values, read without laplacer."""
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "np") as file:
            tensors = {name: file.get_tensor(name).tolist() for name in file.keys()}  # noqa: SIM118
            return tensors | json.loads(file.metadata()["laplacer"])
    text = path.read_text("utf-8")
    if path.suffix == ".csv":
        return dict(enumerate(csv.DictReader(text.splitlines())))
    return json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)


def lost(stored, again, place=""):
    """The places whose stored values are not in `again`, which may have more keys and a later version."""
    if not (isinstance(stored, dict) and isinstance(again, dict)):
        return [] if stored == again or place == ".version" else [place]
    return [one for key, value in stored.items() for one in lost(value, again.get(key), f"{place}.{key}")]


def test_every_format_has_a_fixture():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("src/**/*.py"))
    formats = set(re.findall(r'^_?FORMAT\b.* = "(laplacer-[\w-]+)"', source, re.M))
    paths = [*V1.iterdir(), FOLDER_V1 / ".laplacer-manifest", FOLDER_V1 / ".laplacer-snapshot"]
    shipped = read_json(ROOT / "src/laplacer/datasets/v1/problems.json.gz")  # frozen, so its own fixture
    assert formats == {shipped["format"], *(content(path).get("format") for path in paths)} - {None}


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("graph.json", lp.load_graph),
        ("cluster.yaml", lp.load_cluster),
        ("spmv-model.json", DeviceModel.load),
        *((name, lp.load_plan) for name in PLANS),
    ],
)
def test_a_version_1_file_opens_whole(name, load, tmp_path):
    load(V1 / name).save(tmp_path / name)
    assert lost(content(V1 / name), content(tmp_path / name)) == []


@pytest.mark.parametrize(
    "path", sorted(set(V2.iterdir()) - {V2 / "policy.safetensors"}), ids=lambda path: path.name
)
def test_a_version_2_file_opens_whole(path, tmp_path):
    load = {"graph": lp.load_graph, "cluster": lp.load_cluster, "plan": lp.load_plan}[path.stem.split("-")[0]]
    load(path).save(tmp_path / path.name)
    assert content(path)["version"] == 2 and lost(content(path), content(tmp_path / path.name)) == []


def test_a_version_2_policy_opens_whole(tmp_path):
    load_policy(path := V2 / "policy.safetensors").save(tmp_path / path.name)
    assert content(path)["version"] == 2 and "cuts.tilt" in content(path)
    assert lost(content(path), content(tmp_path / path.name)) == []


def test_version_1_results_open_whole(tmp_path):
    write_results(read_results(V1 / "results.csv"), tmp_path / "results.csv")
    assert lost(content(V1 / "results.csv"), content(tmp_path / "results.csv")) == []


@pytest.mark.parametrize("name", PLANS)
def test_a_version_1_plan_scores_the_same_on_its_graph_and_cluster(name, in_a_copy):
    graph, cluster, plan = lp.load_graph("graph.json"), lp.load_cluster("cluster.yaml"), lp.load_plan(name)
    assert (graph.fingerprint, cluster.fingerprint) == (plan.graph_fingerprint, plan.cluster_fingerprint)
    if name != "plan.json":  # these were made without the graph's pins
        Path("graph.json").write_text(json.dumps(content(V1 / "graph.json") | {"pinned": {}, "barred": {}}))
    assert main(["evaluate", f"plan={name}", "graph=graph.json", "cluster=cluster.yaml", "out=again"]) == 0
    again = lp.load_plan("again/plan.json")
    assert (again.step_time, *again.peak_memory) == pytest.approx((plan.step_time, *plan.peak_memory))


def test_a_version_1_plan_runs_its_model():
    torch.manual_seed(0)
    model, x = Model(), torch.randn(4, 8)
    expected = model(x).item()
    placed = lp.apply(model, lp.load_plan(V1 / "plan.json"), ["cpu"] * 4)
    assert placed.step(x).item() == pytest.approx(expected, rel=1e-5)


def test_a_version_1_config_repeats_its_run(in_a_copy):
    assert main(["place", "--config-dir", ".", "--config-name", "config"]) == 0
    plan = lp.load_plan("o/plan.json")
    assert (plan.placer, plan.microbatches, plan.cluster_name) == ("heft", 2, "four")


def test_a_version_1_snapshot_stands_in_for_the_graph_and_the_config(tmp_path):
    folder = shutil.copytree(FOLDER_V1, tmp_path / "o")
    for name in ("graph.json.gz", "config.yaml"):
        (folder / name).unlink()
    assert main(["evaluate", f"plan={folder}", f"out={tmp_path / 'again'}"]) == 0
    plan, again = lp.load_plan(folder / "plan.json"), lp.load_plan(tmp_path / "again/plan.json")
    # Its op times are estimates, which are today's, so it is held against the files that it stands in for.
    assert main(["evaluate", f"plan={FOLDER_V1}", f"out={tmp_path / 'with_files'}"]) == 0
    expected = lp.load_plan(tmp_path / "with_files/plan.json")
    assert (again.step_time, *again.peak_memory) == pytest.approx((expected.step_time, *expected.peak_memory))
    assert again.graph_fingerprint == plan.graph_fingerprint
    assert again.cluster_fingerprint == plan.cluster_fingerprint


def test_a_version_1_manifest_tells_an_edited_file_from_laplacers_own(tmp_path, capsys):
    folder = shutil.copytree(FOLDER_V1, tmp_path / "o")
    place = ["place", "graph=vgg16", "cluster=2xV100-pcie", "placer=single", "report=false", f"out={folder}"]
    with (folder / "plan.json").open("a") as file:
        file.write("\n")
    assert main(place) == 1 and "its plan.json has changed" in capsys.readouterr().err
    shutil.copy(FOLDER_V1 / "plan.json", folder)
    assert main(place) == 0


def test_a_version_1_policy_places():
    graph, cluster = lp.load_graph(V1 / "graph.json"), lp.load_cluster(V1 / "cluster.yaml")
    plan = lp.place(graph, cluster, Pretrained(weights=str(V1 / "policy.safetensors")))
    assert plan.devices[plan.op_names.index(graph.op_names[1])] == 1  # its pin


def test_a_version_1_checkpoint_resumes_whole(in_a_copy):
    """Its run has ended, so resuming only writes the weights and Adam's state as they were read."""
    settings = content(V1 / "checkpoint.safetensors")["training"]
    keys = [f"{name}={value}" for name, value in settings.items() if name != "curve"]
    Path("policy.safetensors").unlink()
    assert main(["train", *keys, "out=."]) == 0
    for name in ("checkpoint.safetensors", "policy.safetensors"):
        assert lost(content(V1 / name), content(Path(name))) == []


def test_placing_leaves_torchs_thread_count_alone():
    program = (
        "import torch, laplacer as lp\n"
        "torch.set_num_threads(1), torch.get_num_threads()\n"
        "lp.place(lp.load_graph('vgg16'), lp.load_cluster('4xV100-pcie'), 'heft')\n"
        "print(torch.get_num_threads())"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "1\n"


def test_placers_that_do_not_learn_import_no_torch():
    program = (
        "import sys, laplacer as lp\n"
        "for placer in ('single', 'heft', 'anneal'):\n"
        "    graph, cluster = lp.load_graph('vgg16'), lp.load_cluster('4xV100-pcie')\n"
        "    lp.place(graph, cluster, placer, lp.Budget(evaluations=20))\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"
