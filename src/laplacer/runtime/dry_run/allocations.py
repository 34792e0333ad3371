"""What a device holds over time, and whether each piece is a weight, a gradient or something else."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from laplacer.problem.strategy_results import MemoryParts

KINDS = WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS = "weights", "gradients", "optimizer", "activations"
ON_HOST = "host"


@dataclass(eq=False, slots=True)
class _Allocation:
    kind: str
    nbytes: int = 0
    copied_from: list["_Allocation"] = field(default_factory=list)


class Allocations:
    """Follows storages. A copy of weights counts as weights, and what ends up in a gradient as gradients."""

    def __init__(self) -> None:
        self.kind_of_new = ACTIVATIONS
        self._live: dict[int, tuple[_Allocation, Any]] = {}
        self._changes: list[tuple[_Allocation, int]] = []
        self._start = 0

    def add(self, tensor: torch.Tensor) -> _Allocation:
        """The record of the tensor's storage, which is made if the storage is new."""
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._live:
            freed = weakref.ref(storage, lambda _: self._resize(self._live.pop(key)[0], 0))
            self._live[key] = _Allocation(self.kind_of_new), freed
            self._resize(self._live[key][0], storage.nbytes())
        return self._live[key][0]

    def _resize(self, allocation: _Allocation, nbytes: int) -> None:
        self._changes.append((allocation, nbytes - allocation.nbytes))
        allocation.nbytes = nbytes

    @contextmanager
    def following_resizes(self) -> Iterator[None]:
        """`fully_shard` frees gathered weights by shrinking their storage, which is no op."""
        resize = torch.UntypedStorage.resize_

        def followed(storage: torch.UntypedStorage, nbytes: int) -> Any:
            if known := self._live.get(id(storage)):
                self._resize(known[0], nbytes)
            return resize(storage, nbytes)

        with patch.object(torch.UntypedStorage, "resize_", followed):
            yield

    def copy(self, sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]) -> None:
        """Note a copy, so that the targets and the sources can take each other's kind."""
        read = [self.add(source) for source in sources]
        are_weights = bool(read) and all(each.kind == WEIGHTS for each in read)
        for target in map(self.add, targets):
            if are_weights and target.kind == ACTIVATIONS:
                target.kind = WEIGHTS
            elif not are_weights:
                target.copied_from += read

    def name(self, tensors: Iterable[torch.Tensor], kind: str) -> None:
        """Count these tensors as being of that kind."""
        for tensor in tensors:
            self.add(tensor).kind = kind

    def name_gradients(self, tensors: Iterable[torch.Tensor]) -> None:
        """Count these tensors as gradients, and also all that was copied or added into them."""
        pending = [self.add(tensor) for tensor in tensors]
        while pending:
            if (allocation := pending.pop()).kind in (ACTIVATIONS, OPTIMIZER):
                allocation.kind = GRADIENTS
                pending += allocation.copied_from

    def start(self) -> None:
        """The peak counts from here on."""
        self._start = len(self._changes)

    def peak(self) -> MemoryParts:
        changes = self._changes[:]
        kinds = np.array([allocation.kind for allocation, _ in changes])
        nbytes = np.array([change for _, change in changes], float) * (kinds != ON_HOST)
        end = self._start + int(nbytes.cumsum()[self._start - 1 :].argmax())
        return MemoryParts(**{kind: float(nbytes[:end][kinds[:end] == kind].sum()) for kind in KINDS})
