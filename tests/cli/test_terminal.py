"""A name cannot recolour the terminal, move its cursor or forge a line."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from instances import fork_join

import laplacer as lp
from laplacer.errors import escape_controls
from laplacer.report import Report

pytestmark = pytest.mark.slow

NAME = "a\x1b[31m\x9b2J\x07\r\b\u202e\nforged"
PLACE = ("place", "graph=g.json", "cluster=c.yaml", "placer=heft")


def assert_harmless(text):
    assert re.search(r"a\\x1b\[31m", text), "the name is not shown at all"
    assert all(line.isprintable() and not line.startswith("forged") for line in text.split("\n"))


@pytest.fixture
def problem(laplacer):
    graph = replace(fork_join(), name=NAME)
    devices = [{"count": 2, "kind": NAME, "host": NAME, "memory": 1e9}]
    cluster = lp.Cluster(devices, {"bandwidth": 1e9}, name=NAME)
    graph.save("g.json"), cluster.save("c.yaml")
    return graph, cluster


def test_ordinary_names_are_left_alone():
    assert escape_controls("é 模型 C:\\x\u00a0👩\u200d🔬") == "é 模型 C:\\x\u00a0👩\u200d🔬"


def test_a_plan_its_report_and_an_error_print_harmlessly(problem):
    plan = replace(lp.place(*problem, "single"), placer=NAME, cost_model=NAME)
    assert_harmless(str(plan))
    assert_harmless(Report(plan, *problem).bottleneck)
    assert plan.graph_name == NAME
    for source in (f"{NAME}.json", NAME):
        with pytest.raises(lp.LaplacerError) as refusal:
            lp.load_graph(source)
        assert_harmless(str(refusal.value))


@pytest.mark.parametrize(
    "command",
    [
        (*PLACE, f"out={NAME}"),
        (*PLACE, "--multirun", f"graph={NAME}.json"),
        (*PLACE, "placer=anneal", "budget.evaluations=5", "warm_start=."),
        ("evaluate", "plan=first"),
        ("list", "what=experiments", "--config-dir", "."),
        ("bench", "experiment=mine", "workers=0", "--config-dir", ".", f"out={NAME}"),
        ("spmv", "matrix=m.mtx", "cluster=c.yaml"),
    ],
    ids=["place", "sweep", "warning", "evaluate", "list", "bench", "spmv"],
)
def test_every_verb_prints_names_harmlessly(laplacer, problem, command):
    laplacer(*PLACE, "out=first", "report=false")
    Path(f"{NAME}.json").touch()
    Path("m.mtx").write_text("%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 2.0\n")
    Path("experiment").mkdir()
    experiment = {
        "about": NAME,
        "graphs": {NAME: {"source": "g.json"}},
        "clusters": {NAME: "c.yaml"},
        "seeds": 1,
        "budgets": [{"evaluations": 5}],
        "methods": {NAME: {"placer": "heft"}},
    }
    Path("experiment/mine.yaml").write_text(yaml.safe_dump(experiment))
    result = laplacer(*command)
    assert_harmless(result.out + result.err)
