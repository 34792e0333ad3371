"""Parts of a batch are weighed as the whole would be, or refused. One process is enough to show it."""

import dataclasses

import pytest
import torch
from strategy_models import BATCHES, WIDTH, Handwritten, apply, assert_close, batch_of, build, plan_for
from torch import nn

import laplacer as lp


def with_loss(reduce):
    class Model(Handwritten):
        def reduce(self, losses, counts):
            return reduce(self, losses, counts)

    return Model


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


def assert_same_step(family, batch, **given):
    plain, placed = build(family), apply(build(family), plan_for(family, **given))
    (loss := plain(**batch)["loss"]).backward()
    assert_close(placed.step(**batch), loss.detach())
    assert_close(gradients(placed), gradients(plain))
    return plain, placed


@pytest.mark.parametrize(
    "reduce",
    [
        lambda _, losses, counts: losses.sum(),
        lambda _, losses, counts: losses.sum() / len(losses),
        lambda _, losses, counts: losses.mean() + 0.1 * losses.square().mean(),
        lambda _, losses, counts: (losses + 1).square().sum() / counts.sum().clamp(min=1),
        lambda _, losses, counts: losses.sum() / (counts.sum() + 3),
        lambda model, losses, counts: losses.sum() / counts.sum() + model.embed.weight.square().mean(),
    ],
    ids=["sum", "by length", "two means", "clamped", "offset", "penalty"],
)
def test_uneven_parts_give_the_whole_batchs_loss_and_gradients(reduce):
    assert_same_step(with_loss(reduce), batch_of(5, samples=7), microbatches=4)


@pytest.mark.parametrize(
    ("reduce", "reason"),
    [
        (lambda _, losses, counts: losses.sum() / counts.sum() + losses.mean(), "different denominators"),
        (lambda _, losses, counts: (losses * (counts / counts.sum())).sum(), "figure from the whole batch"),
        (lambda _, losses, counts: losses.mean() / counts.sum(), "no sum over the samples"),
        (lambda model, losses, counts: losses.sum() + model.embed.weight.sum(), "term without samples"),
    ],
)
def test_a_loss_that_no_weights_can_put_together_is_refused(reduce, reason):
    family = with_loss(reduce)
    placed = apply(build(family), plan_for(family, microbatches=4))
    with pytest.raises(lp.LaplacerError, match=reason):
        placed.step(**BATCHES[0])
    assert not any(weight.grad is not None for weight in placed.parameters())
    assert_same_step(family, BATCHES[0])


def test_a_count_of_labels_that_is_given_is_the_denominator():
    assert_same_step("llama", BATCHES[0] | {"num_items_in_batch": torch.tensor(100)}, microbatches=4)


class Normed(Handwritten):
    def __init__(self):
        super().__init__()
        for layer in self.layers:
            layer.insert(0, Features(WIDTH))
            layer[3] = nn.ReLU(inplace=True)


class Features(nn.BatchNorm1d):
    def forward(self, hidden):
        return super().forward(hidden.transpose(1, 2)).transpose(1, 2)


def test_recomputation_counts_statistics_once_and_survives_writes_in_place():
    with pytest.warns(UserWarning, match="recomputed in full"):
        plain, placed = assert_same_step(Normed, BATCHES[0], recompute="selective")
    assert_close(placed.full_state_dict(), dict(plain.state_dict()))


@pytest.mark.parametrize(("recompute", "runs"), [("none", [1] * 4), (1, [2, 1, 1, 1]), ("full", [2] * 4)])
def test_the_first_blocks_are_recomputed(recompute, runs):
    placed, counts = apply(model := build(Handwritten), plan_for(Handwritten, recompute=recompute)), []
    for index, layer in enumerate(model.layers):
        layer[1].register_forward_hook(lambda *_, index=index: counts.append(index))
    placed.step(**BATCHES[0])
    assert [counts.count(index) for index in range(4)] == runs


def test_what_does_not_fit_the_plan_is_refused():
    plan = plan_for(Handwritten, microbatches=2)
    prediction = dataclasses.replace(plan, layout=dataclasses.replace(plan.layout, refusal="it is too odd"))
    for wrong, reason in (
        (prediction, "it is too odd"),
        (plan_for(Handwritten, data=2), "torchrun --nproc-per-node=2"),
        (plan_for(Handwritten, stage_blocks=(3,)), "does not add up"),
        (dataclasses.replace(plan, strategy=lp.Strategy(data=1)), "not filled in"),
        (plan_for("llama"), "no such module"),
    ):
        with pytest.raises(lp.LaplacerError, match=reason):
            apply(build(Handwritten), wrong)
    placed = apply(model := build(Handwritten), plan)
    with pytest.raises(lp.LaplacerError, match="or smaller"):
        placed.step(**batch_of(0, samples=9))
    with pytest.raises(lp.LaplacerError, match="'labels' has 4 rows"):
        placed.step(**BATCHES[0] | {"labels": BATCHES[0]["labels"][:4]})
    with pytest.raises(lp.LaplacerError, match="already runs"):
        apply(model, plan)
    with pytest.raises(lp.LaplacerError, match="no scalar loss"):
        apply(build("llama"), plan_for("llama")).step(input_ids=BATCHES[0]["input_ids"])
