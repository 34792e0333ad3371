"""Ops such as `zeros_like`, which read only their argument's shape. A trace keeps no tensor for it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from laplacer.sources.tracing.program import Op

# By the op's name without `new_` or `_like`: what fills the empty tensor.
_FILLS: dict[str, Callable[..., Tensor]] = {
    "empty": lambda tensor: tensor,
    "empty_strided": lambda tensor: tensor,
    "zeros": Tensor.zero_,
    "ones": lambda tensor: tensor.fill_(1),
    "full": Tensor.fill_,
    "rand": Tensor.uniform_,
    "randn": Tensor.normal_,
}


def factory(op: Op, device: torch.device) -> tuple[Callable[..., Tensor], list[Any]]:
    """A function that makes the op's result, and those of the op's arguments that it takes."""
    assert op.results[0]
    (shape, strides, dtype), named = op.results[0].layout, op.arguments()
    empty = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    fill = _FILLS[op.kind.removeprefix("new_").removesuffix("_like")]
    if named.get("generator") is not None:
        fill = partial(fill, generator=named["generator"])
    return lambda *value: fill(empty(), *value), [named["fill_value"]] if "fill_value" in named else []
