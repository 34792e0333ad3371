"""Tiny models of several families, batches that are hard to split, and plans with a given strategy."""

import copy
import re
from collections import defaultdict
from contextlib import suppress
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
import transformers
from forked import PATIENCE
from torch import nn

import laplacer as lp
from laplacer.lowering.batch import share_out
from laplacer.problem.strategy_results import StrategyLayout
from laplacer.runtime.engines import engine, twin
from laplacer.runtime.engines.call_kinds import CallKind
from laplacer.runtime.engines.settings import Settings
from laplacer.sources.tracing.calls import Call

WORDS, WIDTH, BLOCKS, BATCH, LENGTH = 67, 32, 4, 8, 9  # the vocabulary and the length divide by no degree
_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,  # or BLOCKS, for a name such as "deep llama"
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
    "tie_word_embeddings": True,
    "pad_token_id": 40,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
_GATED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_HUGGING_FACE = {
    "llama": ("LlamaForCausalLM", _GATED),
    "qwen3": ("Qwen3ForCausalLM", _GATED | {"attention_bias": True}),  # it has a norm on each head
    "gemma2": ("Gemma2ForCausalLM", _GATED | {"sliding_window": 4}),  # it scales embeddings and caps logits
    "mixtral": ("MixtralForCausalLM", _GATED | {"num_local_experts": 4}),
    "neox": ("GPTNeoXForCausalLM", {"intermediate_size": 48}),
    "gpt2": ("GPT2LMHeadModel", {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
    "opt": ("OPTForCausalLM", {"ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0}),
    "bert": (
        "BertForMaskedLM",
        {"intermediate_size": 48, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    ),
    "dropout": (
        "GPTNeoXForCausalLM",
        {"intermediate_size": 48, "hidden_dropout": 0.3, "attention_dropout": 0.3},
    ),
}


class Handwritten(nn.Module):
    """Its residuals lie outside its blocks, its head is the embedding, and a mask's sum divides its loss."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))
            for _ in range(BLOCKS)
        )

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.embed(input_ids) * attention_mask[..., None] * 0.2
        for layer in self.layers:
            hidden = hidden + layer(hidden)
        scores = (hidden @ self.embed.weight.T * 0.2).flatten(0, 1)
        losses = nn.functional.cross_entropy(scores, labels.flatten(), reduction="none").view_as(labels)
        return {"loss": self.reduce(losses, labels >= 0), "logits": scores.unflatten(0, labels.shape)}

    def reduce(self, losses, counts):
        return losses.sum() / counts.sum()


@cache
def _built(family):
    torch.manual_seed(0)
    if not isinstance(family, str):
        return family()
    name, settings = _HUGGING_FACE[family.removeprefix("deep ")]
    settings = settings | ({"num_hidden_layers": BLOCKS} if family.startswith("deep ") else {})
    kind = getattr(transformers, name)
    return kind(kind.config_class(**_SIZES | settings)).train()


def build(family):
    """`family` is a name, or a function that makes a model."""
    return copy.deepcopy(_built(family))


def batch_of(step, samples=BATCH, length=LENGTH):
    """Rows have different numbers of labels, and two have none."""
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(WORDS, (samples, length), generator=generator)
    mask = torch.arange(length) < torch.randint(3, length + 1, (samples, 1), generator=generator)
    labels = tokens.masked_fill(~mask, -100)
    labels[2:4] = -100
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


BATCHES = [batch_of(0), batch_of(1), batch_of(2, samples=3, length=6)]  # the last leaves some ranks nothing


@cache
def graph_of(family, training=True, **options):
    return lp.trace(_built(family), kwargs=BATCHES[0], training=training, **options)


def plan_for(family, microbatches=1, order=None, layout=None, graph=None, **given):
    """As `place` would give it, without a search. `order` has the devices in the order of the grid."""
    model, graph = _built(family), graph or graph_of(family)
    degrees = [given.get(key, 1) for key in ("pipeline", "data", "tensor")]
    stages, count = degrees[0] * given.get("virtual_stages", 1), int(np.prod(degrees))
    names = [name for name, _ in model.named_modules()]
    blocks = [name for name in names if re.fullmatch(r"\D*\.\d+", name)]
    usual = dict(zip(("pipeline", "data", "tensor"), degrees, strict=True)) | {
        "zero": 0,
        "microbatch_size": max(BATCH // degrees[1] // microbatches, 1),
        "recompute": "none",
        "schedule": "1f1b",
        "offload": False,
        "shard_size": degrees[1],
        "sequence_parallel": False,
        "virtual_stages": 1,
        "stage_blocks": (len(blocks) // stages,) * stages,
    }
    fields = {"devices": np.reshape(order or range(count), degrees).tolist(), "blocks": blocks}
    if degrees[2] > 1:
        fields |= _split_layers(model, names)
    zeros = np.zeros(graph.num_ops, np.int32)
    plan = lp.Plan(
        op_names=tuple(graph.op_names),
        devices=zeros,
        microbatch=zeros,
        step_time=1.0,
        lower_bound=0.0,
        peak_memory=[0.0] * count,
        microbatches=microbatches,
        strategy=lp.Strategy(**usual | given),
        layout=StrategyLayout(**fields | (layout or {})),
        graph_name=graph.name,
        graph_info=graph.info,
    )
    return traced_ahead(family, plan, BATCHES[:1]) if count > 1 else plan


class SharingTwin(twin.Twin):
    """Tracing is half of a rank's work here, so equal models share their traces, across forks too."""

    traces = defaultdict(dict)  # noqa: RUF012

    def __init__(self, model, settings):
        super().__init__(model, settings)
        info = settings.plan.graph_info
        kind = type(model), repr(model), info["model_fingerprint"], info["autocast"]  # `repr` shows dropout
        self._traces = self.traces[kind, *settings.blocks, *(stage.blocks.start for stage in settings.stages)]


def traced_ahead(family, plan, batches=BATCHES):
    """Makes the traces that the plan's ranks will need for these batches."""
    model = _built(family)
    with suppress(lp.LaplacerError):
        settings = Settings(model, plan)
        shared = SharingTwin(model, settings)
        for batch in batches:
            call = Call.of(model, (), batch)
            kind = CallKind(shared, settings, call, plan.graph_info["training"])
            shares = share_out(len(batch["input_ids"]), settings.data, plan.microbatches)
            for size in {len(rows) for share in shares for rows in share}:
                part = call.with_tensors({name: tensor[:size] for name, tensor in batch.items()})
                for copies in (1, 2) if kind.weighed else (1,):
                    kind.sized(part, copies)
    return plan


def _split_layers(model, names):
    def matching(pattern):
        return [name for name in names if re.search(rf"({pattern})$", name)]

    layers = {
        "column": matching(r"([qkv]|gate|up)_proj|query_key_value|h_to_4h|intermediate\.dense|layers\.\d\.1"),
        "row": matching(r"(o|down)_proj|attention\.dense|4h_to_h|\d\.output\.dense|layers\.\d\.3"),
    }
    if hasattr(model, "config"):
        name_of = {module: name for name, module in model.named_modules()}
        layers |= {
            "embedding": name_of[model.get_input_embeddings()],
            "head": name_of[model.get_output_embeddings()],
        }
    return layers


def apply(model, plan, **options):
    with patch.object(engine, "Twin", SharingTwin):
        return lp.apply(model, plan, ["cpu"] * plan.num_devices, **{"timeout": PATIENCE} | options)


def adam(weights, **options):
    """A large epsilon, or rounding would decide the sign of the updates for gradients that are zero."""
    return torch.optim.AdamW(weights, lr=0.01, eps=1e-4, **options)


def train(model, optimizer, batches, share=lambda batch: batch):
    """Each step's loss and norm, for a plain or a placed model."""
    figures = []
    for batch in batches:
        optimizer.zero_grad()
        if hasattr(model, "step"):
            figures.append((model.step(**share(batch)), model.clip_grad_norm_(0.3)))
        else:
            (loss := model(**batch)["loss"]).backward()
            figures.append((loss.detach(), nn.utils.clip_grad_norm_(model.parameters(), 0.3)))
        optimizer.step()
    return torch.tensor(figures)


@cache
def reference(family, make_optimizer=adam):
    """The plain model after the three steps, and their figures."""
    model = build(family)
    figures = train(model, make_optimizer(model.parameters()), BATCHES)
    assert (figures[:, 1] > 0.3).all(), "each step must clip"
    return model, figures


def assert_close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
