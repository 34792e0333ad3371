"""Plans under autocast, against plain PyTorch with CUDA's casts written out."""

import copy
import warnings

import pytest
import torch
from small_models import MODELS, accumulate, build, random_plan
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import laplacer as lp

CORES = ["cpu:0", "cpu:1"]


class Mixed(nn.Module):
    def __init__(self, weight=1.0, recomputes=False):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)
        self.weight, self.recomputes = weight, recomputes

    def body(self, x):
        return self.last(self.norm(self.first(x))).softmax(-1)

    def forward(self, x):
        scores = checkpoint(self.body, x, use_reentrant=False) if self.recomputes else self.body(x)
        return functional.mse_loss(scores, x) * self.weight

    def as_on_cuda(self, x, dtype):
        def linear(layer, values):
            return functional.linear(values.to(dtype), layer.weight.to(dtype), layer.bias.to(dtype))

        scores = linear(self.last, self.norm(linear(self.first, x).float())).float().softmax(-1)
        return functional.mse_loss(scores, x) * self.weight


def placed_and_reference(autocast, **settings):
    torch.manual_seed(0)
    model, x = Mixed(**settings), torch.randn(4, 8)
    reference, graph = copy.deepcopy(model), lp.trace(model, x, training=True, autocast=autocast)
    return lp.apply(model, random_plan(graph, 2), CORES), reference, x


def gradients(model):
    return [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("inside_autocast", [False, True])
@pytest.mark.parametrize("recomputes", [False, True])
def test_a_plan_runs_under_the_autocast_that_it_was_traced_with(inside_autocast, recomputes):
    placed, reference, x = placed_and_reference("bfloat16", recomputes=recomputes)
    (expected := reference.as_on_cuda(x, torch.bfloat16)).backward()
    with torch.autocast("cpu", enabled=inside_autocast), warnings.catch_warnings(action="error"):
        losses = [placed.step(x), placed(x)]
    torch.testing.assert_close([*losses, *gradients(placed)], [expected] * 2 + gradients(reference))
    assert expected != reference(x)


def test_another_autocast_around_the_call_is_ignored_with_a_warning():
    placed, reference, x = placed_and_reference(None)
    with torch.autocast("cuda", enabled=False), pytest.warns(UserWarning, match="autocast='float16'"):
        torch.set_autocast_enabled("cuda", True)
        torch.testing.assert_close(placed.step(x), reference(x))


def test_cpu_autocast_around_the_trace_keeps_the_cpus_rules():
    with torch.autocast("cpu"):
        placed, reference, x = placed_and_reference(None)
        expected = reference(x)
    torch.testing.assert_close(placed.step(x), expected, rtol=0, atol=0)
    assert "bfloat16 autocast by the CPU's rules" in str(placed.plan)


def test_a_scaler_saves_the_gradients_that_float16_would_lose():
    placed, reference, x = placed_and_reference("float16", weight=1e-7)
    with pytest.warns(UserWarning, match="grad_scaler"):
        placed.step(x)
    assert not any(gradient.any() for gradient in gradients(placed))
    scalers = [torch.amp.GradScaler("cpu", 2.0**20, growth_interval=1) for _ in range(2)]
    optimizers = [torch.optim.SGD(each.parameters(), lr=1e5) for each in (placed, reference)]
    placed.grad_scaler = scalers[0]
    for _ in range(3):
        scalers[1].scale(expected := reference.as_on_cuda(x, torch.float16)).backward()
        with warnings.catch_warnings(action="error"):
            torch.testing.assert_close(placed.step(x), expected, rtol=1e-5, atol=0)
        torch.testing.assert_close(gradients(placed), gradients(reference), rtol=1e-3, atol=1e-7)
        assert all(gradient.any() for gradient in gradients(placed))
        for scaler, optimizer in zip(scalers, optimizers, strict=True):
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    torch.testing.assert_close(placed.state_dict(), reference.state_dict())
    placed.grad_scaler = 128
    with pytest.raises(lp.LaplacerError, match="grad_scaler = 128"):
        placed.step(x)


@pytest.mark.filterwarnings("ignore:.*splitting the batch")
@pytest.mark.parametrize("name", MODELS)
def test_scaled_micro_batches_under_autocast_stay_near_float32(name):
    model, draw = build(name)
    reference, (args, kwargs) = copy.deepcopy(model), draw()
    graph = lp.trace(model, args, kwargs, training=True, autocast="float16")
    placed = lp.apply(model, random_plan(graph, 2, microbatches=2), CORES)
    placed.grad_scaler = torch.amp.GradScaler("cpu", 64.0)
    expected = accumulate(reference, args, kwargs, 2)
    torch.testing.assert_close(placed.step(*args, **kwargs), expected, rtol=5e-3, atol=0)
    own, plain = (torch.cat([g.flatten() for g in gradients(m) if g is not None]) for m in (model, reference))
    assert 0 < (own / 64 - plain).norm() < 0.03 * plain.norm()
