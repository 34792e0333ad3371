"""Cross-entropy's mean, which divides by the number, or the weight, of the labels that are not ignored."""

from typing import Any

import torch
from torch import Tensor

from laplacer.sources.tracing.aten_calls import aten
from laplacer.sources.tracing.batching.linearity import MEAN
from laplacer.sources.tracing.program import Op, TensorLayout, Value


def counts_labels(op: Op) -> bool:
    return op.kind in ("nll_loss_forward", "nll_loss2d_forward") and op.arguments()["reduction"] == MEAN


def label_count(loss: Op) -> Value:
    """The loss's divisor, as the result of an op outside the program which needs no scores."""
    named = loss.arguments()
    labels, dtype = named["target"], named["self"].layout.dtype
    maker = labels.value.producer
    if maker and maker.kind == "argmax" and named["ignore_index"] < 0 and not named["weight"]:
        op = Op("full", aten.full.default, ((), labels.layout.numel), {"dtype": dtype, "device": None})
    else:
        op = Op("sum", _count, (labels, named["weight"], named["ignore_index"], dtype))
    op.results.append(count := Value(TensorLayout((), (), dtype), op))
    return count


def can_count_labels(loss: Op, known: set[Value]) -> bool:
    counter = label_count(loss).producer
    return counter is not None and known.issuperset(counter.reads())


def _count(labels: Tensor, weight: Tensor | None, ignored: int, dtype: torch.dtype) -> Tensor:
    counted = labels != ignored
    return (counted if weight is None else weight[labels.long() * counted] * counted).sum().to(dtype)


def weigh_by_labels(mean: Tensor, own: Tensor, total: Tensor) -> Tensor:
    """A part's mean times its share of the labels. Without labels the mean is NaN, and counts as 0."""
    return mean.masked_fill(own == 0, 0) * (own / total)


def zero_without_labels(function: Any, *args: Any) -> tuple[Tensor, Tensor]:
    mean, count = function(*args)
    return mean.masked_fill(count == 0, 0), count
