"""A `GradScaler` for a placed model. Under `torchrun` each rank has one, and they must act alike."""

import math

import torch

from laplacer.errors import LaplacerError
from laplacer.runtime.execution import Transport


def loss_scale(scaler: torch.amp.GradScaler, model: torch.nn.Module, transport: Transport) -> torch.Tensor:
    """The scale that all ranks use.

    It comes from the ranks with trained weights, since the others' scalers never learn of an overflow.
    """
    if not isinstance(scaler, torch.amp.GradScaler):
        raise LaplacerError(f"grad_scaler = {scaler!r}. Give a torch.amp.GradScaler, or None.")
    own = next((weight for weight in model.parameters() if weight.requires_grad and not weight.is_meta), None)
    scale = torch.zeros(()) if own is None else scaler.scale(own.new_ones((), dtype=torch.float32))
    return transport.total_norm(scale, math.inf)


def share_overflow(model: torch.nn.Module, transport: Transport) -> None:
    """If any rank's gradients overflowed, make all infinite, so that every scaler skips the update."""
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    overflows = torch.nn.utils.get_total_norm(gradients, math.inf).isfinite().logical_not()
    if transport.total_norm(overflows.float(), 1.0):
        for gradient in gradients:
            gradient.fill_(math.inf)
