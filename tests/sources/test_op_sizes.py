"""What a trace records of sizes and of the batch, against smaller batches and the runtime's parts."""

import numpy as np
import pytest
import torch
from small_models import BATCH, MODELS, build
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import laplacer as lp
from laplacer.problem.microbatches import replica_share
from laplacer.problem.op_sizes import NO_BATCH, NO_SIZES, UNKNOWN_BATCH
from laplacer.sources.tracing import trace_program
from laplacer.sources.tracing.batching.batch import find_batch
from laplacer.sources.tracing.batching.parts import part_of
from laplacer.sources.tracing.calls import Call


def sizes(graph, name):
    return graph.op_sizes[graph.sizes_of[graph.index_of(name)]]


def halved(call):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor[: BATCH // 2].clone(), call)


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(6, 6))

    def forward(self, x):
        return self.function(x, self.weight).float().square().mean()


def traced(function, shape=(BATCH, 6)):
    return lp.trace(Formula(function), (torch.zeros(shape),), training=True)


def test_a_convolution_has_its_settings_and_says_which_gradients_it_makes():
    model = nn.Sequential(
        nn.Conv2d(4, 4, 3, stride=2, padding=1, groups=4, bias=False), nn.ConvTranspose2d(4, 2, 2, dilation=2)
    )
    graph = lp.trace(model.half(), (torch.zeros(6, 4, 8, 8).half(),), training=True)
    depthwise, backward = sizes(graph, "0/convolution"), sizes(graph, "0/backward.convolution_backward")
    assert [(each.name, each.shape, each.batch_dim, each.is_weight) for each in depthwise.operands] == [
        ("input", (6, 4, 8, 8), 0, False),
        ("weight", (4, 1, 3, 3), None, True),
    ]
    assert (depthwise.results[0].shape, depthwise.results[0].dtype) == ((6, 4, 4, 4), "float16")
    settings = {"stride": (2, 2), "padding": (1, 1), "dilation": (1, 1), "groups": 4, "transposed": False}
    assert dict(depthwise.attributes) == settings
    assert dict(backward.attributes) == settings | {"output_mask": (False, True, False)}
    assert [result and result.shape for result in backward.results] == [None, (4, 1, 3, 3), None]
    assert sizes(graph, "1/convolution").attribute("transposed")
    assert depthwise.bytes_moved == 2 * (6 * 4 * 64 + 36 + 6 * 4 * 16)
    assert graph.sizes_of[graph.index_of("input/input")] == NO_SIZES


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_says_whether_it_is_causal_or_masked(is_causal):
    def attend(x, weight):
        mask = None if is_causal else x[:, :1, :, :5]
        return scaled_dot_product_attention(x * weight[0, 0], x, x, mask, is_causal=is_causal)

    graph = traced(attend, (BATCH, 2, 5, 8))
    for name in ("attention", "backward.attention_backward"):
        row = sizes(graph, name).resized(2)
        assert row.attribute("is_causal") == is_causal and row.operand("key").shape == (2, 2, 5, 8)
        mask = row.operand("attn_mask")
        assert mask is None if is_causal else mask.shape == (2, 1, 5, 5)


def test_reductions_and_views_are_described():
    graph = traced(lambda x, w: (x[..., ::2].sum(1) * w[0, :3].expand(BATCH, 3)) @ w[:, :3].T, (BATCH, 5, 6))
    assert sizes(graph, "sum").attribute("dim") == (1,) and sizes(graph, "sum").operands[0].has_gaps
    rows, repeated = sizes(graph, "mul").operands
    assert (repeated.broadcast, repeated.batch_dim, repeated.nbytes) == ((0,), 0, 12)
    assert not (rows.has_gaps or rows.broadcast or rows.dim_order or repeated.has_gaps)
    assert sizes(graph, "mm").operand("mat2").dim_order == (1, 0)


@pytest.mark.parametrize("name", MODELS)
def test_resized_ops_and_split_tensors_are_those_of_a_smaller_batch(name):
    model, draw = build(name)
    whole, half = (lp.trace(model, *call, training=True) for call in (draw(), halved(draw())))
    assert whole.op_names == half.op_names and len(whole.op_sizes) < whole.num_ops
    for op in np.flatnonzero(whole.sizes_of != NO_SIZES):
        resized, expected = whole.op_sizes[whole.sizes_of[op]].resized(2), half.op_sizes[half.sizes_of[op]]
        assert resized._replace(flops=0) == expected._replace(flops=0), whole.op_names[op]
        assert resized.bytes_moved == half.bytes_moved[op]
        if any(part in resized.op_type for part in ("mm", "convolution", "attention")):
            assert resized.flops == half.flops[op]
    assert (whole.tensor_bytes[whole.tensor_batch_dim == NO_BATCH] > 0).any()
    assert whole.split_batch(2).tensor_bytes.tolist() == 2 * half.tensor_bytes.tolist()
    assert replica_share(whole, 2).tensor_bytes.tolist() == half.tensor_bytes.tolist()


@pytest.mark.parametrize("name", ["gpt2", "resnet", "lstm"])
def test_split_tensors_are_as_large_as_in_the_runtimes_parts(name):
    model, draw = build(name)
    graph, program = trace_program(model, *(call := draw()), training=True)
    part, _ = part_of(find_batch(program, Call.of(model, *call)).analysis, 1)
    made = {op.name: {value.layout.nbytes for value in op.outputs()} for op in part.ops}
    split = replica_share(graph, 2).split_batch(BATCH // 2)
    for producer, size in zip(split.tensor_producer, split.tensor_bytes, strict=True):
        assert size in {0, *made[split.op_names[producer]]}, split.op_names[producer]


def test_a_weights_cast_keeps_its_size_even_if_samples_are_mixed():
    graph = traced(lambda x, w: (x.half() @ w.half()).softmax(0))
    split = graph.split_batch(2)
    made = np.bincount(split.tensor_producer, split.tensor_bytes)
    assert [made[graph.index_of(op)] for op in ("_to_copy", "_to_copy.1", "mean")] == [
        2 * 6 * 2,
        6 * 6 * 2,
        4,
    ]
    mixing = [graph.op_types[op] for op in np.flatnonzero(graph.mixes_samples)]
    assert mixing == ["_softmax", "_softmax_backward_data"]


def test_batch_norm_mixes_samples_only_while_it_trains():
    model, draw = build("resnet")
    graph = lp.trace(model, *draw(), training=True)
    assert graph.mixes_samples.tolist() == ["batch_norm" in kind for kind in graph.op_types]
    assert not lp.trace(model.eval(), *draw(), training=True).mixes_samples.any()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x @ w)[1:].exp() + torch.ones(len(x) - 1, 6),
        lambda x, w: (x @ w) @ x.T,
        lambda x, w: torch.cdist(x @ w, w).exp(),
        lambda x, w: (x @ w).T.flatten()[::3].exp(),
        lambda x, w: (x @ w).sum(0).repeat(len(x), 1) * x.cumsum(0),
    ],
)
def test_no_tensor_that_grows_with_the_batch_is_said_to_lack_it(function):
    small, large = traced(function, (8, 6)), traced(function, (16, 6))
    grows = small.tensor_bytes != large.tensor_bytes
    assert grows.any() and (small.tensor_batch_dim[grows] != NO_BATCH).all()
    for row, other in zip(large.sizes_of, small.sizes_of, strict=True):
        if row != NO_SIZES and (resized := large.op_sizes[row].resized(2)):
            assert resized.bytes_moved == small.op_sizes[other].bytes_moved


def test_an_op_without_a_rule_for_the_batch_is_not_resized():
    graph = traced(lambda x, w: torch.cdist(x @ w, x))
    assert sizes(graph, "_cdist_forward").resized(2) is None
    assert graph.mixes_samples[graph.index_of("_cdist_forward")]


def test_one_sample_does_not_show_where_the_batch_is():
    graph = traced(torch.mm, (1, 6))
    assert (graph.tensor_batch_dim[graph.tensor_bytes > 0] == UNKNOWN_BATCH).all()
    assert sizes(graph, "mm").resized(2) is None and sizes(graph, "mm").resized(1) == sizes(graph, "mm")
