"""Putting a model's parameters and buffers on their devices, from the model itself or a checkpoint."""

from collections.abc import Mapping, Sequence

import torch

from laplacer.errors import LaplacerError
from laplacer.runtime.stored_weights import Weights, find_stored
from laplacer.sources.tracing.calls import state_names
from laplacer.sources.tracing.shared_memory import moved_together, sharing_sets


def place_state(
    model: torch.nn.Module,
    homes: Mapping[str, int],
    devices: Sequence[torch.device | None],
    weights: Weights | None,
) -> None:
    """Move one tensor at a time, keeping ties. Nothing is touched until all have been found.

    A device is `None` if another process runs it. Its tensors go to the meta device.
    """
    state = list(state_names(model).items())
    found = {} if weights is None else find_stored(model, state, weights)
    for tensor, names in state:
        if tensor.is_meta and names[0] not in found and devices[homes[names[0]]]:
            raise LaplacerError(
                f"{names[0]} is on the meta device and has no values. Pass weights=<checkpoint> that holds "
                "it. For buffers that checkpoints leave out, build under accelerate.init_empty_weights()."
            )
    together = _move_shared(model, {tensor: devices[homes[names[0]]] for tensor, names in state})
    state.reverse()
    while state:
        tensor, names = state.pop()  # so that a replaced tensor is freed at once
        device = devices[homes[names[0]]] or torch.device("meta")
        stored = found[names[0]].read() if names[0] in found and device.type != "meta" else None
        if tensor in together:
            values = together.pop(tensor) if stored is None else together.pop(tensor).copy_(stored)
        else:
            values = (
                tensor.detach().to(device) if stored is None else stored.to(device, tensor.dtype, copy=True)
            )
        put(model, tensor, names, values)


def _move_shared(
    model: torch.nn.Module, devices: Mapping[torch.Tensor, torch.device | None]
) -> dict[torch.Tensor, torch.Tensor]:
    """New memory for the parameters and buffers that share theirs. Plain tensors in it follow at once."""
    moved: dict[torch.Tensor, torch.Tensor] = {}
    for tensors in sharing_sets(model):
        if not (state := [tensor for tensor in tensors if tensor in devices]):
            continue
        views = moved_together(tensors, devices[state[0]] or torch.device("meta"))
        for tensor, view in zip(tensors, views, strict=True):
            if tensor in devices:
                moved[tensor] = view
            elif not (tensor.is_meta or view.is_meta):
                tensor.data = view
    return moved


def put(model: torch.nn.Module, old: torch.Tensor, names: list[str], values: torch.Tensor) -> None:
    """Give a parameter or buffer these values.

    It stays the same object where torch allows that, so that an optimizer made earlier still works.
    """
    gradient = old.grad if old.is_leaf else None
    if type(values) is torch.Tensor and not old.is_meta and not values.is_meta:
        old.data = values
        old.grad = None if gradient is None else gradient.to(values.device)
        return
    new = torch.nn.Parameter(values, old.requires_grad) if isinstance(old, torch.nn.Parameter) else values
    for name in names:
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, new)
