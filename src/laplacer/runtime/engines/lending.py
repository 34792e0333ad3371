"""Lending modules other tensors in place of their weights and buffers, for the time of a call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from laplacer.runtime.engines.settings import Settings
from laplacer.sources.tracing.calls import state_names
from laplacer.sources.tracing.torch_internals import BUFFERS, PARAMETERS

_PRODUCTS = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


class Slot(NamedTuple):
    """One place where a module keeps a weight or a buffer."""

    module: torch.nn.Module
    table: str
    key: str
    name: str  # the tensor's first one in the model
    dtype: torch.dtype

    @property
    def tensor(self) -> torch.Tensor:
        return vars(self.module)[self.table][self.key]

    @property
    def is_multiplied(self) -> bool:
        """Whether autocast gives its module a 16-bit copy. transformers' `Conv1D` is a linear layer."""
        return isinstance(self.module, _PRODUCTS) or type(self.module).__name__ == "Conv1D"


def slots_by_block(model: torch.nn.Module, settings: Settings) -> dict[int | None, list[Slot]]:
    """The model's slots by the number of their block. Those outside the blocks come under `None`."""
    slots: dict[int | None, list[Slot]] = {block: [] for block in (None, *range(len(settings.blocks)))}
    for tensor, names in state_names(model).items():
        table = PARAMETERS if isinstance(tensor, torch.nn.Parameter) else BUFFERS
        for name in names:
            owner, _, key = name.rpartition(".")
            slot = Slot(model.get_submodule(owner), table, key, names[0], tensor.dtype)
            slots[settings.block_of(name)].append(slot)
    return slots


@contextmanager
def lent(slots: Iterable[Slot], substitute: Callable[[Slot], torch.Tensor]) -> Iterator[None]:
    """Inside, each slot holds its substitute."""
    originals: list[tuple[Slot, torch.Tensor]] = []
    try:
        for slot in slots:
            originals.append((slot, slot.tensor))
            vars(slot.module)[slot.table][slot.key] = substitute(slot)
        yield
    finally:
        for slot, tensor in reversed(originals):
            vars(slot.module)[slot.table][slot.key] = tensor


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's piece of a DTensor, or a plain tensor itself."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class WorkingWeights:
    """Gives each weight as the model's code must see it: a plain tensor, in the dtype that its ops take."""

    def __init__(self, slots: Sequence[Slot], settings: Settings) -> None:
        self._settings = settings
        self._multiplied = [slot for slot in slots if slot.table == PARAMETERS and slot.is_multiplied]
        self._copies: dict[str, torch.Tensor] = {}
        has_scalars = any(slot.table == PARAMETERS and not slot.tensor.dim() for slot in slots)
        self.are_needed = (
            settings.tensor > 1 or settings.autocast is not None or (settings.is_sharded and has_scalars)
        )

    @contextmanager
    def step(self) -> Iterator[None]:
        """All micro-batches share one 16-bit copy of a weight. Sharded weights are gathered in 16 bits."""
        dtype = None if self._settings.is_sharded else self._settings.autocast
        with torch.no_grad():
            held = [
                slot for slot in self._multiplied if slot.dtype == torch.float32 and not slot.tensor.is_meta
            ]
            self._copies = {slot.name: local(slot.tensor).to(dtype) for slot in held} if dtype else {}
        try:
            yield
        finally:
            self._copies = {}

    def __call__(self, slot: Slot) -> torch.Tensor:
        weight = local(slot.tensor)
        if not slot.is_multiplied:
            # A norm's weight goes back to its own dtype, which its input and its statistics have.
            return weight.to(slot.dtype) if weight.dim() == 1 else weight
        copy = self._copies.get(slot.name)
        return weight if copy is None or weight.dtype == copy.dtype else _Cast.apply(weight, copy)


class _Cast(torch.autograd.Function):
    """A cast whose result is already there."""

    @staticmethod
    def forward(context: Any, weight: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
        context.dtype = weight.dtype
        return copy.detach()

    @staticmethod
    def backward(context: Any, *gradient: torch.Tensor) -> Any:
        return gradient[0].to(context.dtype), None
