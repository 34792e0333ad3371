"""Hugging Face models build a mask only where a real run does, and stay right on any batch."""

import copy

import pytest
import torch
import transformers
from small_models import accumulate, random_plan
from torch import nn
from traced_before import LLAMA, llama_config

import laplacer as lp
from laplacer.sources.tracing import trace_program

pytestmark = pytest.mark.slow

TOKENS = torch.randint(12, (4, 6), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.arange(6).repeat(4, 1)
# Only the last sample is unusual, so the first micro-batch alone would need no mask.
PLAIN = {"attention_mask": torch.ones_like(TOKENS), "position_ids": POSITIONS}
UNUSUAL = {
    "attention_mask": (torch.tensor([[0], [0], [0], [2]]) <= POSITIONS).long(),
    "position_ids": POSITIONS % torch.tensor([[6], [6], [6], [3]]),
}


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(llama_config())


def bert(**settings):
    torch.manual_seed(0)
    return transformers.BertForMaskedLM(transformers.BertConfig(**LLAMA, **settings))


def first_attention(model, **inputs):
    program = trace_program(model, (), {"input_ids": TOKENS, **inputs}, training=False)[1]
    op = next(op for op in program.ops if op.kind == "attention")
    return {
        "key heads": op.args[1].layout.shape[1],
        "mask": bool(op.args[3]),
        "causal": op.kwargs["is_causal"],
    }


@pytest.mark.parametrize("name", PLAIN)
def test_a_plain_batch_has_no_mask_and_no_repeated_heads(name):
    model, lean = llama(), {"key heads": 2, "mask": False, "causal": True}
    assert first_attention(model) == first_attention(model, **{name: PLAIN[name]}) == lean
    assert first_attention(model, **{name: UNUSUAL[name].to("meta")}) == lean
    assert first_attention(model, **{name: UNUSUAL[name]}) == {"key heads": 4, "mask": True, "causal": False}


class Contrasts(nn.Module):
    """Mixes its samples, so each micro-batch is traced on its own."""

    def __init__(self):
        super().__init__()
        self.model = llama()

    def forward(self, input_ids, labels, **inputs):
        return self.model(input_ids, **inputs, use_cache=False).logits.mean(1).log_softmax(0).mean()


@pytest.mark.filterwarnings("ignore:.*splitting the batch")
@pytest.mark.parametrize(
    ("build", "name", "planned"),
    [
        (llama, "attention_mask", PLAIN),
        (llama, "attention_mask", UNUSUAL),
        (llama, "position_ids", PLAIN),
        (lambda: bert().eval(), "attention_mask", PLAIN),
        (Contrasts, "attention_mask", PLAIN),
    ],
)
def test_one_plan_runs_plain_padded_and_packed_batches(build, name, planned):
    model, batch = build(), {"input_ids": TOKENS, "labels": TOKENS}
    reference = copy.deepcopy(model)
    graph = lp.trace(model, (), batch | {name: planned[name]}, training=True)
    placed, losses = lp.apply(model, random_plan(graph, 2, microbatches=2), ["cpu:0", "cpu:1"]), []
    for inputs in (PLAIN, UNUSUAL, PLAIN):
        batch[name] = inputs[name]
        losses.append(accumulate(reference, (), batch | ({"use_cache": False} if build is llama else {}), 2))
        torch.testing.assert_close(placed.step(**batch), losses[-1])
    torch.testing.assert_close(*([weight.grad for weight in m.parameters()] for m in (model, reference)))
    assert losses[0] != losses[1] and len(placed._traces._kept) == 2


def test_fused_attention_with_dropout_needs_less_memory_than_eager():
    tokens, cluster = torch.zeros(2, 128, dtype=torch.long), lp.load_cluster("4xV100-pcie")
    graphs = (lp.trace(bert(attn_implementation=kind), tokens, training=True) for kind in ("sdpa", "eager"))
    fused, eager = (lp.place(graph, cluster, "single").peak_memory[0] for graph in graphs)
    assert eager - fused > 2 * 4 * 128 * 128 * 4  # the scores
