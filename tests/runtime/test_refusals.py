"""A placed model points to `dispatch` for what needs the model's own code."""

import copy
import io

import pytest
import torch
from small_models import Function, build, random_plan
from torch import nn

import laplacer as lp

TO_DISPATCH = r'granularity="module".*laplacer\.dispatch'
X = torch.ones(2, 3)


def place(model, *args, **kwargs):
    return lp.apply(model, random_plan(lp.trace(model, args, kwargs, training=True), 2), ["cpu", "cpu"])


def small():
    return Function(lambda x, layer: layer(x).sum(), layer=nn.Linear(3, 1))


def test_generate_and_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    model, draw = build("gpt2")
    placed = place(model, **draw()[1])
    with pytest.raises(lp.LaplacerError, match=f"no `generate`.*{TO_DISPATCH}"):
        placed.generate(draw()[1]["input_ids"])
    assert not hasattr(placed, "generate") and not hasattr(placed, "nothing")
    with pytest.raises(lp.LaplacerError, match=f"Trainer.*{TO_DISPATCH}"):
        transformers.Trainer(placed, transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[]))


def test_backward_on_the_loss_or_on_a_multiple_of_it():
    placed = place(small(), X)
    for loss in (placed(X), placed.step(X) / 2, torch.amp.GradScaler("cpu").scale(placed(X))):
        for backward in (loss.backward, lambda loss=loss: torch.autograd.backward([loss])):
            with pytest.raises(lp.LaplacerError, match=rf"placed\.step.*{TO_DISPATCH}"):
                backward()


def test_the_loss_is_otherwise_a_plain_tensor():
    model = small()
    loss, plain, file = place(model, X).step(X), model(X).detach(), io.BytesIO()
    assert (repr(loss), f"{loss:.2f}", loss.numpy(), loss.tolist()) == (
        repr(plain),
        f"{plain:.2f}",
        plain,
        plain,
    )
    torch.save({"loss": loss}, file)
    file.seek(0)
    assert torch.load(file)["loss"] == copy.deepcopy(loss) == torch.tensor([loss]) == plain
    total, weight = torch.zeros(()), torch.ones((), requires_grad=True)
    total += loss
    (weight * loss).backward()
    assert type(total) is torch.Tensor and total == weight.grad == plain
    scaled = Function(lambda x, layer: (x * layer.weight).sum(), layer=nn.Linear(3, 1))
    torch.testing.assert_close(place(scaled, loss).step(loss), scaled(plain))


def test_hooks_and_branches():
    model, kept = small(), []
    placed = place(model, X)
    model.parts.layer.register_forward_hook(lambda module, args, output: kept.append(output))
    with pytest.warns(UserWarning, match=f"keeps a tensor.*{TO_DISPATCH}"):
        placed.step(X)
    model.function = lambda x, layer: layer(x if x.sum() > 0 else -x).sum()
    with pytest.raises(lp.LaplacerError, match=f"needs a tensor's value.*{TO_DISPATCH}"):
        placed.step(X)
