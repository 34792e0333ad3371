"""An optimizer's state by the names of its weights, such as `lm_head.weight:exp_avg`, for any strategy."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from laplacer.errors import LaplacerError
from laplacer.runtime.engines.state import State

_HOW_IT_RUNS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")  # not restored


def _names(optimizer: torch.optim.Optimizer, state: State) -> list[list[str]]:
    """The names of the optimizer's weights, by parameter group."""
    name_of = {id(state[name]): name for name in state.entries}
    if any(id(weight) not in name_of for group in optimizer.param_groups for weight in group["params"]):
        raise LaplacerError(
            "the optimizer has weights that are not this model's. Make it from placed.parameters()."
        )
    return [[name_of[id(weight)] for weight in group["params"]] for group in optimizer.param_groups]


def tensors_of(optimizer: torch.optim.Optimizer, state: State) -> dict[str, torch.Tensor]:
    tensors = {}
    for name in (name for names in _names(optimizer, state) for name in names if name in state.held):
        for key, value in optimizer.state.get(weight := state[name], {}).items():
            if isinstance(value, DTensor) and (value.shape, value.placements) != (
                weight.shape,
                weight.placements,
            ):
                value = value.full_tensor()  # such as Adafactor's sums over rows
            if isinstance(value, torch.Tensor):
                tensors[f"{name}:{key}"] = value.detach()
            elif value is not None:
                raise LaplacerError(
                    f"the optimizer's {key!r} is no tensor, so it cannot be saved with the weights."
                )
    return tensors


def groups_of(optimizer: torch.optim.Optimizer, state: State) -> list[dict[str, Any]]:
    return [
        {
            key: v.tolist() if isinstance(v, torch.Tensor) else v
            for key, v in group.items()
            if key not in _HOW_IT_RUNS
        }
        | {"params": names}
        for group, names in zip(optimizer.param_groups, _names(optimizer, state), strict=True)
    ]


def check_same(
    optimizer: torch.optim.Optimizer, state: State, kind: str | None, groups: Sequence[Mapping[str, Any]]
) -> None:
    if kind != type(optimizer).__name__:
        raise LaplacerError(
            f"it was saved with {kind or 'no optimizer'}, not {type(optimizer).__name__}. "
            "Give the same kind, or none to load the weights alone."
        )
    if [set(group.get("params", ())) for group in groups] != list(map(set, _names(optimizer, state))):
        raise LaplacerError("its optimizer had other groups of weights. Make the optimizer as it was then.")


def empty_tensors(stored: Mapping[str, Any], state: State) -> dict[str, torch.Tensor]:
    """Tensors to load the optimizer's state into, for this rank's pieces of the weights."""
    tensors = {}
    for key, described in stored.items():
        name, _, slot = key.partition(":")
        if not slot or name not in state.held:
            continue
        weight, dtype = state[name].detach(), described.properties.dtype
        if described.size == weight.shape and slot != "step":
            tensors[key] = torch.empty_like(weight, dtype=dtype)
            continue
        tensors[key] = whole = torch.empty(described.size, dtype=dtype, device="cpu")
        if isinstance(weight, DTensor) and whole.dim():
            tensors[key] = DTensor.from_local(
                whole, weight.device_mesh, [Replicate()] * weight.device_mesh.ndim
            )
    return tensors


def restore(
    optimizer: torch.optim.Optimizer,
    state: State,
    tensors: Mapping[str, torch.Tensor],
    groups: Sequence[Mapping[str, Any]],
) -> None:
    """Give the optimizer its state through `load_state_dict`, which puts each tensor where it belongs."""
    present = optimizer.state_dict()["param_groups"]
    numbers = {
        name: number
        for names, group in zip(_names(optimizer, state), present, strict=True)
        for name, number in zip(names, group["params"], strict=True)
    }
    slots: dict[int, dict[str, torch.Tensor]] = {}
    for key, tensor in tensors.items():
        name, _, slot = key.partition(":")
        if slot:
            slots.setdefault(numbers[name], {})[slot] = tensor
    for group, saved in zip(present, groups, strict=True):
        group.update(
            {key: _like(group.get(key), value) for key, value in saved.items() if key not in _HOW_IT_RUNS}
        )
    optimizer.load_state_dict({"state": slots, "param_groups": present})


def _like(present: Any, value: Any) -> Any:
    if isinstance(present, torch.Tensor):
        return present.new_tensor(value)
    return tuple(value) if isinstance(present, tuple) else value
