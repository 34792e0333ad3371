"""What a placed model says when it is used as if it ran the model's own code."""

from typing import Any

import torch

from laplacer.errors import USE_DISPATCH, LaplacerError
from laplacer.sources.tracing.torch_internals import tree_flatten, tree_map

_BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class NotPlacedError(LaplacerError, AttributeError):
    """Raised for an attribute that only the model has. As an AttributeError, it keeps `hasattr` working."""


class Loss(torch.Tensor):
    """A plain scalar, except that `backward` says what to do instead. So do scalars made from it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BACKWARD and any(isinstance(root, Loss) for root in tree_flatten(args[0])[0]):
            raise LaplacerError(
                "a placed model's loss has no backward pass of its own. `placed.step(...)` runs both passes "
                f"and fills `.grad`, scaled if `placed.grad_scaler` is set. {USE_DISPATCH}"
            )
        plain_args, plain_kwargs = tree_map(_plain, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        return args[0] if args and result is plain_args[0] else as_loss(result)  # as `total += loss` does


def as_loss(value: Any) -> Any:
    """Marks a scalar on which a script might go on to call `backward`, and returns all else as it is."""
    is_scalar = type(value) is torch.Tensor and not value.dim() and value.is_floating_point()
    return (
        value.as_subclass(Loss)
        if is_scalar and torch.is_grad_enabled() and not value.requires_grad
        else value
    )


def _plain(value: Any) -> Any:
    return value.as_subclass(torch.Tensor) if isinstance(value, Loss) else value
