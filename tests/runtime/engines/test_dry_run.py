"""A dry run's figures, beside the plan's and beside figures that are known."""

import pytest
import torch
import torch.distributed as dist
import transformers
from strategy_models import BATCHES, Handwritten, build, graph_of, plan_for

import laplacer as lp
from laplacer.cli import main
from laplacer.runtime.dry_run.comparison import PEAK, TRAFFIC, dry_run
from laplacer.runtime.dry_run.rank import run_rank
from laplacer.sources.example import Example
from laplacer.sources.huggingface import from_config
from laplacer.sources.options import Options
from laplacer.sources.tracing.calls import Call

pytestmark = pytest.mark.slow

LLAMA = transformers.LlamaConfig(
    num_hidden_layers=2,
    hidden_size=1024,
    num_attention_heads=8,
    num_key_value_heads=2,
    intermediate_size=4096,
    vocab_size=1024,
    max_position_embeddings=8192,
    architectures=["LlamaForCausalLM"],
)
CLUSTER = lp.load_cluster("4xH100")


@pytest.fixture(scope="module")
def llama():
    """Its sequences are so long that unfused attention would take most of the memory."""
    example = from_config(LLAMA, "llama", Options(batch_size=4, sequence_length=8192, autocast="bfloat16"))
    return example, example.graph()


def compared(example, graph, **given):
    usual = {"data": 1, "tensor": 1, "pipeline": 1, "zero": 0, "microbatch_size": 1, "recompute": "none"}
    plan = lp.place(graph, CLUSTER, strategy=lp.Strategy(**usual | given))
    return dry_run(example, plan, graph, CLUSTER).devices


@pytest.mark.parametrize(
    ("given", "kinds"),
    [
        ({"data": 2, "zero": 3}, {"data all-gather", "data reduce-scatter"}),
        ({"data": 2, "pipeline": 2, "schedule": "1f1b"}, {"data all-reduce", "pipeline send"}),
        (
            {"tensor": 2, "sequence_parallel": False, "microbatch_size": 4, "recompute": "selective"},
            {"tensor all-reduce"},
        ),
    ],
)
def test_stages_hold_and_send_what_was_planned(llama, given, kinds):
    stages = compared(*llama, **given)
    assert len(stages) == given.get("pipeline", 1)
    for stage in stages:
        assert stage.traffic.keys() == {TRAFFIC, *kinds}
        assert all(abs(figure.difference) < 0.02 for figure in stage.traffic.values()), stage
        assert abs(stage.memory[PEAK].difference) < 0.15, stage
    assert not dist.is_initialized() and next(llama[0].model.parameters()).is_meta


class Wide(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(4)))

    def forward(self, rows):
        return self.layers(rows).mean()


def wide(batch_size=4):
    with torch.device("meta"):
        return Wide(), (torch.empty(batch_size, 4096),)


@pytest.mark.parametrize(
    ("optimizer", "given", "copies"),
    [
        ("adam", {}, (1, 1, 3)),
        ("fused_adam", {"microbatch_size": 4}, (1, 1, 2)),
        ("momentum", {}, (1, 1.25, 1)),
    ],
)
def test_memory_goes_by_its_cause(optimizer, given, copies):
    example = Example("wide", *wide(), optimizer=optimizer)
    (device,) = compared(example, example.graph(), **given)
    found = [device.memory[name].run / 4**14 for name in ("weights", "gradients", "optimizer")]
    assert found == pytest.approx(copies, rel=1e-3)


class Weighted(Handwritten):
    def __init__(self):
        super().__init__()
        self.register_buffer("by_word", torch.ones(len(self.embed.weight)))

    def forward(self, input_ids, attention_mask, labels):
        scores = super().forward(input_ids, attention_mask, labels)["logits"].flatten(0, 1)
        return {"loss": torch.nn.functional.cross_entropy(scores, labels.flatten(), self.by_word)}


def test_a_later_rank_can_weigh_its_labels_by_a_buffer():
    model = build(Weighted)
    run = run_rank(model, Call.of(model, (), BATCHES[0]), plan_for(Weighted, data=2), 1, 2)
    assert run.traffic == {("all_reduce", (0, 1)): sum(weight.nbytes for weight in model.parameters())}


def test_offloaded_state_is_not_on_the_device():
    example = Example("wide", *wide())
    (device,) = compared(example, example.graph(), zero=3, offload=True, microbatch_size=4)
    assert device.memory[PEAK].run < 2 * 4**14 and "optimizer" not in device.memory


@pytest.mark.parametrize("keys", ["granularity=op", "granularity=module replicas=2"])
def test_evaluate_runs_a_plan_without_a_strategy(keys, tmp_path, capsys):
    cluster = lp.Cluster(
        [{"kind": "A100", "count": 4, "memory": "1 GB", "reserve": 0}], {"bandwidth": "10 GB/s"}
    )
    cluster.save(tmp_path / "cluster.yaml")
    given = [f"graph={__file__}:wide", f"cluster={tmp_path}/cluster.yaml", "placer=contiguous", *keys.split()]
    assert main(["place", *given, "microbatches=1", f"out={tmp_path}/out"]) == 0
    assert main(["evaluate", f"plan={tmp_path}/out", "dry_run=true"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.partition("Dry run")[2].splitlines()]
    for kind in ["send", "all-reduce"][: 1 + ("replicas" in keys)]:
        assert {line[-1] for line in lines if line[:1] == [kind]} == {"+0.0%"}
    assert sum(float(line[1]) for line in lines if line[:1] == ["weights"]) == 256  # MiB


def test_a_graph_without_a_model_is_refused(tmp_path, capsys):
    graph_of(Handwritten).save(tmp_path / "graph.json")
    given = [f"graph={tmp_path}/graph.json", "cluster=1xA100", "strategy=auto", f"out={tmp_path}/out"]
    assert main(["place", *given]) == 0
    assert main(["evaluate", f"plan={tmp_path}/out", "dry_run=true"]) == 1
    assert "needs a model, which a graph file does not hold" in capsys.readouterr().err


def test_a_plan_that_generates_counts_the_last_logits_and_the_cache():
    config = transformers.LlamaConfig(**LLAMA.to_dict() | {"vocab_size": 2**16})  # all logits would be 1 GiB
    example = from_config(config, "llama", Options(4, 4096, "bfloat16", training=False, new_tokens=2))
    (device,) = compared(example, example.graph(), data=2, microbatch_size=2)
    assert abs(device.memory[PEAK].difference) < 0.15 and not device.traffic, device
