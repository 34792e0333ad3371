import copy
import functools
import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
import torchgen
import yaml
from small_models import MODELS, Function, build
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import laplacer as lp
from laplacer.sources.tracing import trace_program


def group_of(graph, name):
    return graph.group_of[graph.index_of(name)]


def test_a_linear_layer_has_its_textbook_costs():
    model = Function(lambda x, a, b: b(a(x)).sum(), a=nn.Linear(8, 16), b=nn.Linear(16, 4))
    graph = lp.trace(model, torch.zeros(2, 8), training=True, optimizer="momentum")
    op, weights = graph.index_of("parts.b/addmm"), (16 * 4 + 4) * 4
    assert (graph.flops[op], graph.bytes_moved[op]) == (2 * 2 * 16 * 4, weights + (2 * 16 + 2 * 4) * 4)
    assert (graph.weight_bytes[op], graph.state_bytes[op]) == (weights, 3 * weights)
    own = np.array(graph.modules) == "parts.b"
    assert graph.backward[own].tolist() == [False, True, True, True] and len(set(graph.group_of[own])) == 1
    assert graph.gradient_bytes[own].sum() == weights
    assert weights - 16 not in graph.tensor_bytes  # the weight's gradient is no tensor
    assert graph.info["inputs"] == {"x": {"shape": [2, 8], "dtype": "float32"}} and graph.batch_size == 2


def test_a_view_is_no_op_and_its_reader_pays_for_the_whole_tensor():
    graph = lp.trace(Function(lambda x: x.exp().t()[0].unsqueeze(0).sin()), torch.zeros(10, 10))
    assert graph.op_names == ("input/x", "exp", "sin")
    assert graph.tensor_bytes.tolist() == [400, 400, 40] and graph.bytes_moved[2] == 80


def test_an_output_that_is_also_read_lives_to_the_end():
    graph = lp.trace(Function(lambda x: (y := x.exp(), y.sum())), torch.zeros(10))
    unread = np.setdiff1d(range(graph.num_tensors), graph.read_tensor)
    assert graph.tensor_bytes[unread].tolist() == [40, 4]


def test_shared_frozen_and_unused_weights():
    model, draw = build("untidy")
    graph = lp.trace(model, *draw(), training=True)
    assert group_of(graph, "first/addmm") == group_of(graph, "twin/addmm")
    for name in ("frozen/addmm", "unused/resident"):
        assert graph.state_bytes[graph.index_of(name)] == graph.weight_bytes[graph.index_of(name)] == 42 * 4
    assert graph.gradient_bytes.sum() == 4 * (graph.info["parameters"] - 2 * 42)
    assert list(graph.info["inputs"]) == ["batch.x", "batch.y"]


@pytest.mark.parametrize("name", MODELS)
def test_tracing_is_repeatable_neutral_to_the_device_and_leaves_the_model_alone(name):
    model, draw = build(name)
    args, kwargs = draw()
    before = copy.deepcopy(model.state_dict())
    graph, program = trace_program(model, args, kwargs, training=True)
    doubled = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: torch.cat([t, t]), (args, kwargs))
    assert lp.trace(model, *doubled, training=True).op_names == graph.op_names
    assert graph.info["ops_without_formula"] == {}
    for function in {op.function for op in program.ops if isinstance(op.function, torch._ops.OpOverload)}:
        assert not function.is_view and function.name() in ops_for_cuda()
    assert "aten::_scaled_dot_product_flash_attention_for_cpu" not in ops_for_cuda()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    model(*args, **kwargs)


@functools.cache
def ops_for_cuda():
    """A CPU build registers no CUDA kernels, but ships the table that they are generated from."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {
        entry["func"].partition("(")[0]: entry for entry in yaml.load(table.read_text(), yaml.CSafeLoader)
    }

    def runs(entry):
        if "structured_delegate" in entry:
            return runs(entries[entry["structured_delegate"]])
        keys = [key.strip() for group in entry.get("dispatch", ["Composite"]) for key in group.split(",")]
        return (
            any(key == "CUDA" or key.startswith("Composite") for key in keys) or "ufunc_inner_loop" in entry
        )

    return {f"aten::{name}" for name, entry in entries.items() if runs(entry)}


@pytest.mark.parametrize(
    "layer", [nn.Conv2d(4, 6, 3, stride=2), nn.ConvTranspose2d(4, 6, 3), nn.Linear(9, 5)]
)
def test_flops_equal_torchs_own_count(layer):
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), layer), torch.zeros(2, 4, 9, 9)
    with FlopCounterMode(display=False) as counter:
        model(x).mean().backward()
    graph = lp.trace(model, x, training=True)
    products = np.isin(graph.op_types, ["convolution", "convolution_backward", "mm", "addmm"])
    assert graph.flops[products].sum() == counter.get_total_flops()


def test_attention_is_one_op_at_the_half_rate():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval().bfloat16()
    graph = lp.trace(layer, torch.zeros(3, 5, 8, dtype=torch.bfloat16))
    op = graph.index_of("self_attn/attention")
    assert graph.flops[op] == 4 * 3 * 5 * 5 * 8 and graph.half[op] and graph.info["dtype"] == "bfloat16"


def test_an_op_without_a_formula_is_listed():
    graph = lp.trace(Function(lambda x: x.sort().values), torch.zeros(5))
    assert graph.info["ops_without_formula"] == {"sort": 1} and graph.bytes_moved[1] > 0


def test_checkpointed_ops_run_again_in_the_backward_pass():
    model = Function(
        lambda x, a: checkpoint(a, x, use_reentrant=False).sum(), a=nn.Sequential(nn.Linear(3, 3), nn.GELU())
    )
    graph = lp.trace(model, torch.zeros(2, 3), training=True)
    assert graph.backward[np.array(graph.op_types) == "addmm"].tolist() == [False, True]


def test_a_model_too_large_for_memory_is_traced_on_the_meta_device():
    with torch.device("meta"):
        model = Function(
            lambda x, a: nn.functional.cross_entropy(a(x), x.argmax(1)), a=nn.Linear(10**6, 10**6)
        )
        graph = lp.trace(model, torch.zeros(2, 10**6), training=True)
    assert graph.gradient_bytes.sum() == 4 * (10**12 + 10**6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_part_is_refused():
    with pytest.raises(lp.LaplacerError, match="TorchScript"):
        lp.trace(nn.Sequential(torch.jit.script(nn.Linear(3, 3))), torch.zeros(2, 3))


def test_a_data_dependent_branch_is_refused_with_its_line():
    def branching(x):
        if x.sum() > 0:
            return x
        return -x

    line = inspect.getsourcelines(branching)[1] + 1
    with pytest.raises(lp.LaplacerError, match=rf"test_tracing.py, line {line} \(`if x.sum.*data-dependent"):
        lp.trace(Function(branching), torch.zeros(2))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (
            Function(lambda x: torch.ones(x.long().sum().item())),
            {},
            "'ones' is data-dependent and has no upper",
        ),
        (Function(lambda x: x[: int(x.sum())]), {}, "line .* needs a tensor's value"),
        (Function(lambda x: object()), {}, "returns a object"),
        (nn.Linear(5, 5), {}, "Check that the model runs"),
        (Function(lambda x: x.to_sparse()), {}, "makes a sparse tensor"),
        (nn.LazyLinear(5), {}, "no shape yet"),
        (nn.ReLU(), {"training": True}, "no output depends on a trainable weight"),
        (nn.ReLU(), {"training": True, "optimizer": "adan"}, "Did you mean 'adam'"),
        (nn.ReLU(), {"kwargs": {"extra": np.zeros(2)}}, "'extra' is a ndarray"),
        (torch.sin, {}, "Give a torch.nn.Module"),
    ],
)
def test_what_cannot_be_traced_is_refused(model, options, message):
    with pytest.raises(lp.LaplacerError, match=message):
        lp.trace(model, torch.zeros(2, 3), **options)
    assert torch.backends.mkldnn.enabled and not torch.compiler.is_exporting()
