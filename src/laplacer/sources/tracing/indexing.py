"""`x[i]` and `x[:i]` while tracing, where only real data decides `i`. Torch's indexing wants its value."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class SymbolicIndices(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = (*_select(args[0], [_as_number(item) for item in index]), *args[2:])
        return func(*args, **kwargs or {})


def _as_number(item: Any) -> Any:
    if isinstance(item, slice):
        return slice(*map(_as_number, (item.start, item.stop, item.step)))
    is_scalar = isinstance(item, torch.Tensor) and not item.dim()
    return item.item() if is_scalar and item.dtype in (torch.int32, torch.int64) else item


def _select(tensor: torch.Tensor, index: list[Any]) -> tuple[torch.Tensor, tuple[Any, ...]]:
    """Apply the symbols in an index, and return the rest of it."""
    rest, dim, skipped = [], 0, tensor.dim() - sum(map(_dimensions, index))
    for item in index:
        if isinstance(item, torch.SymInt):
            tensor = tensor.select(dim, item)
        else:
            rest.append(item)
            dim += skipped if item is ... else _dimensions(item)
    return tensor, tuple(rest)


def _dimensions(item: Any) -> int:
    """How many of the indexed tensor's dimensions one entry of an index uses up."""
    if item is None or item is ... or isinstance(item, bool):
        return 0
    return item.dim() if isinstance(item, torch.Tensor) and item.dtype == torch.bool else 1
