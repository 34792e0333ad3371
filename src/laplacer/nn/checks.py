"""Reading a PyG `Data`, and the refusals that the layers and encoders share."""

from collections.abc import Iterator
from itertools import pairwise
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


def graphs_of(data: Any, nodes: int) -> Iterator[tuple[int, int, "Tensor"]]:
    """For each graph of a `Batch`, or for a `Data`: its first node, its size, and its own edges."""
    edges = edges_of(data)
    for first, end in pairwise(data.ptr.tolist() if "ptr" in data else (0, nodes)):
        yield first, end - first, edges[:, (edges[0] >= first) & (edges[0] < end)] - first


def check_features(x: "Tensor | None", width: int) -> "Tensor":
    if x is None:
        raise LaplacerError("the graph has no node features. Set data.x, or use LPCAGAT(in_channels=0, ...).")
    if x.dim() < 2 or x.shape[-1] != width:
        raise LaplacerError(f"data.x has shape {tuple(x.shape)}. Give in_channels = {width} columns.")
    return x
