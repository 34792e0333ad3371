"""Weighted sums over a fixed set of edges: the aggregation step of the small encoders."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

_Rows = tuple[Tensor, Tensor, Tensor]  # a sparse matrix: columns, row starts, weights


def _rows(row: Tensor, column: Tensor, weight: Tensor, count: int) -> _Rows:
    by_row, lengths = row.argsort(stable=True), row.bincount(minlength=count)
    return column[by_row], lengths.cumsum(0) - lengths, weight[by_row]


def _multiply(rows: _Rows, x: Tensor) -> Tensor:
    """On small graphs this is several times quicker than a sparse product or a scatter."""
    columns, starts, weights = rows
    return embedding_bag(columns, x.contiguous(), starts, mode="sum", per_sample_weights=weights.to(x.dtype))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: _Rows, transposed: _Rows) -> Tensor:
        ctx.transposed = transposed
        return _multiply(rows, x.detach())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _multiply(ctx.transposed, gradients[0]), None, None


class WeightedSums:
    """`out[target[e]] += weight[e] * x[source[e]]`, for `x` of shape `(sources, ...)`."""

    def __init__(self, source: Tensor, target: Tensor, weight: Tensor, sources: int, targets: int) -> None:
        self.rows = _rows(target, source, weight, targets)
        self.transposed = _rows(source, target, weight, sources)

    @classmethod
    def mean(cls, source: Tensor, target: Tensor, nodes: int) -> "WeightedSums":
        """Each node's mean over its incoming edges; zero if it has none."""
        return cls(source, target, 1 / target.bincount(minlength=nodes)[target], nodes, nodes)

    def __call__(self, x: Tensor) -> Tensor:
        flat = x.flatten(1)
        out = (
            _Product.apply(flat, self.rows, self.transposed)
            if x.requires_grad
            else _multiply(self.rows, flat)
        )
        return out.view(-1, *x.shape[1:])
