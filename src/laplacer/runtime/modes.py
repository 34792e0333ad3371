"""PyTorch's modes while a plan runs. Its own context managers would cost as much as several ops."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch

from laplacer.sources.tracing.torch_internals import set_grad_enabled

_NOTHING = nullcontext()


def without_autocast() -> AbstractContextManager[Any]:
    """Enter it at once."""
    if not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
        return _NOTHING
    stack = ExitStack()
    for device in ("cuda", "cpu"):
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack


class plain_kernels:  # noqa: N801
    """No autocast and no autograd: a trace holds its own casts and its own backward pass."""

    def __enter__(self) -> None:
        self._autocast, self._had_grad = without_autocast(), torch.is_grad_enabled()
        set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        set_grad_enabled(self._had_grad)
        self._autocast.__exit__(*error)
