import copy

import numpy as np
import pytest
import torch
from small_models import random_plan
from torch import nn
from torch._higher_order_ops import scan, while_loop

import laplacer as lp

CORES = ["cpu:0", "cpu:1", "cpu:2"]


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.a, self.b = function, nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.function(x, self.a, self.b)


def scaled(x, a, b):
    return (a(x) / (x.abs().max().item() + 1)).clamp(max=x.mean().item()).sum() * (x > 0).sum().item()


def thrice(x, a, b):
    return while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, a(h)), (torch.tensor(0), x))[1].sum()


def summed(x, a, b):
    return scan(lambda total, row: (total + a(row), total * 2), torch.zeros(4), x)[1].sum()


@pytest.mark.parametrize(
    ("function", "plain"),
    [
        (scaled, scaled),
        (thrice, lambda x, a, b: a(a(a(x))).sum()),
        (summed, lambda x, a, b: 2 * a(x).cumsum(0)[:-1].sum()),
        (lambda x, a, b: (a(x).sum(), x[x > 0].mean()), lambda x, a, b: a(x).sum()),
    ],
)
def test_numbers_from_tensors_and_fixed_loops_train_as_planned(function, plain):
    model = Model(function)
    reference, graph = copy.deepcopy(model), lp.trace(model, torch.zeros(6, 4), training=True)
    placed = lp.apply(model, random_plan(graph, 3), CORES)
    for x in torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0)):
        loss = plain(x, reference.a, reference.b)
        loss.backward()
        torch.testing.assert_close(placed.step(x), loss)
    torch.testing.assert_close(model.a.weight.grad, reference.a.weight.grad)
    assert "assumes" not in graph.info


def test_a_number_is_an_op_that_its_users_wait_for_and_may_be_returned():
    model, x = Model(lambda x, a, b: (x.exp() * (top := x.max().item()), top + 1)), torch.tensor([1.0, 2.0])
    graph = lp.trace(model, x)
    edges = {(graph.op_names[a], graph.op_names[b]) for a, b in zip(*graph.edges, strict=True)}
    assert {("max", "item"), ("item", "mul")} <= edges
    product, number = lp.apply(model, random_plan(graph, 3), CORES)(x)
    assert torch.equal(product, x.exp() * 2) and number == 3


def stated(x, a, b):
    rows = x.long().sum().item()
    torch._check(rows <= 9)
    return a(torch.ones(rows, 4))


def routed(x, a, b):
    left, right = x.split(x[0, :2].long().tolist())
    return a(left), b(right)


@pytest.mark.parametrize(
    ("function", "rows", "assumption"),
    [
        (lambda x, a, b: a(x[x[:, 0] > 0]), [6], "largest possible size"),
        (lambda x, a, b: a(x[: x.long().sum()]), [6], "largest possible size"),
        (lambda x, a, b: a(x.t()[None, ..., x.argmax()]), [1], "largest possible size"),
        (stated, [9], "largest possible size"),
        (routed, [6, 6], "largest possible size"),
        (
            lambda x, a, b: b(torch.cond(x.sum() > 0, lambda: a(x[:2]), lambda: a(x[:5]))),
            [2, 5, 5],
            "branches",
        ),
        (lambda x, a, b: while_loop(lambda h: h.sum() < 9, lambda h: (a(h),), (x,)), [6], "one pass"),
    ],
)
@pytest.mark.parametrize("training", [False, True])
def test_work_that_depends_on_data_is_planned_but_not_run(function, rows, assumption, training):
    model = Model(function)
    with pytest.warns(UserWarning, match=assumption):
        graph = lp.trace(model, torch.zeros(6, 4), training=training)
    assert graph.flops[np.array(graph.op_types) == "addmm"].tolist() == [2 * 4 * 4 * count for count in rows]
    assert assumption in graph.info["assumes"][0]
    assert graph.gradient_bytes.sum() >= training * model.a.weight.nbytes
    with pytest.raises(lp.LaplacerError, match=f"{assumption}.*cannot run op by op"):
        lp.apply(model, random_plan(graph, 3), CORES)


def test_a_mode_that_brings_data_dependent_sizes_is_refused_at_the_call():
    model, x = Model(lambda x, a, b: (a(x).sum(), x[x > 0].mean())), torch.zeros(6, 4)
    placed = lp.apply(model, random_plan(lp.trace(model, x, training=True), 3), CORES)
    with pytest.raises(lp.LaplacerError, match="cannot run op by op"):
        placed(x)


@pytest.mark.filterwarnings("ignore:the work of")
def test_data_dependent_ops_are_profiled():
    model = Model(lambda x, a, b: a(x[x[:, 0] > 0]).mean() * x.max().item())
    graph = lp.runtime.profile(model, torch.zeros(6, 4), training=True, repeats=1)
    assert graph.info["profile"]["not_measured"] == [] and graph.seconds[graph.index_of("index")] > 0
