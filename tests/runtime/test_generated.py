"""The code that a plan becomes, and what is kept from one step to the next."""

import copy

import pytest
import torch
from small_models import Function, assert_trains_alike, random_plan
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import laplacer as lp
from laplacer.runtime import fingerprints, generated
from laplacer.runtime.bindings import fastest_call
from laplacer.runtime.call_reader import CallReader
from laplacer.sources.tracing.autocast import Autocast
from laplacer.sources.tracing.calls import Call
from laplacer.sources.tracing.program import Op, Ref, TensorLayout, Value

aten = torch.ops.aten
X = torch.linspace(-1, 1, 16).view(4, 4)
AWKWARD = "a'b\"\n{0}) \\"


def place(model, training=True, devices=("cpu", "cpu")):
    return lp.apply(model, random_plan(lp.trace(model, X, training=training), len(devices)), devices)


def gradients(model):
    return [weight.grad for weight in model.parameters()]


@pytest.fixture
def sources(monkeypatch):
    found = []
    monkeypatch.setattr(
        generated, "compile", lambda text, *rest: found.append(text) or compile(text, *rest), raising=False
    )
    return found


def test_tensors_pass_between_the_pieces_of_a_long_function(monkeypatch, sources):
    monkeypatch.setattr(generated, "LONGEST_FUNCTION", 7)
    assert_trains_alike("untidy", ["cpu:0", "cpu:1"], microbatches=2)
    assert len(sources) > 20 and max(text.count("\n") for text in sources) < 100


def test_no_text_of_the_models_is_in_the_source_and_an_error_still_names_the_op(sources):
    with torch.library._scoped_library("spelling", "DEF") as library:
        library.define("shift(Tensor x, str note, *, float lambda=0.) -> Tensor")

        def shift(x, note, **named):
            if x.isnan().any():
                raise ValueError(note)
            return x + len(note) + named["lambda"]

        library.impl("shift", shift, "CPU")
        library.impl("shift", lambda x, *_, **__: torch.empty_like(x), "Meta")
        model = nn.Sequential()
        model.add_module(AWKWARD, Function(lambda x: torch.ops.spelling.shift(x, AWKWARD, **{"lambda": 2.0})))
        placed = place(model, training=False)
        torch.testing.assert_close(placed(X), X + len(AWKWARD) + 2)
        with pytest.raises(ValueError) as error:
            placed(X * torch.nan)
    assert error.value.__notes__[0].startswith(f"in op {AWKWARD + '/shift'!r} on device")
    assert sources and not any(word in "".join(sources) for word in ("a'b", "lambda", "shift"))


def ref(*shape):
    layout = TensorLayout.of(torch.empty(shape))
    return Ref(Value(layout), layout)


@pytest.mark.parametrize(
    ("function", "args", "is_bound"),
    [
        (aten.add.Tensor, (ref(2), ref(2)), True),
        (aten.sum.dim_IntList, (ref(2, 2), [0], True), True),
        (aten.relu_.default, (ref(2),), True),
        (aten.mul.Scalar, (ref(2), 2.0), False),  # `torch.mul` would take another overload
        (aten.threshold_backward.default, (ref(2), ref(2), 0), False),  # it has no binding
    ],
)
def test_a_binding_is_used_only_if_it_makes_the_same_call(function, args, is_bound):
    chosen, calls = fastest_call(function, Op("", function, args)), []

    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args, **kwargs or {})

    given = [torch.ones(item.layout.shape) if isinstance(item, Ref) else item for item in args]
    with Calls():
        chosen(*given)
    assert calls == [function] and (chosen is not function._op) == is_bound


def test_a_cells_gates_are_written_in_place_without_touching_each_other():
    model = Function(lambda x, a, b: b(x, a(x)[0]).square().mean(), a=nn.LSTMCell(4, 4), b=nn.GRUCell(4, 4))
    (expected := (reference := copy.deepcopy(model))(X)).backward()
    torch.testing.assert_close((place(model).step(X), gradients(model)), (expected, gradients(reference)))


def test_ops_that_read_only_a_shape():
    def forward(x):
        x = x.t()
        drawn = torch.rand_like(x), torch.randn_like(x)
        filled = torch.full_like(x, 2, dtype=torch.long), x.new_full((2,), 0.5), x.new_ones(3), x.new_zeros(1)
        return drawn, (*filled, torch.zeros_like(x), torch.ones_like(x), x.new_empty(4, 4).copy_(x))

    (uniform, normal), filled = place(Function(forward), training=False)(X)
    torch.testing.assert_close(filled, forward(X)[1], check_stride=True)
    assert 0 <= uniform.min() < uniform.max() < 1 and normal.min() < 0


def test_weights_with_equal_gradients_do_not_share_them():
    def forward(x, parts):
        return ((parts[0] + parts[1] + parts[2].t()) * x).sum()

    model = Function(forward, parts=nn.ParameterList(torch.randn(4, 4) for _ in range(3)))
    reference, placed = copy.deepcopy(model), place(model)
    for _ in range(2):
        placed.step(X)
        reference(X).backward()
    torch.testing.assert_close(gradients(model), gradients(reference), check_stride=True)


def test_autograd_learns_of_a_write_to_a_buffer():
    model = Function(lambda x, norm: norm(x).sum(), norm=nn.BatchNorm1d(4))
    placed, weight = place(model, devices=["cpu"]), torch.ones(4, requires_grad=True)
    product = (weight * model.parts.norm.running_mean).sum()
    placed.step(X)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def two_layers():
    torch.manual_seed(0)
    return Function(lambda x, a, b: b(a(x)).square().mean(), a=nn.Linear(4, 4), b=nn.Linear(4, 4))


def test_an_untouched_model_is_not_walked_and_its_code_is_made_once(monkeypatch, sources):
    model = two_layers()
    placed, optimizer = place(model), torch.optim.SGD(model.parameters(), 0.1)
    for mode in (True, False):
        placed.train(mode).step(X)
    sources.clear()
    monkeypatch.setattr(fingerprints.Fingerprint, "taken_again", None)
    for model.steps in range(4):
        optimizer.step()
        torch.testing.assert_close(placed.train(model.steps % 2 == 0).step(X), model(X))
    assert not sources


CHANGES = {
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(4, 4))),
    "new values": lambda layer: setattr(layer.weight, "data", torch.ones(4, 4)),
    "new strides": lambda layer: setattr(layer.weight, "data", layer.weight.data.t()),
    "frozen": lambda layer: layer.weight.requires_grad_(False),
    "gradient hook": lambda layer: layer.weight.register_hook(lambda gradient: gradient.t()),
    "forward hook": lambda layer: layer.register_forward_hook(lambda module, inputs, output: output.t()),
    "new class": lambda layer: setattr(layer, "__class__", Transposed),
    "own forward": lambda layer: setattr(layer, "forward", lambda x: Transposed.forward(layer, x)),
}


class Transposed(nn.Linear):
    def forward(self, x):
        return nn.Linear.forward(self, x).t()


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_several_steps_is_seen(change):
    model, reference = two_layers(), two_layers()
    placed = place(model)
    for _ in range(2):
        placed.step(X)
    placed.zero_grad()
    for each in (model, reference):
        CHANGES[change](each.parts.a)
    (expected := reference(X)).backward()
    torch.testing.assert_close((placed.step(X), gradients(model)), (expected, gradients(reference)))


def test_calls_that_are_nested_alike_get_their_own_leaves():
    class Model(nn.Module):
        config = None

        def forward(self, x, extra=None, use_cache=True):
            raise NotImplementedError

    model, reader = Model(), CallReader()
    for args, kwargs in 2 * [
        ((1,), {}),
        ((2,), {}),
        ((), {"extra": 3, "x": 4}),
        ((), {"x": 5, "extra": 6}),
        (([7, {"b": 8, "a": None}],), {"use_cache": True}),
        (((7, {"b": 9, "a": "text"}),), {"use_cache": False}),
        ((torch.Size([1, 2]), {}), {}),
    ]:
        assert reader.read(model, args, kwargs, Autocast(), None) == Call.of(model, args, kwargs)
