"""Ops such as `zeros_like`, which read only their argument's shape. A trace keeps no tensor for it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from laplacer.sources.tracing.program import Op

_FILLS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("empty_like", "new_empty", "new_empty_strided"), lambda tensor: tensor),
    **dict.fromkeys(("zeros_like", "new_zeros"), Tensor.zero_),
    **dict.fromkeys(("ones_like", "new_ones"), lambda tensor: tensor.fill_(1)),
    **dict.fromkeys(("full_like", "new_full"), Tensor.fill_),
    "rand_like": Tensor.uniform_,
    "randn_like": Tensor.normal_,
}


def factory(op: Op, device: torch.device) -> tuple[Callable[..., Tensor], list[Any]]:
    """A function that makes the op's result, and those of the op's arguments that it takes."""
    assert op.results[0]
    (shape, strides, dtype), named = op.results[0].layout, op.arguments()
    empty, fill = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device), _FILLS[op.kind]
    if named.get("generator") is not None:
        fill = partial(fill, generator=named["generator"])
    return lambda *value: fill(empty(), *value), [named["fill_value"]] if "fill_value" in named else []
