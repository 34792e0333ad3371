"""A model's arguments as named leaves, and its parameters and buffers by name."""

import hashlib
import inspect
import math
import sys
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from laplacer.errors import LaplacerError
from laplacer.sources.tracing.autocast import Autocast
from laplacer.sources.tracing.trees import ACCEPTED, PLAIN, Structure, dotted, flatten


@dataclass(frozen=True)
class Call:
    """A call's arguments as named leaves.

    They take `forward`'s names, so `f(x)` and `f(x=x)` have the same.
    """

    leaves: dict[str, Any]
    structure: Structure
    autocast: Autocast = Autocast()  # noqa: RUF009
    loss_scale: torch.Tensor | None = None  # multiplies the loss for the backward pass; read at every call
    mask_answers: list[bool] | None = None  # instead of those that the inputs' values give

    @classmethod
    def of(cls, model: torch.nn.Module, args: Any, kwargs: Mapping[str, Any] | None) -> "Call":
        args = tuple(args) if isinstance(args, tuple | list) else (args,)
        kwargs = dict(kwargs or {})
        parameters = inspect.signature(model.forward).parameters
        if "use_cache" in parameters_of(model) and hasattr(model, "config"):
            kwargs.setdefault("use_cache", False)  # a Hugging Face cache is no tensor, and no part of a step
        positional = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        paths, structure = flatten((args, kwargs))
        leaves: dict[str, Any] = {}
        for (is_keyword, key, *inner), leaf in paths:
            if not is_keyword:
                key = positional[key] if key < len(positional) else f"args{key}"
            name = dotted((key, *inner))
            if not isinstance(leaf, (torch.Tensor, *PLAIN)):
                raise LaplacerError(f"argument {name!r} is a {type(leaf).__name__}. Pass {ACCEPTED}.")
            leaves[name if name not in leaves else f"{name}.{len(leaves)}"] = leaf
        return cls(leaves, structure)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: leaf for name, leaf in self.leaves.items() if isinstance(leaf, torch.Tensor)}

    @property
    def batch_size(self) -> int | None:
        """The first dimension of the first tensor that has one."""
        return next((len(tensor) or None for tensor in self.tensors.values() if tensor.dim()), None)

    @property
    def batched(self) -> dict[str, torch.Tensor]:
        """The tensors whose first dimension is the batch."""
        batch = (self.batch_size,)
        return {name: tensor for name, tensor in self.tensors.items() if tensor.shape[:1] == batch}

    def lists(self, length: int, unless_holding: Container[str]) -> list[str]:
        """The containers among the arguments that have this many entries, and none of those leaves."""
        entries: dict[str, set[str]] = {}
        for name in self.leaves:
            path = name.split(".")
            for depth in range(1, len(path)):
                entries.setdefault(dotted(tuple(path[:depth])), set()).add(path[depth])
        others = [name for name in self.leaves if name in unless_holding]
        found = [name for name, keys in entries.items() if len(keys) == length]
        return [name for name in found if not any(other.startswith(f"{name}.") for other in others)]

    def with_tensors(self, tensors: Mapping[str, torch.Tensor]) -> "Call":
        return replace(self, leaves={**self.leaves, **tensors})

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = self.structure.fill(self.leaves.values())
        return args, kwargs

    def plain_values(self) -> dict[str, Any]:
        """The arguments that are no tensors, as far as JSON can hold them."""
        return {
            name: leaf
            for name, leaf in self.leaves.items()
            if leaf is None or type(leaf) in (bool, int, str) or (type(leaf) is float and math.isfinite(leaf))
        }

    def describe(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
            for name, tensor in self.tensors.items()
        }


def without_adapters(model: torch.nn.Module) -> Any:
    """The model that peft wraps, and passes keyword arguments on to. Any other model itself."""
    peft = sys.modules.get("peft.peft_model")  # loaded if any such model exists
    return model.get_base_model() if peft and isinstance(model, peft.PeftModel) else model


def parameters_of(model: torch.nn.Module) -> Container[str]:
    """The names of the arguments that a call can take."""
    return inspect.signature(without_adapters(model).forward).parameters


def state_names(model: torch.nn.Module) -> dict[torch.Tensor, list[str]]:
    """Every parameter and buffer once, with all the names that it goes by."""
    if not isinstance(model, torch.nn.Module):
        raise LaplacerError(f"the model is a {type(model).__name__}. Give a torch.nn.Module.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise LaplacerError("the model holds TorchScript, which cannot be traced. Give the unscripted model.")
    names: dict[torch.Tensor, list[str]] = {}
    for name, tensor in (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ):
        if torch.nn.parameter.is_lazy(tensor):
            raise LaplacerError(f"{name} has no shape yet. Run the lazy model once before tracing it.")
        names.setdefault(tensor, []).append(name)
    return names


def model_fingerprint(model: torch.nn.Module) -> str:
    """Identifies the kinds of the model's submodules and the names, shapes and dtypes of its state."""
    state = [(names, tuple(tensor.shape), tensor.dtype) for tensor, names in state_names(model).items()]
    kinds = [type(module).__name__ for module in model.modules()][1:]
    return hashlib.sha256(repr((state, kinds)).encode()).hexdigest()[:16]


def mode_fingerprint(model: torch.nn.Module, autocast: Autocast) -> str:
    """Identifies what else changes a trace: `train()` or `eval()`, frozen weights and CPU autocast."""
    on_cpu = (autocast.rules == "cpu" and autocast.dtype) or False
    modes = [module.training for module in model.modules()], [p.requires_grad for p in model.parameters()]
    return hashlib.sha256(repr((modes, on_cpu)).encode()).hexdigest()[:16]
