"""`autocast`, `tf32`, `compiled` and `dtype=auto`, from the options to the plan and its summary."""

import json
from pathlib import Path

import pytest
import torch
from traced_before import LLAMA

import laplacer as lp
from laplacer.experiments.cases import load_cases
from laplacer.experiments.spec import Experiment, GraphEntry

pytestmark = pytest.mark.slow

PLACE = ("place", "cluster=4xV100-pcie", "placer=single", "report=false", "out=o")
SMALL = {"batch_size": 2, "sequence_length": 4}


def precision(info):
    return [info.get(key) for key in ("dtype", "autocast", "tf32", "compiled")]


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "llama").mkdir()
    config = {"model_type": "llama", "torch_dtype": "bfloat16", **LLAMA}
    (tmp_path / "llama/config.json").write_text(json.dumps(config))
    return f"hf:{tmp_path / 'llama'}"


def test_the_keys_reach_the_plan_its_summary_and_evaluate(laplacer, llama):
    keys = ["batch_size=2", "sequence_length=4", "autocast=bf16", "tf32=false", "compiled=true"]
    out = laplacer(*PLACE, f"graph={llama}", *keys).out
    assert "precision    float32 weights, bfloat16 autocast, no TF32, compiled" in out
    assert "float32 is the default, though the config names bfloat16" in out
    assert "autocast: bf16\ntf32: false\ncompiled: true" in Path("o/config.yaml").read_text()
    Path("alone.json").write_text(Path("o/plan.json").read_text())
    for source, tf32 in [
        (["plan=o"], False),
        (["plan=o", "tf32=true"], True),
        (["plan=alone.json", f"graph={llama}", "cluster=4xV100-pcie"], False),
    ]:
        assert laplacer("evaluate", *source, "out=again").status == 0
        assert precision(lp.load_plan("again/plan.json").graph_info) == ["float32", "bfloat16", tf32, True]


def test_auto_is_the_configs_dtype(llama, tmp_path):
    graph = lp.load_graph(llama, dtype="auto", **SMALL)
    assert precision(graph.info) == ["bfloat16", None, None, False]
    assert "default" not in str(lp.place(graph, lp.load_cluster("4xV100-pcie"), "single"))
    graph.save(tmp_path / "graph.json")
    assert lp.load_graph(tmp_path / "graph.json", dtype="auto").fingerprint == graph.fingerprint
    half = torch.zeros(2, dtype=torch.float16)
    assert lp.trace(torch.nn.Linear(2, 2).half(), half, dtype="auto").info["dtype"] == "float16"


def test_tf32_and_compiled_need_no_new_trace(tmp_path, monkeypatch):
    monkeypatch.delattr("laplacer.sources.example.Example.trace")
    plain, graph = lp.load_graph("vgg16"), lp.load_graph("vgg16", tf32=True, compiled=True)
    assert precision(graph.info) == ["float32", None, True, True] and graph.fingerprint == plain.fingerprint
    graph.save(tmp_path / "graph.json")
    assert precision(lp.load_graph(tmp_path / "graph.json", tf32=False).info) == [
        "float32",
        None,
        False,
        True,
    ]


def test_an_experiment_takes_them_and_tells_such_graphs_apart():
    graphs = {"vgg16": {}, "tf32": {"source": "vgg16", "tf32": True}}
    graphs["mixed"] = {"source": "traced_before:attends", "autocast": "float16"}
    entries = {label: GraphEntry(**entry) for label, entry in graphs.items()}
    cases = load_cases(Experiment.model_construct(graphs=entries, clusters={"4xV100-pcie": {}}), None, None)
    assert [case.graph.info.get("autocast") for case in cases] == [None, None, "float16"]
    assert cases[0].fingerprint != cases[1].fingerprint


def test_profile_times_the_casts_and_refuses_compiled(laplacer):
    keys = ("profile", "graph=traced_before:attends", "repeats=1", "device=cpu", "out=p")
    before = torch.backends.cuda.matmul.fp32_precision
    assert laplacer(*keys, "autocast=bfloat16", "tf32=true").status == 0
    graph = lp.load_graph("p/graph.json.gz", tf32=True)
    assert "_to_copy" in graph.op_types and graph.info["profile"]["not_measured"] == []
    assert torch.backends.cuda.matmul.fp32_precision == before
    assert "timed one by one" in laplacer(*keys, "compiled=true").err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("graph=vgg16 autocast=float32", "autocast = 'float32'. Give bfloat16 or float16"),
        ("graph=vgg16 tf32=maybe", "tf32"),
        ("graph=vgg16 dtype=auto", "only an hf: model"),
        ("graph=traced_before:attends dtype=auto", "only an hf: model"),
        ("graph=g.json autocast=bfloat16", "g.json: cannot honour autocast = bfloat16"),
        ("graph=g.json compiled=true", "g.json: cannot honour compiled = True: its op times are measured"),
    ],
)
def test_what_a_source_cannot_take_is_refused(laplacer, keys, message):
    result = laplacer(*PLACE, *keys.split())
    assert result.status and message in " ".join(result.err.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"autocast": True}, "autocast = True"),
        ({"tf32": 1}, "tf32 = 1"),
        ({"dtype": "bf16"}, "Cast it first"),
    ],
)
def test_trace_refuses_bad_values(options, message):
    with pytest.raises(lp.LaplacerError, match=message):
        lp.trace(torch.nn.Linear(2, 2), torch.zeros(2), **options)
