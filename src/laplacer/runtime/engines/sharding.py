"""`zero` and `offload`, on `fully_shard`: when weights are gathered, and when gradients are scattered."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from laplacer.errors import LaplacerError
from laplacer.runtime.engines.lending import Slot
from laplacer.runtime.engines.mesh import Mesh
from laplacer.runtime.engines.settings import Settings
from laplacer.runtime.engines.twin import Trace
from laplacer.sources.tracing.program import Op, Value
from laplacer.sources.tracing.torch_internals import PARAMETERS


class Root(torch.nn.Module):
    """The outermost sharded module. It gathers the weights outside the blocks, and calls a function."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[..., Any], *tensors: torch.Tensor) -> Any:
        return run(*tensors)


def own_weights(slots: Mapping[int | None, Sequence[Slot]]) -> dict[int, set[str]]:
    """The weights of each block that has some and shares none. All others are sharded with the root."""
    users: dict[str, set[int | None]] = {}
    for block, own in slots.items():
        for slot in own:
            users.setdefault(slot.name, set()).add(block)
    weights = {b: {s.name for s in own if s.table == PARAMETERS} for b, own in slots.items() if b is not None}
    return {b: names for b, names in weights.items() if names and all(len(users[n]) == 1 for n in names)}


def _reads_outside_blocks(trace: Trace, weights: Mapping[int, set[str]]) -> Iterator[tuple[Op, Value, int]]:
    """Each read of a block's weight outside a call of that block: the op, the weight and the block."""
    block_of = {name: block for block, names in weights.items() for name in names}
    for op in trace.program.ops:
        for value in (value for value in op.state() if value.names and value.names[0] in block_of):
            if trace.block_of.get(op) != (block := block_of[value.names[0]]):
                yield op, value, block


def without_exposed_blocks(
    trace: Trace, weights: dict[int, set[str]], settings: Settings
) -> dict[int, set[str]]:
    """Leave out the blocks whose weights are read outside them, as by a penalty in `forward`.

    Their weights are then gathered with the root's.
    """
    exposed = {block for *_, block in _reads_outside_blocks(trace, weights)}
    if exposed and settings.zero > 1:
        warnings.warn(
            f"the weights of {', '.join(settings.blocks[block] for block in sorted(exposed))} are read "
            "outside their block, so they and their gradients stay whole through a pass. That takes more "
            "memory than planned. For a penalty on the weights, use the optimizer's weight_decay.",
            stacklevel=1,
        )
    return {block: names for block, names in weights.items() if block not in exposed}


def check_weights_stay_in_blocks(trace: Trace, weights: Mapping[int, set[str]], settings: Settings) -> None:
    """Refuse a read of a block's weight outside that block, where the weight is in pieces."""
    for op, value, block in _reads_outside_blocks(trace, weights):
        raise LaplacerError(
            f"{op.name} reads {value.name} outside a call of {settings.blocks[block]}, where that "
            "weight is in pieces. For a penalty on the weights, use the optimizer's weight_decay. "
            "Or trace with this call, and place with strategy.tensor=1 and strategy.pipeline=1."
        )


class Sharding:
    """Applies `fully_shard`, and tells it what to do in each pass. Without sharding, it does nothing."""

    def __init__(self, root: Root, settings: Settings, mesh: Mesh) -> None:
        self._root: Any = root
        self._settings, self._mesh, self._modules_in_shards = settings, mesh, list[Any]()

    def install(self, blocks: Sequence[int], ignored: set[torch.nn.Parameter]) -> None:
        settings, meshes, model = self._settings, self._mesh.weights, self._root.model
        if not settings.is_sharded:
            return
        assert meshes and meshes.mesh_dim_names
        mesh = meshes[tuple(name for name in meshes.mesh_dim_names if name != "tensor")]
        own_dtype = getattr(torch, settings.plan.graph_info["dtype"])
        gathered = settings.autocast if own_dtype == torch.float32 else None
        precision = MixedPrecisionPolicy(gathered, own_dtype if gathered else None, cast_forward_inputs=False)
        is_gpu = self._mesh.device.type == "cuda"
        offload = CPUOffloadPolicy(pin_memory=is_gpu) if settings.offload else OffloadPolicy()
        for module in (*(model.get_submodule(settings.blocks[index]) for index in blocks), self._root):
            sharded = fully_shard(
                module,
                mesh=mesh,
                # The root's backward pass follows its forward pass at once.
                reshard_after_forward=settings.zero == 3 and module is not self._root,
                mp_policy=precision,
                offload_policy=offload,
                ignored_params=ignored or None,
            )
            # Each loss is already weighed by its share of the batch, so the gradients are summed.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
            self._modules_in_shards.append(sharded)

    def before_pass(self, is_last: bool) -> None:
        """Says what the next backward pass does with the weights and their gradients."""
        if self._settings.is_sharded:
            self._root.set_requires_gradient_sync(is_last or self._settings.zero >= 2)
            self._root.set_requires_all_reduce(is_last)
            self._root.set_reshard_after_backward(is_last or self._settings.zero == 3)

    def reduce(self) -> None:
        """Reduce the gradients after passes of which none was marked as the last.

        An empty backward pass sets the reduction off.
        """
        if self._settings.is_sharded:
            self.before_pass(is_last=True)
            self._root(lambda: torch.zeros((), device=self._mesh.device, requires_grad=True) + 0).backward()

    def reshard(self) -> None:
        for module in self._modules_in_shards:
            module.reshard()
