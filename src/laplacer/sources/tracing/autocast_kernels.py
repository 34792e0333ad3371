"""CUDA's autocast rules as kernels for CPU tensors. A build without CUDA can run no others."""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from laplacer.errors import LaplacerError
from laplacer.sources.tracing.aten_calls import aten_op, map_tensors, tensors_in
from laplacer.sources.tracing.autocast_lists import POLICY_OF
from laplacer.sources.tracing.torch_internals import (
    AUTOCAST_KEY,
    is_view,
    ops_with_kernel,
    schema,
    without_autocast_kernels,
)


class CudaCasts:
    """Casts ops' arguments as CUDA's autocast does.

    `on_lower` is called with the 16-bit dtype whenever an op is made to run in it.
    """

    def __init__(self, on_lower: Callable[[torch.dtype], None]) -> None:
        self.weight_copies: dict[tuple[Tensor, torch.dtype, bool], Tensor] = {}
        self._on_lower, self._thread = on_lower, threading.get_ident()

    def register(self, library: torch.library.Library) -> None:
        on_cpu = ops_with_kernel("AutocastCPU")
        # Only what the installed torch casts: the lists grow from version to version.
        policies = {name: POLICY_OF[name] for name in ops_with_kernel("AutocastCUDA") if name in POLICY_OF}
        with warnings.catch_warnings(action="ignore"):
            for name in on_cpu | policies.keys():
                op = aten_op(name)
                own = torch.library.get_kernel(op, "AutocastCPU") if name in on_cpu else None
                kernel = partial(self._kernel, op, policies.get(name), own)
                library.impl(name, kernel, "AutocastCPU", with_keyset=True)

    def _kernel(self, op: Any, policy: str | None, own: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Kernels are registered for the whole process, but other threads keep PyTorch's own."""
        is_tracing = threading.get_ident() == self._thread
        if own and not is_tracing:
            return own.call_boxed(keys, *args, **kwargs)
        if not (policy and is_tracing):  # autocast stays on for the ops that this one is made of
            return op.redispatch(keys.remove(AUTOCAST_KEY), *args, **kwargs)
        if policy == "refused":
            raise LaplacerError(
                "CUDA's autocast refuses binary_cross_entropy and BCELoss. "
                "Use binary_cross_entropy_with_logits, or turn autocast off around the loss."
            )
        with without_autocast_kernels():
            if policy == "float32 result":
                return _with_float32_result(op, args, kwargs)
            args, kwargs = map_tensors(partial(self._cast, self._dtype(policy, args)), (args, kwargs))
            return op(*args, **kwargs)

    def _dtype(self, policy: str, args: Any) -> torch.dtype:
        has_float32 = any(tensor.dtype == torch.float32 for tensor in tensors_in(args))
        if policy == "float32" or (policy == "widest" and has_float32):
            return torch.float32
        self._on_lower(dtype := torch.get_autocast_dtype("cpu"))
        return dtype

    def _cast(self, dtype: torch.dtype, tensor: Tensor) -> Tensor:
        """A trained weight is cast once in each autocast region, however often it is used."""
        if not _is_eligible(tensor) or tensor.dtype == dtype:
            return tensor
        is_weight = tensor.requires_grad and tensor.is_leaf and not is_view(tensor)
        if not (is_weight and tensor.dtype == torch.float32 and torch.is_autocast_cache_enabled()):
            return tensor.to(dtype)
        if (key := (tensor, dtype, torch.is_grad_enabled())) not in self.weight_copies:
            self.weight_copies[key] = tensor.to(dtype)
        return self.weight_copies[key]


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def _with_float32_result(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    formal = schema(op).arguments
    named = {each.name: each.default_value for each in formal if each.has_default_value()}
    named |= dict(zip((each.name for each in formal), args, strict=False)) | kwargs
    if not _is_eligible(args[0]) or named.get("dtype") is not None:
        return op(*args, **kwargs)
    function = op if "dtype" in named else op.overloadpacket  # `norm` takes it in another overload
    return function(named.pop(formal[0].name), **named | {"dtype": torch.float32})
