"""`zero` and `offload`, on `fully_shard`: when weights are gathered, and when gradients are scattered."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from laplacer.errors import LaplacerError
from laplacer.runtime.engines.lending import Slot
from laplacer.runtime.engines.mesh import Mesh
from laplacer.runtime.engines.settings import Settings
from laplacer.runtime.engines.twin import Trace
from laplacer.sources.tracing.torch_internals import PARAMETERS


class Root(torch.nn.Module):
    """Has the weights outside the blocks gathered while it calls a function that runs the model."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[..., Any], *tensors: torch.Tensor) -> Any:
        return run(*tensors)


def own_weights(slots: Mapping[int | None, Sequence[Slot]]) -> dict[int, set[str]]:
    """Of the blocks that have weights and share none. The others' are sharded with the root's."""
    users: dict[str, set[int | None]] = {}
    for block, own in slots.items():
        for slot in own:
            users.setdefault(slot.name, set()).add(block)
    weights = {b: {s.name for s in own if s.table == PARAMETERS} for b, own in slots.items() if b is not None}
    return {b: names for b, names in weights.items() if names and all(len(users[n]) == 1 for n in names)}


def check_weights_stay_in_blocks(trace: Trace, weights: Mapping[int, set[str]], settings: Settings) -> None:
    """A block's weights are whole only while it runs."""
    block_of = {name: block for block, names in weights.items() for name in names}
    for op in trace.program.ops:
        for value in (value for value in op.state() if value.names and value.names[0] in block_of):
            if trace.block_of.get(op) != (block := block_of[value.names[0]]):
                raise LaplacerError(
                    f"{op.name} reads {value.name} outside a call of {settings.blocks[block]}, where that "
                    "weight is in pieces. For a penalty on the weights, use the optimizer's weight_decay. "
                    "Or place with strategy.zero=0, strategy.tensor=1 and strategy.pipeline=1."
                )


class Sharding:
    """Where nothing is sharded, it does nothing."""

    def __init__(self, root: Root, settings: Settings, mesh: Mesh) -> None:
        self._root: Any = root
        self._settings, self._mesh, self._modules_in_shards = settings, mesh, list[Any]()

    def install(self, blocks: Sequence[int], elsewhere: set[torch.nn.Parameter]) -> None:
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
                ignored_params=elsewhere or None,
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
        """After passes of which none was the last. An empty backward pass sets the reduction off."""
        if self._settings.is_sharded:
            self.before_pass(is_last=True)
            self._root(lambda: torch.zeros((), device=self._mesh.device, requires_grad=True) + 0).backward()

    def reshard(self) -> None:
        for module in self._modules_in_shards:
            module.reshard()


def check_can_shard(name: str, weight: torch.Tensor) -> None:
    if not weight.dim():
        raise LaplacerError(
            f"{name} is a scalar, which `fully_shard` does not take. Give it the shape (1,), or place with "
            "strategy.zero=0 and strategy.offload=false."
        )
