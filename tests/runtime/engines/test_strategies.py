"""Every kind of strategy trains like one plain process."""

import warnings

import pytest
import torch
from forked import PASSED
from strategy_models import (
    BATCHES,
    Handwritten,
    adam,
    apply,
    assert_close,
    build,
    graph_of,
    plan_for,
    reference,
    traced_ahead,
    train,
)

import laplacer as lp

# Loaded here, so that the forked ranks need not load them.
import laplacer.runtime.engines.model  # isort: skip

pytestmark = pytest.mark.slow

LOOPED = {"pipeline": 2, "virtual_stages": 2, "microbatches": 4}
BY_POSITION = {"tensor": 2, "sequence_parallel": True}
STRATEGIES = {
    "alone": ("llama", {"microbatches": 4, "recompute": 1}),
    "alone-offload": ("gpt2", {"microbatches": 2, "offload": True, "zero": 3}),
    "replicas": ("gpt2", {"data": 2, "microbatches": 2}),
    "zero1": ("llama", {"data": 2, "zero": 1, "microbatches": 2, "recompute": "selective"}),
    "zero2": ("bert", {"data": 2, "zero": 2, "microbatches": 2}),
    "zero3": ("gemma2", {"data": 2, "zero": 3, "microbatches": 2, "recompute": "full"}),
    "offload": ("opt", {"data": 2, "zero": 3, "offload": True}),
    "tensor": ("qwen3", {"tensor": 2, "microbatches": 2, "recompute": "selective"}),
    "tensor-capped": ("gemma2", {"tensor": 2}),
    "tensor-mlp": ("bert", {"tensor": 2, "microbatches": 4}),
    "sequence": ("neox", BY_POSITION | {"microbatches": 2, "recompute": "full"}),
    "gpipe": ("gpt2", {"pipeline": 2, "schedule": "gpipe", "microbatches": 2, "stage_blocks": (2, 0)}),
    "1f1b": ("opt", {"pipeline": 2, "microbatches": 4, "stage_blocks": (0, 2), "recompute": 1}),
    "interleaved": ("deep gemma2", LOOPED | {"schedule": "interleaved", "recompute": "selective"}),
    "zero_bubble": ("deep bert", LOOPED | {"schedule": "zero_bubble"}),
    "outer-residuals": (Handwritten, {"pipeline": 2, "microbatches": 4, "order": [1, 0]}),
    "experts": (
        "mixtral",
        {"pipeline": 2, "data": 2, "zero": 1, "microbatches": 2, "recompute": "selective"},
    ),
    "three-stages": ("deep llama", {"pipeline": 3, "microbatches": 4, "stage_blocks": (1, 2, 1)}),
    "hybrid": ("gpt2", {"data": 4, "shard_size": 2, "zero": 2, "microbatches": 2}),
    "tensor-replicas": (Handwritten, {"tensor": 2, "data": 2, "microbatches": 2, "order": [3, 1, 2, 0]}),
    "tensor-zero3": (
        "qwen3",
        BY_POSITION | {"data": 2, "zero": 3, "microbatches": 2, "recompute": "selective"},
    ),
    "pipeline-replicas": ("gpt2", {"pipeline": 2, "data": 2, "microbatches": 2}),
    "pipeline-zero": ("deep llama", LOOPED | {"data": 2, "zero": 3, "schedule": "zero_bubble"}),
    "pipeline-tensor": (
        "gemma2",
        BY_POSITION | {"pipeline": 2, "microbatches": 2, "schedule": "zero_bubble"},
    ),
    "all-three": (
        "deep qwen3",
        LOOPED | BY_POSITION | {"data": 2, "zero": 1, "schedule": "interleaved", "recompute": 1},
    ),
}


def searched_plan(family, **given):
    return lp.place(graph_of(family), lp.load_cluster("4xA100"), strategy=lp.Strategy(**given))


def trains_like_one_process(family, given, make_plan=plan_for):
    def prepare(_):
        plan, (expected, figures) = traced_ahead(family, make_plan(family, **given)), reference(family)
        with torch.no_grad():
            outputs = expected(**BATCHES[2])

        def run():
            with warnings.catch_warnings(action="error", category=UserWarning):
                placed = apply(build(family), plan)
                assert_close(train(placed, adam(placed.parameters()), BATCHES), figures)
                assert_close(placed.full_state_dict(), dict(expected.state_dict()))
                found = placed(**BATCHES[2])
            assert_close([found["loss"], found["logits"]], [outputs["loss"], outputs["logits"]])

        return run

    return given.get("data", 1) * given.get("tensor", 1) * given.get("pipeline", 1), prepare


CHECKS = {name: trains_like_one_process(*case) for name, case in STRATEGIES.items()}
CHECKS["searched"] = trains_like_one_process("qwen3", {"data": 1, "tensor": 2, "pipeline": 2}, searched_plan)


@pytest.mark.parametrize("name", CHECKS)
def test_three_clipped_steps_and_an_evaluation_equal_one_process(name, results):
    assert results[name] == PASSED, results[name]
