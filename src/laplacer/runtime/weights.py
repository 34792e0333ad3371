"""Putting a model's parameters and buffers on their devices, from the model itself or a checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from laplacer.errors import LaplacerError
from laplacer.problem.files import PathLike
from laplacer.sources.tracing.calls import state_names

Weights = PathLike | Mapping[str, torch.Tensor]
_Stored = dict[str, tuple[tuple[int, ...], Callable[[torch.device], torch.Tensor]]]  # shape and reader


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
    readers = [None] * len(state) if weights is None else _find(model, state, _open(weights))
    for (tensor, names), read in zip(state, readers, strict=True):
        if tensor.is_meta and read is None and devices[homes[names[0]]]:
            raise LaplacerError(
                f"{names[0]} is on the meta device and has no values. Pass weights=<checkpoint> that holds "
                "it. For buffers that checkpoints leave out, build under accelerate.init_empty_weights()."
            )
    state.reverse()
    for read in readers:
        tensor, names = state.pop()  # so that a replaced tensor is freed at once
        device = devices[homes[names[0]]] or torch.device("meta")
        source = read(device) if read and device.type != "meta" else tensor
        _put(model, tensor, names, source.detach().to(device, tensor.dtype))


def _put(model: torch.nn.Module, old: torch.Tensor, names: list[str], values: torch.Tensor) -> None:
    """The same object where torch allows it, so that an optimizer made earlier still works."""
    gradient = old.grad if old.is_leaf else None
    if type(values) is torch.Tensor and not old.is_meta and not values.is_meta:
        old.data = values
        old.grad = None if gradient is None else gradient.to(values.device)
        return
    new = torch.nn.Parameter(values, old.requires_grad) if isinstance(old, torch.nn.Parameter) else values
    for name in names:
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, new)


def _find(
    model: torch.nn.Module, state: list[tuple[torch.Tensor, list[str]]], stored: _Stored
) -> list[Callable[[torch.device], torch.Tensor] | None]:
    prefix = f"{getattr(model, 'base_model_prefix', '')}."  # a Hugging Face checkpoint may add or omit it
    saved, readers = model.state_dict().keys(), []
    for tensor, names in state:
        keys = (key for name in names for key in (name, name.removeprefix(prefix), prefix + name))
        key = next(filter(stored.__contains__, keys), None)
        if key is None and names[0] in saved:
            raise LaplacerError(
                f"the weights lack {names[0]!r}. Give this model's own checkpoint. If its loader renames "
                "or adds weights, as `from_pretrained` can, load the model with that instead."
            )
        if key and stored[key][0] != tensor.shape:
            raise LaplacerError(
                f"the weights' {key!r} has shape {stored[key][0]}, but the model's has "
                f"{tuple(tensor.shape)}. Give this model's own checkpoint."
            )
        readers.append(stored[key][1] if key else None)
    return readers


def _open(weights: Weights) -> _Stored:
    if isinstance(weights, Mapping):
        return {name: (tuple(t.shape), partial(t.detach().to, copy=True)) for name, t in weights.items()}
    path = Path(weights).expanduser()
    stored: _Stored = {}
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        try:
            with safe_open(file, "pt") as content:
                shapes = {name: tuple(content.get_slice(name).get_shape()) for name in content.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise LaplacerError(
                f"{file}: not a readable safetensors file ({error}). Pickled checkpoints are never loaded: "
                "give a safetensors file, a folder of them, or a state dict."
            ) from None
        if twice := shapes.keys() & stored.keys():
            raise LaplacerError(f"{path}: two files hold {min(twice)!r}. Keep one checkpoint in the folder.")
        stored |= {name: (shape, partial(_read, file, name)) for name, shape in shapes.items()}
    if not stored:
        raise LaplacerError(f"{path}: holds no safetensors weights. Give a file or a folder of them.")
    return stored


def _read(file: Path, name: str, device: torch.device) -> torch.Tensor:
    with safe_open(file, "pt") as content:
        return content.get_tensor(name).to(device, copy=True)
