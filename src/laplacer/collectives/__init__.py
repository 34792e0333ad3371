"""Reduce, broadcast and all-reduce: trees and rings, what they cost, and running them. NCCL's times too."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from laplacer.collectives.chooser import Choice, choose
from laplacer.collectives.costing import cost, nccl_seconds
from laplacer.collectives.schedules import Algorithm
from laplacer.collectives.trees import binomial_tree, hierarchical_tree, knomial_tree

if TYPE_CHECKING:
    from laplacer.collectives.execution import all_reduce, broadcast, reduce

__all__ = [
    "Algorithm",
    "Choice",
    "all_reduce",
    "binomial_tree",
    "broadcast",
    "choose",
    "cost",
    "hierarchical_tree",
    "knomial_tree",
    "nccl_seconds",
    "reduce",
]


def __getattr__(name: str) -> Any:
    """The names that need torch load on first use."""
    if name in __all__:
        return getattr(import_module("laplacer.collectives.execution"), name)
    raise AttributeError(f"module 'laplacer.collectives' has no attribute {name!r}")
