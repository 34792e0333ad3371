"""A trace that skips repeated blocks must give the very graph of one that runs them all."""

from collections import Counter
from dataclasses import fields

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import laplacer as lp
from laplacer.sources.huggingface import from_config
from laplacer.sources.lora import with_lora
from laplacer.sources.options import Options
from laplacer.sources.tracing import recorder, trace_program

DEPTH, ODD_ONE = 9, 4


def traced_both_ways(model, args, kwargs, monkeypatch, **options):
    """Returns whether blocks were skipped, once the graphs are known to be equal."""
    counts, record = Counter(), recorder.Recorder.record

    def counting(self, *args, **kwargs):
        counts[way] += 1
        return record(self, *args, **kwargs)

    monkeypatch.setattr(recorder.Recorder, "record", counting)
    way, attributes = "whole", [set(vars(module)) for module in model.modules()]
    whole, _ = trace_program(model, args, kwargs, **options)
    way = "short"
    short = lp.trace(model, args, kwargs, **options)
    for name in (field.name for field in fields(whole)):
        own, other = getattr(short, name), getattr(whole, name)
        assert np.array_equal(own, other, equal_nan=True) if isinstance(own, np.ndarray) else own == other, (
            name
        )
    assert attributes == [set(vars(module)) for module in model.modules()]
    return counts["short"] < counts["whole"]


SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 7}
TEXT = SMALL | {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
WINDOWS = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 4}
MODELS = {  # a family, its config, the options, and whether blocks can be skipped
    "llama": ("llama", GROUPED, {"autocast": "bfloat16"}, True),
    "llama for inference": ("llama", GROUPED, {"training": False}, True),
    "llama with adapters": ("llama", GROUPED, {"lora_rank": 2}, True),
    "llama with checkpoints": ("llama", GROUPED, {}, True),
    "gpt2, with dropout": ("gpt2", TEXT, {"autocast": "float16"}, True),
    "bert": ("bert", TEXT, {}, True),
    "mixtral": ("mixtral", GROUPED | {"num_local_experts": 4}, {}, True),
    "gpt2, scaled by depth": ("gpt2", TEXT | {"scale_attn_by_inverse_layer_idx": True}, {}, False),
    "qwen2, whose last blocks have a window": ("qwen2", GROUPED | WINDOWS, {}, False),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_transformer_gets_the_graph_of_a_whole_trace(name, monkeypatch):
    family, settings, given, can_skip = MODELS[name]
    config = pytest.importorskip("transformers").AutoConfig.for_model(family, **settings)
    options = Options(2, 8, **given)
    example = with_lora(from_config(config, family, options), options)
    if "checkpoints" in name:
        example.model.gradient_checkpointing_enable({"use_reentrant": False})
    more = {"training": example.training, "autocast": example.autocast}
    assert traced_both_ways(example.model, (), example.kwargs, monkeypatch, **more) == can_skip


class Block(torch.nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.repeats = number, 1
        self.linear, self.norm = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)

    def forward(self, x, is_bent=False):
        for _ in range(self.repeats):
            x = x + self.norm(self.linear(x))
        return x.relu() if is_bent else x


class Stack(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.blocks, self.step = torch.nn.ModuleList(map(Block, range(DEPTH))), step
        self.first = torch.nn.Linear(4, 4)

    def forward(self, x):
        x, beside = self.first(x), []
        for number, block in enumerate(self.blocks):
            x = self.step(block, x, number == ODD_ONE, beside)
        return sum((each.sum() for each in beside), x.square().sum())


def plainly(block, x, is_odd, beside):
    return block(x)


def keeping(chosen):
    def step(block, x, is_odd, beside):
        beside += chosen(block, x, is_odd)
        return block(x)

    return step


def without_gradients(block, x, is_odd, beside):
    with torch.set_grad_enabled(not is_odd):
        return block(x)


ODD_STEPS = {
    "another argument": lambda block, x, is_odd, _: block(x, is_odd),
    "a checkpoint": lambda block, x, is_odd, _: (
        checkpoint(block, x, use_reentrant=False) if is_odd else block(x)
    ),
    "no gradients": without_gradients,
    "an op between": lambda block, x, is_odd, _: block(x.sin() if is_odd else x),
    "a write between": lambda block, x, is_odd, _: block(x.mul_(2) if is_odd else x),
    "left out": lambda block, x, is_odd, _: x if is_odd else block(x),
    "called twice": lambda block, x, is_odd, _: block(block(x) if is_odd else x),
    "one state is kept": keeping(lambda block, x, is_odd: [x] * is_odd),
    "all states are kept": keeping(lambda block, x, is_odd: [x]),
    "a weight is kept": keeping(lambda block, x, is_odd: [block.linear.weight] * is_odd),
    "a draw between": keeping(lambda block, x, is_odd: [torch.rand(2)]),
}


def test_equal_blocks_are_skipped_though_each_knows_its_number(monkeypatch):
    assert traced_both_ways(Stack(plainly), torch.ones(3, 4), None, monkeypatch, training=True)


@pytest.mark.parametrize("name", ODD_STEPS)
def test_a_block_that_is_called_in_another_way_is_traced(name, monkeypatch):
    assert not traced_both_ways(Stack(ODD_STEPS[name]), torch.ones(3, 4), None, monkeypatch, training=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda blocks: setattr(blocks[ODD_ONE], "repeats", 2),
        lambda blocks: blocks[ODD_ONE].norm.eval(),
        lambda blocks: blocks[ODD_ONE].linear.requires_grad_(False),
        lambda blocks: blocks[ODD_ONE].linear.register_forward_hook(lambda *call: call[-1].cos()),
        lambda blocks: blocks[ODD_ONE].linear.weight.register_hook(torch.neg),
        lambda blocks: setattr(blocks[ODD_ONE].linear, "weight", blocks[ODD_ONE + 1].linear.weight),
    ],
)
def test_a_block_that_differs_from_its_neighbours_is_traced(change, monkeypatch):
    change((model := Stack(plainly)).blocks)
    assert not traced_both_ways(model, torch.ones(3, 4), None, monkeypatch, training=True)
