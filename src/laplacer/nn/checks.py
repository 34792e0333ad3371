"""Refusals that the layers and encoders share."""

from numbers import Integral
from typing import TYPE_CHECKING, Any

from laplacer.errors import LaplacerError

if TYPE_CHECKING:
    from torch import Tensor


def check_counts(least: int, **counts: object) -> None:
    for name, value in counts.items():
        if not isinstance(value, Integral) or int(value) < least:
            raise LaplacerError(f"{name} is {value!r}. Give a whole number of {least} or more.")


def edges_of(data: Any) -> "Tensor":
    if data.edge_index is None:
        raise LaplacerError("the graph has no edge_index. Set it, with shape (2, 0) if there are no edges.")
    return data.edge_index


def check_features(x: "Tensor | None", width: int) -> "Tensor":
    if x is None:
        raise LaplacerError("the graph has no node features. Set data.x, or use LPCAGAT(in_channels=0, ...).")
    if x.dim() < 2 or x.shape[-1] != width:
        raise LaplacerError(f"data.x has shape {tuple(x.shape)}. Give in_channels = {width} columns.")
    return x
