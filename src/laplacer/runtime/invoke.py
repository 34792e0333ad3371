"""Running one traced op on a device, and adding its gradients to the weights."""

from collections.abc import Collection

import torch

from laplacer.runtime.portable_ops import PORTABLE
from laplacer.sources.tracing.program import Op, Value
from laplacer.sources.tracing.replay import Tensors as Tensors
from laplacer.sources.tracing.replay import conform as conform
from laplacer.sources.tracing.replay import run_op
from laplacer.sources.tracing.replay import view as view


def invoke(op: Op, tensors: Tensors, device: torch.device, reuses: Collection[Value] = ()) -> None:
    """Run `op` on `tensors`, and add its results to them."""
    if op.function is not None:
        run_op(op, PORTABLE.get(op.kind, op.function), tensors, device, reuses)


def add_gradients(op: Op, tensors: Tensors, scale: float) -> None:
    for value, term in op.gradients:
        weight, gradient = tensors[value], view(term, tensors)
        if not scale:  # a part that counts for nothing may well give NaN
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        elif weight.grad is None:
            weight.grad = torch.mul(gradient, scale, out=torch.empty_like(weight))
        else:
            weight.grad.add_(gradient, alpha=scale)
