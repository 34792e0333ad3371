import json
from dataclasses import replace

import pytest
import torch
from instances import chain, random_graph, uniform_cluster
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.pipelining import SplitPoint, pipeline

import laplacer as lp
from laplacer.lowering.blocks import Blocks
from laplacer.placers import SearchPlacer
from laplacer.search.starts import random_assignments

BUDGET = lp.Budget(evaluations=200)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Stack(nn.Module):
    """`skip` adds a layer's input to its output outside any block; `repeats` calls each layer in a row."""

    def __init__(self, tied=False, skip=None, repeats=1):
        super().__init__()
        self.embed, self.head, self.act = nn.Embedding(64, 16), nn.Linear(16, 64, bias=False), nn.Tanh()
        self.layers, self.unused = nn.ModuleList(Residual() for _ in range(4)), nn.Linear(2, 2)
        self.offset, self.skip, self.repeats = nn.Parameter(torch.randn(16)), skip, repeats
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens) + self.offset
        for number, layer in enumerate(self.layers):
            for _ in range(self.repeats):
                x = layer(x) + x if number == self.skip else layer(x)
            x = self.act(x)
        return self.head(x)


class Anywhere(SearchPlacer):
    def run(self, search):
        search.score(random_assignments(search, 1))


TOKENS = torch.arange(4).view(2, 2)


def split_plan(model, args=(TOKENS,), share=0.7, **options):
    """A plan for two devices, each too small for the whole model."""
    graph = lp.trace(model, args)
    cluster = uniform_cluster(2, memory=share * graph.state_bytes.sum())
    return lp.place(graph, cluster, "anneal", BUDGET, granularity="module", **options)


def test_a_split_spec_from_a_saved_plan_cuts_a_pipeline_as_planned(tmp_path):
    model = Stack()
    split_plan(model).save(tmp_path / "plan.json")
    plan, expected = lp.load_plan(tmp_path / "plan.json"), model(TOKENS)
    spec, device_map = plan.to_split_spec(), plan.to_device_map()
    assert list(spec.values()) == [SplitPoint.BEGINNING]
    pipe = pipeline(model, (TOKENS,), split_spec=spec)
    assert pipe.num_stages == 2
    torch.testing.assert_close(pipe(TOKENS)[0], expected)
    for stage, device in enumerate(plan.stage_devices()):
        held = {name for name, _ in pipe.get_stage_module(stage).named_parameters()} - {
            "unused.weight",
            "unused.bias",
        }
        planned = {key for key, where in device_map.items() if where == device} - {"unused"}
        assert held == {n for n in model.state_dict() for key in planned if f"{n}.".startswith(f"{key}.")}


def test_a_weight_tied_across_stages_is_refused_but_fine_in_a_device_map():
    plan = split_plan(Stack(tied=True))
    assert plan.to_device_map()["embed"] == plan.to_device_map()["head"]
    with pytest.raises(lp.LaplacerError, match="'embed' and 'head' share a tied weight"):
        plan.to_split_spec()


def test_a_stage_cannot_begin_at_a_module_that_is_called_twice():
    with pytest.raises(lp.LaplacerError, match="called more than once"):
        split_plan(Stack(repeats=2)).to_split_spec()


def test_a_return_to_a_device_is_refused():
    plan = lp.place(
        chain(3).pin("l0", 0).pin("l1", 1).pin("l2", 0),
        uniform_cluster(),
        "random",
        BUDGET,
        granularity="module",
    )
    assert plan.to_device_map(["a", "b"]) == {"m.0": "a", "m.1": "b", "m.2": "a"}
    with pytest.raises(lp.LaplacerError, match=r"returns to device 0 at 'm\.2'"):
        plan.to_split_spec()


@pytest.mark.parametrize("training", [False, True])
def test_code_between_blocks_binds_the_blocks_that_it_reads(training):
    blocks = Blocks(lp.trace(Stack(skip=2), (TOKENS,), training=training))
    merged, groups = blocks.merged(), {}
    for block, op in blocks.members():
        groups.setdefault(merged.group_of[op], set()).add(block)
    expected = [
        {"embed", "offset"},
        {"layers.0"},
        {"layers.1", "layers.2"},
        {"layers.3"},
        {"head"},
        {"unused"},
    ]
    assert sorted(map(sorted, groups.values())) == sorted(map(sorted, expected))
    assert merged.num_groups == len(expected)


@pytest.mark.filterwarnings("ignore:The following device_map keys", "ignore:Accessing the data pointer")
@pytest.mark.parametrize("seed", range(3))
def test_accelerate_runs_any_module_plan_without_mixing_devices(seed, monkeypatch):
    """Fake tensors refuse an op on two devices, as CUDA does."""
    accelerate = pytest.importorskip("accelerate")
    # Its hooks move the activations. It cannot move fake weights, so those are made in place below.
    monkeypatch.setattr("accelerate.hooks.set_module_tensor_to_device", lambda *_, **__: None)
    graph = lp.trace(Stack(tied=True, skip=2), (TOKENS,))
    plan = lp.place(graph, uniform_cluster(3), Anywhere(), BUDGET, seed, granularity="module")
    device_map = plan.to_device_map(["cpu:0", "cpu:1", "cpu:2"])
    assert len(set(device_map.values())) > 1
    with FakeTensorMode():
        model = Stack(tied=True, skip=2)
        for name, weight in list(model.named_parameters(remove_duplicate=False)):
            device = next(device for key, device in device_map.items() if f"{name}.".startswith(f"{key}."))
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, nn.Parameter(torch.empty(weight.shape, device=device)))
        with pytest.raises(RuntimeError, match="device"):
            model(torch.zeros(2, 2, dtype=torch.long))
        accelerate.dispatch_model(model, device_map)
        assert model(torch.zeros(2, 2, dtype=torch.long)).shape == (2, 2, 64)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_transformers_loads_a_model_by_the_device_map(family, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "vocab_size": 64}
    sizes |= {"max_position_embeddings": 8, "intermediate_size": 64, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes)
    ).eval()
    model.save_pretrained(tmp_path)
    plan = split_plan(model)
    first = next(iter(plan.to_device_map().values()))
    device_map = plan.to_device_map(["cpu" if device == first else "disk" for device in range(2)])
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=device_map, offload_folder=tmp_path / "disk"
    )
    on_disk = tuple(f"{key}." for key, device in device_map.items() if device == "disk")
    assert on_disk and all(p.is_meta == name.startswith(on_disk) for name, p in loaded.named_parameters())
    torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits)


def test_a_module_plan_keeps_the_program_order_and_still_applies():
    model = Stack()
    plan = split_plan(model)
    assert plan.op_names == lp.trace(model, (TOKENS,)).op_names
    torch.testing.assert_close(lp.apply(model, plan, devices=["cpu", "cpu"])(TOKENS), model(TOKENS))


def test_what_cannot_be_expressed_is_refused():
    graph, cluster = chain(4, size=1e6, state=1e9), uniform_cluster(2, memory=3e9)
    plan = lp.place(graph, cluster, "contiguous", BUDGET, granularity="Module", microbatches=2)
    assert list(plan.to_split_spec()) == ["m.2"]
    whole = replace(plan, microbatches=1)
    for attempt, message in (
        (plan.to_device_map, "micro-batches"),
        (replace(whole, replica_devices=[[0, 1]]).to_device_map, "replicas"),
        (replace(whole, modules=replace(plan.modules, hosts=[0, 1])).to_device_map, "several hosts"),
        (lambda: whole.to_device_map(["cpu"]), "one for each"),
        (lp.place(graph, cluster, "heft", BUDGET).to_split_spec, 'granularity="module"'),
        (lambda: lp.place(graph, cluster, "heft", granularity="modul"), "Did you mean 'module'"),
        (lambda: lp.place(random_graph(0), cluster, "heft", granularity="module"), "names no modules"),
    ):
        with pytest.raises(lp.LaplacerError, match=message):
            attempt()


def test_a_damaged_layout_is_refused_on_loading(tmp_path):
    path = tmp_path / "plan.json"
    lp.place(chain(), uniform_cluster(), "single", granularity="module").save(path)
    content = json.loads(path.read_text())
    content["modules"]["calls"].append("m.9")
    path.write_text(json.dumps(content))
    with pytest.raises(lp.LaplacerError, match=r"plan\.json: modules names 'm\.9'"):
        lp.load_plan(path)


def test_llama_fits_four_small_cards_with_its_activations():
    cards = lp.Cluster(
        [{"kind": "V100", "memory": f"{size} GiB"} for size in (8, 8, 4, 2)], {"bandwidth": 12e9}
    )
    graph = lp.load_graph("llama7b")
    plan = lp.place(graph, cards, "contiguous", BUDGET, granularity="module")
    assert (plan.peak_memory <= cards.memory).all() and sum(plan.peak_memory) > graph.weight_bytes.sum()
    assert {f"model.layers.{layer}" for layer in range(32)} < plan.to_device_map().keys()
    with pytest.raises(lp.NoFitError, match="Whole modules"):
        lp.place(
            replace(graph, tensor_bytes=32 * graph.tensor_bytes),
            cards,
            "contiguous",
            BUDGET,
            granularity="module",
        )
