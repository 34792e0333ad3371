"""Adding one term of a gradient to a weight's `.grad`."""

import torch


def add_gradient(weight: torch.Tensor, gradient: torch.Tensor, scale: float) -> None:
    if not scale:  # a part that counts for nothing may well give NaN
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
    elif weight.grad is None:
        weight.grad = torch.mul(gradient, scale, out=torch.empty_like(weight))
    else:
        weight.grad.add_(gradient, alpha=scale)


def hand_over_gradient(weight: torch.Tensor, gradient: torch.Tensor, scale: float) -> None:
    """For a tensor in the weight's layout that nothing else holds. As in autograd, it may become `.grad`."""
    if scale == 1 and weight.grad is None:
        weight.grad = gradient
    else:
        add_gradient(weight, gradient, scale)
