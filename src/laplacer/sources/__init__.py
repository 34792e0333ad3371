"""Where graphs and clusters come from: traced models, bundled graphs and foreign files."""

from typing import TYPE_CHECKING, Any

from laplacer.problem import Cluster, read_cluster
from laplacer.problem.files import PathLike
from laplacer.sources.bundle import bundled_graphs
from laplacer.sources.graphs import load_graph
from laplacer.sources.partitioning import read_workload_cluster

if TYPE_CHECKING:
    from laplacer.sources.tracing import trace

__all__ = ["bundled_graphs", "load_cluster", "load_graph", "trace"]


def load_cluster(source: PathLike) -> Cluster:
    """A preset, by its name in any letter case, a cluster file or a dnn-partitioning workload."""
    return read_workload_cluster(source) or read_cluster(source)


def __getattr__(name: str) -> Any:
    if name == "trace":  # on first use, because it imports torch
        from laplacer.sources.tracing import trace

        return trace
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
