"""Finding a model's tensors that lie in the same memory, such as a buffer and a slice of it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch


def sharing_sets(model: torch.nn.Module) -> list[list[torch.Tensor]]:
    """The sets of tensors that overlap in memory, among parameters, buffers and modules' attributes."""
    by_storage: dict[torch.UntypedStorage, dict[torch.Tensor, range]] = defaultdict(dict)
    for tensor in _tensors_of(model):
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if is_plain and tensor.numel() and tensor.grad_fn is None:
            by_storage[tensor.untyped_storage()][tensor] = _span(tensor)
    sets: list[list[torch.Tensor]] = []
    for spans in by_storage.values():
        end = 0
        for tensor, own in sorted(spans.items(), key=lambda pair: pair[1].start):
            if own.start >= end:
                sets.append([])
            sets[-1].append(tensor)
            end = max(end, own.stop)
    return [tensors for tensors in sets if len(tensors) > 1]


def moved_together(tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Views of one copy of their memory, which is left empty for tensors on the meta device."""
    spans, widest = list(map(_span, tensors)), max(tensor.itemsize for tensor in tensors)
    start = min(span.start for span in spans) // widest * widest
    size = max(span.stop for span in spans) - start
    memory = torch.empty(size, dtype=torch.uint8, device=device)
    if not (tensors[0].is_meta or memory.is_meta):
        source = torch.empty(0, dtype=torch.uint8, device=tensors[0].device)
        memory.copy_(source.set_(tensors[0].untyped_storage(), start, (size,), (1,)))
    return [
        memory.new_empty(0, dtype=tensor.dtype).set_(
            memory.untyped_storage(), (span.start - start) // tensor.itemsize, tensor.shape, tensor.stride()
        )
        for tensor, span in zip(tensors, spans, strict=True)
    ]


def _tensors_of(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    for module in model.modules():
        for held in vars(module).values():
            items = (
                held.values()
                if isinstance(held, dict)
                else held
                if isinstance(held, list | tuple)
                else [held]
            )
            yield from (item for item in items if isinstance(item, torch.Tensor))


def _span(tensor: torch.Tensor) -> range:
    """The bytes of its storage from its first entry through its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.itemsize
    return range(start, start + (last + 1) * tensor.itemsize)
