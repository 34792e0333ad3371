"""Recurrent layers and batch norm: on the CPU against eager PyTorch, and with stand-ins for cuDNN."""

import copy

import pytest
import torch
from small_models import Function, random_plan
from torch import nn
from torch.utils.checkpoint import checkpoint

import laplacer as lp
from laplacer.runtime import portable_ops, profiling, statements
from laplacer.sources.tracing import neutral_ops, recurrent_kernels

pytestmark = pytest.mark.filterwarnings("ignore:.*_flat_weights", "ignore:LSTM with projections")
CORES = ["cpu:0", "cpu:1"]
X = torch.linspace(-1, 1, 60).view(5, 4, 3).sin()


def outputs(x, layer):
    return layer(x)[0].square().mean()


def last_states(x, layer):
    return sum(state.square().mean() for state in torch.utils._pytree.tree_leaves(layer(x)[1]))


def decodes(x, layer):
    return layer(x, layer(x)[1])[0].square().mean()


def recomputes(x, layer):
    return checkpoint(outputs, x, layer, use_reentrant=False)


def penalizes_gradients(x, layer):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)[0].square().mean()


def partly_frozen():
    layer = nn.LSTM(3, 4)
    layer.weight_hh_l0.requires_grad_(False)
    return layer


CASES = {
    "lstm": (outputs, lambda: nn.LSTM(3, 4, 2)),
    "projections": (decodes, lambda: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2)),
    "last states": (last_states, lambda: nn.LSTM(3, 4, 2, bias=False)),
    "gru": (decodes, lambda: nn.GRU(3, 4, 2, bidirectional=True)),
    "relu": (outputs, lambda: nn.RNN(3, 4, nonlinearity="relu")),
    "checkpoint": (recomputes, lambda: nn.RNN(3, 4, 2)),
    "frozen": (outputs, partly_frozen),
    "weight norm": (outputs, lambda: nn.utils.parametrizations.weight_norm(nn.GRU(3, 4), "weight_hh_l0")),
}


def model_of(function, layer):
    torch.manual_seed(0)
    return Function(function, layer=layer())


def assert_steps_alike(model, reference, plan, x=X, **close):
    placed = lp.apply(model, plan, CORES)
    for _ in range(2):
        (expected := reference(x)).backward()
        torch.testing.assert_close(placed.step(x), expected, **close)
    torch.testing.assert_close(*([w.grad for w in m.parameters()] for m in (model, reference)), **close)
    return placed


@pytest.mark.parametrize("case", CASES)
def test_a_recurrent_layer_is_one_op_that_trains_alike_on_parts_of_the_batch(case):
    model, reference = (model_of(*CASES[case]) for _ in range(2))
    graph = lp.trace(model, X, training=True)
    assert not {"sigmoid_", "tanh", "tanh_", "relu", "addmm"} & set(graph.op_types)
    assert (graph.info["batch"]["dim"], graph.info["batch"]["split"]) == (1, "exact")
    assert_steps_alike(model, reference, random_plan(graph, 2, microbatches=2))


def test_a_gradient_penalty_gets_its_second_derivative():
    model, reference = (model_of(penalizes_gradients, lambda: nn.GRU(3, 4)) for _ in range(2))
    assert_steps_alike(model, reference, random_plan(lp.trace(model, X[:2], training=True), 2), X[:2])


def test_under_autocast_the_whole_layer_is_in_16_bits():
    model, reference = (model_of(recomputes, lambda: nn.GRU(3, 4)) for _ in range(2))
    graph = lp.trace(model, X, training=True, autocast="bfloat16")
    assert all(graph.half[op] for op, kind in enumerate(graph.op_types) if "gru" in kind)
    assert_steps_alike(model, reference, random_plan(graph, 2), rtol=0.05, atol=0.01)


def test_layers_can_be_placed_apart_with_dropout_between_them():
    model = model_of(outputs, lambda: nn.LSTM(3, 4, 2, dropout=0.5))
    graph = lp.trace(model, X, training=True)
    layers = [op for op, kind in enumerate(graph.op_types) if kind == "lstm"]
    assert len(set(graph.group_of[layers])) == 2 and graph.op_types.count("native_dropout") == 1
    assert graph.flops[layers].tolist() == [2 * 20 * 16 * (3 + 4), 2 * 20 * 16 * (4 + 4)]
    placed = lp.apply(model, random_plan(graph, 2), CORES)
    assert placed.step(X) != placed.step(X)
    torch.testing.assert_close(placed.eval()(X), model(X))


def test_a_gpu_takes_a_layers_steps_one_after_another():
    def seconds(length, batch):
        graph = lp.trace(
            model_of(outputs, lambda: nn.LSTM(3, 4)), torch.ones(length, batch, 3), training=True
        )
        cluster = lp.Cluster([{"kind": "A100", "host_overhead": 0}])
        return lp.Simulator(graph, cluster).step_times([[0] * graph.num_groups])[0]

    assert seconds(200, 2) > 10 * seconds(2, 200)


def test_a_plan_with_an_op_for_each_step_still_applies_and_resolves(monkeypatch):
    model, reference = (model_of(outputs, lambda: nn.LSTM(3, 4)) for _ in range(2))
    with monkeypatch.context() as earlier:
        earlier.setattr(neutral_ops, "RECURRENT", ())
        unrolled = lp.trace(model, X[:2], training=True)
    plans = (random_plan(unrolled, 2, seed) for seed in range(20))
    plan = next(p for p in plans if len(set(lp.apply(model, p, CORES).state_devices.values())) == 2)
    assert_steps_alike(model, reference, plan, X[:2])
    graph = lp.trace(model, X[:2], training=True)
    assert "lstm" in graph.op_types and len(plan.resolve(graph)[0]) == graph.num_groups
    with torch.backends.cudnn.flags(enabled=False):
        assert lp.trace(model, X[:2], training=True).op_names == unrolled.op_names


@pytest.mark.parametrize("case", ["projections", "weight norm"])
def test_weights_go_into_one_buffer_for_cudnn(case, monkeypatch):
    """Parameters go there once for each layer, and a weight that `forward` computes at each step."""
    model, reference = (model_of(*CASES[case]) for _ in range(2))
    layer, seen = model.parts.layer, []

    def flatten(weights, *settings):
        buffer = torch.cat([weight.flatten() for weight in weights])
        for weight, piece in zip(weights, buffer.split([w.numel() for w in weights]), strict=True):
            weight.set_(piece.view_as(weight))
        seen.append(settings)

    monkeypatch.setattr(recurrent_kernels, "_goes_to_cudnn", lambda _: True)
    monkeypatch.setattr(recurrent_kernels, "flatten_for_cudnn", flatten)
    monkeypatch.setattr(recurrent_kernels.cudnn_rnn, "get_cudnn_mode", str)
    assert_steps_alike(model, reference, random_plan(lp.trace(model, X, training=True), 2))
    # In the order of `RNNBase.flatten_parameters`.
    first = 4 + bool(layer.proj_size), 3, layer.mode, 4, layer.proj_size, 1, False, layer.bidirectional
    assert len(seen) == 2 and seen[0] == first
    assert len({weight.untyped_storage().data_ptr() for weight in layer.parameters()}) == (
        2 if case == "projections" else 5
    )


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    gpu = torch.device("cuda", 0)
    for module in (statements, profiling):
        monkeypatch.setattr(module, "function_on", lambda _, op: portable_ops.function_on(gpu, op))


def normalized(training):
    def forward(x, first, norm):
        return norm(first(x)[..., ::2]).exp().mean()

    torch.manual_seed(0)
    model = Function(forward, first=nn.Conv1d(4, 4, 1), norm=nn.BatchNorm1d(4).train(training))
    return model, copy.deepcopy(model), random_plan(lp.trace(model, X, training=True), 2)


@pytest.mark.parametrize("training", [True, False])
def test_on_a_gpu_pytorch_chooses_batch_norms_kernel(training, as_on_a_gpu):
    model, reference, plan = normalized(training)
    placed = assert_steps_alike(model, reference, plan)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    one_thread = lp.apply(model, random_plan(lp.trace(model, X, training=True), 1), ["cpu"])
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(one_thread.step(X), placed.step(X))
    called = {event.name.removeprefix("aten::") for event in profile.events()}
    assert {"_batch_norm_impl_index", "convolution", "convolution_backward"} <= called


@pytest.fixture
def reserves(as_on_a_gpu, monkeypatch):
    """Stands in for cuDNN's batch norm, and lists the reserve spaces that it made and was given."""
    forward, backward = portable_ops.batch_norm_by_backend, portable_ops.batch_norm_backward_by_backend
    made, given = [], []

    def cudnn_forward(values, *args):
        made.append(torch.empty(7, dtype=torch.uint8))
        return *forward(values.contiguous(), *args)[:3], made[-1], 1

    def cudnn_backward(backend, values, *args):
        assert backend == 1 and values.is_contiguous()
        given.append(args[-1])
        return backward(0, values, *args)

    monkeypatch.setattr(portable_ops, "batch_norm_by_backend", cudnn_forward)
    monkeypatch.setattr(portable_ops, "batch_norm_backward_by_backend", cudnn_backward)
    return made, given


def test_cudnns_reserve_space_reaches_its_backward_pass(reserves):
    made, given = reserves
    assert_steps_alike(*normalized(True))
    assert len(made) == 2 and list(map(id, made)) == list(map(id, given))


@pytest.mark.parametrize("training", [True, False])
def test_a_profile_times_the_backward_kernel_that_a_step_would_run(training, reserves):
    graph = profiling.profile(normalized(training)[0], X, training=True, repeats=1)
    assert not graph.info["profile"]["not_measured"] and bool(reserves[1]) == training
