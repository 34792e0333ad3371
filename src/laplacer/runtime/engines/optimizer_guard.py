"""Keeping PyTorch's optimizers right on weights that are spread over ranks, or stopping them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from laplacer.errors import LaplacerError

_is_current = WeakIdKeyDictionary()  # by weight: false for one that `apply` has replaced


@contextmanager
def guarding_optimizers(model: torch.nn.Module, is_spread: bool) -> Iterator[None]:
    """Note which weights are replaced inside, so that an optimizer of the old ones is stopped."""
    before = WeakIdKeyDictionary(dict.fromkeys(model.parameters()))
    yield
    for weight in model.parameters():
        before.pop(weight, None)
        if is_spread:
            _is_current[weight] = True
    for weight in list(before.keys()):
        _is_current[weight] = False
    _register_hook()


@cache
def _register_hook() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        known = [weight for weight in group["params"] if weight in _is_current]
        if not all(_is_current[weight] for weight in known):
            raise LaplacerError(
                "this optimizer holds weights that `apply` has replaced, and would train nothing. "
                "Make it afterwards, from placed.parameters()."
            )
        if known and isinstance(optimizer, torch.optim.LBFGS):
            raise LaplacerError("LBFGS needs all weights in one process. Choose another optimizer.")
        if not any(isinstance(weight, DTensor) for weight in known):
            continue
        if isinstance(optimizer, torch.optim.Adafactor):
            raise LaplacerError(
                "PyTorch's Adafactor cannot update weights that are split or sharded. Choose another "
                "optimizer, or place with strategy.zero=0 and strategy.tensor=1."
            )
        if isinstance(optimizer, torch.optim.SGD | torch.optim.Adagrad) and group.get("fused"):
            warnings.warn(
                f"PyTorch has no fused {type(optimizer).__name__} for DTensors, so it uses foreach=True.",
                stacklevel=1,
            )
            group["fused"], group["foreach"] = False, True
