"""The README and the manual run as written. Each page's Python blocks share one namespace."""

import json
import re
import shlex
import shutil
import tomllib
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from fixtures.make import Model

import laplacer as lp
from laplacer.cli import VERBS, main

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md"))}
TEXTS = {name: page.read_text("utf-8") for name, page in sorted(PAGES.items())}
README = TEXTS["README.md"]


def blocks(text, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", text, re.S | re.M)
    return [block for label, block in found if label == language]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    torch.manual_seed(0)


def any_page():
    """What a page may use without making it. `GIVEN` adds to this."""
    model, x = Model(), torch.randn(8, 8)
    graph, cluster = lp.trace(model, (x,), training=True), lp.load_cluster("4xV100-pcie")
    return {
        "lp": lp,
        "torch": torch,
        "model": model,
        "args": (x,),
        "kwargs": {},
        "batches": [(x,)],
        "graph": graph,
        "cluster": cluster,
        "plan": lp.place(graph, cluster, "heft"),
    }


@contextmanager
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def small_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False, tie_word_embeddings=False)
    model = GPT2LMHeadModel(config).eval()
    model.save_pretrained("checkpoint")
    return model, torch.zeros(8, 4, dtype=torch.long)


def collectives():
    with process_group():
        yield {
            "tensor": torch.ones(3),
            "src": 0,
            "dst": 0,
            "op": torch.distributed.ReduceOp.SUM,
            "group": None,
        }


def exporting():
    from transformers import AutoModelForCausalLM

    model, tokens = small_gpt2()
    with process_group():
        yield {
            "AutoModelForCausalLM": AutoModelForCausalLM,
            "model": model,
            "graph": lp.trace(model, (tokens,)),
            "path": "checkpoint",
            "one_microbatch": tokens[:1],
            "rank": 0,
        }


def hifuse():
    from torch_geometric.data import HeteroData
    from torch_geometric.nn import GATConv, HeteroConv, RGCNConv

    data, relation = HeteroData(), ("op", "feeds", "op")
    data["op"].x = torch.randn(3, 32)
    data[relation].update({"edge_index": torch.tensor([[0, 1], [1, 2]]), "edge_attr": torch.randn(2, 2)})
    hetero_conv = HeteroConv({relation: GATConv(32, 8, edge_dim=2)})
    yield {"data": data, "loader": [data], "hetero_conv": hetero_conv, "rgcn_conv": RGCNConv(32, 8, 1)}


def launching():
    """Several ranks need torchrun, as in runtime/engines/'s tests. Here the strategy has one."""
    model, tokens = small_gpt2()
    batch = {"input_ids": tokens, "labels": tokens}
    graph, alone = lp.trace(model, kwargs=batch, training=True), lp.Strategy(data=1, microbatch_size=4)
    lp.place(graph, lp.load_cluster("1xA100"), strategy=alone).save("plan.json")
    yield {"model": model, "batches": [batch], "dataset": tokens}


def cost_models():
    node = {"supportedOnFpga": True, "cpuLatency": 9, "fpgaLatency": 1, "size": 1}
    workload = {"maxSizePerFPGA": 9, "maxFPGAs": 2, "maxCPUs": 0, "nodes": [node | {"id": n} for n in (0, 1)]}
    edges, split = [{"sourceId": 0, "destId": 1, "cost": 0.1}], [{"nodes": [0]}, {"nodes": [1]}]
    Path("bert24_training.json").write_text(json.dumps(workload | {"edges": edges}))
    Path("bert24_training_expert.json").write_text(json.dumps({"fpgas": split, "cpus": []}))
    yield {}


def split_batches():
    """Replicas run only under torchrun, as in runtime/'s tests. Here the loop gets a plan without them."""
    shutil.copy(ROOT / "tests/fixtures/v1/plan.json", ".")
    yield {"batches": [(torch.randn(4, 8),)]}


def running():
    import accelerate
    from transformers import AutoModelForCausalLM

    class Regression(torch.nn.Linear):
        def forward(self, x, y):
            return (super().forward(x) - y).square().mean()

    (gpt2, tokens), x = small_gpt2(), torch.randn(4, 8)
    cluster = lp.load_cluster("4xV100-pcie")
    lp.place(lp.trace(gpt2, kwargs={"input_ids": tokens}), cluster, "heft").save("plan.json")
    yield {
        "accelerate": accelerate,
        "AutoModelForCausalLM": AutoModelForCausalLM,
        "model": Regression(8, 8),
        "x": x,
        "y": x,
        "batches": [(x, x)],
        "config": gpt2.config,
        "tokens": tokens,
        "args": (tokens,),
        "devices": ["cpu"] * 4,
    }


def similarity():
    import networkx as nx
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import SVC

    a, b = graphs = nx.path_graph(3), nx.cycle_graph(4)
    for graph in graphs:
        nx.set_node_attributes(graph, "C", "label")
        nx.set_edge_attributes(graph, 1.0, "x")
    yield {"graphs": graphs, "others": [a], "a": a, "b": b, "labels": [0, 1]} | {
        "solved": [lp.load_graph("vgg16")],
        "make_pipeline": make_pipeline,
        "SVC": SVC,
    }


def spmv():
    from scipy.sparse import eye_array

    yield {"matrix": eye_array(5), "x": np.ones(5)}


def tutorial_large_model():
    """The files that the page's commands make, for a tiny model whose strategy has one rank."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "Permission": 1, "is": 2, "the": 3}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("smol")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=4, **sizes)).save_pretrained("smol")
    write_files_of(TEXTS["tutorial-large-model.md"])
    cluster, alone = lp.load_cluster("cards.yaml"), lp.Strategy(data=1, tensor=1, pipeline=1)
    training = lp.load_graph("hf:smol", batch_size=4, sequence_length=32, optimizer="fused_adamw")
    lp.place(training, cluster, strategy=alone).save("plan.json")
    serving = lp.load_graph("hf:smol", batch_size=1, sequence_length=32, new_tokens=16)
    lp.place(serving, cluster, "heft", granularity="module").save("out/serve/plan.json")
    with patch("sys.argv", ["train.py", "smol", "plan.json", str(ROOT / "LICENSE")]):
        yield {}


def nothing():
    yield {}


GIVEN = {
    f"{given.__name__.replace('_', '-')}.md": given
    for given in (
        *(collectives, cost_models, exporting, hifuse, launching, running),
        *(similarity, split_batches, spmv, tutorial_large_model),
    )
}


def run_blocks(page, names):
    for block in blocks(TEXTS[page], "python"):
        above = "\n" * TEXTS[page].partition(block)[0].count(
            "\n"
        )  # so that a traceback shows the page's line
        on_cpu = block.replace('"cuda', '"cpu').replace("to_device_map()", 'to_device_map(["cpu"] * 4)')
        exec(compile(above + on_cpu, PAGES[page], "exec"), names)
    return names


@pytest.mark.parametrize("page", [p for p in TEXTS if blocks(TEXTS[p], "python") and p != "README.md"])
@pytest.mark.slow
def test_a_pages_python_runs_on_the_cpu(page, monkeypatch):
    def place_briefly(graph, cluster, placer="lpca_gat", budget=None, *more, place=lp.place, **options):
        return place(graph, cluster, placer, lp.Budget(evaluations=20), *more, **options)

    def apply_on_cpu(model, plan, devices=None, apply=lp.apply, **options):
        return apply(model, plan, devices or ["cpu"] * len(plan.peak_memory), **options)

    monkeypatch.setattr(lp, "place", place_briefly)
    monkeypatch.setattr(lp, "apply", apply_on_cpu)
    with contextmanager(GIVEN.get(page, nothing))() as given:
        run_blocks(page, {"__name__": __name__} | any_page() | given)


def test_the_readmes_python_trains_on_both_devices():
    names = run_blocks("README.md", {})
    assert set(names["plan"].devices) == {0, 1}
    assert names["loss"].item() == pytest.approx(names["model"](names["x"]).item(), rel=1e-4)
    assert all(weight.grad.any() for weight in names["model"].parameters())


def test_the_readmes_command_beats_one_device():
    assert main([*commands(README)[0], "budget.evaluations=2000", "report=false"]) == 0
    (path,) = Path().rglob("plan.json")
    plan = lp.load_plan(path)
    assert plan.step_time < plan.single_device_time


def test_the_tutorials_encoder_embeds_every_node():
    data = lp.load_graph("vgg16").to_pyg(lp.load_cluster("4xV100-pcie"))
    encoder = run_blocks("tutorial-research.md", {})["Gcn"](in_channels=data.num_features, out_channels=16)
    assert encoder(data).shape == (data.num_nodes, 16)


def commands(text):
    """The arguments of each `laplacer VERB key=value ...`, in a block or in a sentence."""
    lines = re.findall(rf"(?:^ *|`)laplacer ((?:{'|'.join(VERBS)}) [^`\n]*=[^`\n]*)", text, re.M)
    unbracketed = [re.sub(r" \[(\S+)\]", r" \1", line).replace(" ...", "") for line in lines]
    return [shlex.split(line, comments=True) for line in unbracketed if "=NAME" not in line]


def first_job(command):
    """Hydra shows no config for a sweep."""
    if "--multirun" not in command:
        return command
    return [word.partition(",")[0] for word in command if word != "--multirun"]


def write_files_of(text):
    """A block that opens with a comment such as `# mine.py` is that file."""
    for block in blocks(text, "python") + blocks(text, "yaml"):
        if named := re.match(r"# (\S+\.(py|yaml))\n", block):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(block)


WITH_COMMANDS = {
    str(path.relative_to(ROOT)): text
    for pattern in ("*.md", "docs/*.md", "benchmarks/**/*.md", "examples/*.py", "src/laplacer/cli/*.py")
    for path in sorted(ROOT.glob(pattern))
    if commands(text := path.read_text("utf-8"))
}


@pytest.mark.parametrize("path", WITH_COMMANDS)
@pytest.mark.slow
def test_every_command_line_composes(path):
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)
    write_files_of(TEXTS["extending.md"])  # other pages use its files too
    write_files_of(text := WITH_COMMANDS[path])
    for folder in re.findall(r"--config-dir ([\w/]+)", text):
        Path(folder).mkdir(parents=True, exist_ok=True)
    assert [command for command in commands(text) if main([*first_job(command), "--cfg", "job"])] == []


def test_the_cluster_files_open():
    counts = []
    for block in blocks(TEXTS["clusters.md"], "yaml"):
        Path("cluster.yaml").write_text(block)
        counts.append(lp.load_cluster("cluster.yaml").num_devices)
    assert set(counts) == {4}


def test_every_install_command_names_an_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    named = re.findall(r'pip install (?:-e )?"\.\[(.*?)\]"', "".join(TEXTS.values()))
    assert set(",".join(named).split(",")) <= set(project["optional-dependencies"])


def test_every_example_has_a_test():
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/*/**/*.py"))
    assert [path.name for path in ROOT.glob("examples/*.py") if f'"{path.name}"' not in tests] == []


def test_the_version_is_the_same_everywhere():
    for name in ("pyproject.toml", "CITATION.cff"):
        assert re.search(r"^version\W+([\w.]+)", (ROOT / name).read_text("utf-8"), re.M)[1] == lp.__version__


def test_the_tables_of_the_results_page_are_the_committed_ones():
    tables = (ROOT / "benchmarks/results/paper/tables.md").read_text("utf-8")
    means = re.sub(r" \[.*?\]", "", tables)
    rows = "".join(re.findall(r"^\| method .*?\n(?=\n)", TEXTS["results.md"], re.M | re.S)).splitlines()
    assert len(rows) > 10 and [row for row in rows if row not in means] == []


def test_the_percentages_of_the_results_page_are_in_the_committed_results():
    """Each must stand in a page that its section links to."""
    folder, missing = ROOT / "docs", []
    for section in TEXTS["results.md"].split("\n## ")[1:]:
        linked = re.findall(r"\]\((\.\./benchmarks/results/[\w/]+\.md)\)", section)
        figures = re.findall(r"\d+\.\d+", "".join((folder / name).read_text("utf-8") for name in linked))
        missing += sorted(set(re.findall(r"(\d+\.\d+)%", section)) - set(figures))
    assert missing == []


def test_the_readme_lists_every_page():
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in README] == []


def test_every_page_that_the_code_names_is_there():
    patterns = (
        "src/**/*.py",
        "src/**/*.yaml",
        "configs/*/*.yaml",
        "examples/*.py",
        "benchmarks/*.py",
        "*.cff",
    )
    code = "".join(path.read_text("utf-8") for pattern in patterns for path in ROOT.glob(pattern))
    assert {name for name in re.findall(r"docs/([\w-]+\.md)", code) if name not in PAGES} == set()


def test_every_link_leads_to_a_file_and_a_heading():
    def is_there(path, anchor):
        if not (anchor and path.is_file()):
            return path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
        return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    assert [
        f"{page.name}: {target}#{anchor}"
        for page in (*PAGES.values(), *ROOT.glob("benchmarks/**/*.md"))
        for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8"))
        if not is_there(page.parent / target if target else page, anchor)
    ] == []
