"""Reading one ATen call: the tensors in its arguments and results, and which of them it writes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from laplacer.sources.tracing.torch_internals import schema

aten = torch.ops.aten
# Recurrent cells write into these pieces one by one, so each is made a value of its own.
SPLITS = (aten.unsafe_split, aten.unsafe_split_with_sizes)
SHAPE_ONLY = (
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
)


def aten_op(name: str) -> Any:
    """The ATen op called `name` or `name.overload`."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def flat_results(result: Any) -> list[Any]:
    """An op's results by position. One device may return `None` where another returns a tensor."""
    if isinstance(result, list | tuple):
        return [leaf for part in result for leaf in flat_results(part)]
    return [result]


def tensors_in(items: Any) -> list[torch.Tensor]:
    return [item for item in flat_results(items) if isinstance(item, torch.Tensor)]


def map_tensors(function: Callable[[Any], Any], item: Any) -> Any:
    if isinstance(item, list | tuple):
        return type(item)(map_tensors(function, part) for part in item)
    if isinstance(item, dict):
        return {key: map_tensors(function, part) for key, part in item.items()}
    return function(item) if isinstance(item, torch.Tensor) else item


def written_tensors(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if func is aten.native_batch_norm.default:  # its schema hides that it updates the running statistics
        return tensors_in(args[3:5]) if args[5] else []
    if not schema(func).is_mutable or (torch.Tag.inplace_view in func.tags and "resize" not in func.__name__):
        return []
    formal = schema(func).arguments
    given = dict(zip((argument.name for argument in formal), args, strict=False)) | kwargs
    return tensors_in([given.get(a.name) for a in formal if a.alias_info and a.alias_info.is_write])


def needs_a_device(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the call names a device, or has no tensor to take one from and so would use the CPU."""
    return "device" in kwargs or (
        not tensors_in(args) and any(a.name == "device" and a.kwarg_only for a in schema(func).arguments)
    )
