"""Where graphs and clusters come from: traced models, bundled graphs and foreign files."""

from typing import TYPE_CHECKING, Any

from laplacer.sources.bundle import bundled_graphs
from laplacer.sources.clusters import load_cluster
from laplacer.sources.graphs import load_graph

if TYPE_CHECKING:
    from laplacer.sources.tracing import trace

__all__ = ["bundled_graphs", "load_cluster", "load_graph", "trace"]


def __getattr__(name: str) -> Any:
    if name == "trace":  # on first use, because it imports torch
        from laplacer.sources.tracing import trace

        return trace
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
