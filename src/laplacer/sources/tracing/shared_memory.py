"""Finding tensors that lie in the same memory, such as a buffer and a slice of it."""

from typing import Generic, TypeVar

import torch

Label = TypeVar("Label")


def span(tensor: torch.Tensor) -> range:
    """The bytes of its storage from its first entry through its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.itemsize
    return range(start, start + (last + 1) * tensor.itemsize * bool(tensor.numel()))


class SharedMemory(Generic[Label]):
    def __init__(self) -> None:
        self._spans: dict[torch.UntypedStorage, list[tuple[range, Label]]] = {}

    def add(self, tensor: torch.Tensor, label: Label) -> list[Label]:
        """Returns the labels of the earlier tensors that it overlaps."""
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            return []
        own, spans = span(tensor), self._spans.setdefault(tensor.untyped_storage(), [])
        found = [
            other for theirs, other in spans if max(own.start, theirs.start) < min(own.stop, theirs.stop)
        ]
        spans.append((own, label))
        return found
