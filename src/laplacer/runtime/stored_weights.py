"""Matching the tensors of a checkpoint to a model's parameters and buffers."""

import warnings
from collections.abc import Mapping

import torch

from laplacer.errors import LaplacerError
from laplacer.problem.files import PathLike, located
from laplacer.sources.checkpoint_names import checkpoint_keys, is_hugging_face, may_be_missing, unexpected
from laplacer.sources.checkpoints import StoredTensor, from_state_dict, open_checkpoint

Weights = PathLike | Mapping[str, torch.Tensor]
_LOAD_IT_YOURSELF = "load the model with its own loader, such as `from_pretrained`, and leave `weights` out"


def find_stored(
    model: torch.nn.Module, state: list[tuple[torch.Tensor, list[str]]], weights: Weights
) -> dict[str, StoredTensor]:
    """What the checkpoint holds for each of the model's tensors, by the tensor's first name."""
    if isinstance(weights, Mapping):
        with located(source := "weights"):
            stored = from_state_dict(weights)
    else:
        source, stored = str(weights), open_checkpoint(weights)
    saved = model.state_dict(keep_vars=True)
    saved_as: dict[int, list[str]] = {}  # a wrapper's hook may save a tensor under another name than its own
    for name, tensor in saved.items():
        saved_as.setdefault(id(tensor), []).append(name)
    keys = checkpoint_keys(model, {*saved, *(name for _, names in state for name in names)}, stored)
    found, used = {}, set[str]()
    with located(source):
        for tensor, names in state:
            aliases = dict.fromkeys((*names, *saved_as.get(id(tensor), ())))
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            is_saved = is_parameter or any(name in saved for name in aliases)
            if not (is_saved or tensor.is_meta) and is_hugging_face(model):
                continue  # `from_pretrained` computes such a buffer from the config, whatever is stored
            if held := {name: keys[name] for name in aliases if name in keys}:
                found[names[0]] = _agreed(tensor, held, stored)
                used.update(held.values())
            elif is_saved and (is_parameter or tensor.is_meta or not may_be_missing(model, names[0])):
                raise LaplacerError(
                    f"the weights lack {names[0]!r}. Give this model's own checkpoint. If that weight is "
                    "tied to another, tie it before tracing (`model.tie_weights()`). If the model's "
                    f"weights are converted or added at loading, {_LOAD_IT_YOURSELF}."
                )
    if unused := unexpected(model, sorted(stored.keys() - used)):
        warnings.warn(
            f"{source}: {len(unused)} of its {len(stored)} tensors were not loaded, because this "
            f"{type(model).__name__} has no such weight: {', '.join(map(repr, unused[:4]))}"
            f"{', ...' if len(unused) > 4 else ''}. Unless they belong to a part that you left out, build "
            f"the model from this checkpoint's own config, or {_LOAD_IT_YOURSELF}.",
            stacklevel=4,
        )
    return found


def _agreed(tensor: torch.Tensor, keys: dict[str, str], stored: dict[str, StoredTensor]) -> StoredTensor:
    """The one value of a tensor that the checkpoint may hold under several of its names."""
    for key in keys.values():
        shape, dtype = stored[key].shape, stored[key].dtype
        if shape != tensor.shape:
            raise LaplacerError(
                f"the weights' {key!r} has shape {shape}, but the model's has {tuple(tensor.shape)}. "
                "Give this model's own checkpoint."
            )
        if not _can_cast(dtype, tensor):
            raise LaplacerError(
                f"the weights' {key!r} is {dtype}, and a cast to the model's {tensor.dtype} would not give "
                f"its values. Give a checkpoint that is not quantized, or {_LOAD_IT_YOURSELF}."
            )
    first, *others = keys
    for name in others:
        if not stored[keys[first]].equals(stored[keys[name]], tensor.dtype):
            # Untying it here would need memory and ops that the plan does not have.
            module, _, attribute = name.rpartition(".")
            owner = f"model.get_submodule({module!r})" if module else "model"
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            raise LaplacerError(
                f"the weights' {keys[first]!r} and {keys[name]!r} differ, but the model ties them into one "
                f"tensor. Untie them before tracing, with `{owner}.{attribute} = "
                f"{'torch.nn.Parameter' * is_parameter}({owner}.{attribute}.detach().clone())`, "
                f"or {_LOAD_IT_YOURSELF}."
            )
    return stored[keys[first]]


def _can_cast(dtype: torch.dtype, tensor: torch.Tensor) -> bool:
    if dtype == tensor.dtype:
        return True
    if isinstance(tensor, torch.nn.Parameter):  # integers and 8-bit floats mean nothing without their scales
        is_quantized = dtype.itemsize == 1 or not (dtype.is_floating_point or dtype.is_complex)
        return not is_quantized and torch.can_cast(dtype, tensor.dtype)
    return tensor.is_complex() or not dtype.is_complex
