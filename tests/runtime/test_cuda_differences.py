"""Where the CPU's kernels and CUDA's differ, a trace holds CUDA's, and the CPU can still run it."""

import copy

import pytest
import torch
from small_models import Function, random_plan
from torch import nn
from torch.utils.checkpoint import checkpoint

import laplacer as lp
from laplacer.runtime import execution
from laplacer.runtime.devices import check_present
from laplacer.sources.tracing import trace_program

LAYERS = {
    "layer norm": nn.LayerNorm(4),
    "plain layer norm": nn.LayerNorm(4, elementwise_affine=False),
    "instance norm": nn.InstanceNorm2d(4),
    "frozen batch norm": nn.BatchNorm2d(4).eval(),
    "group norm": nn.GroupNorm(2, 4),
    "rms norm": nn.RMSNorm((4, 4)),
    "plain rms norm": nn.RMSNorm(4, elementwise_affine=False),
    "log sigmoid": nn.LogSigmoid(),
    "softmax to float32": Function(lambda x: x.softmax(-1, dtype=torch.float32)),
}


def around(layer, dtype):
    """The layer gets its input with the channels last, and runs again in the backward pass."""

    def forward(x, first, layer):
        return checkpoint(layer, first(x).permute(0, 3, 1, 2), use_reentrant=False).float().exp().mean()

    torch.manual_seed(0)
    model = Function(forward, first=nn.Linear(4, 4), layer=copy.deepcopy(LAYERS[layer]))
    return model.to(dtype), torch.randn(4, 4, 4, 4).to(dtype)


def ops_of(layer, part_of_kind):
    program = trace_program(*around(layer, torch.float16), None, training=True)[1]
    return [op for op in program.ops if part_of_kind in op.kind]


def test_group_norm_never_gets_the_channels_last():
    forward, _, backward = ops_of("group norm", "group_norm")
    assert all(ref.layout.empty("meta").is_contiguous() for ref in (forward.args[0], *backward.args[:2]))


@pytest.mark.parametrize("layer", ["layer norm", "plain layer norm", "instance norm", "rms norm"])
def test_a_16_bit_norm_is_one_op_with_float32_statistics(layer):
    _, again, backward = ops_of(layer, "_norm")
    assert {value.layout.dtype for value in again.results[1:]} == {torch.float32}
    assert set(again.results[1:]) < set(backward.reads())


def test_log_sigmoid_keeps_no_buffer_and_softmax_no_float32_copy():
    assert all(op.results[1] is None for op in ops_of("log sigmoid", "log_sigmoid_forward"))
    assert ops_of("softmax to float32", "_softmax")[0].args[0].layout.dtype == torch.float16


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_cpu_gives_results_of_the_traced_sizes_and_the_right_gradients(layer, dtype):
    model, x = around(layer, dtype)
    (expected := (reference := copy.deepcopy(model))(x)).backward()

    class Sizes(execution.Watcher):
        def after(self, task, tensors):
            assert all(
                (tensors[out].shape, tensors[out].dtype) == out.layout[::2] for out in task.op.outputs()
            )

    graph = lp.trace(model, x, training=True)
    assert graph.info["batch"]["split"] == "exact"
    placed = lp.apply(model, random_plan(graph, 2, microbatches=2), ["cpu:0", "cpu:1"])
    close = {"rtol": 0.01, "atol": 2e-3} if dtype == torch.float16 else {}
    with execution.watched(Sizes()):
        torch.testing.assert_close(placed.step(x), expected, **close)
    torch.testing.assert_close(*([w.grad for w in m.parameters()] for m in (model, reference)), **close)


def test_a_literal_on_the_gpu_is_a_constant_on_the_cpu():
    model = Function(lambda x: x * torch.tensor([1.0, 2.0], device="cuda") + torch.arange(2, device="cuda"))
    graph, program = trace_program(model, torch.ones(2), None, training=False)
    assert [value.constant.device.type for value in program.state] == ["cpu"]
    assert lp.apply(model, random_plan(graph, 1), ["cpu"])(torch.ones(2)).tolist() == [1, 3]


def test_a_gpu_that_this_torch_has_no_kernels_for_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5 * device.index))
    check_present(torch.device("cuda:1"))
    with pytest.raises(lp.LaplacerError, match=r"capability 7\.0.* from 7\.5 on"):
        check_present(torch.device("cuda:0"))
