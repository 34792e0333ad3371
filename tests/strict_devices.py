"""`cpu:0`, `cpu:1` and so on as devices that hold real values, and refuse to be mixed as GPUs do."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

CPU = torch.device("cpu")


class Labelled(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, device):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=device, **layout)
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})

    def tolist(self):
        return self.held.tolist()

    def __repr__(self):
        return f"{self.held} on {self.device}"


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


@contextmanager
def strict_devices():
    def tensor(*args, device=None, make=torch.tensor, **kwargs):  # no mode sees its device
        return make(*args, **kwargs).to(device)

    # `Module.to` cannot make a plain weight a labelled one in place.
    replaces = patch.object(torch.__future__, "_overwrite_module_params_on_conversion", True)
    with _Mode(), patch.object(torch, "tensor", tensor), replaces:
        yield


def run(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if func is torch.ops.aten.copy_.default:
        tensors = tensors[:1]
    devices = {tensor.device for tensor in tensors if tensor.dim() or tensor.device != CPU}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} found {devices}")
    device = kwargs.get("device") or next(iter(devices), CPU)
    if device.type != "cpu" or (device == CPU and not any(isinstance(t, Labelled) for t in tensors)):
        return func(*args, **kwargs)
    plain_args, plain_kwargs = tree_map_only(Labelled, lambda tensor: tensor.held, (args, kwargs))
    result = func(*plain_args, **plain_kwargs | ({"device": CPU} if "device" in kwargs else {}))
    if device == CPU:
        return result
    result = tree_map_only(torch.Tensor, lambda values: Labelled(values, device), result)
    return return_and_correct_aliasing(func, args, kwargs, result)
