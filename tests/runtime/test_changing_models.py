"""A placed model follows what happens to its model, or says that it cannot."""

import copy
import enum
import functools
import itertools
import random
import threading
import warnings
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from small_models import random_plan
from torch import nn
from torch._subclasses import FakeTensor

import laplacer as lp
from laplacer.runtime import scheduled_call

X = torch.linspace(-1, 1, 16).view(4, 4)
SCALE, SEEN = 1.0, []
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Level(enum.Enum):
    LOW, HIGH = 1.0, 2.0


@dataclass(slots=True)
class Settings:
    scale: float = 1.0


class Options(dict):
    scale = 1.0


class Trainer:
    def __init__(self):
        self.scale, self.steps, self.data = 1.0, 0, []


class Model(nn.Module):
    shared = 1.0

    def __init__(self, function, held=None):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.held, self.a, self.b = function, held, nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("later", None)

    def forward(self, x):
        return self.b(self.function(self, self.a(x))).square().mean()


def place(model):
    return lp.apply(model, random_plan(lp.trace(model, X, training=True), 2), ["cpu:0", "cpu:1"])


def replaced(value):
    return lambda m: setattr(m, "held", value)


def times(scale):
    return lambda: scale


# What the model holds, how `forward` reads a number from it, and the change.
CHANGES = {
    "list": ([1.0], lambda held: held[0], lambda m: m.held.insert(0, 2.0)),
    "nested dict": ({"a": {"b": 1.0}}, lambda held: held["a"]["b"], lambda m: m.held["a"].update(b=2.0)),
    "tuple": ((1.0,), lambda held: held[0], replaced((2.0,))),
    "set": ({"a"}, len, lambda m: m.held.add("b")),
    "NumPy number": (np.float32(1), float, replaced(np.float32(2))),
    "NumPy array": (np.ones(2), lambda held: held.sum(), lambda m: m.held.fill(2)),
    "enum": (Level.LOW, lambda held: held.value, replaced(Level.HIGH)),
    "function": (times(1.0), lambda held: held(), replaced(times(2.0))),
    "partial": (functools.partial(float, 1), lambda held: held(), replaced(functools.partial(float, 2))),
    "namespace": (SimpleNamespace(x=1.0), lambda held: held.x, lambda m: setattr(m.held, "x", 2.0)),
    "slots": (Settings(), lambda held: held.scale, lambda m: setattr(m.held, "scale", 2.0)),
    "dict's attribute": (Options(), lambda held: held.scale, lambda m: setattr(m.held, "scale", 2.0)),
    "none": (None, lambda held: held or 1.0, replaced(2.0)),
    "tensor in a list": ([torch.ones(4)], lambda held: held[0], lambda m: m.held[0].mul_(2)),
    "tensor's data": (torch.ones(4), lambda held: held, lambda m: m.held.data.mul_(2)),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_in_what_the_model_holds_is_followed(case):
    held, read, change = CHANGES[case]
    model = Model(lambda m, h: h * read(m.held), copy.deepcopy(held))
    placed = place(model)
    before = placed.step(X)
    change(model)
    torch.testing.assert_close(placed.step(X), model(X))
    assert placed.step(X) != before


def test_globals_closures_classes_and_new_attributes_are_followed(monkeypatch):
    enclosed = 1.0
    model = Model(lambda m, h: h * (SCALE * enclosed * m.shared * getattr(m, "extra", 1.0)))
    placed = place(model)
    for change in range(5):
        placed.step(X)
        match change:
            case 0:
                monkeypatch.setitem(globals(), "SCALE", 2.0)
            case 1:
                enclosed = 3.0
            case 2:
                monkeypatch.setattr(Model, "shared", 0.5)
            case 3:
                model.extra = 4.0
            case 4:
                placed.extra = 5.0
        torch.testing.assert_close(placed.step(X), model(X))
    assert model.extra == 5.0


def test_what_forward_never_reads_or_stays_equal_needs_no_new_trace(monkeypatch):
    model = Model(lambda m, h: h * m.held[0], [2.0])
    placed, optimizer, model.history = place(model), torch.optim.SGD(model.parameters(), 0.1), []
    placed.step(X)
    monkeypatch.setattr(scheduled_call, "checked_trace", None)
    for step in range(3):
        model.history.append(placed.step(X))
        model.steps, model.held = step, [2.0]
        optimizer.step()
    assert model.history[2] < model.history[0]


def test_only_what_is_read_of_another_object_counts_also_through_a_weak_reference(monkeypatch):
    trainer = Trainer()
    model = Model(lambda m, h: h * m.held.scale, weakref.proxy(trainer))
    placed = place(model)
    placed.step(X)
    trainer.scale = 2.0
    torch.testing.assert_close(placed.step(X), model(X))
    monkeypatch.setattr(scheduled_call, "checked_trace", None)
    trainer.steps += 1
    torch.testing.assert_close(placed.step(X), model(X))
    assert "__getattribute__" not in vars(Trainer) | vars(Model) | vars(nn.Linear)


def test_what_another_thread_does_during_a_trace_is_kept():
    trainer, asked, done = Trainer(), threading.Semaphore(0), threading.Semaphore(0)
    data = trainer.data
    loader = threading.Thread(target=lambda: (asked.acquire(), data.append(1), done.release()))
    loader.start()
    lp.trace(Model(lambda m, h: (asked.release(), done.acquire(), h * m.held.scale)[2], trainer), X)
    loader.join()
    assert data == [1]


def test_a_swapped_layer_is_used_and_trained_and_a_new_kind_is_refused():
    model = Model(lambda m, h: m.held(h), nn.LeakyReLU(0.1))
    placed = place(model)
    placed.step(X)
    model.b, model.held = nn.Linear(4, 4), nn.LeakyReLU(0.5)
    torch.testing.assert_close(placed.step(X), model(X))
    assert model.b.weight.grad is not None
    model.held = nn.Tanh()
    with pytest.raises(lp.LaplacerError, match="tanh"):
        placed.step(X)


def test_a_buffer_that_is_filled_later_is_refused():
    model = Model(lambda m, h: h if m.later is None else h * m.later)
    placed = place(model)
    placed.step(X)
    model.later = torch.ones(4)
    with pytest.raises(lp.LaplacerError, match="no place for 'later'"):
        placed.step(X)


def test_merging_disabling_and_switching_adapters():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["a"], init_lora_weights=False)
    model = peft.get_peft_model(Model(lambda m, h: h), config).eval()
    model.add_adapter("other", config)
    placed = lp.apply(model, random_plan(lp.trace(model, X), 2), ["cpu:0", "cpu:1"])
    results = [placed(X)]
    for change in (
        model.merge_adapter,
        model.unmerge_adapter,
        lambda: model.set_adapter("other"),
        model.disable_adapter_layers,
    ):
        change()
        results.append(placed(X))
        torch.testing.assert_close(results[-1], model(X))
    assert len({round(result.item(), 4) for result in results}) == 3


def fakes_in(*containers):
    leaves = torch.utils._pytree.tree_leaves(containers)
    return [leaf for leaf in leaves if isinstance(leaf, FakeTensor)]


class Recorder:
    def __init__(self):
        self.last = None

    def __call__(self, module, inputs, output):
        self.last = output


@pytest.mark.parametrize(
    "where", ["closure", "global", "object", "gradient", "attribute", "nested", "buffer", "every module"]
)
def test_a_kept_tensor_is_warned_of_and_never_a_fake_one(where, request):
    kept, recorder = {}, Recorder()
    keeps = {
        "attribute": lambda m, h: setattr(m, "hidden", h),
        "nested": lambda m, h: m.held["maps"].append({"hidden": h}),
        "buffer": lambda m, h: setattr(m, "later", h.detach()),
    }
    model = Model(lambda m, h: (keeps.get(where, lambda *_: None)(m, h), h)[1], {"maps": []})
    match where:
        case "closure":
            model.a.register_forward_hook(lambda module, inputs, output: kept.update(hidden=output))
        case "global":
            model.a.register_forward_hook(lambda module, inputs, output: SEEN.append(output))
        case "object":
            model.a.register_forward_hook(recorder)
        case "gradient":
            model.a.weight.register_hook(lambda gradient: kept.update(gradient=gradient))
        case "every module":
            request.addfinalizer(nn.modules.module.register_module_forward_hook(recorder).remove)
    placed = place(model)
    with pytest.warns(UserWarning, match="keeps a tensor"):
        placed.step(X)
    assert not fakes_in(kept, SEEN, vars(recorder), vars(model))


@pytest.mark.parametrize(
    ("function", "held", "message"),
    [
        (lambda m, h: (m.held.append(1), h * len(m.held))[1], [], "changes held"),
        (lambda m, h: (m.held.update(n=m.held["n"] + 1), h)[1], {"n": 0}, "changes held"),
        (lambda m, h: (setattr(m, "ready", True), h)[1], None, "changes ready"),
        (lambda m, h: (setattr(m, "held", "later"), h)[1], "first", "changes held"),
        (lambda m, h: h * next(m.held), itertools.count(), "changes held"),
        (lambda m, h: h * m.held.random(), np.random.default_rng(0), "changes held"),
        (lambda m, h: h * m.held.random(), random.Random(0), "changes held"),
        (lambda m, h: h * torch.rand(4, generator=m.held), torch.Generator(), "Generator of its own"),
    ],
)
def test_state_that_forward_carries_in_python_is_warned_of(function, held, message):
    placed = place(Model(function, held))
    with pytest.warns(UserWarning, match=message):
        placed.step(X)


def test_gradients_that_a_placed_model_does_not_deliver_are_warned_of():
    placed = place(Model(lambda m, h: h))
    placed.step(X)
    with pytest.warns(UserWarning, match="'x' requires a gradient"):
        placed.step(X.clone().requires_grad_())
    placed.a.bias.register_post_accumulate_grad_hook(lambda weight: None)
    with pytest.warns(UserWarning, match="register_post_accumulate_grad_hook"):
        placed.step(X)


def test_weight_norm_and_recurrent_layers_get_no_warning():
    with warnings.catch_warnings(action="ignore"):
        layers = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)), nn.LSTM(4, 4))
    model = Model(lambda m, h: m.held(h)[0], layers)
    torch.testing.assert_close(place(model).step(X), model(X))


def with_views():
    def forward(m, h):
        m.b.whole.add_(1)
        h = h + m.a.column
        m.a.row.mul_(2)
        return h * m.b.whole + m.held

    model, whole = Model(forward), torch.arange(16.0).view(4, 4) / 16
    model.b.register_buffer("whole", whole)
    model.a.register_buffer("column", whole[:, 1])
    model.a.register_buffer("row", whole[2])
    model.held = whole[3]
    return model


def test_buffers_that_share_memory_stay_shared():
    model, reference = with_views(), with_views()
    placed = place(model)
    for _ in range(2):
        torch.testing.assert_close(placed.step(X), reference(X))
    for each in (model, reference):
        each.b.whole.neg_()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    torch.testing.assert_close(placed.step(X), reference(X))


def test_a_hooks_own_notes_stay_and_outdate_no_trace():
    model, shapes = Model(lambda m, h: h), []
    model.a.register_forward_hook(lambda module, inputs, output: shapes.append(tuple(output.shape)))
    placed = place(model)
    with pytest.warns(UserWarning, match="changes shapes"):
        for _ in range(3):
            placed.step(X), placed(X[:2])
    assert shapes == [(4, 4), (4, 4), (2, 4)]


def test_plain_tensors_that_share_memory_with_no_weight_are_placed():
    table = torch.arange(8.0)
    model = Model(lambda m, h: h * m.held[0][4:] + m.held[1], [table, table[:4]])
    torch.testing.assert_close(place(model).step(X), model(X))
