"""Running ops on fake tensors, quickly: a large step repeats a few hundred distinct calls many times."""

from collections.abc import Hashable
from functools import cache
from typing import Any

import torch

from laplacer.sources.tracing.aten_calls import map_tensors, tensors_in
from laplacer.sources.tracing.cuda_results import results_on_cuda
from laplacer.sources.tracing.torch_internals import FakeTensor, FakeTensorMode

_CPU, _META = torch.device("cpu"), torch.device("meta")


class _Remembered:
    """The layout of one result. It is no tuple, so that it can stand among an op's results."""

    def __init__(self, tensor: torch.Tensor, given: list[torch.Tensor]) -> None:
        storage = tensor.untyped_storage()
        self.layout, self.nbytes = _layout(tensor), storage.nbytes()
        self.same = next((place for place, each in enumerate(given) if each is tensor), None)
        self.base = next((i for i, each in enumerate(given) if each.untyped_storage() is storage), None)


class FakeOps:
    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._known: dict[Hashable, Any] = {}

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        storage = torch.UntypedStorage(tensor.untyped_storage().nbytes(), device=_META)
        return self._tensor(storage, _layout(tensor))

    def _tensor(self, storage: torch.UntypedStorage, layout: tuple[Any, ...]) -> torch.Tensor:
        dtype, *place = layout
        return FakeTensor(self._mode, torch.empty(0, dtype=dtype, device=_META).set_(storage, *place), _CPU)

    def __call__(self, func: Any, args: Any, kwargs: dict[str, Any], given: list[torch.Tensor]) -> Any:
        """Run the op on fake tensors.

        `given` are the tensors among the arguments. A real one that the op returns stays real.
        """
        key = func, _key(args), _key(tuple(kwargs.items()))
        # A view would give a storage that `fully_shard` has freed its size back.
        is_repeatable = _keeps_layouts(func) and all(each.untyped_storage().nbytes() for each in given)
        if is_repeatable and key in self._known:
            return self._rebuilt(self._known[key], given)
        fakes = {id(each): self.like(each) for each in given}
        args, kwargs = map_tensors(lambda each: fakes[id(each)], (args, kwargs))
        with self._mode:
            result = _result(func, args, kwargs)
        stand_ins = [fakes[id(each)] for each in given]
        if is_repeatable and all(each.layout == torch.strided for each in tensors_in(result)):
            self._known[key] = map_tensors(lambda each: _Remembered(each, stand_ins), result)
        originals = {id(fake): each for fake, each in zip(stand_ins, given, strict=True)}
        return map_tensors(lambda each: originals.get(id(each), each), result)

    def _rebuilt(self, known: Any, given: list[torch.Tensor]) -> Any:
        if isinstance(known, list | tuple):
            return type(known)(self._rebuilt(each, given) for each in known)
        if not isinstance(known, _Remembered):
            return known
        if known.same is not None:
            return given[known.same]
        if known.base is None:
            return self._tensor(torch.UntypedStorage(known.nbytes, device=_META), known.layout)
        return self._tensor(self.like(given[known.base]).untyped_storage(), known.layout)


def _result(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func.name() == "aten::_grouped_mm":  # the experts' product, whose shape rule takes only bfloat16
        return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
    return results_on_cuda(func, func(*args, **kwargs))


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def _key(item: Any) -> Hashable:
    if isinstance(item, list | tuple):
        return tuple(map(_key, item))
    return _layout(item) if isinstance(item, torch.Tensor) else (type(item), item)


@cache
def _keeps_layouts(func: Any) -> bool:
    """Whether the op leaves its arguments' layouts as they are. An `out` argument may be resized."""
    return torch.Tag.inplace_view not in func.tags and not func.name().endswith("out")
