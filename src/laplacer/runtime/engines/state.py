"""A model's weights and buffers across the ranks: who holds which piece, how it gets there, and back."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from laplacer.errors import LaplacerError
from laplacer.runtime.engines.lending import local
from laplacer.runtime.engines.mesh import Mesh, broadcast
from laplacer.runtime.engines.settings import Settings
from laplacer.runtime.engines.stages import StageUse
from laplacer.runtime.engines.tensor_parallel import chunk
from laplacer.runtime.weights import put
from laplacer.sources.tracing.calls import state_names
from laplacer.sources.tracing.program import TensorLayout, Value


class Entry(NamedTuple):
    """How one parameter or buffer is spread over the ranks."""

    names: list[str]
    shape: torch.Size
    is_parameter: bool
    split: int | None  # the dimension that tensor ranks share out
    holders: tuple[int, ...]  # ranks of the pipeline. The first has the values that count
    is_sharded: bool  # `fully_shard` takes no scalars, so each rank has those whole


class State:
    """An `Entry` for each parameter and buffer, by its first name. `held` has those of this rank's stages."""

    def __init__(
        self,
        model: torch.nn.Module,
        settings: Settings,
        mesh: Mesh,
        split: Mapping[str, int],
        uses: Sequence[StageUse],
    ) -> None:
        """`uses` is empty without a pipeline."""
        self._model, self._settings, self._mesh = model, settings, mesh
        self.entries: dict[str, Entry] = {}
        for tensor, names in state_names(model).items():
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            blocks = set(map(settings.block_of, names))
            ranks = [
                stage.rank for stage, use in zip(settings.stages, uses, strict=False) if names[0] in use.state
            ]
            ranks += [stage.rank for stage in settings.stages if not blocks.isdisjoint(stage.blocks)]
            if None in blocks and not is_parameter:  # every stage makes its own masks and positions
                ranks += range(settings.pipeline)
            holders = tuple(dict.fromkeys(ranks or [0]))
            is_sharded = is_parameter and settings.is_sharded and tensor.dim() > 0
            self.entries[names[0]] = Entry(
                names, tensor.shape, is_parameter, split.get(names[0]), holders, is_sharded
            )
        self.held = {
            name: entry for name, entry in self.entries.items() if mesh.pipeline_rank in entry.holders
        }

    def __getitem__(self, name: str) -> Any:
        module, _, attribute = name.rpartition(".")
        return getattr(self._model.get_submodule(module), attribute)

    def is_first_copy(self, entry: Entry) -> bool:
        """Whether this rank is the first of those that hold the same piece of a weight."""
        mesh = self._mesh
        is_first = entry.split is not None or mesh.tensor_rank == 0
        owners = self._settings.shards if entry.is_sharded else 1
        return is_first and mesh.replica < owners and mesh.pipeline_rank == entry.holders[0]

    def empty(self) -> None:
        """Puts on the meta device all that will not stay the same tensor, ready for `fully_shard`."""
        for name, entry in self.entries.items():
            if name in self.held and not (entry.is_parameter and self._mesh.weights):
                continue
            old, degree = self[name], self._settings.tensor
            new = whole = torch.empty(entry.shape, dtype=old.dtype, device="meta")
            if name in self.held and (mesh := self._mesh.weights) and not whole.dim():
                new = DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim)  # optimizers want one mesh
            elif name in self.held and self._mesh.weights and degree > 1:
                placement = Replicate() if entry.split is None else Shard(entry.split)
                own, ranks = self._of_tensor_rank(whole, entry).contiguous(), self._mesh.weights["tensor"]
                new = DTensor.from_local(own, ranks, [placement], shape=whole.shape, stride=whole.stride())
            put(self._model, old, entry.names, new)

    def fill(self, name: str, values: torch.Tensor, is_mapped: bool) -> None:
        """Store this rank's piece of the whole `values`. If they map a file, only that piece is read."""
        entry, old = self.entries[name], self[name]
        if isinstance(old, DTensor):
            is_on_host = self._settings.offload and entry.is_sharded
            new = torch.empty_like(old, device="cpu" if is_on_host else self._mesh.device)
            local(new).copy_(self.piece(values, entry))
        else:
            new = values.to(self._mesh.device, old.dtype, copy=is_mapped)
        put(self._model, old, entry.names, new)

    def piece(self, whole: torch.Tensor, entry: Entry) -> torch.Tensor:
        own, shards = self._of_tensor_rank(whole, entry), self._settings.shards
        if not entry.is_sharded:
            return own
        rows = chunk(len(own), shards, self._mesh.replica % shards)
        return own[rows.start : rows.stop]

    def _of_tensor_rank(self, whole: torch.Tensor, entry: Entry) -> torch.Tensor:
        if entry.split is None:
            return whole
        own = chunk(whole.shape[entry.split], self._settings.tensor, self._mesh.tensor_rank)
        return whole.narrow(entry.split, own.start, len(own))

    def of_first_rank(self, tensor: torch.Tensor) -> torch.Tensor:
        """The first rank's values of a tensor. Ranks that were seeded differently built different weights."""
        if not (world := self._mesh.world):
            return tensor.detach()
        values = tensor.detach().contiguous()
        return world.share(Value(TensorLayout.of(values)), values if world.holds(0) else None, 0)

    def gathered(self) -> Iterator[tuple[Entry, torch.Tensor]]:
        """Each whole tensor in turn, on every rank's device."""
        mesh = self._mesh
        for name, entry in self.entries.items():
            tensor = self[name].detach()
            if mesh.pipeline_rank != entry.holders[0]:
                whole = torch.empty(entry.shape, dtype=tensor.dtype, device=mesh.device)
            else:
                whole = tensor.to(mesh.device)
                whole = whole.full_tensor() if isinstance(whole, DTensor) else whole
            yield entry, broadcast(whole.contiguous(), mesh.pipeline, entry.holders[0])

    def load(self, given: Mapping[str, Any]) -> None:
        """Copy in whole tensors, or pieces as `state_dict` gives them. Nothing changes unless all fit."""
        pairs = []
        for name, entry in self.held.items():
            for alias in (alias for alias in entry.names if alias in given):
                values, own = given[alias], local(self[name].detach())
                is_piece = isinstance(values, DTensor)
                if values.shape != entry.shape or (is_piece and local(values).shape != own.shape):
                    raise LaplacerError(
                        f"{alias!r} has shape {tuple(values.shape)}, or is another strategy's piece, and "
                        f"the model's has {tuple(entry.shape)}. Give this model's full_state_dict()."
                    )
                pairs.append(
                    (own, local(values.detach()) if is_piece else self.piece(values.detach(), entry))
                )
        for own, values in pairs:
            own.copy_(values)


def local_weights(state: State, only_first_copies: bool = False) -> torch.nn.ParameterList:
    """This rank's pieces of the weights and their gradients, as plain tensors in the same memory."""
    pieces = torch.nn.ParameterList()
    for name, entry in state.held.items():
        weight = state[name]
        if entry.is_parameter and (state.is_first_copy(entry) or not only_first_copies):
            piece = torch.nn.Parameter(local(weight.detach()), weight.requires_grad)
            piece.grad = None if weight.grad is None else local(weight.grad.detach())
            if piece.numel():
                pieces.append(piece)
    return pieces
