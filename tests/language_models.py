"""Graphs of small language models, traced once for all tests."""

from functools import cache

import pytest

import laplacer as lp
from laplacer.sources.huggingface import from_config
from laplacer.sources.options import Options

LLAMA = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "num_hidden_layers": 4,
    "vocab_size": 4096,
}
GPT2 = {"n_embd": 512, "n_head": 8, "n_layer": 4, "vocab_size": 4097, "bos_token_id": 0, "eos_token_id": 0}
ROOMY = "1 TiB"


def config_of(family="llama", **changes):
    transformers = pytest.importorskip("transformers")
    return transformers.AutoConfig.for_model(family, **(GPT2 if family == "gpt2" else LLAMA) | changes)


@cache
def graph_of(family="llama", batch=16, length=1024, checkpointed=False, autocast=None, **changes):
    example = from_config(config_of(family, **changes), family, Options(batch, length))
    if checkpointed:
        example.model.gradient_checkpointing_enable({"use_reentrant": False})
    options = {"training": True, "optimizer": "fused_adam", "autocast": autocast}
    graph = lp.trace(example.model, kwargs=example.kwargs, **options)
    graph.info["sequence_length"] = length
    return graph


@cache
def cluster_of(name="8xA100", memory=ROOMY):
    return lp.load_cluster(name).with_memory(memory)


def predict(graph, cluster=None, **fields):
    """Unless `fields` say otherwise, the whole batch at once on one device."""
    plain = {"data": 1, "tensor": 1, "pipeline": 1, "zero": 0, "recompute": "none", "offload": False}
    fields = plain | {"schedule": "1f1b", "sequence_parallel": False} | fields
    fields.setdefault("microbatch_size", graph.batch_size // fields["data"])
    return lp.place(graph, cluster or cluster_of(), strategy=lp.Strategy(**fields))
