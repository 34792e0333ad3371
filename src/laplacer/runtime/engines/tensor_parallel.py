"""Tensor parallelism. Weights are DTensors, and the model's code sees each rank's share as a plain tensor."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeGuard

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.nn import Embedding, Linear, functional

from laplacer.errors import LaplacerError
from laplacer.runtime.engines.hidden_states import hidden_in, with_hidden, wrap_forward
from laplacer.runtime.engines.mesh import Mesh
from laplacer.runtime.engines.randomness import present_seed, reseed
from laplacer.runtime.engines.recomputation import KeptSums
from laplacer.runtime.engines.settings import Settings, submodule
from laplacer.runtime.engines.shares import Shares, gathering_modules
from laplacer.sources.tracing.calls import state_names
from laplacer.sources.tracing.torch_internals import write_count

WHOLE, TERM, POSITIONS = Replicate(), Partial(), Shard(1)


def chunk(length: int, count: int, index: int) -> range:
    """The indices of one piece, as `torch.chunk` and DTensor cut them. The last may be short or empty."""
    size = -(-length // count)
    return range(min(index * size, length), min((index + 1) * size, length))


class TensorParallel:
    """Splits linear layers and the vocabulary over the tensor ranks. With one rank, it does nothing.

    In a compiled block, the split layers run eagerly.
    """

    def __init__(self, model: torch.nn.Module, settings: Settings, mesh: Mesh) -> None:
        self._model, self._settings, self._mesh = model, settings, mesh
        self._ranks = mesh.weights["tensor"] if mesh.weights and settings.tensor > 1 else None
        self.embedding = self.head = ""
        self.split: dict[str, int] = {}  # the dimension, under every name of a weight
        # Of the call that is running:
        self.shares, self.is_random, self.length = Shares(), False, 0
        self._shared: tuple[torch.Tensor, int, torch.Tensor] | None = None  # the latest input of a column
        self._sums: KeptSums | None = None
        self._common_seed: int | None = None  # while each rank draws its own numbers
        if self._ranks:
            self._choose_splits()

    def _choose_splits(self) -> None:
        layout, degree = self._settings.layout, self._settings.tensor
        for names, dim in ((layout.column, 0), (layout.row, 1)):
            for name in names:
                layer = submodule(self._model, name)
                if not _is_linear(layer) or layer.weight.shape[dim] % degree:
                    raise LaplacerError(
                        f"cannot split {name} among {degree} ranks: that needs a torch.nn.Linear whose "
                        f"features divide, and it is {layer}. Place with another strategy.tensor."
                    )
                self.split |= {f"{name}.weight": dim} | ({} if dim else {f"{name}.bias": 0})
        table, head = (submodule(self._model, name) for name in (layout.embedding, layout.head))
        is_plain = isinstance(table, Embedding) and not (table.max_norm or table.scale_grad_by_freq)
        if is_plain and _is_linear(head) and chunk(len(head.weight), degree, degree - 1):
            self.embedding, self.head = layout.embedding, layout.head
            self.split |= dict.fromkeys(
                (f"{self.embedding}.weight", f"{self.head}.weight", f"{self.head}.bias"), 0
            )
        elif layout.embedding or layout.head:
            warnings.warn(
                "the vocabulary stays whole, which takes more memory than planned: only a plain "
                "torch.nn.Embedding and a torch.nn.Linear can be split by it.",
                stacklevel=1,
            )
        for names in state_names(self._model).values():
            if len(dims := {self.split[name] for name in names if name in self.split}) > 1:
                raise LaplacerError(f"{names[0]} is tied to a weight that is split another way. Untie them.")
            self.split |= {name: dim for name in names for dim in dims}

    def install(self) -> None:
        if not self._ranks:
            return
        layout = self._settings.layout
        find: Callable[[str], Any] = self._model.get_submodule
        for name in layout.column:
            wrap_forward(find(name), self._column)
        for name in layout.row:
            wrap_forward(find(name), partial(self._row, find(name)))
        if self.head:
            wrap_forward(find(self.head), partial(self._head, find(self.head).out_features))
        for name in gathering_modules(self._settings) if self._settings.sequence_parallel else ():
            wrap_forward(find(name), self._on_all_positions)

    @contextmanager
    def in_block(self, sums: KeptSums | None = None) -> Iterator[None]:
        self._sums = sums
        try:
            if self.shares.by_position:
                self._draw_apart()
            yield
        finally:
            self._shared = self._sums = None
            self._draw_alike()
            if sums:
                sums.is_second_run = True

    @torch.compiler.disable
    def _moved(
        self, local: torch.Tensor, source: Placement, target: Placement, gradient: Placement | None = None
    ) -> torch.Tensor:
        """Redistribute a local tensor from the placement `source` to `target`.

        `gradient` is the placement of the result's gradient, if that differs from `target`.
        """
        shape = (len(local), self.length, *local.shape[2:]) if source == POSITIONS else local.shape
        spread = self._spread(local, source, shape)
        spread = spread if source == target else spread.redistribute(placements=[target])
        return spread.to_local(grad_placements=[gradient] if gradient else None)

    def _spread(self, local: torch.Tensor, placement: Placement, shape: Any) -> DTensor:
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(
            local.contiguous(), self._ranks, [placement], shape=torch.Size(shape), stride=stride
        )

    def own_positions(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._moved(hidden, WHOLE, POSITIONS)

    def all_positions(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._moved(hidden, POSITIONS, WHOLE)

    def _on_all_positions(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.shares.by_position and (hidden := hidden_in(args, kwargs)) is not None:
            args, kwargs = with_hidden(
                args, kwargs, self._moved(_cast_as_autocast(hidden), POSITIONS, WHOLE, TERM)
            )
        return forward(*args, **kwargs)

    @torch.compiler.disable
    def _column(self, forward: Callable[..., Any], /, input: torch.Tensor) -> torch.Tensor:
        """Run a column layer.

        Those that read one tensor add their terms of its gradient before the ranks do.
        """
        self._draw_apart()
        if self.shares.by_position or not input.requires_grad:
            return forward(input)
        if not (self._shared and self._shared[0] is input and self._shared[1] == write_count(input)):
            self._shared = (
                input,
                write_count(input),
                self._moved(_cast_as_autocast(input), WHOLE, WHOLE, TERM),
            )
        return forward(self._shared[2])

    @torch.compiler.disable
    def _row(self, layer: Linear, _: Callable[..., Any], /, input: torch.Tensor) -> torch.Tensor:
        self._shared, by_position = None, self.shares.by_position
        if not by_position:
            self._draw_alike()
        product = partial(functional.linear, input, layer.weight)
        add_up = partial(self._moved, source=TERM, target=POSITIONS if by_position else WHOLE)
        total = self._sums(product, add_up) if self._sums else add_up(product())
        if layer.bias is not None:
            return total + layer.bias.to(total.dtype)
        return total.clone() if self.shares.overwrites else total  # a DTensor's view cannot be written to

    def _head(self, words: int, forward: Callable[..., Any], /, input: torch.Tensor) -> torch.Tensor:
        own = forward(self._moved(_cast_as_autocast(input), WHOLE, WHOLE, TERM))
        scores = self._spread(own, Shard(own.dim() - 1), (*own.shape[:-1], words))
        return scores if self.shares.splits_loss and torch.is_grad_enabled() else scores.full_tensor()

    def look_up(self, words: int, indices: torch.Tensor, table: torch.Tensor, padding: int | None) -> Any:
        """An embedding's look-up. Each rank gives the rows that it has, and the ranks add theirs up."""
        own = chunk(words, self._settings.tensor, self._mesh.tensor_rank)
        # An index past the vocabulary stays past the first or last rank's table, and fails as it should.
        is_absent = ((indices < own.start) & (own.start > 0)) | ((indices >= own.stop) & (own.stop < words))
        padding = padding - own.start if padding is not None and padding in own else None
        rows = functional.embedding((indices - own.start).masked_fill(is_absent, 0), table, padding)
        return self._moved(rows.masked_fill(is_absent[..., None], 0), TERM, WHOLE).clone()

    def _draw_apart(self) -> None:
        if self.is_random and self._common_seed is None:
            self._common_seed = present_seed()
            reseed(self._mesh.device, self._common_seed, 1 + self._mesh.tensor_rank)

    def _draw_alike(self) -> None:
        if self._common_seed is not None:
            reseed(self._mesh.device, self._common_seed, 0)
            self._common_seed = None


def _is_linear(module: Any) -> TypeGuard[Linear]:
    return type(module).forward is Linear.forward and isinstance(module.weight, torch.nn.Parameter)


def _cast_as_autocast(tensor: torch.Tensor) -> torch.Tensor:
    """Cast a tensor as the linear layers will, so that it travels in 16 bits under autocast."""
    kind = tensor.device.type
    is_cast = torch.is_autocast_enabled(kind) and tensor.dtype == torch.float32
    return tensor.to(torch.get_autocast_dtype(kind)) if is_cast else tensor
