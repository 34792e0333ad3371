"""Attention is fused where CUDA fuses it, saves what CUDA saves, and runs to the right gradients."""

import copy

import pytest
import torch
from small_models import ATTENTION_CASES, Attention, Function, random_plan
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import laplacer as lp
from laplacer.sources.tracing import attention_kernels, trace_program
from laplacer.sources.tracing.program import TensorLayout

CORES = ["cpu:0", "cpu:1", "cpu:2"]


def attention_ops(model, x):
    return [op for op in trace_program(model, x, None, training=True)[1].ops if "attention" in op.kind]


@pytest.mark.parametrize("case", ATTENTION_CASES)
@pytest.mark.parametrize("microbatches", [1, 2])
def test_gradients_match_and_both_passes_drop_the_same_scores(case, microbatches):
    torch.manual_seed(0)
    model, x = Attention(**ATTENTION_CASES[case], dropout_p=0.5), torch.randn(4, 6, 3)
    graph = lp.trace(model, x, training=True)
    assert "attention_backward" in graph.op_types and "bmm" not in graph.op_types
    assert graph.info["batch"]["split"] == "exact"
    placed, losses = lp.apply(model, random_plan(graph, 3, 1, microbatches), CORES), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        losses.append(placed.step(x))
        torch.testing.assert_close((model.values.weight * model.values.weight.grad).sum(), losses[-1])
        placed.zero_grad()
    assert losses[0] == losses[1] != losses[2]
    model.options["dropout_p"] = 0.0
    (expected := (reference := copy.deepcopy(model))(x)).backward()
    torch.testing.assert_close(placed.step(x), expected)
    torch.testing.assert_close(*([weight.grad for weight in m.parameters()] for m in (model, reference)))


def test_the_backward_op_reads_what_cudas_kernels_save():
    x = torch.zeros(2, 6, 3, dtype=torch.bfloat16)
    forward, backward = attention_ops(Attention(shared_heads=2, dropout_p=0.1, is_causal=True).bfloat16(), x)
    assert forward.kwargs["is_causal"] and backward.kwargs["dropout_p"] == 0.1
    assert backward.reads()[1:] == [*forward.reads(), *forward.results]
    on_meta = [ref.layout.empty("meta") for ref in forward.args[:3]]
    flash = torch.ops.aten._scaled_dot_product_flash_attention(*on_meta, 0.1, True)
    assert [value.layout for value in forward.results] == list(map(TensorLayout.of, flash[:2]))

    forward, backward = attention_ops(Attention("bool").bfloat16(), x)
    assert backward.args[4] == forward.args[3] and forward.args[3].value.producer.group == forward.group
    assert forward.args[3].value.layout[::2] == ((2, 1, 1, 8), torch.bfloat16)  # added, in aligned rows


def without_fused_kernels(x):
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    ("dtype", "width", "call", "is_fused"),
    [
        (torch.float32, 4, None, True),
        (torch.float32, 6, None, False),
        (torch.float64, 8, None, False),
        (torch.float16, 6, None, True),
        (torch.float16, 512, None, True),
        (torch.float16, 6, lambda x: scaled_dot_product_attention(x, x, x, x[..., :5] > 0), False),
        (torch.float16, 8, lambda x: scaled_dot_product_attention(x, x, x, x[..., :5].mT), False),
        (torch.float16, 8, lambda x: scaled_dot_product_attention(x[0], x[0], x[0]), False),
        (torch.float16, 8, lambda x: scaled_dot_product_attention(x, x[:1], x[:1]), False),
        (torch.float16, 8, without_fused_kernels, False),
    ],
)
def test_the_math_path_is_taken_only_where_no_kernel_fits(dtype, width, call, is_fused):
    model = Function(call or (lambda x: scaled_dot_product_attention(x, x, x)))
    kinds = lp.trace(model, torch.zeros(2, 2, 5, width, dtype=dtype)).op_types
    assert ("attention" in kinds, "bmm" in kinds) == (is_fused, not is_fused)


@pytest.mark.parametrize(("dropout", "passes"), [(0.0, 1), (0.5, 2)])
def test_the_forward_pass_runs_again_only_where_the_device_has_no_fused_kernel(dropout, passes, monkeypatch):
    model, x, calls = Attention(dropout_p=dropout), torch.randn(4, 6, 3), []
    placed = lp.apply(model, random_plan(lp.trace(model, x, training=True), 3), CORES)

    def counted(*args, **options):
        calls.append(args)
        return scaled_dot_product_attention(*args, **options)

    monkeypatch.setattr(attention_kernels, "scaled_dot_product_attention", counted)
    placed.step(x)
    assert len(calls) == passes
