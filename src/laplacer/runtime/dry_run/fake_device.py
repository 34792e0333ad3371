"""A device that holds no data, and notes what is allocated on it and what it sends."""

from functools import cache
from typing import Any

import torch

from laplacer.runtime.dry_run.allocations import Allocations
from laplacer.runtime.dry_run.fake_group import Collectives
from laplacer.runtime.dry_run.fake_ops import FakeOps
from laplacer.runtime.engines.torch_internals import is_fake_mode_active
from laplacer.sources.tracing.aten_calls import aten, map_tensors, tensors_in, written_tensors
from laplacer.sources.tracing.program import TensorLayout
from laplacer.sources.tracing.torch_internals import FakeTensor, TorchDispatchMode

MOST_REAL_ENTRIES = 2**22
_DEVICE = torch.ops.prim.device.default
_PLAIN = (torch.Tensor, torch.nn.Parameter, FakeTensor)
_WITHOUT_VALUES = (aten.empty, aten.empty_strided)
_COPIES = {"to_copy", "clone", "cat", "copy", "foreach_copy"}
_COPIES |= {"all_gather_copy_in", "split_with_sizes_copy", "chunk_cat"}  # of `fully_shard`
_SUMS = {"add", "mul"}  # gradients are scaled and added up


class FakeDevice(TorchDispatchMode):
    """Runs ops on fake tensors, and notes their allocations and collectives.

    Weights are fake, and so is all that depends on them or is large.

    The rest is computed, since a model may look at its masks and the engine counts the labels.
    """

    def __init__(self) -> None:
        super().__init__()
        self.memory, self.ops = Allocations(), FakeOps()
        self.collectives = Collectives(self.memory, self.ops)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE and type(args[0]) is FakeTensor:
            return args[0].fake_device
        kwargs = kwargs or {}
        if any(kind not in _PLAIN for kind in types):
            return NotImplemented  # a DTensor comes back with its local tensor
        given = tensors_in([args, *kwargs.values()])
        # DTensor works shapes out under a fake mode of its own.
        if is_fake_mode_active() or func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if _is_on_meta(given, kwargs):
            return func(*map_tensors(_on_meta, args), **kwargs)
        if "c10d" in func.namespace:
            return self.collectives(func, args, kwargs, given)
        result = self._run(func, args, kwargs, given)
        made = tensors_in(result)
        for tensor in made:
            self.memory.add(tensor)
        if (name := _name(func)) in _COPIES or (name in _SUMS and not torch.is_grad_enabled()):
            self._note_copy(written_tensors(func, args, kwargs) or made, given, name in _SUMS)
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any], given: list[torch.Tensor]) -> Any:
        if func is aten.argmax.default:  # so that `generate` can look at the token that it chose
            return torch.zeros(self.ops(func, args, kwargs, given).shape, dtype=torch.long, device="cpu")
        is_from_meta = any(type(each) is not FakeTensor and each.is_meta for each in given)
        if func.overloadpacket in _WITHOUT_VALUES or is_from_meta or FakeTensor in map(type, given):
            return self.ops(func, args, kwargs, given)
        if func.is_view or _needs_values(func):
            return func(*args, **kwargs)
        result = self.ops(func, args, kwargs, given)
        is_large = any(each.numel() > MOST_REAL_ENTRIES for each in tensors_in(result))
        return result if is_large else func(*args, **kwargs)

    def _note_copy(self, targets: list[torch.Tensor], given: list[torch.Tensor], is_sum: bool) -> None:
        written = set(map(id, targets))
        self.memory.copy([each for each in given if is_sum or id(each) not in written], targets)


def _is_on_meta(given: list[torch.Tensor], kwargs: dict[str, Any]) -> bool:
    if (device := kwargs.get("device")) is not None:
        return device.type == "meta"
    return any(type(each) is not FakeTensor and each.is_meta for each in given)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return TensorLayout.of(tensor).empty("meta") if type(tensor) is FakeTensor else tensor


@cache
def _name(func: Any) -> str:
    return func.overloadpacket.__name__.strip("_")


@cache
def _needs_values(func: Any) -> bool:
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
