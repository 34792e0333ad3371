"""The code between a dispatched model's modules, where no hook moves a tensor.

The plan copies the model's inputs to wherever that code combines them with a module's result, as a
loss does with its labels. Here the same copies are made in the running model.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from laplacer.sources.tracing.torch_internals import (
    current_function_mode,
    tree_flatten,
    tree_map,
    without_function_mode,
)

# These run where their first operand is: they write to it, or may return a view of it.
_ON_THE_FIRST = (
    "__getitem__",
    "__setitem__",
    "__iand__",
    "__ior__",
    "__ixor__",
    "__ilshift__",
    "__irshift__",
)


class MoveOperands(TorchFunctionMode):
    """Calls an op again on one device if it fails on several. Ops that may mix devices are left alone."""

    def __init__(self, model: torch.nn.Module, input_device: torch.device) -> None:
        super().__init__()
        self.model, self.input_device = model, input_device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            tensors = _tensors((args, kwargs))
            if len({tensor.device for tensor in tensors}) < 2:
                raise
        device = self._device_for(getattr(func, "__name__", ""), tensors, _tensors(kwargs.get("out")))
        args, kwargs = tree_map(lambda x: x.to(device) if isinstance(x, torch.Tensor) else x, (args, kwargs))
        return func(*args, **kwargs)

    def _device_for(self, op: str, tensors: list[torch.Tensor], out: list[torch.Tensor]) -> torch.device:
        """The device to run the op on.

        It is that of the tensor that the op writes to, else of a weight or buffer, else of a module's result.
        """
        is_in_place = op.endswith("_") and not op.endswith("__")
        if out or is_in_place or op in _ON_THE_FIRST:
            return (out or tensors)[0].device
        buffers = set(map(id, self.model.buffers()))
        state = [t for t in tensors if isinstance(t, torch.nn.Parameter) or id(t) in buffers]
        results = [tensor for tensor in tensors if tensor.device != self.input_device]
        # A scalar on the CPU goes with any device, so it does not choose one.
        return (state or sorted(results, key=lambda tensor: tensor.is_cpu and not tensor.dim()))[0].device


def inside_module(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A planned module has one device, so its ops are spared the mode's time on the host."""
    if not isinstance(current_function_mode(), MoveOperands):
        return forward(*args, **kwargs)
    with without_function_mode():
        return forward(*args, **kwargs)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, torch.Tensor)]
