"""Adding one term of a gradient to a weight's `.grad`."""

import torch


def add_gradient(weight: torch.Tensor, gradient: torch.Tensor, scale: float) -> None:
    """Add `scale` times the gradient to the weight's `.grad`."""
    if not scale:  # a part that counts for nothing may well give NaN
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
    elif weight.grad is None:
        weight.grad = torch.mul(gradient, scale, out=torch.empty_like(weight))
    else:
        weight.grad.add_(gradient, alpha=scale)


def hand_over_gradient(weight: torch.Tensor, gradient: torch.Tensor, scale: float) -> None:
    """As `add_gradient`, but the tensor itself may become `.grad`, as it does in autograd.

    It must have the weight's layout, and nothing else may hold it.
    """
    if scale == 1 and weight.grad is None:
        weight.grad = gradient
    else:
        add_gradient(weight, gradient, scale)
