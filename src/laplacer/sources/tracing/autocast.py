"""Autocast while tracing: the one around the whole call, and any `torch.autocast` inside `forward`."""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from laplacer.problem.earlier_plans import is_from_earlier_trace
from laplacer.sources.options import autocast_name
from laplacer.sources.tracing.autocast_kernels import CudaCasts
from laplacer.sources.tracing.torch_internals import custom_functions_cast_on_cpu, scoped_library

DEVICES = ("cuda", "cpu")
_IGNORED = (
    "this plan follows the CPU's autocast, and ignores CUDA autocast inside `forward`. "
    'Trace the model again, outside torch.autocast("cpu").'
)


class Autocast(NamedTuple):
    """The dtype around the whole call, and the device whose rules hold there and inside `forward`."""

    dtype: torch.dtype | None = None
    rules: str = "cuda"

    @classmethod
    def for_trace(cls, name: str | None) -> "Autocast":
        """The autocast that the option names.

        Without the option, the caller's own `torch.autocast` counts.
        """
        if name:
            return cls(getattr(torch, name))
        enabled = [device for device in DEVICES if torch.is_autocast_enabled(device)]
        return cls(torch.get_autocast_dtype(enabled[0]), enabled[0]) if enabled else cls()

    @classmethod
    def for_plan(cls, info: Mapping[str, Any]) -> "Autocast":
        """What the plan was traced with. One that has none follows the caller's CPU autocast."""
        if name := info.get("autocast"):
            planned = cls(getattr(torch, autocast_name(name)), info.get("autocast_rules", "cuda"))
        elif torch.is_autocast_enabled("cpu"):
            planned = cls(torch.get_autocast_dtype("cpu"), "cpu")
        else:  # an earlier plan's sizes are those of the CPU's rules
            planned = cls(None, "cpu" if is_from_earlier_trace(info) else "cuda")
        for device in filter(torch.is_autocast_enabled, DEVICES):
            if (wanted := torch.get_autocast_dtype(device)) != planned.dtype:
                warnings.warn(
                    f"a placed model runs as it was traced, with autocast={name}, whatever torch.autocast "
                    f"is around the call. Trace with autocast={_name(wanted)!r} and place again.",
                    stacklevel=1,
                )
        return planned

    def as_info(self) -> dict[str, Any]:
        rules = {"autocast_rules": self.rules} if self.rules != "cuda" else {}
        return {"autocast": self.dtype and _name(self.dtype), **rules}

    def region(self) -> AbstractContextManager[Any]:
        """The autocast region for the forward pass. Enter it inside `autocast_rules`."""
        return torch.autocast("cpu", self.dtype) if self.dtype else nullcontext()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@contextmanager
def autocast_rules(
    rules: str, on_lower: Callable[[torch.dtype], None], caveats: dict[str, None]
) -> Iterator[None]:
    """Apply the autocast rules of "cuda" or "cpu", and start with autocast off whatever the caller has.

    Keep it entered through the backward pass, where checkpoints run again.
    """
    with _fresh_state(), _as_on_cuda(on_lower) if rules == "cuda" else _noting_cuda_autocast(caveats):
        yield


@contextmanager
def _fresh_state() -> Iterator[None]:
    with ExitStack() as stack:
        for device in DEVICES:
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
            torch.set_autocast_enabled(device, False)
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(True)
        # Weights' copies are dropped where the outermost region ends, which must not be the caller's.
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() > 0:
            stack.callback(torch.autocast_increment_nesting)
        yield


@contextmanager
def _noting_cuda_autocast(caveats: dict[str, None]) -> Iterator[None]:
    set_enabled = torch.set_autocast_enabled

    def noting(*args: Any) -> None:
        if args in (("cuda", True), (True,)):
            caveats[_IGNORED] = None
        set_enabled(*args)

    with patch.object(torch, "set_autocast_enabled", noting):
        yield


@contextmanager
def _as_on_cuda(on_lower: Callable[[torch.dtype], None]) -> Iterator[None]:
    """The traced tensors are on the CPU and stand for a GPU's, so both devices share one autocast state."""
    stack, casts, thread = ExitStack(), CudaCasts(on_lower), threading.get_ident()
    initialize, clear_cache = torch.autocast.__init__, torch.clear_autocast_cache

    @cache
    def register_kernels() -> None:
        """Called only once a model turns autocast on, since it takes time."""
        casts.register(stack.enter_context(scoped_library("aten", "IMPL")))

    def is_shared(device: Any) -> bool:
        return device in DEVICES and threading.get_ident() == thread

    def on_both_devices(setter: Callable[..., None]) -> Callable[..., None]:
        def set_both(*args: Any) -> None:
            if not is_shared(args[0] if len(args) > 1 else "cuda"):
                return setter(*args)
            if args[-1] is True:
                register_kernels()
            for device in DEVICES:
                setter(device, args[-1])
            return None

        return set_both

    def without_asking_for_a_gpu(region: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        initialize(region, "cpu" if is_shared(device_type) else device_type, *args, **kwargs)

    def clear_both_caches() -> None:
        if is_shared("cuda"):
            casts.weight_copies.clear()
        clear_cache()

    with stack:
        for name in ("set_autocast_enabled", "set_autocast_dtype"):
            stack.enter_context(patch.object(torch, name, on_both_devices(getattr(torch, name))))
        stack.enter_context(patch.object(torch, "clear_autocast_cache", clear_both_caches))
        stack.enter_context(patch.object(torch.autocast, "__init__", without_asking_for_a_gpu))
        stack.enter_context(custom_functions_cast_on_cpu(is_shared))
        torch.set_autocast_dtype("cuda", torch.float16)  # CUDA's default
        yield
