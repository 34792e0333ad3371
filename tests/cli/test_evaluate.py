"""`evaluate` scores what was planned, whatever became of the files that it came from."""

import json
import shutil
from pathlib import Path

import pytest
from instances import chain, uniform_cluster

import laplacer as lp

pytestmark = pytest.mark.slow

PLACE = ("place", "graph=g.json", "cluster=c.yaml", "placer=heft", "out=o", "report=false")
VGG = (*PLACE, "graph=vgg16", "cluster=4xV100-pcie")


def figures(path):
    plan = lp.load_plan(path)
    return (plan.step_time, *plan.peak_memory, plan.microbatches, plan.cost_model, plan.cluster_name)


def assert_scores_the_same(laplacer, path="o/plan.json", *keys):
    result = laplacer("evaluate", f"plan={path}", "out=again", *keys)
    assert (result.status, result.err) == (0, "")
    assert figures("again/plan.json") == pytest.approx(figures(path))


def drop_hidden_files():
    for path in Path("o").glob(".laplacer-*"):
        path.unlink()


@pytest.mark.parametrize(
    "keys",
    [
        "optimizer=sgd batch_size=8",
        "training=false",
        "microbatches=2 replicas=2",
        "granularity=module",
        "granularity=module microbatches=4 placer=contiguous",
        "cost_model=dataflow cost_model.op_gap=0.001",
        "cost_model=max_load",
    ],
)
def test_the_keys_of_a_plan_outlive_its_config_graph_and_cluster_files(laplacer, keys):
    lp.load_cluster("4xV100-pcie").save("c.yaml")
    assert laplacer(*PLACE, "graph=vgg16", "budget.evaluations=20", *keys.split()).status == 0
    uniform_cluster(4, bandwidth=1e3).save("c.yaml")
    chain().save("o/graph.json.gz")
    Path("o/config.yaml").write_text("epochs: 3\n")
    assert_scores_the_same(laplacer)
    shutil.rmtree("o")
    shutil.move("again", "o")
    assert_scores_the_same(laplacer)


@pytest.mark.parametrize("release", [False, True])
def test_the_optimizer_is_the_plans_though_the_graph_file_counts_another(laplacer, release):
    laplacer(*VGG)
    adam = figures("o/plan.json")
    laplacer(*VGG, "graph=o/graph.json.gz", "optimizer=sgd")
    if release:
        drop_hidden_files()
    assert figures("o/plan.json") != adam
    assert_scores_the_same(laplacer)
    shutil.copy("o/plan.json", "lone.json")
    assert_scores_the_same(laplacer, "lone.json")
    assert_scores_the_same(laplacer, "lone.json", "graph=o/graph.json.gz")
    laplacer("evaluate", "plan=o", "optimizer=adam", "out=again")
    assert figures("again/plan.json") == adam


def test_without_a_copy_a_cluster_that_has_changed_is_refused(laplacer):
    laplacer(*PLACE)
    drop_hidden_files()
    assert_scores_the_same(laplacer)
    uniform_cluster(2, bandwidth=1e3).save("c.yaml")
    assert "has changed since" in laplacer("evaluate", "plan=o").err
    assert laplacer("evaluate", "plan=o", "cluster=c.yaml").status == 0


def test_the_copies_are_not_used_for_another_plan_in_their_place(laplacer):
    laplacer(*PLACE)
    lp.place(lp.load_graph("g.json"), uniform_cluster(2, bandwidth=1e3), "heft").save("o/plan.json")
    assert "has no copy of its cluster" in laplacer("evaluate", "plan=o").err


def test_settings_that_cannot_be_known_get_a_warning(laplacer):
    laplacer(*VGG, "cost_model=dataflow", "cost_model.op_gap=0.001")
    shutil.copy("o/plan.json", "lone.json")
    assert "warning: lone.json has other figures" in laplacer("evaluate", "plan=lone.json").err


def test_a_plan_that_was_edited_is_scored_and_refreshed_in_place(laplacer):
    laplacer(*PLACE)
    content = json.loads(Path("o/plan.json").read_text())
    content["ops"] = [op | {"device": 1} for op in content["ops"]]
    Path("o/plan.json").write_text(json.dumps(content))
    assert "plan.json has changed" in laplacer(*PLACE).err
    assert laplacer("evaluate", "plan=o", "out=o").status == 0
    assert lp.load_plan("o/plan.json").step_time == 12


def test_a_moved_folder_is_scored_on_another_cluster_in_place(laplacer):
    laplacer(*PLACE, "report=true")
    Path("g.json").unlink()
    shutil.move("o", "moved")
    assert laplacer("evaluate", "plan=moved", "cluster=2xV100-pcie", "out=moved").status == 0
    assert {path.name for path in Path("moved").glob("[!.]*")} == {
        "plan.json",
        "config.yaml",
        "graph.json.gz",
    }
    assert "(+0.0% now): stream model, on 2xV100-pcie" in laplacer("evaluate", "plan=moved").out


@pytest.mark.parametrize("keys", ["batch_size=8 microbatches=2", "batch_size=4 training=false"])
def test_a_plan_on_its_own_is_scored_with_the_options_that_it_records(laplacer, keys):
    laplacer(*VGG, *keys.split())
    shutil.move("o/plan.json", "lone.json")
    assert_scores_the_same(laplacer, "lone.json")
    assert "another graph" in laplacer("evaluate", "plan=lone.json", "batch_size=16").err
