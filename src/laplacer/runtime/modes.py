"""PyTorch's modes while a plan runs. A trace holds its own casts and its own backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch

from laplacer.sources.tracing.torch_internals import (
    autograd_again,
    below_autograd,
    dispatch_mode_count,
    set_grad_enabled,
)

_NOTHING = nullcontext()


def without_autocast() -> AbstractContextManager[Any]:
    """Turn autocast off. Enter the result at once, since the call itself already does so.

    Unlike `torch.autocast`, this costs next to nothing if autocast is off already.
    """
    if not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
        return _NOTHING
    stack = ExitStack()
    for device in ("cuda", "cpu"):
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack


def on_plain_kernels(function: Callable[..., Any], *args: Any) -> None:
    """Call `function` below autocast and autograd, which take a fifth of a small op's time.

    A dispatch mode, such as that of fake tensors, needs autograd's layer to take composite ops apart.
    """
    had_grad = torch.is_grad_enabled()
    set_grad_enabled(False)
    try:
        with without_autocast(), _NOTHING if dispatch_mode_count() else below_autograd():
            function(*args)
    finally:
        set_grad_enabled(had_grad)


def with_autograd(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Inside `on_plain_kernels`, call a function that may use autograd itself."""
    with autograd_again():
        return function(*args, **kwargs)
