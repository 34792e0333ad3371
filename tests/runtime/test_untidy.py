"""What real models do besides calling layers."""

import copy
import functools
import random
from collections import UserDict
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from small_models import accumulate, random_plan
from torch import nn
from torch.utils.checkpoint import checkpoint

import laplacer as lp
from laplacer.runtime import traces

X = torch.linspace(-1, 1, 16).view(4, 4)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.a, self.b = function, nn.Linear(4, 4), nn.Linear(4, 4)
        self.scale, self.mask = 1.0, torch.ones(4)
        self.register_buffer("average", torch.zeros(4))
        self.register_buffer("earlier", torch.zeros(4))

    def forward(self, *args):
        return self.function(self, *args)


def place(model, *args, microbatches=1):
    plan = random_plan(lp.trace(model, args, training=True), 2, 0, microbatches)
    return lp.apply(model, plan, ["cpu:0", "cpu:1"])


def plain(m, x):
    return (m.b(m.a(x) * m.mask) * m.scale).square().mean()


def assigns_data(m, x):
    m.average.data = m.average / 2 + x.mean(0)
    m.a.weight.data = m.a.weight.data / 2
    return plain(m, x + m.average)


def shifts_buffers(m, x):
    m.earlier, m.average = m.average, m.average + x.mean(0)
    return plain(m, x + m.earlier)


def reentrant(m, x):
    return checkpoint(m.b, m.a(x), use_reentrant=True).square().mean()


def likelihood(m, x):
    return -torch.distributions.Normal(m.a(x), m.b(x).exp()).log_prob(x).mean()


@pytest.mark.parametrize("function", [assigns_data, shifts_buffers, reentrant, likelihood])
@pytest.mark.parametrize("microbatches", [1, 2])
def test_gradients_and_state_match_the_unplaced_model(function, microbatches):
    model, reference = Model(function), Model(function)
    for each in (model, reference):
        each.a.bias.register_hook(lambda gradient: gradient * torch.tensor([1.0, 0, 2, 0]))
    placed = place(model, X, microbatches=microbatches)
    for _ in range(2):
        torch.testing.assert_close(placed.step(X), accumulate(reference, (X,), {}, microbatches))
    torch.testing.assert_close(*([w.grad for w in each.parameters()] for each in (model, reference)))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@dataclass(frozen=True, slots=True)
class Pair:
    extras: object
    loss: torch.Tensor


def test_dataclasses_and_mappings_of_any_class_go_in_and_come_out():
    model = Model(lambda m, batch: Pair(UserDict(logits=m.a(batch["in"].x)), plain(m, batch["in"].x)))
    batch = UserDict({"in": SimpleNamespace(x=X, name="first")})
    placed, expected = place(model, batch, microbatches=2), model(batch)
    result = placed(batch)
    assert (type(result), type(result.extras)) == (Pair, UserDict)
    torch.testing.assert_close(result.extras["logits"], expected.extras["logits"])
    torch.testing.assert_close(placed.step(batch), expected.loss)
    assert list(placed.plan.graph_info["inputs"]) == ["args0.in.x"]


def test_attributes_and_hooks_that_change_between_steps_are_seen():
    model = Model(plain)
    placed = place(model, X)
    for change in (lambda: setattr(model, "scale", 3.0), lambda: model.mask.mul_(2)):
        placed.step(X)
        change()
        torch.testing.assert_close(placed.step(X), model(X))
    model.a.register_forward_hook(lambda module, inputs, output: -output)
    with pytest.raises(lp.LaplacerError, match=r"neg.* is in only one"):
        placed.step(X)


def test_tracing_again_and_again_is_warned_of(monkeypatch):
    monkeypatch.setattr(traces, "MAX_KEPT", 1)
    placed = place(Model(plain), X)
    placed.step(X)
    with pytest.warns(UserWarning, match="traced over 1 times"):
        placed.step(X[:2])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: (setattr(m, "scale", m.scale + 1), plain(m, x)), "changes scale"),
        (lambda m, x: (setattr(m, "mask", m.mask * 2), plain(m, x)), "changes mask"),
        (lambda m, x: plain(m, x * random.random()), "Python's or NumPy's generator"),
        (lambda m, x: {"aux": m.a(x).sum(), "total": plain(m, x)}, "only 'aux' is trained on"),
    ],
)
def test_what_a_plan_cannot_follow_is_warned_of(function, message):
    placed = place(Model(function), X)
    with pytest.warns(UserWarning, match=message):
        placed.step(X)


def test_a_cache_keeps_no_tensor_of_a_trace():
    ramp = functools.cache(lambda: torch.arange(4.0))
    model = Model(lambda m, x: plain(m, x + ramp()))
    torch.testing.assert_close(place(model, X).step(X), model(X))


def test_a_cache_out_of_reach_that_an_earlier_trace_filled_is_named(monkeypatch):
    monkeypatch.setattr(random, "ramp", functools.cache(lambda: torch.arange(4.0)), raising=False)
    placed = place(Model(lambda m, x: plain(m, x + random.ramp())), X)
    with pytest.raises(lp.LaplacerError, match="an earlier trace left in a cache"):
        placed.step(X)


def test_an_input_may_be_left_out_or_added_if_nothing_reads_it():
    model = Model(lambda m, x, shift=0, ignored=None: plain(m, x + shift))
    with_shift, without = place(model, X, X), place(model, X)
    torch.testing.assert_close(with_shift.step(X), model(X))
    torch.testing.assert_close(with_shift.step(X, X, X), model(X, X))
    with pytest.raises(lp.LaplacerError, match="no input 'args1'"):
        without.step(X, X)


def test_a_deep_copy_has_weights_of_its_own():
    placed = place(Model(plain), X)
    before = placed.step(X)
    twin = copy.deepcopy(placed)
    nn.init.zeros_(twin.b.weight)
    torch.testing.assert_close(twin.step(X), twin.b.bias.square().mean())
    assert placed.step(X) == before


def test_a_placed_model_is_not_moved_or_cast():
    placed = place(Model(plain), X)
    with pytest.raises(lp.LaplacerError, match="cannot be moved or cast"):
        placed.half()
    assert placed.a.weight.dtype == torch.float32
