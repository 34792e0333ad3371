"""The fused layers' differentiable steps: compiled loops on the CPU, tensor operations elsewhere."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from laplacer.nn.fused import kernels
from laplacer.nn.fused.index import HeteroIndex


def is_compiled(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled("cpu")


def project(x: Tensor, weight: Tensor, index: HeteroIndex) -> Tensor:
    """Each slot's message: its node's features times its relation's weight, (slots, out)."""
    rows = x.index_select(0, index.slot_node).view(-1, index.chunk_size, x.shape[1])
    return torch.bmm(rows, weight.index_select(0, index.chunk_relation)).flatten(0, 1)


def sum_messages(messages: Tensor, weights: Tensor, index: HeteroIndex) -> Tensor:
    """Each node's sum over its incoming edges of weight times message."""
    target = index.segment_node[index.edge_segment]
    if is_compiled(messages):
        return _SumRows.apply(messages, index.edge_slot, target, weights, index.num_nodes)
    weighted = messages.index_select(0, index.edge_slot) * weights[:, None].to(messages.dtype)
    return messages.new_zeros(index.num_nodes, messages.shape[1]).index_add(0, target, weighted)


def attend(index: HeteroIndex, slope: float, dropout: float, *operands: Tensor) -> Tensor:
    """Each node's attention-weighted sum of messages, (nodes, heads * channels).

    `operands` are the fields of `kernels.Operands`, in order.
    """
    if is_compiled(operands[0]) and not dropout:
        return _Attend.apply(index, slope, *operands)
    x, messages, edge_attr, source_vector, target_vector, edge_vector = operands
    heads, channels = source_vector.shape[1:]
    segment = index.edge_segment
    relation = index.segment_relation[segment]
    sent = messages.index_select(0, index.edge_slot).view(-1, heads, channels)
    receiver = x.index_select(0, index.segment_node)[:, None]
    target_score = (receiver * target_vector.index_select(0, index.segment_relation)).sum(-1)
    score = (sent * source_vector.index_select(0, relation)).sum(-1) + target_score.index_select(0, segment)
    features = edge_attr.index_select(0, index.edge_row)[:, None]
    score = score + (features * edge_vector.index_select(0, relation)).sum(-1)
    score = torch.nn.functional.leaky_relu(score, slope)  # (edges, heads)

    blank = score.new_zeros(len(index.segment_node), heads)
    top = blank.scatter_reduce(
        0, segment[:, None].expand(-1, heads), score.detach(), "amax", include_self=False
    )
    weight = (score - top.index_select(0, segment)).exp()
    weight = weight / blank.index_add(0, segment, weight).index_select(0, segment)
    weighted = (torch.nn.functional.dropout(weight, dropout)[..., None] * sent).flatten(1)
    return weighted.new_zeros(len(x), heads * channels).index_add(0, index.segment_node[segment], weighted)


def _array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.detach().numpy())


def _sum_rows(x: Tensor, source: np.ndarray, target: np.ndarray, weights: np.ndarray, size: int) -> Tensor:
    rows = _array(x)
    out = np.zeros((size, rows.shape[1]), rows.dtype)
    kernels.add_rows(out, target, rows, source, weights.astype(rows.dtype, copy=False))
    return torch.from_numpy(out)


class _SumRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Tensor, target: Tensor, weights: Tensor, size: int) -> Tensor:
        ctx.transposed = (target.numpy(), source.numpy(), weights.numpy(), len(x))
        return _sum_rows(x, source.numpy(), target.numpy(), weights.numpy(), size)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _sum_rows(grad, *ctx.transposed), None, None, None, None


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, index: HeteroIndex, slope: float, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.segments = kernels.Segments(*(getattr(index, name).numpy() for name in kernels.Segments._fields))
        operands = kernels.Operands(*map(_array, tensors))
        dtype = operands.x.dtype
        edges = -(-len(index.edge_slot) // kernels.LANES) * kernels.LANES
        ctx.weights, ctx.slopes = np.zeros((2, edges, operands.source_vector.shape[1]), dtype)
        out = np.zeros((index.num_nodes, operands.messages.shape[1]), dtype)
        kernels.score(ctx.segments, operands, dtype.type(slope), ctx.weights, ctx.slopes)
        kernels.attend(ctx.segments, operands.messages, ctx.weights, out)
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands = kernels.Operands(*map(_array, ctx.saved_tensors))
        grads = kernels.Operands(*map(np.zeros_like, operands))
        wanted = ctx.needs_input_grad[2:]
        if not wanted[kernels.Operands._fields.index("edge_attr")]:
            grads = grads._replace(edge_attr=grads.edge_attr[:0])
        spare = np.empty_like(ctx.weights[:, 0])
        kernels.attend_backward(ctx.segments, operands, ctx.weights, ctx.slopes, _array(grad), spare, grads)
        return (
            None,
            None,
            *(torch.from_numpy(g) if keep else None for g, keep in zip(grads, wanted, strict=True)),
        )
